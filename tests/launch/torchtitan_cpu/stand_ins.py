"""What torchtitan 0.4 needs from a GPU or from torch 2.15. docs/exports/torchtitan.md lists each: keep it whole."""

import functools
import resource
from itertools import pairwise
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import fsdp, pipelining
from torch.nn.attention import flex_attention, varlen


def install():
    _newer_torch()
    _newer_pipelining()
    _cpu_as_device()
    _sums_on_gloo()
    dist.all_to_all = _uneven_all_to_all
    varlen.varlen_attn = _varlen_attention
    flex_attention.flex_attention = _flex_attention


def _without(function, *keywords):
    @functools.wraps(function)
    def call(*args, **kwargs):
        return function(*args, **{name: value for name, value in kwargs.items() if name not in keywords})

    return call


def _newer_torch():
    pipelining.analyze_pipeline_activation_liveness = pipelining.PipelineStageInfo = object  # imported, never called
    policy = fsdp.MixedPrecisionPolicy
    policy.__init__ = _without(policy.__init__, "param_dtype_override_fn")  # always None


def _newer_pipelining():
    def with_shared_loss_arguments(step):
        def call(self, *, loss_kwarg_mbs, finalize_gradients, **kwargs):
            assert finalize_gradients
            return step(self, loss_kwargs=loss_kwarg_mbs[0], **kwargs)

        return call

    schedules = pipelining.schedules
    for base in (schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti):
        base.step = with_shared_loss_arguments(base.step)
    tuning = ("max_active_stages", "unshard_lookahead", "defer_reduce_grad_wait", "max_outstanding_sends")
    for name in ("Interleaved1F1B", "ZBVZeroBubble", "DualPipeV"):
        schedule = schedules.get_schedule_class(name)
        schedule.__init__ = _without(schedule.__init__, *tuning)


def _cpu_as_device():
    def memory_stats(device):
        peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return {"active_bytes.all.peak": peak_bytes, "reserved_bytes.all.peak": peak_bytes}

    torch._utils._get_available_device_type = lambda: "cpu"
    torch.cpu.get_device_name = lambda device: "CPU"
    torch.cpu.get_device_properties = lambda device: SimpleNamespace(total_memory=2**40)
    torch.cpu.memory_stats = memory_stats
    torch.cpu.reset_peak_memory_stats = torch.cpu.empty_cache = lambda: None
    dist.barrier = _without(dist.barrier, "device_ids")


def _sums_on_gloo():
    """gloo cannot scale as it sums, which is how FSDP applies torchtitan's factor of 1."""
    set_factor = fsdp.FSDPModule.set_gradient_divide_factor

    def set_factor_and_sum(module, factor):
        set_factor(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    fsdp.FSDPModule.set_gradient_divide_factor = set_factor_and_sum


def _uneven_all_to_all(outputs, inputs, group):
    """gloo takes parts of different sizes only as one tensor."""
    received, sizes = torch.cat(outputs), [len(part) for part in outputs]
    dist.all_to_all_single(received, torch.cat(inputs), sizes, [len(part) for part in inputs], group=group)
    for output, part in zip(outputs, received.split(sizes), strict=True):
        output.copy_(part)


def _attention(query, key, value, visible, scale):
    """Heads first. Gives the output, and the scores' log-sum-exp."""
    repeats = len(query) // len(key)
    key, value = (tensor.float().repeat_interleave(repeats, 0) for tensor in (key, value))
    scores = (query.float() @ key.mT * (scale or query.shape[-1] ** -0.5)).masked_fill(~visible, -torch.inf)
    return (scores.softmax(-1) @ value).to(query.dtype), scores.logsumexp(-1)


def _varlen_attention(query, key, value, starts, *_, scale, window_size, return_aux=None, **__):
    visible = torch.block_diag(*(torch.ones(end - first, end - first) for first, end in pairwise(starts.tolist())))
    before, after = window_size
    visible = visible.tril(after).triu(-before if before >= 0 else -len(query)).bool()
    output, lse = _attention(*(tensor.transpose(0, 1) for tensor in (query, key, value)), visible, scale)
    return (output.transpose(0, 1), lse) if return_aux else output.transpose(0, 1)


def _flex_attention(query, key, value, *, block_mask, scale, **_):
    visible = flex_attention.create_mask(block_mask.mask_mod, 1, 1, query.shape[2], key.shape[2], "cpu")
    output, lse = _attention(query[0], key[0], value[0], visible[0], scale)
    return output[None], SimpleNamespace(lse=lse[None])
