"""NeMo Automodel's YAML, with the defaults of its release 0.7. It is FSDP2 with ep and pipelines, as torchtitan is."""

import re

from ....models.frameworks.torchtitan import REMAT_YEAR
from ..findings import ACCUMULATION, GPUS_PER_HOST, NODES, Basis, Findings, Known
from .common import (
    Config,
    default_data_parallel,
    if_known,
    lora_targets,
    put_no_master_weights,
    put_offload,
    put_optimizer,
    put_routing,
    put_total_tokens,
)
from .fqn_pipeline import put_pipeline
from .names import state_model
from .options import Options, is_on

_MODEL = tuple(f"model.{within}pretrained_model_name_or_path" for within in ("", "config."))
_LENGTH = (
    *("packed_sequence.packed_sequence_size", "dataset.seq_len", "dataset.seq_length", "dataset.max_length"),
    *("dataset.max_seq_length", "dataloader.collate_fn.max_length"),
)
_PRICED_DISPATCHERS = ("deepep", "hybridep")


def is_automodel(config: Config) -> bool:
    return config.has("step_scheduler") or "nemo_automodel" in str(config.entries.get("model._target_"))


def read_automodel(config: Config) -> list[Findings]:
    options = config.options("Automodel config")
    options.found.state("software.framework", "torchtitan", "distributed.strategy")
    options.found.note("NeMo Automodel is planned as torchtitan, the nearest framework: both are FSDP2 with ep and pp")
    if key := options.key(*_MODEL):
        layers = options.size("model.config.num_hidden_layers", "model.num_hidden_layers")
        state_model(options.found, options.written(key), options.source(key), config.folder, layers)
    options.put("train.seq_len", options.size(_LENGTH[0]) or options.size(*_LENGTH[1:]), *_LENGTH)
    put_total_tokens(options, "step_scheduler.max_steps")
    _batch(options, _mesh(options))
    _gpu_count(options, config)
    _numerics(options)
    _kernels(options)
    if options.under("peft"):
        options.put_count("train.lora.rank", "peft.dim", otherwise=8)
        names = [] if options.flag("peft.match_all_linear") else options.names("peft.target_modules")
        options.put("train.lora.targets", lora_targets(names or ["all"]), "peft.target_modules")
        if options.flag("quantization.load_in_4bit"):
            options.put("train.lora.base_dtype", "nf4", "quantization.load_in_4bit")
    options.ignore(*(key for key in options.entries if key.endswith("_target_")), "benchmark")
    return [options.finish()]


def _distributed(*names: str) -> tuple[str, ...]:
    return tuple(
        f"{section}.{name}" for section in ("distributed", "distributed_config", "parallelizer") for name in names
    )


def _pipeline(name: str) -> tuple[str, ...]:
    return f"distributed.pipeline.{name}", f"autopipeline.{name}"


