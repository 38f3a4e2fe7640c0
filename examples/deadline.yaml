# A 70B model on 15T tokens, on either of two GPU types. Prices and the failure rate are examples.
#   meshplan size examples/deadline.yaml --deadline-days 60
model: llama-3.1-70b
cluster:
  gpu: [H100, B200]
  price_per_gpu_hour: {H100: 2.5, B200: 4.8}
train:
  seq_len: 8192
  global_batch_size: 2048
  total_tokens: 15T
reliability:
  failures_per_gpu_year: 0.2
  checkpoint_gb_per_s: 50
  restart_s: 600
