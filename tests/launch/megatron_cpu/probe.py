"""Runs what pretrain_gpt.py runs before it needs a GPU: `probe.py FRAMEWORKS_FOLDER CASES.json FOUND.json`.

A case has `flags`, `environment`, `world` and `generation`, and `stages` to build. Its result has `refusal`, or what
Megatron made of it. docs/exports/megatron.md lists the stand-ins. No socket is opened.
"""

import argparse
import contextlib
import copy
import io
import json
import logging
import os
import sys
import traceback
import typing
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from attention_backend import attention_backends
from packaging.version import Version
from torch.testing._internal.distributed.fake_pg import FakeStore

FRAMEWORKS = Path(sys.argv[1])
sys.path.insert(0, str(FRAMEWORKS / "megatron"))
if not hasattr(typing, "override"):
    typing.override = lambda function: function
warnings.simplefilter("ignore")

from megatron.core import parallel_state, utils  # noqa: E402
from megatron.core.models.common.embeddings import rope_utils, yarn_rotary_pos_embedding  # noqa: E402
from megatron.core.process_groups_config import ProcessGroupCollection  # noqa: E402
from megatron.core.transformer import multi_token_prediction  # noqa: E402
from megatron.core.transformer.dot_product_attention import DotProductAttention  # noqa: E402
from megatron.core.transformer.moe import moe_utils  # noqa: E402
from megatron.core.transformer.transformer_block import get_num_layers_to_build  # noqa: E402
from megatron.core.transformer.utils import is_layer_window_attention  # noqa: E402
from megatron.training import argument_utils, arguments, global_vars  # noqa: E402
from megatron.training.models.gpt import GPTModelBuilder  # noqa: E402

TE_VERSION = Version("2.17.1")
CAPABILITIES = {"ampere": (8, 0), "ada": (8, 9), "hopper": (9, 0), "blackwell": (10, 0)}
PERMUTE_KERNELS = (
    "permute",
    "permute_with_probs",
    "sort_chunks_by_index",
    "sort_chunks_by_index_with_probs",
    "unpermute",
)
# What Megatron's own layers lack of Transformer Engine's. None of it changes a parameter's size.
LOCAL_LAYERS = {
    "transformer_impl": "local",
    "sequence_parallel": False,
    "context_parallel_size": 1,
    "persist_layer_norm": False,
    "layernorm_zero_centered_gamma": False,
    "gradient_accumulation_fusion": False,
    "masked_softmax_fusion": False,
    "moe_grouped_gemm": False,
    "moe_token_dispatcher_type": "allgather",
    "cuda_graph_impl": "none",
    "delay_wgrad_compute": False,
    "fp8": None,
    "fp8_param": False,
    "perform_initialization": False,
    "use_cpu_initialization": True,
}
WHOLE_IN_TRANSFORMER_ENGINE = ("linear_q_down_proj.weight", "linear_kv_down_proj.weight")  # local layers split them


def install_stand_ins():
    logging.disable(logging.WARNING)
    real = utils.get_te_version
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("get_te_version") is real:
            module.get_te_version = lambda: TE_VERSION
    rope_utils.fused_apply_rotary_pos_emb = object()
    for name in PERMUTE_KERNELS:
        setattr(moe_utils, f"fused_{name}", object())
    parser = arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
    arguments.add_megatron_arguments = lambda _: parser  # building it is most of a case's time
    torch.cuda.current_device = lambda: "cpu"
    torch.Tensor.cuda = lambda tensor: tensor
    # Without Transformer Engine, these two fail on what only it defines or takes.
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
    attend = DotProductAttention.__init__
    DotProductAttention.__init__ = lambda *given, k_channels=None, v_channels=None, **named: attend(*given, **named)
    yarn_rotary_pos_embedding.YarnRotaryEmbedding._set_cos_sin_cache = lambda *_, **__: None  # it is kept on the GPU


def configure():
    args = copy.deepcopy(arguments.parse_args())  # validation appends to the parser's default lists
    arguments.validate_args(args, {"tokenizer_type": "GPT2BPETokenizer"})
    global_vars.set_args(args)
    container = argument_utils.pretrain_cfg_container_from_args(args, argument_utils.gpt_config_from_args(args))
    container.validate()
    return args, container


@contextlib.contextmanager
def as_rank(rank, world, args):
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
    try:
        parallel_state.initialize_model_parallel(
            args.tensor_model_parallel_size,
            args.pipeline_model_parallel_size,
            args.virtual_pipeline_model_parallel_size,
            context_parallel_size=args.context_parallel_size,
            expert_model_parallel_size=args.expert_model_parallel_size,
            expert_tensor_parallel_size=args.expert_tensor_parallel_size,
            num_distributed_optimizer_instances=args.num_distributed_optimizer_instances,
            create_gloo_process_groups=False,
        )
        yield ProcessGroupCollection.use_mpu_process_groups()
    finally:
        parallel_state.destroy_model_parallel()
        torch.distributed.destroy_process_group()


