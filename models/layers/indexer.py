"""The indexer of sparse attention, which scores every visible key cheaply and chooses those that a query attends to."""

from ..base.values import Frozen
from ..graph import mixing
from ..graph.ops import Elementwise, Launches, Linear, Op
from ..graph.tensors import Share, Tensor
from ..graph.weights import Weight
from .common import FP32, linear
from .part import Build, HeadDim, Heads, Width

INDEX_BYTES = 4


class Indexer(Frozen):
    heads: Heads
    head_dim: HeadDim
    top_k: Width  # keys that a query attends to, at most. Of compressed attention: compressed keys
    pooling: HeadDim = 1  # of plain attention: this many neighbouring keys are scored, and chosen, as one
    borrowed: bool = False  # the layer has no indexer of its own, and takes an earlier layer's choice

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    def ops(
        self,
        build: Build,
        projections: dict[str, tuple[int, int]],
        weights: tuple[Weight, ...],
        top_k: int,
        compression: int = 1,
    ) -> list[Op]:
        """Given its matrices' inputs and outputs, and its other weights. Every tp rank holds and runs all of it.

        No gradient flows through a choice, so only a loss of its own trains it, and model code has none.
        """
        if self.borrowed:
            return []
        style = build.style
        trained, fused = not style.runs_model_code, style.fused_sparse and not style.runs_model_code
        ops = [op for name, (ins, outs) in projections.items() for op in linear(build, ins, {name: outs}, "none")]
        row, entries = style.element_bytes * (self.width + self.head_dim), build.seq_len // compression
        passes, launches = (2, 6) if style.fused_elementwise else (10, 30)  # norms, rotations and joins
        prepare = Elementwise(passes * row, passes * row * trained, Share.WHOLE)
        ops.append(Op("indexer", prepare, Launches(launches, launches * trained), weights=weights))
        # Unfused, each head's scores and their ReLU are alive together.
        each_entry = 1 if fused else 2 * self.heads + 1
        if style.runs_model_code:  # with several sequences, its matmul copies the keys for every query
            each_entry = max(each_entry, self.heads + self.head_dim)
        scores = Tensor(FP32 * entries * each_entry, Share.WHOLE)
        work = mixing.Indexer(self.heads, self.head_dim, top_k, compression, trained, fused)
        saved = (Tensor(row, Share.WHOLE),) * trained
        ops.append(Op("indexer", work, Launches(8, 8 * trained), saved, scratch=(scores,)))
        return ops if trained else [_untrained(op) for op in ops]


def _untrained(op: Op) -> Op:
    work = op.work._replace(frozen=True) if isinstance(op.work, Linear) else op.work
    return op._replace(work=work, weights=tuple(weight._replace(frozen=True) for weight in op.weights))
