# Kimi-K2 with Muon, the optimizer that it was trained with.
#   meshplan search examples/kimi-k2-muon.yaml
model: kimi-k2
cluster:
  gpu: H800
  num_gpus: 2048
train:
  seq_len: 4096
  global_batch_size: 16384
  total_tokens: 15.5T
  optimizer: muon
