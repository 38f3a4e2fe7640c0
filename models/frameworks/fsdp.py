"""PyTorch's FSDP2, which torchtitan and transformers share."""

from .base import Framework
from .habits import FSDP_HABITS
from .stack import Stack
from .state import Holding, State, adam_scratch_bytes, frozen_bytes, gradient_bytes, moment_bytes, with_muon

FUSED_ADAM_YEAR = 2025


class Fsdp(Framework):
    zero_stages: tuple[int, ...] = (0, 2, 3)
    default_zero = 3
    habits = FSDP_HABITS

    def state(self, stack: Stack, zero: int, pipelined: bool) -> State:
        """The fp32 shards are the master weights. Stage 2 is `reshard_after_forward=False`; 0 replicates.

        A reduced gradient has its parameter's dtype, whatever it was reduced in.
        """
        size, sharded = stack.style.element_bytes, zero >= 1
        stored = 4 if stack.optimizer.master_weights else size
        reduced = gradient_bytes(stack, stored)
        stays_gathered = zero in (1, 2) or (sharded and pipelined)

        other, matrices = (
            Holding(min(each, size) * stays_gathered, each) if sharded else Holding(each)
            for each in frozen_bytes(stack)
        )
        copy = size if stays_gathered or (not sharded and stored > size and not stack.lora) else 0
        own = Holding(stored).sharded_if(sharded)
        state = State(
            Holding(copy) if stack.optimizer.master_weights else Holding(copy + own.whole, own.sharded),
            Holding(stored),
            own if stack.optimizer.master_weights else Holding(),
            Holding(2 * moment_bytes(stack)).sharded_if(sharded),
            reduce_bytes=reduced,
            frozen_other=other,
            frozen_matrices=matrices,
            stepping=Holding(adam_scratch_bytes(stack, FUSED_ADAM_YEAR)).sharded_if(sharded),
            master_is_weights=True,
            offloads_gradients=True,
        )
        if zero >= 2 and pipelined:
            # Gradients are summed whole until a flush, and their shards last from one flush to the next.
            state = state._replace(gradients=Holding(reduced, stored))
        elif zero >= 2:
            state = state._replace(
                gradients=Holding(0, stored),
                gathers_per_micro_batch=zero - 1,
                reduces_per_micro_batch=True,
                lazy_gradients=True,
                copies_parameters=True,
            )
        elif stack.lora:
            state = state._replace(lazy_gradients=True)
        return with_muon(state, stack)
