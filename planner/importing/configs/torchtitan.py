"""torchtitan's settings: the TOML of releases up to 0.2, the recipes since, and the flags that override either."""

import re

from ....models.base.errors import InputError
from ....models.frameworks.torchtitan import REMAT_YEAR
from ...exports.torchtitan.words import REMAT_CONFIGS, Parallelism, Training
from ..findings import ACCUMULATION, Basis, Findings, Known
from .common import (
    Config,
    if_known,
    inverse,
    put_data_parallel,
    put_no_master_weights,
    put_offload,
    put_optimizer,
    put_routing,
    put_total_tokens,
)
from .fqn_pipeline import put_pipeline
from .names import label, model_named
from .options import Options
from .python_values import CLASS

_SIGNS = (
    *("model.flavor", "activation_checkpoint", "training.local_batch_size", "training.seq_len", "job.dump_folder"),
    *(f"parallelism.{name}" for name in Parallelism),
    *(f"training.{name}" for name in (Training.MICRO_BATCH_TOKENS, Training.SEQ_LEN, Parallelism.TP)),
)
_FLOAT8_RECIPES = {"tensorwise": "tensorwise", "rowwise": "rowwise", "rowwise_with_gw_hp": "rowwise"}
_DISPATCHERS = {"standard": None, "deepep": "deepep", "hybridep": "hybridep"}
_HARMLESS = (
    *("float8", "mx", "quantize", "memory_estimation", "compile.backend", "job", "comm"),
    *(
        f"activation_checkpoint.{name}"
        for name in ("per_op_sac_force_recompute_mm_shapes_by_fqns", "determinism_check")
    ),
)


def is_torchtitan(config: Config) -> bool:
    return config.has(*_SIGNS)


def read_torchtitan(config: Config) -> list[Findings]:
    options = config.options("torchtitan config")
    state_torchtitan(
        options, counts_tokens=config.has(*map(_training, (Training.MICRO_BATCH_TOKENS, Training.SEQ_LEN)))
    )
    state_flavor(options)
    return [options.finish()]


def state_flavor(options: Options) -> None:
    name, flavor = options.word("model.name", otherwise="llama3"), options.word("model.flavor")
    source = options.source("model.flavor")
    if model := model_named(f"{name}-{flavor}"):
        options.found.note(f"torchtitan's {name} {options.raw('model.flavor')} has the shape of {label(model)}")
        options.found.state("model", model, source, Basis.INFERRED)
    elif flavor:
        options.found.ask("model", f"the shape of {name} {options.raw('model.flavor')} is in torchtitan's code")


def state_torchtitan(options: Options, counts_tokens: bool) -> None:
    """All but the model. `counts_tokens` tells release 0.4, whose kernels and recompute differ."""
    options.found.state("software.framework", "torchtitan", "torchtitan")
    if not counts_tokens:
        year = REMAT_YEAR - (2 if options.has(_training(Parallelism.TP)) else 1)

        def unless_dated(_: Known) -> int:
            options.found.note(f"these settings are from before torchtitan 0.4, so its software is taken as of {year}")
            return year

        options.found.later("software.year", unless_dated, "torchtitan's release", Basis.DEFAULT)
    pp = _mesh(options, counts_tokens)
    (_batch_of_tokens if counts_tokens else _batch_of_sequences)(options, pp)
    put_total_tokens(options, _training(Training.STEPS))
    _numerics(options)
    _recompute(options, counts_tokens)
    if not counts_tokens:
        _kernels(options)
    put_offload(options, options.flag(_training(Training.OFFLOADS)), _training(Training.OFFLOADS))
    put_routing(options, options.key("training.debug_moe_force_load_balance") or "debug.moe_force_load_balance")
    options.not_modelled("optimizer.early_step_in_backward", "fault_tolerance.enable")
    options.ignore(*_HARMLESS)


def parallelism(name: str) -> tuple[str, ...]:
    """In 2024 these stood in two other sections."""
    return f"parallelism.{name}", f"training.{name}", f"experimental.{name}"


def _training(name: str) -> str:
    return f"training.{name}"


