# A hybrid MoE on 512 GPUs, with the uneven loads of a real router.
#   meshplan trials examples/hybrid-moe.yaml --dir trials
model: qwen3-next-80b-a3b
cluster:
  gpu: H100
  num_gpus: 512
train:
  seq_len: 4096
  global_batch_size: 2048
  total_tokens: 2T
software:
  routing: dropless
