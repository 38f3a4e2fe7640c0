"""What DeepSpeed's ZeRO stages store."""

from .base import Framework
from .stack import Stack
from .state import Holding, State

BUCKET_ELEMENTS = 500_000_000  # its default reduce_bucket_size


class Zero(Framework):
    def state(self, stack: Stack, zero: int, pipelined: bool) -> State:
        size = stack.style.element_bytes
        return State(
            Holding(size).sharded_if(zero >= 3),
            Holding(size).sharded_if(zero >= 2),
            Holding(0 if stack.style.precision == "fp32" and zero == 0 else 4).sharded_if(zero >= 1),
            Holding(stack.optimizer.state_bytes).sharded_if(zero >= 1),
            reduce_bytes=size,
            gathers_per_micro_batch=2 if zero >= 3 else 0,
            reduces_per_micro_batch=zero >= 2,
            bucket_bytes=size * BUCKET_ELEMENTS if zero >= 1 else 0,
        )
