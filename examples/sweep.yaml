# Two models on two GPUs at three sizes and in two precisions: 24 searches.
#   meshplan sweep examples/sweep.yaml
model: [llama-3.1-8b, qwen3-30b-a3b]
cluster:
  gpu: [H100, B200]
  num_gpus: [32, 64, 128]
  price_per_gpu_hour: {H100: 2.5, B200: 4.8}
train:
  seq_len: 4096
  global_batch_size: 1024
  total_tokens: 1T
  precision: [bf16, fp8]
