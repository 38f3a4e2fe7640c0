"""What torchtitan 0.4 needs from a GPU or from torch 2.15. docs/exports/torchtitan.md lists each: keep it whole."""

import functools
import resource
from itertools import pairwise
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import fsdp, pipelining
from torch.nn.attention import flex_attention, varlen


def install():
    _newer_torch()
    _newer_pipelining()
    _cpu_as_device()
    _sums_on_gloo()
    _narrow_moments()
    dist.all_to_all = _uneven_all_to_all
    varlen.varlen_attn = _varlen_attention
    flex_attention.flex_attention = _flex_attention
    _attn_gym_kernels()


def _attn_gym_kernels():
    """attn-gym's are for GPUs. Its kernels for cp are only named, so such a model is built but cannot run."""
    from torchtitan.models.common import attn_gym
    from torchtitan.models.common.attention import linear_attention

    attn_gym.causal_conv1d, attn_gym.chunk_gdn, linear_attention.KernelOptions = _convolution, _delta_rule, dict
    attn_gym.l2norm = lambda x, **_: x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
    attn_gym.gather_attn, attn_gym.lightning_indexer, attn_gym.AuxRequest = _gathered_attention, _indexer, dict
    for name in ("recurrent_gdn", "context_parallel_gdn", "context_parallel_conv_history", "ContextParallelRouting"):
        setattr(attn_gym, name, object)


def _documents(starts, tokens):
    return [(0, tokens)] if starts is None else [span for span in pairwise(starts.tolist()) if span[0] < span[1]]


def _places(starts, tokens):
    """Each token's document, and its position there."""
    document = torch.searchsorted(starts[1:], torch.arange(tokens), right=True)
    return document, torch.arange(tokens) - starts[document]


def _indexer(query, key, weights, top_k, *, compress_ratio, cu_seqlens, cu_seqlens_k, **_):
    """The best compressed keys, counted from the document's first. -1 where there are too few."""
    document, position = _places(cu_seqlens, query.shape[1])
    scores = ((query[0].float() @ key[0].float().T).relu() * weights[0, :, :, None]).sum(1)
    local = torch.arange(key.shape[1]) - cu_seqlens_k[document, None]
    visible = (local >= 0) & (local < (position[:, None] + 1) // compress_ratio)
    best = scores.masked_fill(~visible, -torch.inf).topk(top_k).indices
    return local.masked_fill(~visible, -1).gather(1, best)[None]


def _gathered_attention(query, own, compressed, chosen, *, attention_sink, cu_seqlens, cu_seqlens_k, scale, **more):
    """Over a window of the token's own keys, the chosen compressed ones and a sink. The keys are the values."""
    document, _ = _places(cu_seqlens, query.shape[2])
    near = (document[:, None] == document).tril().triu(1 - more["sliding_window_size"])
    rows = (chosen[0] + cu_seqlens_k[document, None]).masked_fill(chosen[0] < 0, -1)
    far = (rows[:, :, None] == torch.arange(compressed.shape[2])).any(1)
    keys = torch.cat([own[0], compressed[0]], 1)
    output, lse = _attention(query[0], keys, keys, torch.cat([near, far], 1), scale)
    total = torch.logaddexp(lse, attention_sink[:, None].float())
    return (output * (lse - total).exp()[..., None]).to(query.dtype)[None], SimpleNamespace(lse=total[None])


def _convolution(x, weight, *, activation, cu_seqlens):
    parts = [F.pad(x[:, first:end].mT, (weight.shape[1] - 1, 0)) for first, end in _documents(cu_seqlens, x.shape[1])]
    return F.silu(torch.cat([F.conv1d(part, weight[:, None], groups=len(weight)) for part in parts], -1)).mT


def _delta_rule(query, key, value, gate, beta, *, cu_seqlens, scale, **_):
    """Token by token."""
    repeats, dtype, outputs = value.shape[2] // key.shape[2], value.dtype, []
    query, key = (tensor[0].float().repeat_interleave(repeats, 1)[:, :, None] for tensor in (query, key))
    value, gate, beta = value[0, :, :, None].float(), gate[0, :, :, None, None], beta[0, :, :, None, None]
    for first, end in _documents(cu_seqlens, len(query)):
        state = torch.zeros(value.shape[1], key.shape[-1], value.shape[-1])
        for token in range(first, end):
            state = state * gate[token].exp()
            state = state + key[token].mT @ (beta[token] * (value[token] - key[token] @ state))
            outputs.append(scale * query[token] @ state)
    return torch.stack(outputs)[None, :, :, 0].to(dtype), None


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
    torch.Tensor.pin_memory = lambda tensor: tensor
    dist.barrier = _without(dist.barrier, "device_ids")


def _narrow_moments():
    """Only the GPU's fused Adam takes bf16 moments beside fp32 weights."""
    step = torch._fused_adamw_

    def widened(weights, gradients, first, second, *args, **kwargs):
        wide = [[moment.to(weights[0].dtype) for moment in moments] for moments in (first, second)]
        step(weights, gradients, *wide, *args, **kwargs)
        for moment, result in zip(first + second, wide[0] + wide[1], strict=True):
            if moment is not result:
                moment.copy_(result)

    torch._fused_adamw_ = widened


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
