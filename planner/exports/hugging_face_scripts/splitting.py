"""Tensor and context parallelism around transformers' model code, through PyTorch's DTensor."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import set_rotate_method
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from training import PLAN

# The words of transformers' tp plans.
STYLES = {
    "colwise": ColwiseParallel(),
    "rowwise": RowwiseParallel(),
    # A norm of each head: it sees only this rank's, so its gradient is summed over tp.
    "replicated_with_grad_allreduce": SequenceParallel(sequence_dim=2, use_local_output=True),
}


def split_layer(layer: Any, config: Any, mesh: Any) -> None:
    for pattern, style in config.base_model_tp_plan.items():
        if pattern.startswith("layers.*."):
            parallelize_module(layer.get_submodule(pattern.removeprefix("layers.*.")), mesh, STYLES[style])


def split_vocabulary(model: Any, mesh: Any) -> None:
    """transformers' own loss takes whole logits. The fused one works on each rank's part of the head."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = head.weight is embedding.weight
    parallelize_module(embedding, mesh, RowwiseParallel(input_layouts=Replicate()))
    if PLAN.fused_loss:
        head.weight = torch.nn.Parameter(distribute_tensor(head.weight, mesh, [Shard(0)]))
    else:
        parallelize_module(head, mesh, ColwiseParallel(output_layouts=Replicate()))
    if tied:
        head.weight = embedding.weight


@contextmanager
def own_tokens(batch: dict[str, torch.Tensor], mesh: Any) -> Iterator[dict[str, torch.Tensor]]:
    """This cp rank's part of a micro-batch. Within the block, SDPA reaches the other ranks' keys."""
    if PLAN.cp == 1:
        yield batch
        return
    set_rotate_method("alltoall" if PLAN.cp_kind == "ring" else "allgather")
    batch = {name: tensor.clone() for name, tensor in batch.items()}  # they are cut in place
    with context_parallel(mesh["cp"], buffers=list(batch.values()), buffer_seq_dims=[1] * len(batch)):
        # A rank holds two pieces of a sequence. Without a mask, transformers would take them for two documents.
        yield batch | {"attention_mask": torch.ones_like(batch["input_ids"])}
