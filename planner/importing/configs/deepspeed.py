"""DeepSpeed's JSON config, with the defaults of its release 0.20."""

import re

from ....models.base.errors import InputError
from ....models.base.scalars import tidy
from ....models.frameworks import zero
from ...exports.deepspeed import FUSED_TP_LOSS, Key
from ..findings import ACCUMULATION, Basis, Findings, Known
from ..sources import is_unknown
from .common import ENGINE, TRAINER, Config, assume, content_of, default_data_parallel, find_config, put_optimizer
from .options import Entry, Options, entries_of

_ZERO = "zero_optimization"
# The sizes that estimates assume, and the stages at which each counts.
_PRICED_ELEMENTS = {
    Key.REDUCE_BUCKET: (zero.BUCKET_ELEMENTS, (1, 2, 3)),
    Key.GATHER_BUCKET: (zero.BUCKET_ELEMENTS, (1, 2)),
    f"{_ZERO}.sub_group_size": (zero.SUB_GROUP_ELEMENTS, (3,)),
    f"{_ZERO}.stage3_max_live_parameters": (zero.LIVE_ELEMENTS, (3,)),
    f"{_ZERO}.stage3_max_reuse_distance": (zero.LIVE_ELEMENTS, (3,)),
    f"{_ZERO}.stage3_prefetch_bucket_size": (zero.PREFETCH_ELEMENTS, (3,)),
}
_UNPRICED = (Key.SPLITS_CHECKPOINTS, Key.HOST_CHECKPOINTS, "torch_autocast.enabled", "amp.enabled")
_HARMLESS = (Key.OWN_OPTIMIZER, Key.DISPATCHED_TOKENS, Key.EP_PRESET, Key.SPLITS_EMBEDDING, Key.SPLITS_HEAD)
_HARMLESS_IN_ZERO = ("allgather_partitions", "stage3_param_persistence_threshold", "round_robin_gradients")


def is_deepspeed(config: Config) -> bool:
    if config.has("pipe_parallel_size"):  # GPT-NeoX's, whose batch and layout are not DeepSpeed's
        return False
    return config.has(_ZERO, Key.MICRO_BATCH, Key.BF16, Key.FP16) or (
        config.has(Key.GLOBAL_BATCH) and config.has("optimizer.type", "steps_per_print", "gradient_clipping")
    )


def read_deepspeed(config: Config) -> list[Findings]:
    options = config.options("DeepSpeed config")
    automatic = {key for key, entry in options.entries.items() if tidy(str(entry.value)).lower() == "auto"}
    options.entries |= {key: options.entries[key]._replace(value=None) for key in automatic}
    # Megatron-DeepSpeed has such a config too, and its script says what it is.
    options.found.state("software.framework", "deepspeed", options.source(Key.STAGE), Basis.INFERRED)
    options.found.state(ENGINE, "DeepSpeed", options.source(Key.STAGE))
    _batch(options, automatic)
    _numerics(options, automatic)
    _zero(options, automatic)
    _model_parallelism(options)
    options.not_modelled(*_UNPRICED)
    options.ignore(*_HARMLESS, *(f"{_ZERO}.{name}" for name in _HARMLESS_IN_ZERO), "optimizer.params")
    return [options.finish()]


def read_named_deepspeed(options: Options, key: str, config: Config) -> list[Findings]:
    """The config that a trainer's `key` holds or names. One that is not at hand is judged by its name."""
    if inline := {name.removeprefix(f"{key}."): options.entries[name] for name in options.under(key)}:
        options.ignore(key)
        return read_deepspeed(config._replace(entries=inline, absent_prefix=f"{options.source(key)}."))
    path, source = str(options.written(key)), options.source(key)
    if named := find_config(config.files, path, config.folder, _ZERO):
        return read_deepspeed(Config(entries_of(content_of(named)), named.name, named.folder, config.files))
    found = Findings(config.file, options.found.kind)
    found.state("software.framework", "deepspeed", source)
    found.state(ENGINE, "DeepSpeed", source)
    name = path.rpartition("/")[2].lower()
    if not (stage := re.search(r"(?:zero|stage|(?<![a-z])z)[-_]?(?:stage)?[-_]?([0-3])(?!\d)", name)):
        found.ask("layout.zero", f"{source} is {path}, which is {'set elsewhere' if is_unknown(path) else 'not here'}")
        return [found]
    offloads = ("offload" in name or "cpu" in name) and not re.search(r"no[-_]?offload", name)
    only_weights = name.removesuffix(".json").endswith("params")
    found.state("layout.zero", int(stage[1]), source, Basis.INFERRED)
    found.state("layout.offload.optimizer", (offloads and not only_weights) or None, source, Basis.INFERRED)
    found.state("layout.offload.weights", (offloads and stage[1] == "3") or None, source, Basis.INFERRED)
    if "." in name:
        taken = f"ZeRO stage {stage[1]}{' with offload' * offloads}"
        found.note(f"{source} is {path}, which is not here. By its name it was taken as {taken}; give that file too")
    else:  # one of ms-swift's own configs
        found.state("software.dp_overlap", False, source, Basis.INFERRED)
    return [found]


