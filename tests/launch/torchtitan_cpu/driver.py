"""Runs exported recipes under torchtitan. Each line in is a task, and each line out its ranks' answers, as JSON.

Importing torchtitan takes longer than training a tiny model, so it is imported once, and every rank is a fork.
"""

import gc
import json
import multiprocessing
import os
import sys
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import stand_ins

stand_ins.install()

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
import torchtitan.components.data.text_datasets  # noqa: E402
import torchtitan.models.qwen3.model  # noqa: E402
import torchtitan.trainer  # noqa: E402, F401
from from_transformers import torchtitan_weights  # noqa: E402
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter  # noqa: E402
from torchtitan.config import ConfigLoader  # noqa: E402
from torchtitan.distributed.parallelism_context import DistributedTopology, ParallelismContext  # noqa: E402
from torchtitan.observability.logging import init_logger  # noqa: E402

TIMEOUT_S = 300


def load_recipe():
    return ConfigLoader().load(["--module", "meshplan_recipe", "--config", "recipe"])


def train(rank, world, meeting):
    """As `torchtitan.train` does, but the ranks meet through a file, and the trainer is looked at afterwards."""
    dist.init_process_group("gloo", init_method=meeting.as_uri(), rank=rank, world_size=world)
    trainer = load_recipe().build()
    engine = trainer.engine
    weights = {name: weight for part in engine.model_parts for name, weight in part.named_parameters()}
    shards = {name: weight.to_local() for name, weight in weights.items()}
    trained = {name for name, weight in weights.items() if weight.requires_grad}
    before = {name: shard.clone() for name, shard in shards.items()}
    losses, log = [], trainer.metrics_processor.log
    trainer.metrics_processor.log = lambda step, loss, *args, **kwargs: (
        losses.append(loss),
        log(step, loss, *args, **kwargs),
    )
    documents, reduced, attend = set(), set(), stand_ins._attention

    def counting_documents(query, key, value, visible, scale):
        documents.add(int((visible.sum(-1) == 1).sum()))  # only a document's first token sees nothing else
        return attend(query, key, value, visible, scale)

    def noting_dtype(reduce):
        return lambda self, *, input_tensor, **kwargs: (
            reduced.add(input_tensor.element_size()),
            reduce(self, input_tensor=input_tensor, **kwargs),
        )[1]

    stand_ins._attention = counting_documents
    DefaultReduceScatter.__call__ = noting_dtype(DefaultReduceScatter.__call__)
    with mock.patch("time.sleep"):  # rank 0 would idle for 2 s at the end
        trainer.train()
    dist.barrier()
    states = [state for optimizer in engine.optim.optimizers for state in optimizer.state.values()]
    moved = {name for name, shard in shards.items() if not torch.equal(shard, before[name])}
    return {
        "stage": engine.parallelism_context.get_mesh("pp").get_local_rank() if engine.parallelism_context.pp > 1 else 0,
        "losses": losses if engine.pp_has_last_stage else None,
        "parameters": sum(shard.numel() for shard in shards.values()),
        "trained_bytes": sum(shards[name].nbytes for name in trained),
        "frozen_bytes": sum(shard.nbytes for name, shard in shards.items() if name not in trained),
        "moment_bytes": sum(each.to_local().nbytes for state in states for each in state.values() if each.ndim),
        "reduce_bytes": sorted(reduced),
        "documents": sorted(documents),
        "flushes": trainer.gradient_accumulation_steps,
        "untrained": sorted(name for name in trained - moved if shards[name].numel()),
        "thawed": sorted(moved - trained),
    }


