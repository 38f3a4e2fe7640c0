# The fastest way to train Llama 3.1 70B on 1,024 H100s.
#   meshplan search examples/llama-70b.yaml
model: llama-3.1-70b
cluster:
  gpu: H100_80G_SXM
  num_gpus: 1024
  price_per_gpu_hour: 2.5
train:
  seq_len: 8192
  global_batch_size: 2048
  total_tokens: 15T