def read_deepspeed_flags(options: Options, config: Config) -> list[Findings]:
    """DeepSpeed-Chat, OpenRLHF and their kin write the config themselves, from a few flags."""
    options.key("zero_stage")
    entries = {str(Key.STAGE): options.entries["zero_stage"]}
    for key, switches in ((Key.OPTIMIZER_DEVICE, ("offload", "adam_offload")), (Key.WEIGHTS_DEVICE, ("offload",))):
        if options.flag(*switches):
            entries[str(key)] = Entry("cpu", options.source(*switches))
    return read_deepspeed(config._replace(entries=entries, absent_prefix="DeepSpeed's "))


def _batch(options: Options, automatic: set[str]) -> None:
    """Any two of the three give the third. With one alone, there is no accumulation."""
    keys = Key.GLOBAL_BATCH, Key.MICRO_BATCH, Key.ACCUMULATION
    batch, micro, accumulation = (options.count(key, otherwise=0) for key in keys)
    for job_key, key in zip(("train.global_batch_size", "layout.micro_batch_size", ACCUMULATION), keys, strict=True):
        options.put(job_key, options.size(key), key)

    def share(divisor: int, what: str) -> int:
        if batch % divisor:
            problem = f"{batch} is no multiple of {what} = {divisor}, so DeepSpeed would not start"
            raise InputError(problem, field=options.source(Key.GLOBAL_BATCH), file=options.found.file)
        return batch // divisor

    def micro_batch_size(known: Known) -> int:
        return share((accumulation or 1) * known.data_parallel(), "accumulation x dp")

    if batch and micro and accumulation:
        dp = share(micro * accumulation, "micro-batch x accumulation")
        options.put("layout.dp", dp, Key.GLOBAL_BATCH, at_most=Basis.INFERRED)
    elif batch and not micro and Key.MICRO_BATCH not in automatic:
        options.put("layout.micro_batch_size", micro_batch_size, *keys[1::-1], at_most=Basis.INFERRED)
    elif not micro:
        why = f"{Key.MICRO_BATCH} is left to the trainer, and was taken as 1; --micro-batch-size gives it"
        assume(options, "layout.micro_batch_size", 1, Key.MICRO_BATCH, why)
    elif not batch and Key.ACCUMULATION not in automatic:
        assume(options, ACCUMULATION, 1, Key.ACCUMULATION)

    def left_open(known: Known) -> None:
        if not known.get(TRAINER):
            options.found.ask("train.global_batch_size", "the batch is `auto`, so the trainer's arguments set it")

    if automatic.intersection(keys):
        options.found.later("train.global_batch_size", left_open, Key.GLOBAL_BATCH, Basis.DEFAULT)
    default_data_parallel(options, Key.GLOBAL_BATCH)


def _numerics(options: Options, automatic: set[str]) -> None:
    switches = {"bf16": (Key.BF16, "bfloat16.enabled"), "fp16": (Key.FP16,)}
    precision = next((name for name, keys in switches.items() if options.flag(*keys)), None)
    left_open = next((name for name, keys in switches.items() if automatic.intersection(keys)), None)
    if precision:
        options.put("train.precision", precision, *switches[precision], at_most=Basis.INFERRED)
    elif left_open:
        why = f"the precision is `auto`, and was taken as {left_open}; --precision gives it"
        assume(options, "train.precision", left_open, switches[left_open][0], why)
    else:
        assume(options, "train.precision", "fp32", Key.BF16)
    if options.has(Key.OPTIMIZER):
        put_optimizer(options, Key.OPTIMIZER)
    gradients = options.dtype(Key.GRADIENT_DTYPE, otherwise="")
    if gradients == "fp32" and (precision or left_open):
        options.put("train.gradient_dtype", gradients, Key.GRADIENT_DTYPE)
    for key in (Key.REDUCED_DTYPE, Key.CP_REDUCED_DTYPE):
        if options.dtype(key, otherwise="") not in ("", gradients or precision or left_open or "fp32"):
            options.list_key(key, "gradients are priced as reduced in the dtype that keeps them")
    if options.flag(Key.NO_MASTER_WEIGHTS):
        options.put("train.master_weights", False, Key.NO_MASTER_WEIGHTS)
    if options.flag(Key.BF16_STATE):
        options.put("train.optimizer_state_dtype", "bf16", Key.BF16_STATE)


