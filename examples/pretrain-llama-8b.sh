#!/bin/bash
# Llama 3.1 8B on two nodes with Megatron-LM. It runs, but slowly: `meshplan check` says what to change.
#SBATCH --nodes=2
#SBATCH --gres=gpu:h100:8

TP=${TP:-4}
MODEL=(
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --swiglu
    --num-attention-heads 32 --group-query-attention --num-query-groups 8
    --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --untie-embeddings-and-output-weights --vocab-size 128256
    --attention-dropout 0 --hidden-dropout 0
)

srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 pretrain_gpt.py "${MODEL[@]}" \
    --seq-length 8192 --micro-batch-size 1 --global-batch-size 128 --bf16 \
    --tensor-model-parallel-size "$TP" --sequence-parallel --use-distributed-optimizer \
    --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
