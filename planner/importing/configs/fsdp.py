"""FSDP as accelerate sets it up, under the names that accelerate, the Trainer and axolotl give its settings."""

import math

from ....models.base.fields import Reading
from ....models.catalogue import load_gpu
from ...exports.accelerate import ROTATIONS, Key
from ..findings import GPUS_PER_HOST, Basis, Findings, Known
from .common import ENGINE, Config, inverse, put_data_parallel, put_offload
from .options import Options

# FSDP1's strategies, by name and by number, as a ZeRO stage and whether it shards within each host only.
_STRATEGIES = {
    **dict.fromkeys(("full_shard", "1", "true"), (3, False)),
    **dict.fromkeys(("shard_grad_op", "2", "false"), (2, False)),
    **dict.fromkeys(("no_shard", "3"), (0, False)),
    **dict.fromkeys(("hybrid_shard", "4"), (3, True)),
    **dict.fromkeys(("hybrid_shard_zero2", "_hybrid_shard_zero2", "5"), (2, True)),
}
_HARMLESS = (
    *("transformer_layer_cls_to_wrap", "sync_module_states", "use_orig_params", "limit_all_gathers"),
    *("backward_prefetch", "backward_prefetch_policy", "forward_prefetch", "cpu_offload_pin_memory", "min_num_params"),
)


def spellings(key: str, *others: str) -> tuple[str, ...]:
    """accelerate repeats a section's name in its keys. Others may leave that out, and its flags have no section."""
    section, _, name = key.partition(".")
    prefix = "fsdp_" if section == "fsdp_config" else f"{section}_"
    names = (name.removeprefix(prefix), *others)
    return tuple(form for each in names for form in (f"{section}.{prefix}{each}", f"{section}.{each}", prefix + each))


def read_fsdp(options: Options, default_version: int, words_key: str = "fsdp") -> None:
    """`words_key` holds the Trainer's older form, such as `full_shard auto_wrap offload`."""
    words = [word.lower() for word in options.names(words_key)]
    version = options.count(*spellings(Key.FSDP_VERSION), otherwise=default_version)
    reshards = spellings(Key.RESHARDS)
    strategies = (*spellings("fsdp_config.sharding_strategy"), *reshards)
    keys = reshards if version > 1 and options.has(*reshards) else strategies
    worded = next((word for word in words if word in _STRATEGIES and "_" in word), "full_shard")
    zero, hybrid = options.choice(*keys, among=_STRATEGIES, otherwise=_STRATEGIES[worded])
    keys = (*keys, *[words_key] * bool(words))
    options.found.state("layout.zero", zero, options.source(*keys), Basis.INFERRED)  # over a trainer's default
    options.put("layout.zero", zero, *keys)
    options.found.state(ENGINE, f"FSDP{version}", options.source(*keys), Basis.INFERRED)
    if hybrid:
        options.put("layout.shard_size", _within_a_host, *keys)
    if version == 1:
        options.found.note("FSDP1 is priced as FSDP2")
    offloads = spellings(Key.OFFLOADS, "cpu_offload")
    put_offload(options, options.flag(*offloads, otherwise="offload" in words), *offloads)
    if options.flag(*spellings(Key.CHECKPOINTS)):
        options.put("layout.recompute", "full", *spellings(Key.CHECKPOINTS))
    if options.word(*spellings(Key.WRAPS), otherwise="transformer_based_wrap") != "transformer_based_wrap":
        options.list_key(options.key(*spellings(Key.WRAPS)) or "", "priced with one unit for each layer")
    options.ignore(*strategies, *spellings("fsdp_config.state_dict_type", *_HARMLESS))


def read_fsdp_config(config: Config) -> list[Findings]:
    """A file that holds a trainer's `fsdp_config` and nothing else."""
    options = config.options("FSDP config")
    options.found.default("software.framework", "transformers", "fsdp_config")
    read_fsdp(options, default_version=2)
    options.ignore(*(key for key in options.entries if key.startswith("_")))  # comments
    return [options.finish()]


def read_parallelism(options: Options) -> None:
    """accelerate's `parallelism_config`."""
    ulysses = spellings("parallelism_config.sp_size")
    replicate, shard = (options.key(*spellings(key)) or key for key in (Key.REPLICATE, Key.SHARD))
    put_data_parallel(options, replicate, shard)
    options.put_count("layout.tp", *spellings(Key.TP))
    if options.count(*ulysses) > 1:
        options.put_count("layout.cp", *ulysses)
        options.put("software.cp_kind", "all_to_all", *ulysses)
    elif options.put_count("layout.cp", *spellings(Key.CP)) > 1:
        kind = options.choice(*spellings(Key.ROTATION), among=inverse(ROTATIONS), otherwise="all_gather")
        options.put("software.cp_kind", kind, *spellings(Key.ROTATION))
    options.ignore(*spellings(Key.ROTATION, "cp_backend", "sp_backend", "sp_attn_implementation"))


def _within_a_host(known: Known) -> int:
    ranks = known.data_parallel() * known.count("layout.cp", 1)
    per_host = known.get(GPUS_PER_HOST) or load_gpu(known.need("cluster.gpu"), Reading()).host_gpus
    return math.gcd(ranks, int(per_host))
