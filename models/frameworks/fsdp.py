"""PyTorch's FSDP2, which torchtitan and transformers share."""

from .base import Framework
from .stack import Stack
from .state import Holding, State


class Fsdp(Framework):
    zero_stages: tuple[int, ...] = (0, 2, 3)
    default_zero = 3
    optimizer_traffic_bytes = 32  # the gradient's norm, then one fused pass over fp32 parameters, gradients and moments

    def state(self, stack: Stack, zero: int, pipelined: bool) -> State:
        """The fp32 shards are the master weights. Stage 2 is `reshard_after_forward=False`; 0 replicates."""
        compute_bytes = stack.style.element_bytes
        master, moments = Holding(4).sharded_if(zero >= 1), Holding(stack.optimizer.state_bytes).sharded_if(zero >= 1)
        if zero < 2:
            weights = Holding(0 if stack.style.precision == "fp32" and zero == 0 else compute_bytes)
            return State(weights, Holding(4), master, moments, reduce_bytes=4)
        if pipelined:  # weights stay gathered, and gradients are summed whole until the last micro-batch
            return State(Holding(compute_bytes), Holding(4, 4), master, moments, reduce_bytes=4)
        return State(
            Holding(compute_bytes if zero == 2 else 0),
            Holding(0, 4),
            master,
            moments,
            reduce_bytes=4,
            gathers_per_micro_batch=zero - 1,
            reduces_per_micro_batch=True,
            lazy_gradients=True,
            copies_parameters=True,
        )
