"""Stand-ins for the layers that Megatron takes from Transformer Engine, mamba-ssm and flash-linear-attention.

Each holds the parameters of the real one, split as it splits them, and computes nothing. Megatron's own specs and
modules then decide which of them a model has, and how large they are.
"""

import importlib
import sys
from unittest.mock import MagicMock

import torch


def _weight(*shape):
    return torch.nn.Parameter(torch.empty(shape))


def _share(size, config, is_expert=False):
    ranks = config.expert_tensor_parallel_size if is_expert else config.tensor_model_parallel_size
    assert size % ranks == 0, f"{size} is not divisible by {ranks}"
    return size // ranks


class TELinear(torch.nn.Module):
    splits = None

    def __init__(self, input_size, output_size, *, config, bias, is_expert=False, **_):
        super().__init__()
        rows = _share(output_size, config, is_expert) if self.splits == "rows" else output_size
        self.weight = _weight(rows, _share(input_size, config, is_expert) if self.splits == "columns" else input_size)
        self.bias = _weight(rows) if bias else None


class TEColumnParallelLinear(TELinear):
    splits = "rows"


class TERowParallelLinear(TELinear):
    splits = "columns"


class TELayerNormColumnParallelLinear(TEColumnParallelLinear):
    def __init__(self, input_size, output_size, *, config, **named):
        super().__init__(input_size, output_size, config=config, **named)
        self.norm = TENorm(config, input_size)


class TEColumnParallelGroupedLinear(TEColumnParallelLinear):
    def __init__(self, num_gemms, *sizes, **named):
        super().__init__(*sizes, **named)
        for name, one in list(self.named_parameters()):
            setattr(self, name, _weight(num_gemms, *one.shape))


class TERowParallelGroupedLinear(TEColumnParallelGroupedLinear):
    splits = "columns"


class TENorm(torch.nn.Module):
    def __init__(self, config, hidden_size, **_):
        super().__init__()
        self.weight = _weight(hidden_size)
        self.bias = _weight(hidden_size) if config.normalization == "LayerNorm" else None


class TEDotProductAttention(torch.nn.Module):
    def __init__(self, config, softmax_scale=None, **_):
        super().__init__()
        self.softmax_scale = softmax_scale or config.kv_channels**-0.5
        if config.softmax_type == "learnable":
            self.softmax_offset = _weight(_share(config.num_attention_heads, config))


class ExtendedRMSNorm(torch.nn.Module):
    def __init__(self, hidden_size, **_):
        super().__init__()
        self.weight = _weight(hidden_size)


def FusedAdam(master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype, use_decoupled_grad):
    """Megatron's validation looks for these four parameters, which Transformer Engine 2.17's has."""


LAYERS = {
    layer.__name__: layer
    for layer in (
        TELinear,
        TEColumnParallelLinear,
        TERowParallelLinear,
        TELayerNormColumnParallelLinear,
        TEColumnParallelGroupedLinear,
        TERowParallelGroupedLinear,
        TENorm,
        TEDotProductAttention,
        ExtendedRMSNorm,
    )
}
# What these modules would have found with the packages installed.
FOUND = {
    "transformer.moe.moe_layer": {"HAVE_TE": True},
    "models.backends": {"HAVE_TE": True},
    "transformer.transformer_block": {"LayerNormImpl": TENorm},
    "transformer.multi_token_prediction": {"is_inference_column_parallel_linear": lambda _: False},
    "ssm.mamba_mixer": {"HAVE_MAMBA_SSM": True, "RMSNormGated": ExtendedRMSNorm, "get_cuda_rng_tracker": MagicMock},
    "ssm.gated_delta_net.common": {"HAVE_FLA": True},
    "ssm.gated_delta_net.gdn": {"chunk_gated_delta_rule": object()},
    "transformer.transformer_config": {"_validate_dsa_kernel_backend_dependencies": lambda _: None},
}


def install():
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron."):
            vars(module).update({key: layer for key, layer in LAYERS.items() if key in vars(module)})
    for name, values in FOUND.items():
        vars(importlib.import_module(f"megatron.core.{name}")).update(values)
    specs = importlib.reload(sys.modules["megatron.core.models.hybrid.hybrid_layer_specs"])  # built at import
    specs.hybrid_stack_spec.submodules.final_norm = TENorm
    sys.modules["megatron.training.models.hybrid"].default_hybrid_stack_spec = specs.hybrid_stack_spec