def build(rank, world, meeting):
    """Validates the config, then builds and shards the model on the meta device, as rank 0 of a fake group."""
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=world)
    config = load_recipe()
    parallelism, training = config.parallelism, config.training
    mesh = ParallelismContext.from_config(parallelism, DistributedTopology(world_size=world), dump_folder=".")
    with mesh.activate_spmd(), torch.device("meta"):
        model = config.model.build()
    parameters = sum(parameter.numel() for parameter in model.parameters())
    parts = parallelism.pipeline_parallel_module_fqns_per_model_part or [[f"layers.{name}" for name in model.layers]]
    if mesh.pp > 1:
        held = [parameter for part in parts for name in part for parameter in model.get_submodule(name).parameters()]
        assert len(held) == len(list(model.parameters())), "every weight is on exactly one stage"
    modules = sorted({type(module).__name__ for module in model.modules()})
    model.parallelize(
        parallelism_context=mesh,
        training=training,
        parallelism=parallelism,
        local_compile_regions=config.model.local_compile_regions,
        activation_remat=config.activation_remat,
        dump_folder=".",
    )
    return {
        "degrees": {axis: getattr(mesh, axis) for axis in ("dp_replicate", "dp_shard", "tp", "pp", "cp", "ep")},
        "sequence_parallel": parallelism.enable_sequence_parallel,
        "reshard": parallelism.fsdp_reshard_after_forward,
        "schedule": parallelism.pipeline_parallel_schedule,
        "pipeline_micro_batches": parallelism.num_pp_microbatches,
        "stage_layers": [sum(name.startswith("layers.") for name in part) for part in parts],
        "remat": type(config.activation_remat).__name__,
        "loss": type(config.loss).__qualname__,
        "seq_len": training.max_context_length,
        "micro_batch_tokens": training.num_tokens_per_microbatch_per_dp_rank,
        "step_tokens": training.num_tokens_per_train_step,
        "parameters": parameters,
        "modules": modules,
    }


def validate(rank, world, meeting):
    """Only reads the recipe, as on a GPU that captures graphs: building it would import DeepEP."""
    with mock.patch("torchtitan.distributed.cuda_graph.cuda_graphs_supported", return_value=True):
        config = load_recipe()
    return type(config.model.first_moe.routed_experts.token_dispatcher).__qualname__


def unquantized(rank, world, meeting):
    """The matmuls that the recipe keeps from the converter, which itself needs a GPU and torchao."""
    import meshplan_recipe as recipe
    from torchtitan.config.transform.quantization import _validate_quantizable_linear

    model, left = recipe.model_config(), set()
    chosen = recipe.quantized_linears(model)
    for name, linear, _, _ in model.traverse(recipe.common.Linear.Config):
        if any(each in name for each in chosen):
            _validate_quantizable_linear(linear, name)
        else:
            left.add(name.split(".", 3)[-1])
    return sorted(left)


def logits(rank, world, meeting):
    """Loads transformers' weights from the folder, and gives each token's relative error against its logits."""
    reference = torch.load("reference.pt")
    model = load_recipe().model.build().eval()
    model.load_state_dict(torchtitan_weights(reference["weights"], model))
    positions = torch.arange(len(reference["tokens"]))
    with torch.no_grad():
        found = model(
            reference["tokens"], positions=positions, attention_metadata=model._get_attention_metadata(positions)
        )
    return ((found - reference["logits"]).norm(dim=-1) / reference["logits"].norm(dim=-1)).tolist()


def run_rank(task, rank, scratch):
    os.chdir(task["folder"])
    sys.path.insert(0, task["folder"])
    os.environ.update(task["settings"], RANK=str(rank), LOCAL_RANK=str(rank))
    with Path(f"rank{rank}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    init_logger()
    try:
        answer = {"result": globals()[task["do"]](rank, task["world"], scratch / "meeting")}
    except Exception:
        answer = {"error": traceback.format_exc()}
    (scratch / str(rank)).write_text(json.dumps(answer))
    os._exit("error" in answer)  # the data loader's thread would keep the process alive


def run(task):
    with tempfile.TemporaryDirectory() as name:
        scratch, fork = Path(name), multiprocessing.get_context("fork")
        ranks = range(task["world"] if task["do"] == "train" else 1)
        processes = [fork.Process(target=run_rank, args=(task, rank, scratch)) for rank in ranks]
        for process in processes:
            process.start()
        running = {process.sentinel: process for process in processes}
        while running and (ended := wait(running, TIMEOUT_S)):
            for sentinel in ended:
                running.pop(sentinel).join()
            if any(process.exitcode for process in processes):  # the others would wait for it
                break
        for process in running.values():
            process.kill()
            process.join()
        answers = [scratch / str(rank) for rank in ranks]
        return [json.loads(path.read_text()) if path.exists() else {"error": "no answer"} for path in answers]


gc.freeze()  # or each fork's first collection would copy all that was imported
for line in sys.stdin:
    print(json.dumps(run(json.loads(line))), flush=True)
