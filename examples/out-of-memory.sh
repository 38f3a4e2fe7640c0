#!/bin/bash
# Qwen3-30B-A3B on four nodes with Megatron-LM. It runs out of memory: `meshplan check` says why.
#SBATCH --nodes=4
#SBATCH --gres=gpu:h100:8

MODEL=(
    --num-layers 48 --hidden-size 2048 --ffn-hidden-size 6144 --swiglu
    --num-attention-heads 32 --kv-channels 128 --group-query-attention --num-query-groups 4 --qk-layernorm
    --num-experts 128 --moe-router-topk 8 --moe-ffn-hidden-size 768 --moe-grouped-gemm
    --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --untie-embeddings-and-output-weights --vocab-size 151936
    --attention-dropout 0 --hidden-dropout 0
)

srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 pretrain_gpt.py "${MODEL[@]}" \
    --seq-length 4096 --micro-batch-size 4 --global-batch-size 512 --bf16 \
    --pipeline-model-parallel-size 2 --expert-model-parallel-size 8 --moe-token-dispatcher-type alltoall \
    --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather
