# A model given inline, on a variant of a catalogue GPU, trained with FSDP.
#   meshplan search examples/own-model-and-gpu.yaml
model:
  name: my-13b
  model_type: llama
  hidden_size: 5120
  num_hidden_layers: 40
  num_attention_heads: 40
  num_key_value_heads: 8
  intermediate_size: 13824
  vocab_size: 128256
cluster:
  gpu: {base: H100_80G_SXM, name: H100-96G, memory_gib: 95, hbm_gb_per_s: 2400}
  num_gpus: 64
  scaleout_gbps: 200
train:
  seq_len: 4096
  global_batch_size: 512
  total_tokens: 500B
software:
  framework: torchtitan
  compiled: true
