"""The attention half of a layer, from its projections to its output."""

from ..architecture.model import Architecture, LatentAttention
from .common_ops import FP32, bias_gradient, enter_tp, leave_tp, linear, norm
from .model_code import model_code
from .ops import CoreAttention, Elementwise, Module, Op, Share, Style, Tensor


def attention_ops(model: Architecture, style: Style, seq_len: int, window: int | None) -> list[Op]:
    attention = model.attention
    # FlashAttention has windows. PyTorch's own attention has none, so model code hands it a dense mask.
    through_sdpa = style.runs_model_code and style.attention_kernel == "vendor"
    masked = through_sdpa and window is not None and window <= seq_len
    # PyTorch's fused attention has no sinks, so model code that has them falls back to stored scores.
    fused = style.fused_attention and not (attention.sinks and not style.fused_elementwise and style.runs_model_code)
    if attention.latent:
        projections = _latent_projections(model, style, attention.latent, fused)
    else:
        # Where layers attend in chunks, those that see the whole sequence have neither positions nor a QK norm.
        positioned = window is not None or not (attention.chunked and any(layer.window for layer in model.layers))
        projections = _projections(model, style, positioned, repeats_kv=masked or not fused, fused=fused)
    core = _fused_core(model, style, seq_len, window, masked) if fused else _unfused_core(model, style, seq_len)
    output_width = attention.num_heads * attention.value_dim
    output = linear(style, output_width, model.hidden_size, "row")
    biases = [bias_gradient(style, model.hidden_size, Share.SEQUENCE)] if attention.output_bias else []
    return [enter_tp(model, style), *projections, *core, *output, leave_tp(model, style), *biases]


def _projections(model: Architecture, style: Style, positioned: bool, repeats_kv: bool, fused: bool) -> list[Op]:
    attention, size = model.attention, style.element_bytes
    query, kv = attention.num_heads * attention.head_dim, attention.num_kv_heads * attention.head_dim
    one_gemm = style.fused_projections or attention.fused_qkv
    widths = [query + 2 * kv] if one_gemm else [query, kv, kv]
    ops = [op for width in widths for op in linear(style, model.hidden_size, width, "column")]
    # Three input gradients are summed, or three output gradients are joined.
    joined = 2 * size * (query + 2 * kv) if one_gemm else 6 * size * model.hidden_size
    ops.append(Op("projection", Elementwise(0, joined, Share.TENSOR if one_gemm else Share.WHOLE), (0, 2)))
    if one_gemm and model_code(model, style).slices_projections and not style.fused_elementwise:
        # The three are cut out as slices, so each gradient is written into zeros of the full width, and added.
        ops.append(Op("projection", Elementwise(0, 9 * size * (query + 2 * kv), Share.TENSOR), (0, 6)))
    if attention.qkv_bias:
        ops.append(bias_gradient(style, query + 2 * kv, Share.TENSOR))
    if attention.qk_norm != "none" and positioned:
        weighted = attention.qk_norm != "unweighted"
        for width, share in ((query, Share.TENSOR), (kv, Share.KV)):
            ops += norm(model, style, width, share, feeds_matmul=False, weighted=weighted, module="projection")
    if attention.rotary and positioned:
        ops.append(_rotary(style, query + kv, "projection"))
    saved = [Tensor(size * query, Share.TENSOR)]
    if repeats_kv and kv < query:
        ops.append(Op("projection", Elementwise(2 * size * query, 2 * size * query, Share.TENSOR), (2, 2)))
        saved.append(Tensor(2 * size * query, Share.TENSOR))
    else:
        saved.append(Tensor(2 * size * kv, Share.KV))
        if fused and attention.fused_qkv and attention.rotary and not style.fused_elementwise:
            saved.append(Tensor(size * (query + kv), Share.TENSOR))  # the values are a view that pins all three
    return [*ops, Op("projection", Elementwise(0, 0, Share.TENSOR), (0, 0), tuple(saved))]


def _latent_projections(model: Architecture, style: Style, latent: LatentAttention, fused: bool) -> list[Op]:
    attention, size, hidden = model.attention, style.element_bytes, model.hidden_size
    heads = attention.num_heads
    query = heads * attention.head_dim
    kv_up = heads * (attention.head_dim - latent.rope_dim + latent.value_dim)
    ops = []
    if latent.query_rank:
        ops += linear(style, hidden, latent.query_rank, "none")
        ops += norm(model, style, latent.query_rank, Share.SEQUENCE, module="projection")
    ops += linear(style, latent.query_rank or hidden, query, "column", module="latent_up")
    ops += linear(style, hidden, latent.kv_rank + latent.rope_dim, "none")
    ops += norm(model, style, latent.kv_rank, Share.SEQUENCE, module="projection")
    ops += linear(style, latent.kv_rank, kv_up, "column", module="latent_up")
    ops.append(_rotary(style, (heads + 1) * latent.rope_dim, "latent_up"))
    # Queries and keys are each joined from two parts. Eager values are a view that pins the whole up-projection.
    values = kv_up if fused and not style.fused_elementwise else heads * latent.value_dim
    passes = 2 if style.fused_elementwise else 5
    join = Elementwise(2 * size * (query + kv_up), passes * size * (query + kv_up), Share.TENSOR)
    return [*ops, Op("latent_up", join, (4, 8), (Tensor(size * (2 * query + values), Share.TENSOR),))]