def _mesh(options: Options) -> int:
    sizes = {}
    for axis in ("tp", "cp", "pp", "ep"):
        keys = _distributed(f"{axis}_size")
        sizes[axis] = 1 if options.word(*keys) == "none" else options.count(*keys)
        options.put(f"layout.{axis}", sizes[axis], *keys)
    dp, replicate = _distributed("dp_size"), _distributed("dp_replicate_size")
    default_data_parallel(options, dp[0])
    options.put("layout.dp", None if options.word(*dp) == "none" else options.size(*dp), *dp)
    if options.word(*replicate) != "none" and (replicas := options.count(*replicate)) > 1:
        options.put("layout.shard_size", lambda known: known.data_parallel() // replicas * sizes["cp"], *replicate)
    splits = _distributed("sequence_parallel")
    options.put("layout.sequence_parallel", options.flag(*splits) and sizes["tp"] > 1, *splits)
    strategy, reshards = _distributed("strategy", "_target_"), _distributed("reshard_after_forward")
    zero = 0 if "ddp" in options.word(*strategy) else 3 if options.flag(*reshards, otherwise=True) else 2
    options.put("layout.zero", zero, *(reshards if options.has(*reshards) else strategy))
    if sizes["ep"] > 1 and zero == 3 and not options.flag(key := "distributed.moe.reshard_after_forward"):
        options.found.not_modelled(f"{options.source(key)}: false (priced as resharded, which takes less memory)")
    checkpoints = _distributed("activation_checkpointing")
    mode = "selective" if options.word(*checkpoints) == "selective" else "full"
    options.put("layout.recompute", mode if is_on(options.raw(*checkpoints)) else "none", *checkpoints)
    offloads = "cpuoffload" in options.word(*_distributed("offload_policy._target_"))
    put_offload(options, offloads, *_distributed("offload_policy._target_"))
    if sizes["pp"] > 1:
        schedule, chunks, each = map(_pipeline, ("pp_schedule", "module_fqns_per_model_part", "layers_per_stage"))
        rounds = options.word(*_pipeline("round_virtual_stages_to_pp_multiple"))
        put_pipeline(options, sizes["pp"], schedule, chunks, each, rounds=rounds)
    options.ignore("distributed.pipeline", "autopipeline", "distributed.moe.ignore_router_for_ac")
    return sizes["pp"]


def _batch(options: Options, pp: int) -> None:
    keys = ("step_scheduler.local_batch_size", "dataloader.batch_size")
    local, sizes = options.count(*keys), _pipeline("pp_microbatch_size")
    micro = options.put_count("layout.micro_batch_size", *(keys if pp == 1 else sizes))
    flush = max(local // micro, 1)

    def between_flushes(known: Known) -> int | None:
        return flush if known.count("train.global_batch_size") > local * known.data_parallel() else None

    if options.has(old := "step_scheduler.grad_acc_steps"):
        options.put(ACCUMULATION, flush * options.count(old), old)
    else:
        options.put_count("train.global_batch_size", "step_scheduler.global_batch_size", otherwise=32)
    if pp > 1:
        options.put("layout.pipeline_micro_batches", if_known(between_flushes), *keys)


def _gpu_count(options: Options, config: Config) -> None:
    """Its own launcher's section, or else the command that its examples give in their comments."""
    nodes = ("slurm.nodes", "benchmark.num_nodes")
    per_host = options.size("slurm.ntasks_per_node", "slurm.gpus_per_node")
    hint = re.search(r"^#.*--nproc[-_]per[-_]node[ =](\d{1,3})\b", config.text, re.MULTILINE)
    if not (per_host or hint) or not options.has(*nodes):
        return
    count = options.count(*nodes) * (per_host or int(hint[1]))  # type: ignore[index]

    def num_gpus(known: Known) -> int | None:
        if known.get(NODES) or known.get(GPUS_PER_HOST):  # a script knows better
            return None
        if not per_host:
            options.found.note(f"the {count} GPUs follow from the command in its comments; --num-gpus gives others")
        return count

    options.put("cluster.num_gpus", num_gpus, *nodes, at_most=Basis.INFERRED)


def _numerics(options: Options) -> None:
    options.put("train.precision", "bf16", "fp8.enabled")
    recipes = ("fp8.recipe_name", "model.backend.te_fp8.recipe")
    if options.flag("fp8.enabled") or options.has(recipes[1]):
        name = options.word(*recipes)
        known = {"row": "rowwise", "block": "blockwise", "mx": "mxfp8"}
        options.put("train.precision", "fp8", "fp8.enabled", recipes[1])
        options.put(
            "software.fp8_recipe", next((it for word, it in known.items() if word in name), "tensorwise"), *recipes
        )
        options.found.default("software.year", REMAT_YEAR - 1, "fp8")  # when torchtitan had these recipes
    options.ignore("fp8")
    put_optimizer(options, "optimizer._target_")
    dtypes = ("model.torch_dtype", "model.dtype")
    if options.dtype(*dtypes, otherwise="bf16") != "fp32" and not options.flag("optimizer.master_weights"):
        put_no_master_weights(options, *dtypes)
        options.put("train.gradient_dtype", "fp32", "distributed.mp_policy.reduce_dtype")
        options.found.note(f"the weights stay in bf16 unless {dtypes[0]} is float32, so Adam's moments are bf16 too")
    elif options.dtype("optimizer.exp_avg_sq_dtype", otherwise="fp32") == "bf16":
        options.put("train.optimizer_state_dtype", "bf16", "optimizer.exp_avg_sq_dtype")


def _kernels(options: Options) -> None:
    loss = options.word("loss_fn._target_").rpartition(".")[2]
    options.put("software.fused_loss", "linear" in loss or "chunked" in loss, "loss_fn._target_")
    compiles = ("compile.enabled", *_distributed("enable_compile"))
    options.put("software.compiled", options.flag(*compiles), *compiles)
    options.ignore("compile")
    put_routing(options, "model.backend.fake_balanced_gate")
    keys = ("model.backend.dispatcher", "model.backend.enable_deepep")
    dispatcher = {"true": "deepep"}.get(word := options.word(*keys), word)
    if dispatcher in _PRICED_DISPATCHERS:
        options.put("software.dispatcher", lambda known: dispatcher if known.count("layout.ep", 1) > 1 else None, *keys)
    for name in ("attn", "linear", "rms_norm", "experts"):
        if options.word(key := f"model.backend.{name}") == "te":
            options.list_key(key, "priced with PyTorch's kernel")
