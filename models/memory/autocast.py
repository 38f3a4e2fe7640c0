"""What autocast saves beyond a model that computes in 16 bits throughout. Its residual stream is fp32."""

from ..architecture.blocks import Block
from ..frameworks.stack import Stack
from ..graph.style import Style
from ..layers.common import FP32
from ..layers.model_code import model_code


def has_fp32_stream(stack: Stack) -> bool:
    """The stream has the embedding's dtype."""
    return stack.lora.base_dtype == "fp32" if stack.lora else stack.optimizer.master_weights


def autocast_bytes_per_token(block: Block, style: Style, keeps_only_input: bool) -> int:
    model = block.model
    widening = (FP32 - style.element_bytes) * model.hidden_size
    if keeps_only_input:
        return widening
    # A norm of the stream saves one more tensor in fp32, unless it did so already.
    norm = 0 if model.norm == "rms_fp32_scale" and not style.fused_norm else widening
    if not block.is_layer:
        return norm * (block.role == "head")
    norms = 0 if model.norm_placement == "post" else 1 if model.parallel_residual else len(block.parts)
    # In eager code, matmuls that read the same tensor each save a cast of their own.
    casts = sum(part.input_readers(model_code(model.family, style)) - 1 for part in block.parts)
    return norms * norm + casts * style.element_bytes * model.hidden_size * (not style.fused_elementwise)
