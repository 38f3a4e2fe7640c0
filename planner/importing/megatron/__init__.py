"""Reads Megatron-LM's arguments, as a command line, a log's dump or another tool's config has them."""

from collections.abc import Mapping
from typing import Any

from ..findings import Findings
from ..sources import Command, Files
from .arguments import Arguments, Origin, values_of_words
from .model import read_model
from .plan import read_plan
from .savings import read_savings
from .software import read_software
from .unmodelled import list_unmodelled

_OWN_FLAGS = frozenset(
    {
        *("--num-layers", "--hidden-size", "--num-attention-heads", "--seq-length", "--micro-batch-size"),
        *("--global-batch-size", "--tensor-model-parallel-size", "--pipeline-model-parallel-size"),
        *("--expert-model-parallel-size", "--use-distributed-optimizer", "--sequence-parallel"),
    }
)
_OWN_PROGRAMS = ("pretrain_gpt.py", "pretrain_hybrid.py", "pretrain_mamba.py")
_OTHER_MODELS = ("pretrain_bert", "pretrain_t5", "pretrain_vlm", "pretrain_vision", "pretrain_retro")


def read_arguments(
    values: Mapping[str, Any],
    found: Findings,
    sources: Mapping[str, str] | None = None,
    origin: Origin = "config",
    deepspeed_config: str = "",
) -> None:
    """`values` are by Megatron's names, typed or as text. `sources` has the file's own key for a name."""
    args = Arguments(values, found, sources or {}, origin)
    read_model(args)
    read_plan(args, deepspeed_config)
    read_savings(args)
    read_software(args)
    list_unmodelled(args)


def read_command(command: Command, files: Files) -> list[Findings] | None:
    """None for another program."""
    program, flags = command.words[0], {word.partition("=")[0] for word in command.words}
    if len(flags & _OWN_FLAGS) < 2 and not program.endswith(_OWN_PROGRAMS):
        return None
    found = Findings(command.file, "Megatron-DeepSpeed launch" if "--deepspeed" in flags else "Megatron-LM launch")
    values, sources = values_of_words(command.words, found)
    config = files.find(path, command.folder) if isinstance(path := values.get("deepspeed_config"), str) else None
    read_arguments(values, found, sources, "flags", config.text if config else "")
    if any(name in program for name in _OTHER_MODELS):
        found.not_modelled(f"the model of {program}, priced as a decoder")
    return [found]
