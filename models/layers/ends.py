"""The model's ends: the embedding, the head with its loss, and the input of multi-token prediction."""

from dataclasses import dataclass

from ..graph.ops import NO_LAUNCHES, Elementwise, Launches, Linear, Op, TensorExchange
from ..graph.tensors import ByHeads, Share, Tensor
from ..graph.weights import Weight, WeightSplit
from .common import FP32, Split, enter_tp, leave_tp, linear, matmul_input, stream_norm
from .part import Build, Part

LOSS_CHUNKS = 8


@dataclass(frozen=True)
class Embedding(Part):
    vocab_size: int
    learned_positions: int
    dropout: bool

    def ops(self, build: Build) -> list[Op]:
        hidden, row = build.hidden_size, build.style.element_bytes * build.hidden_size
        weights = [Weight("embed_tokens", (self.vocab_size, hidden), WeightSplit.VOCABULARY)]
        weights += [Weight("positions", (self.learned_positions, hidden))] * bool(self.learned_positions)
        mask = (Tensor(hidden, Share.SEQUENCE),) * self.dropout
        lookup = Op(
            "residual", Elementwise(2 * row, 3 * row, Share.WHOLE), Launches(4, 8), mask, weights=tuple(weights)
        )
        return [lookup, leave_tp(build)]


@dataclass(frozen=True)
class PredictionInput(Part):
    """Multi-token prediction joins the stream with the next token's embedding, before a layer of its own."""

    def ops(self, build: Build) -> list[Op]:
        split: Split = "column" if build.style.splits_mtp_projection else "none"
        return stream_norm(build) * 2 + linear(build, 2 * build.hidden_size, {"eh_proj": build.hidden_size}, split)


@dataclass(frozen=True)
class Head(Part):
    """The last norm, the logits and the loss. It lists its matrix even when that is tied to the embedding."""

    vocab_size: int
    softcap: bool

    def ops(self, build: Build) -> list[Op]:
        build = build._replace(style=build.style._replace(precision=build.style.unquantized))  # it stays out of fp8
        hidden = build.hidden_size
        gathered = Tensor(2 * build.style.element_bytes * hidden, Share.WHOLE)  # the whole input, and its gradient
        gemm = Linear(hidden, self.vocab_size, "column", build.style.precision, to_vocabulary=True)
        gemm = gemm._replace(chunks=self._chunks(build))
        weight = Weight("lm_head", (self.vocab_size, hidden), WeightSplit.VOCABULARY, matmul=True)
        logits = Op("projection", gemm, Launches(1, 2), scratch=(gathered,), weights=(weight,))
        logits = logits._replace(input=matmul_input(build, hidden, Share.SEQUENCE))
        return [*stream_norm(build), enter_tp(build), logits, *self._loss(build, gathered)]

    def _chunks(self, build: Build) -> int:
        by_loss = {"chunked": LOSS_CHUNKS, "fused_linear": -(-self.vocab_size // build.hidden_size)}
        return by_loss.get(build.style.loss, 1)

    def _loss(self, build: Build, gathered: Tensor) -> list[Op]:
        loss, size, vocab = build.style.loss, build.style.element_bytes, self.vocab_size
        logits = Tensor(size * vocab, Share.TENSOR)
        work = Elementwise(3 * size * vocab, 2 * size * vocab, Share.TENSOR, "cross_entropy")
        if loss == "fused":
            return [Op("loss", work, Launches(4, 2), (logits,), scratch=(gathered,))]
        if loss in ("chunked", "fused_linear"):  # one chunk's logits and their gradient are alive at a time
            chunks, logit_bytes = self._chunks(build), 2 * size
            if loss == "chunked" and not build.style.fused_elementwise:  # PyTorch's own loss, on each chunk
                work, logit_bytes = _plain_loss_work(size, vocab, Share.TENSOR), size + 3 * FP32
            chunk = Tensor(logit_bytes * vocab // chunks, Share.TENSOR)
            return [Op("loss", work, Launches(5 * chunks, 4 * chunks), (gathered,), scratch=(chunk,))]
        capping = Elementwise(6 * size * vocab, 7 * size * vocab, Share.TENSOR)
        ops = [Op("loss", capping, Launches(3, 3), (logits,))] * self.softcap
        softmax = Tensor(FP32 * vocab, Share.TENSOR)
        if loss == "compiled":  # while the softmax is made, the logits and their fp32 copy are alive beside it
            work = Elementwise((size + 6 * FP32) * vocab, (size + 3 * FP32) * vocab, Share.TENSOR)
            return [*ops, Op("loss", work, Launches(10, 6), (softmax,), scratch=(logits, *[softmax] * (size < FP32)))]
        if loss == "vocabulary_parallel":
            work = Elementwise((size + 9 * FP32) * vocab, (size + 3 * FP32) * vocab, Share.TENSOR)
            return [*ops, Op("loss", work, Launches(16, 6), (softmax,), scratch=(logits,))]
        if loss == "gathered":  # the gathered parts, and their concatenation, outlive the loss
            parts = Tensor(2 * size * vocab, Share.GATHERED)
            ops.append(Op("loss", TensorExchange("gather", size * vocab), NO_LAUNCHES, (parts,)))
        upcast = Tensor(FP32 * vocab, Share.WHOLE if loss == "gathered" else Share.TENSOR)
        work = _plain_loss_work(size, vocab, upcast.share)
        scratch: tuple[Tensor, ...] = (upcast, upcast)
        if build.style.parallel_loss_in_steps:  # backward holds a one-hot tensor, the softmax and their sum
            ops.append(Op("loss", Elementwise(6 * FP32 * vocab, 4 * FP32 * vocab, Share.SPLIT), NO_LAUNCHES))
            scratch += (Tensor(FP32 * vocab, Share.SPLIT),)
        return [*ops, Op("loss", work, Launches(6, 5), (upcast,), scratch=scratch)]


def _plain_loss_work(element_bytes: int, vocab: int, share: Share | ByHeads) -> Elementwise:
    return Elementwise((element_bytes + 4 * FP32) * vocab, (element_bytes + 5 * FP32) * vocab, share)