def _rotary(style: Style, width: int, module: Module) -> Op:
    size = style.element_bytes
    if style.fused_elementwise:
        return Op(module, Elementwise(2 * size * width, 2 * size * width, Share.TENSOR), (2, 2))
    return Op(module, Elementwise(10 * size * width, 15 * size * width, Share.TENSOR), (10, 18))


def _output(model: Architecture, style: Style, fused: bool) -> Op:
    """Fused attention needs its own output in backward; the projection needs it too, in its own precision."""
    width = model.attention.num_heads * model.attention.value_dim
    saved = [Tensor(style.matmul_input_bytes * width, Share.TENSOR)]
    # The vendor's kernel lays its output out as the queries are. With heads first, it is copied for the projection.
    heads_first = model_code(model, style).joins_queries and style.attention_kernel == "vendor"
    copied = not fused or (heads_first and not style.fused_elementwise)
    if fused:
        saved.append(Tensor(style.element_bytes * width, Share.RING))
        if copied or style.precision == "fp8":
            saved.append(Tensor(style.element_bytes * width, Share.TENSOR))
    moved = 2 * style.element_bytes * width * copied
    return Op("projection", Elementwise(moved, moved, Share.TENSOR), (int(copied), int(copied)), tuple(saved))


def _fused_core(model: Architecture, style: Style, seq_len: int, window: int | None, masked: bool) -> list[Op]:
    attention, size = model.attention, style.element_bytes
    saved = [Tensor(FP32 * attention.num_heads, Share.TENSOR)]
    if masked:
        saved.append(Tensor(size * seq_len, Share.WHOLE))
    query = attention.num_heads * attention.head_dim
    output = Tensor(size * attention.num_heads * attention.value_dim, Share.TENSOR)
    scratch: tuple[Tensor, ...] = (Tensor((3 * size + FP32) * query, Share.TENSOR),)
    if window and not style.ring_has_windows:  # all keys and values, their gradients, and a reordered copy of those
        keys = attention.num_kv_heads * (attention.head_dim + attention.value_dim)
        scratch += (Tensor(3 * size * keys, Share.ALL_KEYS),)
    core = Op(
        "core_attention", CoreAttention(None if masked else window, True, masked), (2, 4), tuple(saved), output, scratch
    )
    return [core, _output(model, style, fused=True)]


def _unfused_core(model: Architecture, style: Style, seq_len: int) -> list[Op]:
    attention, size = model.attention, style.element_bytes
    scores = attention.num_heads * seq_len
    in_fp32 = not style.fused_elementwise and model_code(model, style).fp32_softmax and size < FP32
    if style.fused_elementwise:
        forward, backward, launches = 2 * size, 3 * size, (1, 1)
    else:  # scale, mask, and a softmax that may run in fp32 and be cast back
        forward, backward, launches = 6 * size + 16 * in_fp32, 5 * size + 18 * in_fp32, (5, 4)
        if attention.sinks:  # one more column joins the scores, and rows of odd length are not vectorised
            forward, backward = forward + 18 * size, backward + 16 * size
    softmax_bytes = FP32 if in_fp32 else size
    # What multiplies the values is the softmax's own output, unless a cast or dropout makes another tensor of it.
    later_bytes = size + 1 if attention.dropout else size * in_fp32
    saved_bytes = softmax_bytes + later_bytes + size * attention.softcap
    # PyTorch's softmax backward holds its incoming gradient, that times the output, and its result.
    scratch = size if style.fused_elementwise else max(3 * softmax_bytes - later_bytes, 2 * size)
    if attention.softcap:
        forward, backward = forward + 2 * size, backward + 3 * size
    if attention.dropout:
        forward, backward = forward + 2 * size + 1, backward + 2 * size + 1
    softmax = Op(
        "core_attention",
        Elementwise(forward * scores, backward * scores, Share.TENSOR),
        launches,
        (Tensor(saved_bytes * scores, Share.TENSOR),),
        scratch=(Tensor(scratch * scores, Share.TENSOR),),
    )
    return [Op("core_attention", CoreAttention(None, False), (3, 6)), softmax, _output(model, style, fused=False)]