def _mesh(options: Options, current: bool) -> int:
    tp = options.put_count("layout.tp", *parallelism(Parallelism.TP))
    cp = options.put_count("layout.cp", *parallelism(Parallelism.CP))
    pp = options.put_count("layout.pp", *parallelism(Parallelism.PP))
    if options.put_count("layout.ep", *parallelism(Parallelism.EP)) > 1:
        options.put_count("layout.etp", *parallelism("expert_tensor_parallel_degree"))
        backend = parallelism("expert_parallel_comm_backend")
        options.put("software.dispatcher", options.choice(*backend, among=_DISPATCHERS, otherwise=None), *backend)
    splits = parallelism(Parallelism.SEQUENCE_PARALLEL)
    options.put("layout.sequence_parallel", options.flag(*splits, otherwise=True) and tp > 1, *splits)
    shards = (*parallelism(Parallelism.SHARD), "training.data_parallel_degree")
    replicas, reshards = parallelism(Parallelism.REPLICATE), parallelism(Parallelism.RESHARD)
    put_data_parallel(options, options.key(*replicas) or replicas[0], options.key(*shards) or shards[0])
    policy = options.choice(*reshards, among={each: each for each in ("default", "always", "never")}, otherwise="")

    def zero(known: Known) -> int:
        shard = options.size(*shards) or known.get("layout.dp", 0) // options.count(*replicas)
        if shard * cp == 1 and (policy == "never" or not current):
            return 0
        return 2 if policy == "never" else 3

    options.put("layout.zero", zero, *reshards)
    if policy == "always" and pp > 1:
        options.not_modelled(*reshards, why="a pipeline is priced with its weights gathered")
    rotation = parallelism("context_parallel_rotate_method")
    if cp > 1 and not current:
        options.put("software.cp_kind", "ring" if options.word(*rotation) == "alltoall" else "all_gather", *rotation)
    options.ignore(
        *rotation, *parallelism("context_parallel_load_balancer"), "parallelism.expert_tensor_parallel_degree"
    )
    options.ignore(
        *parallelism("expert_parallel_comm_backend"), "parallelism.pipeline_parallel_expert_parallel_overlap"
    )
    if pp > 1:
        put_pipeline(
            options,
            pp,
            schedule=parallelism(Parallelism.SCHEDULE),
            chunks=(*parallelism(Parallelism.CHUNKS), "parallelism.module_fqns_per_model_part"),
            layers_per_chunk=parallelism("pipeline_parallel_layers_per_stage"),
            lighter_ends=tuple(f"parallelism.pipeline_parallel_{end}_stage_less_layers" for end in ("first", "last")),
            split_points=parallelism("pipeline_parallel_split_points"),
        )
    else:
        options.ignore(*(key for key in options.entries if "pipeline_parallel" in key or "pp_" in key))
        options.ignore("parallelism.module_fqns_per_model_part")
    return pp


