# Memory and step time of one given layout.
#   meshplan estimate examples/one-layout.yaml
model: llama-3.1-70b
cluster:
  gpu: H100_80G_SXM
  num_gpus: 128
train:
  seq_len: 8192
  global_batch_size: 256
layout:
  tp: 4
  pp: 4
  cp: 2
  vpp: 5