def build_chunks(model_config, groups):
    local = copy.copy(model_config)
    local.transformer = copy.copy(model_config.transformer)
    vars(local.transformer).update(LOCAL_LAYERS)
    chunks = local.transformer.virtual_pipeline_model_parallel_size
    with torch.device("meta"):
        return [GPTModelBuilder(local).build_model(groups, vp_stage=at) for at in (range(chunks) if chunks else [None])]


def layers_to_build(config, chunk, stage):
    with mock.patch.multiple(
        parallel_state,
        get_pipeline_model_parallel_rank=lambda: stage,
        get_virtual_pipeline_model_parallel_world_size=lambda: config.virtual_pipeline_model_parallel_size,
    ):
        return get_num_layers_to_build(config, chunk, stage)


def count_parameters(chunks, tp):
    counts = {"dense": 0, "expert": 0}
    for chunk in chunks:
        for name, parameter in chunk.named_parameters():
            whole = name.endswith(WHOLE_IN_TRANSFORMER_ENGINE)
            counts["expert" if ".local_experts." in name else "dense"] += parameter.numel() * (tp if whole else 1)
    return counts


def rotation(chunks, config):
    """Each pair's angle at position 1, the factor on cos and sin, and the scale of the attention scores."""
    layers = [layer for chunk in chunks for layer in chunk.decoder.layers]
    if not layers:
        return None
    attention = layers[0].self_attention
    rotary = getattr(attention if config.multi_latent_attention else chunks[0], "rotary_pos_emb", None)
    if rotary is None:
        return None
    angles = rotary.get_emb(2)
    angles, factor = angles if isinstance(angles, tuple) else (angles, 1.0)
    if not config.multi_latent_attention:
        factor = yarn_rotary_pos_embedding._yarn_get_concentration_factor_from_config(config)
    angles = angles[1].flatten()
    pairs = angles[::2] if config.rotary_interleaved else angles[: len(angles) // 2]
    return {"angles": pairs.tolist(), "factor": factor, "scale": attention.core_attention.softmax_scale}


def route(config):
    """The weight of each expert for a few tokens, whose logits come with it."""
    logits = torch.randn(4, config.num_moe_experts, generator=torch.Generator().manual_seed(0))
    weights, _ = moe_utils.topk_routing_with_score_function(
        logits,
        config.moe_router_topk,
        use_pre_softmax=config.moe_router_pre_softmax,
        num_groups=config.moe_router_num_groups,
        group_topk=config.moe_router_group_topk,
        scaling_factor=config.moe_router_topk_scaling_factor,
        score_function=config.moe_router_score_function,
    )
    return {"logits": logits.tolist(), "weights": weights.tolist()}


def examine(case):
    args, container = configure()
    config, pp = container.model.transformer, args.pipeline_model_parallel_size
    windows = [
        config.window_size if is_layer_window_attention(config.window_size, config.window_attn_skip_freq, at) else None
        for at in range(1, config.num_layers + 1)
    ]
    chunks = config.virtual_pipeline_model_parallel_size
    found = {
        "settings": vars(args) | vars(container.ddp) | vars(config),
        "windows": [window and window[0] + 1 for window in windows],
        "backends": attention_backends(FRAMEWORKS, config, windows, CAPABILITIES[case["generation"]]),
        "routing": route(config) if config.num_moe_experts else None,
        "stage_layers": [
            layers_to_build(config, chunk, stage)
            for chunk in (range(chunks) if chunks else [None])
            for stage in range(pp)
        ],
        "parameters": [],
        "rotation": None,
    }
    for stage in case["stages"]:
        with as_rank(stage * case["world"] // pp, case["world"], args) as groups:
            built = build_chunks(container.model, groups)
            found["parameters"].append(count_parameters(built, args.tensor_model_parallel_size))
            found["rotation"] = found["rotation"] or rotation(built, config)
    return found


def run(case):
    printed, (major, minor) = io.StringIO(), CAPABILITIES[case["generation"]]
    with (
        mock.patch.dict(os.environ, case["environment"] | {"WORLD_SIZE": str(case["world"]), "RANK": "0"}),
        mock.patch.object(sys, "argv", ["pretrain_gpt.py", *case["flags"]]),
        mock.patch("torch.cuda.get_device_capability", return_value=(major, minor)),
        mock.patch("torch.cuda.get_device_properties", return_value=SimpleNamespace(major=major, minor=minor)),
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
    ):
        try:
            return examine(case)
        except SystemExit:
            return {"refusal": printed.getvalue().splitlines()[-1], "where": "the parser"}
        except Exception as error:
            return {"refusal": f"{type(error).__name__}: {error}", "where": traceback.format_exc(limit=-3, chain=False)}


if __name__ == "__main__":
    install_stand_ins()
    results = [run(case) for case in json.loads(Path(sys.argv[2]).read_text())]
    Path(sys.argv[3]).write_text(json.dumps(results, default=str, skipkeys=True))