def _zero(options: Options, automatic: set[str]) -> None:
    key: str
    stage = options.count(Key.STAGE, otherwise=int(options.flag(_ZERO)), least=0)
    options.found.state("layout.zero", stage, options.source(Key.STAGE), Basis.INFERRED)  # over a trainer's default
    options.put("layout.zero", stage, Key.STAGE)
    options.put("software.dp_overlap", options.flag(Key.OVERLAP, otherwise=stage == 3), Key.OVERLAP)
    for part, key, old, least_stage in (
        ("optimizer", Key.OPTIMIZER_DEVICE, "cpu_offload", 1),
        ("weights", Key.WEIGHTS_DEVICE, "cpu_offload_params", 3),
    ):
        device = options.word(key, otherwise="cpu" if options.flag(f"{_ZERO}.{old}") else "none")
        share = options.real(Key.OPTIMIZER_SHARE, otherwise=1) if part == "optimizer" and stage == 3 else 1
        offloads = device != "none" and stage >= least_stage
        options.put(f"layout.offload.{part}", (share == 1 or share) if offloads else None, key, f"{_ZERO}.{old}")
        if offloads and device != "cpu":
            options.list_key(key, "priced as the host's memory")
        options.ignore(key.rpartition(".")[0])
    for key, (priced, stages) in _PRICED_ELEMENTS.items():
        if key in automatic:
            options.entries[key] = Entry("auto", options.source(key))
        if (key in automatic or options.real(key, otherwise=priced) != priced) and stage in stages:
            options.list_key(key, f"priced at {priced:,} elements")
        options.ignore(key)
    for key in (Key.CONTIGUOUS, Key.REDUCE_SCATTER):
        if not options.flag(key, otherwise=True) and options.word(Key.OPTIMIZER) != "muon":
            options.list_key(key)
    for key in (f"{_ZERO}.zero_hpz_partition_size", f"{_ZERO}.mics_shard_size"):
        if (options.size(key) or 1) > 1:
            options.list_key(key, "priced as sharded over all ranks")


def _model_parallelism(options: Options) -> None:
    if tp := options.size(Key.TP, "tensor_parallel.tp.tp_size"):
        options.put("layout.tp", tp, Key.TP, "tensor_parallel.tp.tp_size")
        options.put("software.tp_overlap", options.flag(Key.TP_OVERLAP), Key.TP_OVERLAP)
        if options.has(Key.TP_LOSS):
            options.put("software.fused_loss", options.word(Key.TP_LOSS) == FUSED_TP_LOSS, Key.TP_LOSS)
    if options.flag(Key.HAS_EP):
        options.put_count("layout.ep", Key.EP)
        options.put_count("layout.etp", Key.ETP)
        if options.word(Key.DISPATCHER) == "deepep":
            options.put("software.dispatcher", "deepep", Key.DISPATCHER)
    options.ignore(Key.EP, Key.ETP)
    if options.has("sequence_parallel_size"):
        options.put_count("layout.cp", "sequence_parallel_size")
    elif options.has(Key.CP_REDUCED_DTYPE):
        options.found.ask("layout.cp", f"{Key.CP_REDUCED_DTYPE} is set, but the training script has Ulysses' degree")
    options.put("layout.pp", options.size(Key.PP), Key.PP)
    if options.size(Key.PP_CHECKPOINTS):
        options.put("layout.recompute", "full", Key.PP_CHECKPOINTS)
    recompute = "full" if options.under("activation_checkpointing") else "none"
    why = f"the training script chooses what is recomputed, which was taken as {recompute}; --recompute gives it"
    assume(options, "layout.recompute", recompute, "activation_checkpointing", why)
