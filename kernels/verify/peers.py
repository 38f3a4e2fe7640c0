"""Stand-ins for the absent ranks. The fake process group moves no data, so these fill what it would leave empty."""

from collections.abc import Sequence
from typing import Any

from ..extra import torch

SIGN_WORDS = 2**20  # of 8 bytes: small enough to stay in cache
ROW_OFFSET = 37  # words between the signs of one rank and the next


class _LocalCollective:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class LocalAllGather(_LocalCollective):
    """Every other rank's shard is rank 0's with random signs.

    Unfilled buffers are mostly zeros, which multiply faster, and plain copies would give all experts one router row.
    Flipped signs keep each weight's scale, so norms stay near 1 and embeddings as large as they were drawn.
    """

    def __init__(self, ranks: int, device: torch.device) -> None:
        bits = torch.randint(2, (4 * (SIGN_WORDS + ranks * ROW_OFFSET),), device=device, dtype=torch.int16)
        self.signs = bits.mul_(-(2**15))

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, async_op: bool = False
    ) -> None:
        word = torch.int64 if input_tensor.nbytes % 8 == 0 else torch.int16
        shards, signs = output_tensor.view(word).view(group.size(), -1), self.signs.view(word)
        # FSDP has already copied rank 0's shard into its place.
        for own, others in zip(shards[0].split(SIGN_WORDS), shards[1:].split(SIGN_WORDS, dim=1), strict=True):
            torch.bitwise_xor(own, signs.as_strided(others.shape, (ROW_OFFSET, 1)), out=others)


class LocalReduceScatter(_LocalCollective):
    """Rank 0 keeps its part of its own gradients."""

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        output_tensor.copy_(input_tensor[: output_tensor.numel()])
