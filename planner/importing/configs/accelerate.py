"""accelerate's launch config and the flags of `accelerate launch`, with the defaults of its release 1.16."""

from ...exports.accelerate import Key
from ...exports.deepspeed import Key as DeepSpeedKey
from ..findings import ACCUMULATION, Basis, Findings
from .common import Config, assume
from .deepspeed import read_deepspeed, read_named_deepspeed
from .fsdp import read_fsdp, read_parallelism
from .options import Entry, Options

_PRECISIONS = {"no": "fp32", "false": "fp32", "bf16": "bf16", "fp16": "fp16", "fp8": "fp8"}
# accelerate's own few keys for DeepSpeed, and those that it makes of them.
_DEEPSPEED_KEYS = {
    "zero_stage": DeepSpeedKey.STAGE,
    "offload_optimizer_device": DeepSpeedKey.OPTIMIZER_DEVICE,
    "offload_param_device": DeepSpeedKey.WEIGHTS_DEVICE,
}
_DEFAULT_STAGE = 2
_ENGINES = (
    "no",
    "false",
    "fsdp",
    "deepspeed",
    "megatron_lm",
    *(f"multi_{kind}" for kind in ("gpu", "npu", "xpu", "mlu", "musa")),
)


def is_accelerate(config: Config) -> bool:
    return config.has(Key.ENGINE, "compute_environment")


def read_accelerate(config: Config) -> list[Findings]:
    options = config.options("accelerate config")
    implied = "fsdp" if options.under("fsdp_config") else ""
    engine, others = options.choice(Key.ENGINE, among={name: name for name in _ENGINES}, otherwise=implied), []
    if engine == "deepspeed" or options.flag("use_deepspeed"):
        others = _deepspeed(options, config)
    else:
        options.found.default("software.framework", "transformers", options.source(Key.ENGINE))
        if engine == "fsdp" or options.flag("use_fsdp"):
            read_fsdp(options, default_version=1)
        else:
            options.found.default("layout.zero", 0, options.source(Key.ENGINE))
        if engine == "megatron_lm":
            options.list_key(Key.ENGINE, "priced as plain data parallelism; import Megatron's own arguments")
        _script_settings(options)
    options.ignore("fsdp_config" * (engine != "fsdp"), "deepspeed_config")
    ranks = options.size(Key.RANKS) or (1 if engine in ("no", "false") else None)
    options.put("cluster.num_gpus", ranks, Key.RANKS)
    read_parallelism(options)
    _precision(options)
    compiler = (Key.COMPILER, "dynamo_backend")
    if options.word(*compiler, otherwise="no") not in ("no", "false"):
        options.put("software.compiled", True, *compiler)
    options.ignore(Key.COMPILES_LAYERS, "use_parallelism_config")
    return [options.finish(), *others]


def _script_settings(options: Options) -> None:
    why = "the training script sets the micro-batch, which was taken as 1; --micro-batch-size gives it"
    assume(options, "layout.micro_batch_size", 1, "per_device_train_batch_size", why)
    why = "the training script may recompute layers, and was taken not to; --recompute gives it"
    assume(options, "layout.recompute", "none", Key.CHECKPOINTS, why)


def _precision(options: Options) -> None:
    """A trainer's own --bf16 wins over it."""
    precision = options.choice(Key.PRECISION, among=_PRECISIONS, otherwise="fp32")
    if precision == "fp32":
        assume(options, "train.precision", precision, Key.PRECISION)
    else:
        options.put("train.precision", precision, Key.PRECISION, at_most=Basis.INFERRED)
    backend = (Key.FP8_BACKEND, "fp8_backend")
    if precision != "fp8" or options.word(*backend) == "ao":
        options.ignore("fp8_config", *backend)


def _deepspeed(options: Options, config: Config) -> list[Findings]:
    if key := options.key("deepspeed_config.deepspeed_config_file", "deepspeed_config_file"):
        return read_named_deepspeed(options, key, config)
    accumulation = ("deepspeed_config.gradient_accumulation_steps", "gradient_accumulation_steps")
    if options.word(*accumulation) != "auto":  # a trainer's own wins
        options.put(ACCUMULATION, options.size(*accumulation), *accumulation, at_most=Basis.INFERRED)
    entries = {}
    for name, its in _DEEPSPEED_KEYS.items():
        keys = (f"deepspeed_config.{name}", name)
        absent = Entry(_DEFAULT_STAGE if its == DeepSpeedKey.STAGE else None, options.source(*keys), Basis.DEFAULT)
        entries[str(its)] = options.entries.get(options.key(*keys) or "", absent)
    options.ignore("zero3_init_flag")
    return read_deepspeed(config._replace(entries=entries, absent_prefix="DeepSpeed's "))
