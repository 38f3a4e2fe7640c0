# The cheapest of several clusters, with failures and restarts counted. Prices and failure rates are examples.
#   meshplan search examples/cheapest.yaml
model: llama-3.1-8b
cluster:
  gpu: [A100, H100, B200]
  num_gpus: [128, 256]
  price_per_gpu_hour: {A100: 1.4, H100: 2.5, B200: 4.8}
train:
  seq_len: 8192
  global_batch_size: 512
  total_tokens: 2T
search:
  objective: cost
reliability:
  failures_per_gpu_year: 0.2
  checkpoint_gb_per_s: 50
  restart_s: 600
