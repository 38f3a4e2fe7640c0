# Three jobs on two kinds of GPU: meshplan allocate examples/fleet.yaml
fleet:
  - {gpu: h100, num_gpus: 64, price_per_gpu_hour: 2.0}
  - {gpu: b200, num_gpus: 16, price_per_gpu_hour: 4.0}
jobs:
  - name: base
    job:
      model: llama-3.1-8b
      train: {seq_len: 4096, global_batch_size: 512, total_tokens: 500B}
      search: {refine: false}
      reliability: {failures_per_gpu_year: 0.2, checkpoint_gb_per_s: 10, restart_s: 900}
    num_gpus: [16, 32, 64]
    deadline_days: 30
  - name: anneal
    job:
      model: llama-3.1-8b
      train: {seq_len: 8192, global_batch_size: 256, total_tokens: 50B}
      search: {refine: false}
    num_gpus: [16, 64]
    after: [base]
  - name: small
    job:
      model: llama-3.2-1b
      train: {seq_len: 2048, global_batch_size: 512, total_tokens: 1T}
      search: {refine: false}
    num_gpus: [8, 16]
objective: makespan
max_cost: 100000
