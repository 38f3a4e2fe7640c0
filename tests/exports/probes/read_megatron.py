"""Builds megatron-core's TransformerConfig from parsed flags. The flag parser itself is not on PyPI."""

import dataclasses
import json
import sys
from unittest import mock

import torch
from megatron.core import parallel_state
from megatron.core.transformer import transformer_config
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.core.transformer.utils import is_layer_window_attention

RENAMED = {
    "num_experts": "num_moe_experts",
    "num_virtual_stages_per_pipeline_rank": "virtual_pipeline_model_parallel_size",
    "fp8_format": "fp8",
    "fp8_param_gather": "fp8_param",
    "te_rng_tracker": "use_te_rng_tracker",
    "swiglu": "gated_linear_unit",
    "quick_geglu": "gated_linear_unit",
}


def layers_built(config, chunk, stage):
    parallel_state.set_pipeline_model_parallel_rank(stage)
    parallel_state.set_virtual_pipeline_model_parallel_world_size(config.virtual_pipeline_model_parallel_size)
    return get_num_layers_to_build(config, chunk, stage)


def read(flags, world):
    kind = getattr(transformer_config, f"{'MLA' * ('multi_latent_attention' in flags)}TransformerConfig")
    fields = {field.name for field in dataclasses.fields(kind)}
    values = {RENAMED.get(name, name): value for name, value in flags.items()}
    values = {name: value for name, value in values.items() if name in fields}
    config = kind(**values, add_bias_linear="disable_bias_linear" not in flags, pipeline_dtype=torch.bfloat16)
    tp, pp, cp = config.tensor_model_parallel_size, config.pipeline_model_parallel_size, config.context_parallel_size
    ep, etp = config.expert_model_parallel_size, config.expert_tensor_parallel_size
    vpp, order = config.virtual_pipeline_model_parallel_size, "tp-cp-ep-dp-pp"
    dense = parallel_state.RankGenerator(tp=tp, ep=1, dp=world // (tp * pp * cp), pp=pp, cp=cp, order=order)
    sparse = parallel_state.RankGenerator(tp=etp, ep=ep, dp=world // (etp * ep * pp), pp=pp, cp=1, order=order)
    assert dense.get_ranks("pp") == sparse.get_ranks("pp")  # as initialize_model_parallel demands
    chunks = range(vpp) if vpp else [None]
    windowed = [
        is_layer_window_attention(config.window_size, config.window_attn_skip_freq, number + 1)
        for number in range(config.num_layers)
    ]
    return {
        "degrees": {"dp": len(dense.get_ranks("dp")[0]), "tp": tp, "pp": pp, "cp": cp, "ep": ep, "etp": etp},
        "stage_layers": [layers_built(config, chunk, stage) for chunk in chunks for stage in range(pp)],
        "windows": [config.window_size[0] + 1 if has_window else None for has_window in windowed],
        "dropout": config.hidden_dropout + config.attention_dropout,
    }


# Transformer Engine needs a GPU, so the checks that it is installed are told that it is.
kernels = "permute permute_with_probs sort_chunks_by_index sort_chunks_by_index_with_probs unpermute"
fused = {f"fused_{name}": object() for name in kernels.split()}
with mock.patch.multiple(moe_utils, create=True, **fused), mock.patch.object(transformer_config, "is_te_min_version"):
    print(json.dumps({name: read(**case) for name, case in json.load(sys.stdin).items()}))
