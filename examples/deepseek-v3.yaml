# DeepSeek-V3 at the scale of its own training run, with expert parallelism narrowed to two choices.
#   meshplan search examples/deepseek-v3.yaml
model: deepseek-v3
cluster:
  gpu: H800
  num_gpus: 2048
train:
  seq_len: 4096
  global_batch_size: 15360
  total_tokens: 14.8T
  precision: fp8
layout:
  ep: [32, 64]
