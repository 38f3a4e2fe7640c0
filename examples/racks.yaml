# DeepSeek-V3 on eight racks of 72 GB200s. Its experts' groups tile 64 and not 72, so some GPUs may be better left idle.
#   meshplan search examples/racks.yaml
model: deepseek-v3
cluster:
  gpu: GB200
  num_gpus: 576
train:
  seq_len: 4096
  global_batch_size: 4608
  total_tokens: 1T
  precision: fp8
layout:
  ep: [32, 64]
  tp: 1
  cp: 1
