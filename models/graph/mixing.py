"""The work of the mixers that are not dense attention. Each is the whole layer's, before tp and cp divide it."""

from typing import NamedTuple

from ..hardware.kernels import ScanRule, visible_keys

# For each element of a head's state, as Megatron counts the recurrence. Chunked kernels spend more, to use matmuls.
_FLOPS_PER_STATE_ELEMENT: dict[ScanRule, int] = {"gated_delta": 8, "kimi_delta": 8, "mamba2": 7}


class Scan(NamedTuple):
    """A recurrence in which each head carries a state of `key_dim` x `value_dim` along the sequence.

    In Mamba-2's terms, B and C are the keys and queries, its groups are `key_heads`, and its state size is `key_dim`.
    """

    rule: ScanRule
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    chunk: int = 64  # tokens between the states that the kernel writes out

    def forward_flops_per_token(self, seq_len: int) -> float:
        return _FLOPS_PER_STATE_ELEMENT[self.rule] * self.heads * self.key_dim * self.value_dim


class ShortConvolution(NamedTuple):
    """A causal, depthwise convolution and the SiLU after it. tp divides the channels."""

    channels: int
    taps: int
    fused: bool = True  # otherwise PyTorch's conv1d, with its transposes, and then the SiLU

    def forward_flops_per_token(self, seq_len: int) -> float:
        return 2 * self.channels * self.taps


class SparseAttention(NamedTuple):
    """Each query attends to `top_k` of the earlier entries, and to the last `window` tokens besides.

    An entry stands for `compression` tokens. With absorbed latent attention, the widths are the latent's.
    """

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    top_k: int | None  # None: every entry
    compression: int = 1
    window: int = 0

    def keys(self, seq_len: int) -> float:
        """That the mean query attends to."""
        nearby = visible_keys(seq_len, self.window) if self.window else 0.0
        return nearby + visible_entries(seq_len, self.compression, self.top_k)

    def forward_flops_per_token(self, seq_len: int) -> float:
        return 2 * self.heads * (self.head_dim + self.value_dim) * self.keys(seq_len)


class Indexer(NamedTuple):
    """Scores every earlier entry with one shared key head, and picks the `top_k`. Every tp rank repeats it."""

    heads: int
    head_dim: int
    top_k: int
    compression: int = 1
    trained: bool = True  # by a loss of its own, on the picked entries
    fused: bool = True  # otherwise each head's scores of all entries are written out, in fp32

    def forward_flops_per_token(self, seq_len: int) -> float:
        return 2 * self.heads * self.head_dim * visible_entries(seq_len, self.compression)


Mixing = Scan | ShortConvolution | SparseAttention | Indexer


def visible_entries(seq_len: int, compression: int, top_k: int | None = None) -> float:
    """Compressed entries that the mean query sees under a causal mask, where it takes at most `top_k`."""
    return visible_keys(seq_len, top_k and top_k * compression) / compression
