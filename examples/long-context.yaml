# Fine-tuning at 128k tokens, on packed documents. The search may split each sequence over GPUs.
#   meshplan search examples/long-context.yaml
model: llama-3.1-8b
cluster:
  gpu: H100
  num_gpus: 32
train:
  seq_len: 131072
  global_batch_size: 32
  total_tokens: 10B
  mean_document_len: 32768
