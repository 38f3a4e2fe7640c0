"""Stand-ins for the absent ranks. The fake process group moves no data, so these fill what it would leave empty."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

from ..extra import torch

SIGN_WORDS = 2**20  # of 8 bytes: small enough to stay in cache
ROW_OFFSET = 37  # words between the signs of one rank and the next
_TENSOR_KEYS = ("output", "output_tensor", "input", "input_tensor")  # as callers name them, the receiving one first


def stand_in_for_peers(ranks: int, device: torch.device, gathers_hold_weights: bool) -> None:
    """Call it before a framework is imported: DeepSpeed binds the collectives once.

    With `gathers_hold_weights`, all-gathers only refresh weights that every rank has, so the old ones may stay.
    """
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    gather: Any = _keep if gathers_hold_weights else LocalAllGather(ranks, device)
    for function, names in (
        (gather, ("all_gather_into_tensor", "all_gather_single")),
        (_keep_own_part, ("reduce_scatter_tensor", "reduce_scatter_single")),
        (_receive_what_was_sent, ("all_to_all_single",)),
    ):
        for name in names:
            setattr(dist, name, _as_collective(function))
    torch.nn.parallel.DistributedDataParallel = _LoneReplica  # type: ignore[misc]


def _as_collective(function: Callable[[torch.Tensor, torch.Tensor], None]) -> Callable[..., Any]:
    @torch.no_grad()
    def collective(*arguments: Any, async_op: bool = False, **named: Any) -> Any:
        function(*[it for it in (*arguments, *(named.get(key) for key in _TENSOR_KEYS)) if torch.is_tensor(it)])
        return SimpleNamespace(wait=lambda: True, is_completed=lambda: True) if async_op else None

    return collective


class LocalAllGather:
    """Every other rank's shard is rank 0's with random signs.

    Unfilled buffers are mostly zeros, which multiply faster, and plain copies would give all experts one router row.
    Flipped signs keep each weight's scale.
    """

    def __init__(self, ranks: int, device: torch.device) -> None:
        bits = torch.randint(2, (4 * (SIGN_WORDS + ranks * ROW_OFFSET),), device=device, dtype=torch.int16)
        self.signs = bits.mul_(-(2**15))

    def __call__(self, gathered: torch.Tensor, own: torch.Tensor) -> None:
        if not own.numel():
            return
        shards = gathered.view(-1, own.numel())
        if own.data_ptr() != gathered.data_ptr():
            shards[0].copy_(own.reshape(-1))
        # FSDP2 gathers weights of mixed dtypes as bytes.
        if own.nbytes % 2 or not (own.is_floating_point() or own.dtype == torch.uint8):
            shards[1:] = shards[0]
            return
        word = torch.int64 if own.nbytes % 8 == gathered.data_ptr() % 8 == 0 else torch.int16
        shards, signs = shards.view(word), self.signs.view(word)
        for mine, others in zip(shards[0].split(SIGN_WORDS), shards[1:].split(SIGN_WORDS, dim=1), strict=True):
            torch.bitwise_xor(mine, signs.as_strided(others.shape, (ROW_OFFSET, 1)), out=others)


def _keep(gathered: torch.Tensor, own: torch.Tensor) -> None:
    if own.data_ptr() != gathered.data_ptr():
        gathered.view(-1, own.numel()).copy_(own.reshape(1, -1))


def _keep_own_part(part: torch.Tensor, whole: torch.Tensor) -> None:
    part.copy_(whole.view(-1)[: part.numel()].view(part.shape))


def _receive_what_was_sent(received: torch.Tensor, sent: torch.Tensor) -> None:
    received.copy_(sent.view(received.shape))


class _LoneReplica(DistributedDataParallel):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["init_sync"] = False
        super().__init__(*arguments, **options)
        self.register_comm_hook(None, noop_hook)  # the fake group would return nothing for the buckets
