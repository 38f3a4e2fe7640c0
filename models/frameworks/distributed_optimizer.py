"""What Megatron's distributed optimizer and its FSDP store."""

from .base import Framework
from .stack import Stack
from .state import Holding, State


class DistributedOptimizer(Framework):
    def state(self, stack: Stack, zero: int, pipelined: bool) -> State:
        """Stages 2 and 3 stand for Megatron's FSDP modes, as an approximation."""
        precision = stack.style.precision
        # fp32 weights are their own master copy. fp16 gradients get an fp32 copy beside the optimizer's state.
        master = Holding(0 if precision == "fp32" else 4).sharded_if(zero >= 1)
        gradients = Holding(4)
        if precision == "fp16":
            gradients = Holding(2, 4) if zero >= 1 else Holding(6)
        # fp8 keeps a copy in each orientation. The distributed optimizer gathers those, and needs no 16-bit weights.
        fp8_copies = 2 if precision == "fp8" and zero == 0 else 0
        return State(
            Holding(stack.style.element_bytes + fp8_copies).sharded_if(zero >= 3),
            gradients.sharded_if(zero >= 2),
            master,
            Holding(stack.optimizer.state_bytes).sharded_if(zero >= 1),
            reduce_bytes=2 if precision == "fp16" else 4,
            gathers_per_micro_batch=2 if zero >= 3 else 0,
            reduces_per_micro_batch=zero >= 2,
        )
