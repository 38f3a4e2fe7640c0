"""What autocast saves beyond a model that computes in 16 bits throughout. Its residual stream is fp32."""

from ..architecture.blocks import HEAD, Block
from ..architecture.model import Architecture
from ..graph.common_ops import FP32
from ..graph.model_code import model_code
from ..graph.ops import Style


def autocast_bytes_per_token(model: Architecture, style: Style, block: Block, keeps_only_input: bool) -> int:
    widening = (FP32 - style.element_bytes) * model.hidden_size
    if block.is_layer and keeps_only_input:
        return widening
    # A norm of the stream saves one more tensor in fp32, unless it did so already.
    norm = 0 if model.norm == "rms_fp32_scale" and not style.fused_norm else widening
    if not block.is_layer:
        return norm * (block == HEAD)
    norms = 0 if model.norm_placement == "post" else 1 if model.parallel_residual else 2
    # In eager code, matmuls that read the same tensor each save a cast of their own.
    attention_readers = 2 if model.attention.latent else 1 if model.attention.fused_qkv else 3
    mlp_readers = 2 if model.gated_mlp and not model_code(model, style).slices_projections else 1
    casts = 0 if style.fused_elementwise else attention_readers + mlp_readers - 2
    return norms * norm + casts * style.element_bytes * model.hidden_size
