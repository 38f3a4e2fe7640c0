"""A block's graph: its ops in forward order."""

from ..architecture.blocks import Block
from ..architecture.model import Architecture
from .attention_ops import attention_ops
from .common_ops import FP32, enter_tp, leave_tp, linear, norm, residual_add
from .mlp_ops import dense_mlp_ops, moe_ops
from .ops import BlockGraph, Elementwise, Exchange, Linear, Op, Share, Style, Tensor

LOSS_CHUNKS = 8


def block_graph(model: Architecture, style: Style, seq_len: int, block: Block) -> BlockGraph:
    if block.role == "embedding":
        ops = _embedding(model, style)
    elif block.role == "head":
        ops = _head(model, style)
    else:
        ops = _layer(model, style, seq_len, block)
    if block.role == "mtp":
        stream = norm(model, style, model.hidden_size, Share.SEQUENCE)
        ops = [*stream, *stream, *linear(style, 2 * model.hidden_size, model.hidden_size, "column"), *ops]
    return BlockGraph(block, tuple(ops), Tensor(style.element_bytes * model.hidden_size, Share.SEQUENCE))


def _layer(model: Architecture, style: Style, seq_len: int, block: Block) -> list[Op]:
    hidden = model.hidden_size
    attention = attention_ops(model, style, seq_len, block.window)
    mlp = moe_ops(model, style, model.experts) if block.moe and model.experts else None
    ops = []
    for half in (attention, mlp or dense_mlp_ops(model, style, model.mlp_size)):
        if model.norm_placement == "post":
            stream = Tensor(style.matmul_input_bytes * hidden, Share.SEQUENCE)
            ops.append(Op("residual", Elementwise(0, 0, Share.SEQUENCE), (0, 0), (stream,)))
        else:
            before = norm(model, style, hidden, Share.SEQUENCE)
            # With a parallel residual both norms read one tensor, which is saved once.
            ops += before[-1:] if model.parallel_residual and half is not attention else before
        ops += half
        if model.norm_placement != "pre":
            ops += norm(model, style, hidden, Share.SEQUENCE, feeds_matmul=False)
        ops.append(residual_add(model, style))
    return ops


def _embedding(model: Architecture, style: Style) -> list[Op]:
    row = style.element_bytes * model.hidden_size
    mask = (Tensor(model.hidden_size, Share.SEQUENCE),) if model.residual_dropout and model.learned_positions else ()
    return [Op("residual", Elementwise(2 * row, 3 * row, Share.WHOLE), (4, 8), mask), leave_tp(model, style)]


def _head(model: Architecture, style: Style) -> list[Op]:
    """The last norm, the logits and the loss. The head stays out of fp8."""
    style = style._replace(precision=style.unquantized)
    size, vocab = style.element_bytes, model.vocab_size
    gathered = Tensor(2 * size * model.hidden_size, Share.WHOLE)  # the head's whole input, and its gradient
    ops = [
        *norm(model, style, model.hidden_size, Share.SEQUENCE),
        enter_tp(model, style),
        Op("projection", Linear(model.hidden_size, vocab, "column", style.precision), (1, 2), scratch=(gathered,)),
    ]
    logits = Tensor(size * vocab, Share.TENSOR)
    if style.loss == "chunked":
        return _chunked_head(model, style, ops)
    if style.loss == "fused":
        work = Elementwise(3 * size * vocab, 2 * size * vocab, Share.TENSOR, "cross_entropy")
        return [*ops, Op("loss", work, (4, 2), (logits,), scratch=(gathered,))]
    if model.logit_softcap:
        ops.append(Op("loss", Elementwise(6 * size * vocab, 7 * size * vocab, Share.TENSOR), (3, 3), (logits,)))
    upcast = Tensor(FP32 * vocab, Share.TENSOR)
    if style.loss == "compiled":
        # The softmax is saved. While it is made, the logits and their fp32 copy are alive beside it.
        work = Elementwise((size + 6 * FP32) * vocab, (size + 3 * FP32) * vocab, Share.TENSOR)
        return [*ops, Op("loss", work, (10, 6), (upcast,), scratch=(logits, upcast) if size < FP32 else (logits,))]
    if style.fused_projections and not style.gathers_logits:
        # A vocabulary-parallel loss: an fp32 softmax, turned into the gradient in place.
        work = Elementwise((size + 9 * FP32) * vocab, (size + 3 * FP32) * vocab, Share.TENSOR)
        return [*ops, Op("loss", work, (16, 6), (upcast,), scratch=(logits,))]
    share = Share.WHOLE if style.gathers_logits else Share.TENSOR
    if style.gathers_logits:  # the gathered parts, and their concatenation, outlive the loss
        ops.append(Op("loss", Exchange("gather_tp", size * vocab), (0, 0), (Tensor(2 * size * vocab, Share.GATHERED),)))
    upcast = Tensor(FP32 * vocab, share)
    work = Elementwise((size + 4 * FP32) * vocab, (size + 5 * FP32) * vocab, share)
    return [*ops, Op("loss", work, (6, 5), (upcast,), scratch=(upcast, upcast))]


def _chunked_head(model: Architecture, style: Style, ops: list[Op]) -> list[Op]:
    """Each chunk's logits, loss and gradient are made and freed in turn."""
    size, vocab = style.element_bytes, model.vocab_size
    work = Elementwise(3 * size * vocab, 2 * size * vocab, Share.TENSOR, "cross_entropy")
    chunk = Tensor(2 * size * vocab // LOSS_CHUNKS, Share.TENSOR)  # its logits, and their gradient
    summed = Tensor(2 * size * model.hidden_size, Share.WHOLE)  # the whole input, and its gradient
    return [*ops, Op("loss", work, (5 * LOSS_CHUNKS, 4 * LOSS_CHUNKS), (summed,), scratch=(chunk,))]
