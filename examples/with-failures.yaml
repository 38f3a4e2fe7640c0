# Calendar time and cost on a cluster that fails: each doubling of the GPUs also doubles the interruptions.
#   meshplan search examples/with-failures.yaml
model: llama-3.1-405b
cluster:
  gpu: H100
  num_gpus: 16384
  price_per_gpu_hour: 2.5
train:
  seq_len: 8192
  global_batch_size: 2048
  total_tokens: 15T
reliability:
  failures_per_gpu_year: 0.2
  checkpoint_gb_per_s: 50
  restart_s: 900
