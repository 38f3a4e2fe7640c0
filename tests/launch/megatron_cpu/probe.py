"""Runs what a pretrain script runs before it needs a GPU: `probe.py FRAMEWORKS_FOLDER CASES.json FOUND.json`.

A case has `script`, `flags`, `environment`, `world` and `generation`, and `stages` to build. Its result has `refusal`,
or what Megatron made of it. docs/exports/megatron.md lists the stand-ins. No socket is opened.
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

import missing_layers  # noqa: E402
from megatron.core import parallel_state, utils  # noqa: E402
from megatron.core.models.common.embeddings import rope_utils, yarn_rotary_pos_embedding  # noqa: E402
from megatron.core.process_groups_config import ProcessGroupCollection  # noqa: E402
from megatron.core.transformer.moe import moe_utils  # noqa: E402
from megatron.core.transformer.transformer_block import get_num_layers_to_build  # noqa: E402
from megatron.core.transformer.utils import is_layer_window_attention  # noqa: E402
from megatron.training import argument_utils, arguments, global_vars  # noqa: E402
from megatron.training.models.dist_utils import build_virtual_pipeline_stages  # noqa: E402
from megatron.training.models.gpt import GPTModelBuilder  # noqa: E402
from megatron.training.models.hybrid import HybridModelBuilder  # noqa: E402

TE_VERSION = Version("2.17.1")
CAPABILITIES = {"ampere": (8, 0), "ada": (8, 9), "hopper": (9, 0), "blackwell": (10, 0)}
PERMUTE_KERNELS = (
    "permute",
    "permute_with_probs",
    "sort_chunks_by_index",
    "sort_chunks_by_index_with_probs",
    "unpermute",
)
# What needs a GPU as soon as a layer is built. None of it changes a parameter's size.
WITHOUT_KERNELS = {
    "gradient_accumulation_fusion": False,
    "moe_token_dispatcher_type": "allgather",
    "use_transformer_engine_op_fuser": False,
    "cuda_graph_impl": "none",
    "cpu_offloading": False,
    "fp8": None,
    "fp8_param": False,
    "fp4": None,
    "fp4_param": False,
    "perform_initialization": False,
    "use_cpu_initialization": True,
}
SCRIPTS = {
    "pretrain_gpt.py": (argument_utils.gpt_config_from_args, GPTModelBuilder),
    "pretrain_hybrid.py": (argument_utils.hybrid_config_from_args, HybridModelBuilder),
}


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
    missing_layers.install()
    yarn_rotary_pos_embedding.YarnRotaryEmbedding._set_cos_sin_cache = lambda *_, **__: None  # it is kept on the GPU


def configure(script):
    args = copy.deepcopy(arguments.parse_args())  # validation appends to the parser's default lists
    arguments.validate_args(args, {"tokenizer_type": "GPT2BPETokenizer"})
    global_vars.set_args(args)
    container = argument_utils.pretrain_cfg_container_from_args(args, SCRIPTS[script][0](args))
    with mock.patch.dict(sys.modules, {"transformer_engine.pytorch.optimizers": missing_layers}):
        container.validate()
        container.finalize()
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


def build_chunks(builder, model_config, groups):
    local = copy.copy(model_config)
    local.transformer = copy.copy(model_config.transformer)
    vars(local.transformer).update(WITHOUT_KERNELS)
    chunks = local.transformer.virtual_pipeline_model_parallel_size
    with torch.device("meta"):
        return build_virtual_pipeline_stages(builder(local).build_model, groups, chunks)


def layers_to_build(config, chunk, stage):
    with mock.patch.multiple(
        parallel_state,
        get_pipeline_model_parallel_rank=lambda: stage,
        get_virtual_pipeline_model_parallel_world_size=lambda: config.virtual_pipeline_model_parallel_size,
    ):
        return get_num_layers_to_build(config, chunk, stage)


def count_parameters(chunks):
    counts = {"dense": 0, "expert": 0}
    for chunk in chunks:
        for name, parameter in chunk.named_parameters():
            counts["expert" if ".experts." in name else "dense"] += parameter.numel()
    return counts


def rotation(chunks, config):
    """Each pair's angle at position 1, the factor on cos and sin, and the scale of the attention scores."""
    mixers = (getattr(layer, "self_attention", None) for chunk in chunks for layer in chunk.decoder.layers)
    attentions = [mixer for mixer in mixers if hasattr(mixer, "core_attention")]
    if not attentions:
        return None
    attention = attentions[-1]
    rotary = getattr(attention if config.multi_latent_attention else chunks[0], "rotary_pos_emb", None)
    if rotary is None:
        return None
    angles = rotary.get_emb(2)
    angles, factor = angles if isinstance(angles, tuple) else (angles, 1.0)
    if not config.multi_latent_attention:
        factor = yarn_rotary_pos_embedding._yarn_get_concentration_factor_from_config(config)
    angles = angles[1].flatten()
    pairs = angles[::2] if config.rotary_interleaved else angles[: len(angles) // 2]
    ratio = getattr(attention, "_dsv4_compress_ratio", None)
    kind = "" if ratio is None else "compress_" if ratio else "main_"  # as transformers names DeepSeek-V4's two
    return {"kind": kind, "angles": pairs.tolist(), "factor": factor, "scale": attention.core_attention.softmax_scale}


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
    args, container = configure(case["script"])
    config, pp = container.model.transformer, args.pipeline_model_parallel_size
    windows = [
        config.window_size if is_layer_window_attention(config.window_size, config.window_attn_skip_freq, at) else None
        for at in range(1, config.num_layers + 1)
    ]
    chunks = config.virtual_pipeline_model_parallel_size
    capability, packed = CAPABILITIES[case["generation"]], args.dataloader_inter_document_masking
    sparse = config.experimental_attention_variant in ("dsa", "dsv4_hybrid")
    found = {
        "settings": vars(args) | vars(container.optimizer) | vars(container.ddp) | vars(config),
        "windows": [window and window[0] + 1 for window in windows],
        "backends": None if sparse else attention_backends(FRAMEWORKS, config, windows, capability, packed),
        "routing": route(config) if config.num_moe_experts else None,
        "stage_layers": [len(chunk) for chunk in args.hybrid_layer_pattern.split("/")[0].split("|")]
        if args.hybrid_layer_pattern
        else [
            layers_to_build(config, chunk, stage)
            for chunk in (range(chunks) if chunks else [None])
            for stage in range(pp)
        ],
        "parameters": [],
        "rotation": None,
    }
    for stage in case["stages"]:
        with as_rank(stage * case["world"] // pp, case["world"], args) as groups:
            built = build_chunks(SCRIPTS[case["script"]][1], container.model, groups)
            found["parameters"].append(count_parameters(built))
            found["rotation"] = found["rotation"] or rotation(built, config)
    return found


def run(case):
    printed, (major, minor) = io.StringIO(), CAPABILITIES[case["generation"]]
    with (
        mock.patch.dict(os.environ, case["environment"] | {"WORLD_SIZE": str(case["world"]), "RANK": "0"}),
        mock.patch.object(sys, "argv", [case["script"], *case["flags"]]),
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