def _batch_of_sequences(options: Options, pp: int) -> None:
    options.put_count("train.seq_len", "training.seq_len", otherwise=2048)
    locals_ = ("training.local_batch_size", "training.batch_size")
    local = options.count(*locals_, otherwise=8)
    sizes, counts = parallelism("pipeline_parallel_microbatch_size"), parallelism("pipeline_parallel_microbatches")
    micro = local if pp == 1 else options.count(*sizes)
    if pp > 1 and (options.has(*counts) or options.has(f"experimental.{Parallelism.PP}")):
        micro = max(local // options.count(*counts, otherwise=pp), 1)
    if local % micro:
        problem = f"{micro} does not divide the local batch of {local}, so torchtitan would not start"
        raise InputError(problem, field=options.source(*sizes), file=options.found.file)
    options.put("layout.micro_batch_size", micro, *(locals_ if pp == 1 else sizes))
    _step(
        options, options.size("training.global_batch_size"), "training.global_batch_size", local // micro, locals_, pp
    )


def _batch_of_tokens(options: Options, pp: int) -> None:
    length, micro, step = map(_training, (Training.SEQ_LEN, Training.MICRO_BATCH_TOKENS, Training.STEP_TOKENS))
    seq_len, tokens = options.count(length, otherwise=2048), options.count(micro, otherwise=16384)
    if tokens % seq_len:  # a micro-batch is one packed row of any length
        options.found.note(f"{micro} is no multiple of {length}, so a micro-batch is taken as one packed sequence")
        options.put("train.mean_document_len", min(seq_len, tokens), length)
        seq_len = tokens
    options.put("train.seq_len", seq_len, length)
    options.put("layout.micro_batch_size", tokens // seq_len, micro)
    flush = parallelism(Parallelism.MICRO_BATCHES)
    if (step_tokens := options.size(step) or 0) % seq_len:
        problem = f"{step_tokens} is no multiple of a sequence's {seq_len} tokens"
        raise InputError(problem, field=options.source(step), file=options.found.file)
    _step(options, step_tokens // seq_len, step, options.count(*flush) if pp > 1 else 1, flush, pp)


def _step(options: Options, batch: int | None, key: str, flush: int, flush_keys: tuple[str, ...], pp: int) -> None:
    """Without a global batch, a step is one pass of `flush` micro-batches."""

    def between_flushes(known: Known) -> int | None:
        sequences = flush * known.count("layout.micro_batch_size") * known.data_parallel()
        return flush if known.count("train.global_batch_size") > sequences else None

    options.put("train.global_batch_size", batch or None, key)
    if not batch:
        options.put(ACCUMULATION, flush, *(flush_keys if pp > 1 else (key,)), at_most=Basis.INFERRED)
    if pp > 1:
        options.put("layout.pipeline_micro_batches", if_known(between_flushes), *flush_keys)


def _numerics(options: Options) -> None:
    keys = map(_training, (Training.SHARDS_DTYPE, Training.COMPUTE_DTYPE, Training.REDUCED_DTYPE))
    shards_key, compute_key, reduced_key = keys
    shards, compute = options.dtype(shards_key, otherwise="fp32"), options.dtype(compute_key, otherwise="bf16")
    options.put("train.precision", compute, compute_key)
    put_optimizer(options, "optimizer.name")
    if shards != "fp32":
        put_no_master_weights(options, shards_key)
    if (reduced := options.dtype(reduced_key, otherwise="fp32")) != shards:
        options.put("train.gradient_dtype", reduced, reduced_key)
    if "bf16" in (implementation := options.word("optimizer.implementation", otherwise="fused")):
        options.put("train.optimizer_state_dtype", "bf16", "optimizer.implementation")
    elif implementation != "fused":
        options.list_key("optimizer.implementation", "priced as fused")


def _recompute(options: Options, current: bool) -> None:
    if current:
        key = "activation_remat" if "activation_remat" in options.entries else f"activation_remat.{CLASS}"
        kind = str(options.raw(key)).rpartition(".")[2] if key in options.entries else REMAT_CONFIGS["selective"]
        mode = inverse(REMAT_CONFIGS).get(None if kind == "None" else kind)
        options.put("layout.recompute", mode or "selective", key)
        if key in options.entries and options.raw(key) is None:
            options.found.state("layout.recompute", "none", key)
        elif mode is None:
            options.list_key(key, "priced as the default policy")
        return
    key, option = "activation_checkpoint.mode", "activation_checkpoint.selective_ac_option"
    modes = {"none": "none", "false": "none", "selective": "selective", "full": "full", "memory_budget": "selective"}
    mode, every = options.choice(key, among=modes, otherwise="selective"), options.word(option, otherwise="2")
    options.put("layout.recompute", "full" if (mode, every) == ("selective", "1") else mode, key)
    if options.word(key) == "memory_budget":
        options.list_key(key, "priced as selective")
    elif mode == "selective" and every not in ("op", "1"):
        whole = f"one layer in {every} is recomputed whole"
        options.found.not_modelled(f"{options.source(option)}: {every} ({whole}; priced as the `op` policy)")


def _kernels(options: Options) -> None:
    switch = ("compile.enable", "training.compile")
    parts = (options.names("compile.components") or ["model", "loss"]) if options.flag(*switch) else []
    options.put("software.compiled", "model" in parts, *switch)
    options.ignore("compile.components")

    def compiled_loss(known: Known) -> None:
        if not known.model().attention.latent:  # whose recipes do just this, and are priced so
            options.list_key("compile.components", "the loss is priced as not compiled")

    if parts == ["loss"]:
        options.put("software.fused_loss", if_known(compiled_loss), "compile.components")
    elif not parts:
        options.found.default("software.fused_loss", False, "compile.components")
    overlap = parallelism("enable_async_tensor_parallel")
    options.put("software.tp_overlap", options.flag(*overlap), *overlap)
    old_switch = ("float8.enable_float8_linear", "training.enable_float8_linear")
    converters = options.names("model.converters") + ["float8"] * options.flag(*old_switch)
    recipes = ("quantize.linear.float8.recipe_name", "quantize.dense.float8.recipe_name", "float8.recipe_name")
    for name in converters:
        if not re.search(r"float8|(^|\.)mx", name.lower()):
            options.found.not_modelled(f"{options.source('model.converters')}: {name}")
            continue
        recipe = options.choice(*recipes, among=_FLOAT8_RECIPES, otherwise="tensorwise")
        options.put("train.precision", "fp8", "model.converters", *old_switch)
        options.put("software.fp8_recipe", recipe if "float8" in name.lower() else "mxfp8", *recipes)
        options.not_modelled(*(key for key in options.entries if key.endswith(("float8_all_gather", "emulate"))))
