# Fine-tuning an 8B model with LoRA on one node.
#   meshplan search examples/lora.yaml
model: llama-3.1-8b
cluster:
  gpu: H100
  num_gpus: 8
train:
  seq_len: 4096
  global_batch_size: 64
  total_tokens: 500M
  lora:
    rank: 16
    targets: all
software:
  framework: transformers
