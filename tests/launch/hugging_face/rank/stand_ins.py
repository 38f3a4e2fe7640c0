"""All that stands in for a GPU. The pages under docs/exports list each."""

import importlib
import os
from functools import partial


def for_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    # An optional all-reduce through shared memory, which takes minutes to compile.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    _for_cpu_adam()
    _for_flex_attention()


def for_accelerate():
    from accelerate import DistributedType, PartialState

    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # so DDP gets no device_ids
    if "LOCAL_RANK" in os.environ:  # on CPUs, accelerate would ignore its FSDP settings
        PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
    _for_context_parallel()
    _for_flex_attention()


def for_inductor():
    import torch

    torch.compiler.set_stance(force_backend="aot_eager")  # traces both passes, but builds no C++


def _for_cpu_adam():
    """DeepSpeed's own takes minutes to compile."""
    import torch
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    def start(self, parameters, lr=1e-3, adamw_mode=True, fp32_optimizer_states=True):
        defaults = torch.optim.AdamW([torch.zeros(1)], lr).defaults | {"bias_correction": True}
        torch.optim.Optimizer.__init__(self, parameters, defaults)
        self.fp32_optimizer_states = fp32_optimizer_states

    DeepSpeedCPUAdam.__init__, DeepSpeedCPUAdam.__del__ = start, lambda self: None
    DeepSpeedCPUAdam.grad_scale_supported = lambda self: False
    DeepSpeedCPUAdam._init_group, DeepSpeedCPUAdam.step = torch.optim.AdamW._init_group, torch.optim.AdamW.step


def _for_flex_attention():
    """It has no backward kernel for CPUs, but its plain PyTorch form runs anywhere."""
    importlib.import_module("torch.nn.attention.flex_attention")._validate_device = lambda *_: None


def _for_context_parallel():
    """PyTorch's ring attention, with the CPU's fused kernel in the place of a GPU's."""
    import torch
    from torch.distributed.tensor.experimental._context_parallel import _attention as cp

    forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

    class Ring(torch.autograd.Function):
        @staticmethod
        def forward(ctx, group, scale, *inputs):
            out, sums = cp._templated_ring_attention(group, 2, forward, *inputs, is_causal=True, scale=scale)
            ctx.save_for_backward(*inputs, out, sums)
            ctx.group, ctx.scale = group, scale
            return out

        @staticmethod
        def backward(ctx, gradient):
            options = {"is_causal": True, "dropout_p": 0.0, "scale": ctx.scale}
            saved = ctx.saved_tensors
            return (
                None,
                None,
                *cp._templated_ring_attention_backward(ctx.group, 2, backward, gradient, "grad_out", *saved, **options),
            )

    def attention(mesh, query, key, value, attn_mask=None, is_causal=False, scale=None, **_):
        assert is_causal and attn_mask is None
        return Ring.apply(mesh.get_group(), scale, query, key, value)

    functional, plain = torch.nn.functional, torch.nn.functional.scaled_dot_product_attention
    name = "scaled_dot_product_attention"
    cp._enable_context_parallel_dispatcher_impl = lambda seq_dim, mesh: setattr(
        functional, name, partial(attention, mesh)
    )
    cp._disable_context_parallel_dispatcher_impl = lambda: setattr(functional, name, plain)
