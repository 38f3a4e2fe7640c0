"""Runs recipes through torchtitan's own configs, and builds each one's model on the meta device."""

import json
import sys
from unittest import mock

import torch
from torch.distributed import pipelining

# What torchtitan imports but a config never calls: its data loaders' packages, and two names from a newer torch.
for module in ("grain", "grain.python", "datasets", "datasets.distributed", "renderers", "renderers.configs"):
    sys.modules[module] = mock.MagicMock()
sys.modules["torch.utils.tensorboard"] = mock.MagicMock()
for missing in {"analyze_pipeline_activation_liveness", "PipelineStageInfo"} - set(dir(pipelining)):
    setattr(pipelining, missing, object)


def read(text, world):
    from torchtitan.distributed.parallelism_context import DistributedTopology, ParallelismContext

    recipe = {}
    exec(text, recipe)
    config = recipe["recipe"]()  # Trainer.Config checks the model against the degrees and the batch
    parallelism, training = config.parallelism, config.training
    mesh = ParallelismContext.from_config(parallelism, DistributedTopology(world_size=world), dump_folder=".")
    with torch.device("meta"):
        model = config.model.build()
    parts = parallelism.pipeline_parallel_module_fqns_per_model_part or [[f"layers.{name}" for name in model.layers]]
    if mesh.pp > 1:
        held = [parameter for part in parts for name in part for parameter in model.get_submodule(name).parameters()]
        assert len(held) == len(list(model.parameters())), "every weight is on exactly one stage"
    return {
        "degrees": {axis: getattr(mesh, axis) for axis in ("dp_replicate", "dp_shard", "tp", "pp", "cp", "ep")},
        "sequence_parallel": parallelism.enable_sequence_parallel,
        "reshard": parallelism.fsdp_reshard_after_forward,
        "schedule": parallelism.pipeline_parallel_schedule,
        "pipeline_micro_batches": parallelism.num_pp_microbatches,
        "stage_layers": [sum(name.startswith("layers.") for name in part) for part in parts],
        "remat": type(config.activation_remat).__name__,
        "seq_len": training.max_context_length,
        "micro_batch_tokens": training.num_tokens_per_microbatch_per_dp_rank,
        "step_tokens": training.num_tokens_per_train_step,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "modules": sorted({type(module).__name__ for module in model.modules()}),
    }


print(json.dumps({name: read(**case) for name, case in json.load(sys.stdin).items()}))
