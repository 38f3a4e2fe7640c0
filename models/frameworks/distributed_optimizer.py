"""What Megatron's distributed optimizer and its FSDP store."""

from .base import Framework
from .habits import DISTRIBUTED_OPTIMIZER_HABITS
from .stack import Stack
from .state import Holding, Keeping, State, frozen_bytes, gradient_bytes, moment_bytes, with_muon

_PER_TENSOR_RECIPES = ("tensorwise", "delayed")


def _adam_holds_master(stack: Stack) -> bool:
    """Whether the precision-aware optimizer keeps the master weights itself, and reads gradients as they are.

    It does so under no fp8 recipe but `delayed`. Runs with Transformer Engine's loss are Megatron-Bridge's, whose
    measured memory is that of another recipe being set even in bf16.
    """
    style, optimizer = stack.style, stack.optimizer
    if optimizer.name != "adam" or stack.offload.optimizer:
        return optimizer.name == "adam"
    allowed = style.fp8_recipe == "delayed" if style.precision == "fp8" else style.loss != "fused"
    return optimizer.state_dtype != "fp32" and allowed


def gathers_quantized(stack: Stack, zero: int) -> bool:
    """Whether matrices are kept only in fp8 or fp4. An offloaded Adam and Muon take only some recipes."""
    if not (stack.style.quantized and zero >= 1 and stack.optimizer.master_weights):
        return False
    recipe = stack.style.fp8_recipe if stack.style.precision == "fp8" else None
    if stack.offload.optimizer:
        return recipe == "delayed"
    return stack.optimizer.name != "muon" or recipe in ("mxfp8", "blockwise")


class DistributedOptimizer(Framework):
    habits = DISTRIBUTED_OPTIMIZER_HABITS

    def state(self, stack: Stack, zero: int, pipelined: bool) -> State:
        """Stages 2 and 3 stand for Megatron's FSDP modes, as an approximation."""
        precision, size, sharded = stack.style.precision, stack.style.element_bytes, zero >= 1
        gradient = gradient_bytes(stack, 2 if precision == "fp16" else 4)
        gradients, stepping = Holding(gradient), 0
        if gradient < 4 and stack.optimizer.master_weights and not _adam_holds_master(stack):
            # The optimizer takes an fp32 copy. Megatron's own figures for fp16 count that as lasting.
            if precision == "fp16":
                gradients = Holding(gradient, 4) if sharded else Holding(gradient + 4)
            else:
                stepping = 4
        if stack.optimizer.state_dtype == "int8":  # both moments are widened to fp32 for the step
            stepping += 8
        other, matrices = (Holding(each).sharded_if(zero >= 3) for each in frozen_bytes(stack))
        state = State(
            Holding(size).sharded_if(zero >= 3),
            gradients.sharded_if(zero >= 2),
            Holding(_master_bytes(stack)).sharded_if(sharded),
            Holding(2 * moment_bytes(stack, blockwise=False)).sharded_if(sharded),
            reduce_bytes=gradient,
            frozen_other=other,
            frozen_matrices=matrices,
            stepping=Holding(stepping).sharded_if(sharded),
            gathers_per_micro_batch=2 if zero >= 3 else 0,
            reduces_per_micro_batch=zero >= 2,
            owns_whole_matrices=stack.optimizer.name == "muon" and zero in (1, 2),
            host_staging_bytes=4,  # fp32 gradients
        )
        if stack.style.quantized and not stack.lora:
            state = state._replace(matrices=_quantized(state.keeping("other"), stack, zero))
        if state.owns_whole_matrices:  # their owners send them through one buffer
            own = state.keeping("matrices")
            state = state._replace(matrices=own._replace(stepping=own.stepping._replace(whole=size)))
        return with_muon(state, stack)


def _master_bytes(stack: Stack) -> int:
    """fp32 weights are their own master copy. Beside a bf16 weight, only the 16 bits that it lacks need be kept."""
    precision = stack.style.precision
    if precision == "fp32" or not stack.optimizer.master_weights:
        return 0
    return 2 if precision == "bf16" and _adam_holds_master(stack) and not stack.offload.optimizer else 4


def _quantized(plain: Keeping, stack: Stack, zero: int) -> Keeping:
    """Forward and backward read a matrix each their own way round. Scales by blocks differ between the two."""
    style = stack.style
    if zero >= 3:  # a layer is quantized as it is gathered
        return plain
    # A weight's blocks are 128 by 128, so unlike an activation's their scales weigh next to nothing.
    each = 1 if (style.precision, style.fp8_recipe) == ("fp8", "blockwise") else style.matmul_input_bytes
    unquantized = 0 if gathers_quantized(stack, zero) else style.element_bytes
    if style.precision == "fp8" and style.fp8_recipe in _PER_TENSOR_RECIPES:
        return plain._replace(weights=Holding(unquantized + each), transposes=Holding(each))
    return plain._replace(weights=Holding(unquantized + 2 * each))
