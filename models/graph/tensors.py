"""Activations. Sizes are per token, so that one graph serves every layout."""

from collections import Counter
from collections.abc import Iterable
from enum import Enum, auto
from typing import Literal, NamedTuple, TypeAlias, assert_never

from ..base.arithmetic import Arithmetic, N, Value, ceil_div
from ..layout.axes import Axes
from ..layout.savings import OffloadedModule


class Share(Enum):
    """How much of a tensor one rank holds, out of its context-parallel part of a micro-batch."""

    WHOLE = auto()
    SEQUENCE = auto()  # 1 / tp under sequence parallelism
    TENSOR = auto()  # 1 / tp
    ROUTED = auto()  # an expert's input or output: ep moves rows but keeps their number, etp copies them
    EXPERT = auto()  # an expert's inner width
    RING = auto()  # as TENSOR, but only under context parallelism
    GATHERED = auto()  # as WHOLE, but only under tensor parallelism
    SPLIT = auto()  # as TENSOR, but only under tensor parallelism
    SCATTERED = auto()  # as TENSOR, but only under sequence parallelism
    REGATHERED = auto()  # what WHOLE has more than SEQUENCE
    DISPATCHED = auto()  # as ROUTED, but only under expert parallelism
    EXPERT_GROUP = auto()  # the tokens of all ep * etp ranks, where those are several

    __hash__ = object.__hash__  # Enum's own is written in Python, and these are looked up in inner loops


class ByHeads(NamedTuple):
    """A share of 1 / tp, until each rank is down to one head."""

    heads: int
    all_keys: bool = False  # of the whole sequence, and only where cp must gather them as it cannot split the heads
    may_deal_heads: bool = True  # otherwise any cp gathers all keys


# Which gradient a tensor is saved for. Only the first two remain once the weights are frozen.
Need = Literal[
    "input",  # of some op's input
    "input_and_matmul",  # that, and a later matmul reads this very tensor
    "matmul",  # only of the weights of the later matmuls that read it
    "own_weight",  # only of the weight of the op that saves it
]


class Tensor(NamedTuple):
    bytes_per_token: int
    share: Share | ByHeads
    need: Need = "input"
    input_of: OffloadedModule | None = None  # offloading this module moves it to the host


Footprint: TypeAlias = Counter[Share | ByHeads]  # bytes per token


def footprint(tensors: Iterable[Tensor]) -> Footprint:
    sums: Footprint = Counter()
    for tensor in tensors:
        sums[tensor.share] += tensor.bytes_per_token
    return sums


def cp_splits_heads(math: Arithmetic[N], kv_heads: int, tp: Value[N], cp: Value[N]) -> Value[N]:
    """Whether all-to-alls can deal a rank's KV heads out over cp. cuDNN takes only an even number of them."""
    own = ceil_div(kv_heads, tp)
    return math.all_of(math.divides(cp, own), math.divides(2, own))


class Tokens(dict[Share | ByHeads, Value[N]]):
    """Tokens' worth of each share on one rank. `load_percent` is the busiest expert rank's load against the mean."""

    def __init__(self, math: Arithmetic[N], seq_len: int, axes: Axes[N], load_percent: Value[N] = 100):
        self._math, self._axes, self._seq_len, self._load_percent = math, axes, seq_len, load_percent
        self._local = ceil_div(seq_len, axes.mesh.cp)
        self._split = ceil_div(self._local, axes.mesh.tp)

    def bytes_of(self, sizes: Footprint) -> Value[N]:
        return sum(size * self[share] for share, size in sizes.items() if size)

    def __missing__(self, share: Share | ByHeads) -> Value[N]:
        return self.setdefault(share, self._axes.micro.micro_batch_size * self._of_one_sequence(share))

    def _of_one_sequence(self, share: Share | ByHeads) -> Value[N]:
        math, mesh, local, split = self._math, self._axes.mesh, self._local, self._split
        match share:
            case ByHeads(heads, all_keys, may_deal_heads):
                tokens = ceil_div(self._seq_len if all_keys else local, math.minimum(mesh.tp, heads))
                if not all_keys:
                    return tokens
                if not may_deal_heads:
                    return math.where(mesh.cp > 1, tokens, 0)
                return math.where(math.any_of(mesh.cp == 1, cp_splits_heads(math, heads, mesh.tp, mesh.cp)), 0, tokens)
            case Share.WHOLE:
                return local
            case Share.SEQUENCE:
                return math.where(self._axes.micro.sequence_parallel == 1, split, local)
            case Share.TENSOR:
                return split
            case Share.ROUTED:
                return self._of_one_sequence(Share.EXPERT) * mesh.etp
            case Share.EXPERT:
                return ceil_div(split * self._load_percent, 100)
            case Share.RING:
                return math.where(mesh.cp > 1, split, 0)
            case Share.GATHERED:
                return math.where(mesh.tp > 1, local, 0)
            case Share.SPLIT:
                return math.where(mesh.tp > 1, split, 0)
            case Share.SCATTERED:
                return math.where(self._axes.micro.sequence_parallel == 1, split, 0)
            case Share.REGATHERED:
                return math.where(self._axes.micro.sequence_parallel == 1, local - split, 0)
            case Share.DISPATCHED:
                return math.where(mesh.ep > 1, self._of_one_sequence(Share.ROUTED), 0)
            case Share.EXPERT_GROUP:
                return math.where(mesh.ep * mesh.etp > 1, split * (mesh.ep * mesh.etp), 0)
        assert_never(share)
