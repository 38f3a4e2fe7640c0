"""What DeepSpeed's ZeRO stages store, with the defaults of its release 0.20."""

from ..hardware.gpu import Gpu
from ..jobs.job import Job
from .base import Framework
from .batching import ZERO_COALESCES_YEAR
from .habits import ZERO_HABITS
from .stack import Stack
from .state import Buckets, Holding, State, adam_scratch_bytes, frozen_bytes, gradient_bytes, moment_bytes, with_muon

BUCKET_ELEMENTS = 500_000_000  # reduce_bucket_size
SUB_GROUP_ELEMENTS = 1_000_000_000  # sub_group_size
LIVE_ELEMENTS = 1_000_000_000  # stage3_max_live_parameters and stage3_max_reuse_distance
PREFETCH_ELEMENTS = 50_000_000  # stage3_prefetch_bucket_size
FUSED_ADAM_YEAR = 2026  # before, the Trainer handed it an AdamW that was not fused


class Zero(Framework):
    habits = ZERO_HABITS

    def preset(self, job: Job, gpu: Gpu) -> Stack:
        """Until it coalesced its calls, it waited for the device before each gather."""
        stack, software = super().preset(job, gpu), job.software
        early = software.dp_overlap is None and software.year < ZERO_COALESCES_YEAR
        return stack._replace(dp_overlap=False) if early else stack

    def state(self, stack: Stack, zero: int, pipelined: bool) -> State:
        """The optimizer has a flat copy of its shard even when that is not to be fp32."""
        size = stack.style.element_bytes
        gradient, master = gradient_bytes(stack, size), 4 if stack.optimizer.master_weights else size
        master = 0 if master == size and zero == 0 else master
        # The step flattens a shard's gradients, casts that copy, and frees it before the optimizer runs.
        flat, cast = gradient * (zero >= 1), master * (master != gradient)
        stepping = max(flat + cast, (cast or flat) + adam_scratch_bytes(stack, FUSED_ADAM_YEAR))
        other, matrices = (Holding(each).sharded_if(zero >= 3) for each in frozen_bytes(stack))
        state = State(
            Holding(size).sharded_if(zero >= 3),
            Holding(gradient).sharded_if(zero >= 2),
            Holding(master).sharded_if(zero >= 1),
            Holding(2 * moment_bytes(stack)).sharded_if(zero >= 1),
            reduce_bytes=gradient,
            frozen_other=other,
            frozen_matrices=matrices,
            stepping=Holding(stepping).sharded_if(zero >= 1),
            gathers_per_micro_batch=2 if zero >= 3 else 0,
            reduces_per_micro_batch=zero >= 2,
            buckets=_buckets(stack, zero),
            offloads_gradients=True,
            # Gradients in the master's dtype. Stages 1 and 2 also send the new weights back through a buffer.
            host_staging_bytes=master + size * (zero < 3),
        )
        return with_muon(state, stack)


def _buckets(stack: Stack, zero: int) -> Buckets:
    if zero >= 3:
        return Buckets(BUCKET_ELEMENTS, 1, True, True, SUB_GROUP_ELEMENTS, LIVE_ELEMENTS, PREFETCH_ELEMENTS)
    count = (1 + stack.dp_overlap) * (zero >= 1)  # with overlap one is filled while the other is reduced
    return Buckets(BUCKET_ELEMENTS, count, zero == 2 or count == 2, False, None)
