"""Megatron-LM's own arguments in a YAML or JSON file, under sections of any name."""

from ..findings import Findings
from .common import Config
from .megatron_core import SHAPE, renamed, state_arguments
from .options import Entries

_OF_A_RUN = ("micro_batch_size", "tensor_model_parallel_size")
_OF_NEMO = (
    *("trainer", "exp_manager", "training.model", "train.train_iters"),
    *("model.tensor_model_parallel_size", "model.encoder_seq_length"),
)
_NAMES = {"num_moe_experts": "num_experts"}


def is_megatron_yaml(config: Config) -> bool:
    names = _arguments(config.entries).keys()
    return names >= {*SHAPE, "num_attention_heads"} and not (names.isdisjoint(_OF_A_RUN) or config.has(*_OF_NEMO))


def read_megatron_yaml(config: Config) -> list[Findings]:
    arguments = _arguments(config.entries)
    options = config._replace(entries=arguments).options("Megatron-LM config")
    options.found.note("its keys were read as Megatron-LM's arguments, whatever their section")
    state_arguments(options, renamed(arguments, _NAMES), config.absent_prefix)
    options.found.state("cluster.num_gpus", options.size("world_size"), options.source("world_size"))
    return [options.finish()]


def _arguments(entries: Entries) -> Entries:
    """A key may be written as its flag, and wandb keeps each value under `value`."""
    arguments: Entries = {}
    for key, entry in entries.items():
        name = key.removesuffix(".value").rpartition(".")[2]
        if name not in arguments or entry.value is not None:
            arguments[name] = entry
    return arguments
