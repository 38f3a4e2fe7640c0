"""Which tool a config belongs to, by its keys."""

from collections.abc import Callable, Mapping
from typing import Any

from ....models.base.errors import InputError
from ....models.base.messages import located, printable
from ..findings import Findings, NoSettingsError
from ..kinds import kind_of
from ..sources import Files, Source
from .accelerate import is_accelerate, read_accelerate
from .automodel import is_automodel, read_automodel
from .common import Config, content_of
from .deepspeed import is_deepspeed, read_deepspeed
from .fsdp import read_fsdp_config
from .interpolation import expanded
from .llama_factory import has_other_trainer, read_factory
from .megatron_core import is_primus, is_swift_megatron, read_primus, read_swift_megatron
from .megatron_yaml import is_megatron_yaml, read_megatron_yaml
from .nanotron import is_nanotron, read_nanotron
from .nemo import is_nemo, read_nemo
from .options import Entries, entries_of
from .plan_file import is_plan, plan_with, read_plan
from .recipes import read_python
from .torchtitan import is_torchtitan, read_torchtitan
from .trainer import dialect_of, read_trainer
from .verl import is_verl, read_verl

Reader = Callable[[Config], list[Findings]]
# Tools share keys, so those with the most telling ones come first.
_READERS: tuple[tuple[Callable[[Config], object], Reader], ...] = (
    (is_plan, read_plan),
    (is_primus, read_primus),
    (is_automodel, read_automodel),
    (is_nanotron, read_nanotron),
    (is_verl, read_verl),
    (has_other_trainer, read_factory),
    (is_swift_megatron, read_swift_megatron),
    (is_megatron_yaml, read_megatron_yaml),
    (is_nemo, read_nemo),
    (is_torchtitan, read_torchtitan),
    (is_accelerate, read_accelerate),
    (is_deepspeed, read_deepspeed),
    (dialect_of, read_trainer),
    (lambda config: config.has("fsdp_config"), read_fsdp_config),
)
_TOOLS = "torchtitan, DeepSpeed, accelerate, the Trainer, LLaMA-Factory, axolotl, ms-swift, NeMo, nanotron and Primus"


def read_config(source: Source, files: Files) -> list[Findings]:
    """A YAML, JSON or TOML file, or a Python recipe."""
    if is_python(source):
        with located(file=source.name):
            found = read_python(source, files)
        if found is None:
            fix = "It is never run. Give the command that starts it, or a log."
            raise NoSettingsError(
                "this Python holds no recipe and no TrainingArguments", file=printable(source.name), fix=fix
            )
        return found
    content = content_of(source)
    if (found := read_mapping(content, source, files)) is None:
        keys = printable(", ".join(list(content)[:5]))[:120]
        problem = f"this is neither a job nor a config that can be imported; its keys start with {keys}"
        raise InputError(problem, file=printable(source.name), fix=f"The configs of {_TOOLS} are read.")
    return found


def read_mapping(content: Mapping[str, Any], source: Source, files: Files) -> list[Findings] | None:
    """The same for a config that a log dumped. None: it is of no tool that is known."""
    return read_entries(entries_of(content), source, files, {})


def read_entries(
    entries: Entries, source: Source, files: Files, environment: Mapping[str, str], reader: Reader | None = None
) -> list[Findings] | None:
    entries, defaulted = expanded(entries, environment)
    config = Config(entries, source.name, source.folder, files, text=source.text)
    if not (reader := reader or next((read for applies, read in _READERS if applies(config)), None)):
        return None
    found = reader(config)
    used = {setting.source for each in found for setting in each.settings.values()}
    for key, variable in defaulted.items():
        if entries[key].source in used:
            found[0].note(
                f"${variable} is not set here, so {entries[key].source} takes its default, {entries[key].value}"
            )
    return [*found, *plan_with(source, files)] if reader in (read_accelerate, read_deepspeed) else found


def is_python(source: Source) -> bool:
    return source.name.endswith(".py") or kind_of(source.text, source.name) == "python"
