"""The difference between two layouts, as what to edit in the user's own tool."""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from ...models.base.errors import InputError
from ...models.workload.workload import features_of
from ..exports import megatron
from ..exports.megatron.plan_flags import plan_flags
from ..exports.megatron.table import ARGUMENTS, BY_KEY, Argument
from ..importing.findings import ACCUMULATION, Basis, Setting
from .attempt import Attempt
from .tools import JOB_FILE, Spellings, Tool

# These follow from the others, so a tool need have no word for them.
_DERIVED = frozenset(
    {
        *("dp", "shards", "sequence_parallel", "accumulation", "global_batch_size", "micro_batch_tokens"),
        *("flushed_micro_batches", "flushed_sequences", "pipeline_micro_batches", "pipeline_micro_batch_size"),
        *("split", "running_cp_kind"),
    }
)
_ARGUMENTS = {argument.flag: argument for argument in ARGUMENTS}
_MEGATRON_FLAGS = {key: argument.flag for key, argument in BY_KEY.items()} | {
    "layout.stage_layers": "--pipeline-model-parallel-layout",
    "layout.recompute": "--recompute-granularity",
}
_BATCH_KEYS = {"micro_batch_size": "layout.micro_batch_size", "accumulation": ACCUMULATION}
_TRAINER_BATCH = re.compile("per_device_train_batch_size|gradient_accumulation_steps")
_KEYS = {flag: key for key, flag in _MEGATRON_FLAGS.items()}


class Edits(NamedTuple):
    lines: list[str]
    unspelt: list[str]  # settings that differ, and that the tool has no known word for


class Editor(NamedTuple):
    """Where the user's own layout cannot be worked out, `theirs` is a stand-in, and `mended` the keys it differs in."""

    tool: Tool
    theirs: Attempt
    sources: Mapping[str, Setting]
    mended: Collection[str] = ()

    def edits(self, new: Attempt) -> Edits:
        before, after = (_with_conditional_keys(each) for each in (self.theirs, new))
        unsure = {key.partition(".")[2] for key in self.mended}
        unsure |= {"accumulation", "pipeline_micro_batch_size"} if unsure else set()
        differing = [name for name, value in after.items() if value != before[name] or name in unsure]
        lines = [f"launch on {new.layout.num_gpus:,} GPUs"] * ("num_gpus" in differing)
        idle = {"num_gpus", *["cp_kind"] * (new.layout.cp == 1)}
        differing = [name for name in differing if name not in idle]
        if "gpus_per_rack" in differing:
            differing.remove("gpus_per_rack")
            lines.append(f"use {new.layout.gpus_per_rack or 'all'} GPUs of each rack")
        if self.tool.spellings is None:
            unspelt = [name for name in differing if name in ("lora.rank", "compiled")]
            return Edits([*lines, *self._megatron(new, differing), *self._kept_batch(after, differing)], unspelt)
        if self.tool is JOB_FILE:
            return Edits([f"{name}: {_text(after[name])}" for name in differing if name not in _DERIVED], [])
        words = {name.replace(".", "_"): _text(value) for name, value in after.items()}
        templates = {name: self._template(self.tool.spellings, name, after) for name in differing}
        filled = (it.format(**words, key=self._key_of(name)) for name, it in templates.items() if it)
        lines += dict.fromkeys(line for text in filled for line in text.split("\n"))
        return Edits(lines, [name for name, template in templates.items() if template is None and name not in _DERIVED])

    def _template(self, spellings: Spellings, name: str, settings: Mapping[str, Any]) -> str | None:
        """A setting that has lost its meaning needs no edit."""
        is_even = name in ("split", "stage_layers") and len(set(settings["split"] or ())) == 1
        if is_even and "even_split" in spellings and not self._stated("layout.stage_layers"):
            return str(spellings["even_split"])
        if (value := settings[name]) is None and name != "recompute_layers":
            return ""
        template = spelling.get(value) if isinstance(spelling := spellings.get(name), Mapping) else spelling
        return self._in_their_key(name, template) if template and _TRAINER_BATCH.search(template) else template

    def _in_their_key(self, name: str, template: str) -> str:
        """The batch may stand in an engine's config, or under a script's own name for it."""
        key = _BATCH_KEYS[name]
        if not (theirs := self._stated(key)):
            return "" if key == ACCUMULATION and self._stated("train.global_batch_size") else template
        is_json = self.sources[key].file.endswith(".json")
        form = "{} " if theirs.startswith("--") else '"{}": ' if is_json else "{}: "
        return f"{form.format(theirs).replace('{', '{{').replace('}', '}}')}{{{name}}}"

    def _key_of(self, name: str) -> str:
        own = self.sources.get(f"layout.{name}") or self.sources.get(f"software.{name}")
        return own.source if own and own.basis is not Basis.GIVEN else name

    def _kept_batch(self, settings: Mapping[str, Any], differing: list[str]) -> list[str]:
        """Where the files do not state Megatron's global batch, it would follow the new layout."""
        if "accumulation" not in differing or "global_batch_size" in differing or ACCUMULATION not in self.sources:
            return []
        if theirs := self._stated(ACCUMULATION):
            return [f"{theirs}: {settings['accumulation']}"]
        return [self._written("--global-batch-size", [str(settings["global_batch_size"])])]

    def all_edits(self, new: Attempt) -> tuple[str, ...]:
        """With the environment. What the tool has no known word for is given in the job file's."""
        lines, unspelt = self.edits(new)
        return (*lines, *(f"set {name} to {_text(new.settings[name])}" for name in unspelt), *self._variables(new))

    def _variables(self, new: Attempt) -> list[str]:
        """Those of the environment that the new layout needs, and theirs did not."""
        if self.tool.spellings is not None:
            return []
        old = _megatron_environment(self.theirs)
        return [f"export {name}={it}" for name, it in _megatron_environment(new).items() if old.get(name) != it]

    def _megatron(self, new: Attempt, differing: list[str]) -> Iterator[str]:
        before, after = _megatron_flags(self.theirs), _megatron_flags(new)
        before |= {_MEGATRON_FLAGS[key]: ["another"] for key in self.mended if key in _MEGATRON_FLAGS}
        if "tp" in differing and new.job.model.experts:  # left unsaid, it would follow tp
            before.pop(_MEGATRON_FLAGS["layout.etp"], None)
        absent = {_MEGATRON_FLAGS.get(key) for key in self.mended if self.sources and not self._stated(key)}
        dropped = [flag for flag in before if flag not in after and flag not in absent]
        if not self.tool.key_form:  # they may have said it with a flag that the export does not use
            for key, flag in _MEGATRON_FLAGS.items():
                theirs = self._stated(key)
                if re.fullmatch(r"--[\w-]+", theirs) and theirs not in before and before.get(flag) != after.get(flag):
                    dropped = [each for each in dropped if each != flag] + [theirs]
        yield from (self._written(flag, values) for flag, values in after.items() if before.get(flag) != values)
        yield from self._dropped(list(dict.fromkeys(dropped)))

    def _dropped(self, flags: list[str]) -> Iterator[str]:
        """Another tool may have a switch or recompute on by default, so there it is turned off in so many words."""
        switches = [
            flag for flag in flags if self.tool.key_form and flag in _ARGUMENTS and _ARGUMENTS[flag].kind is bool
        ]
        yield from (self._written(flag, [_text(_ARGUMENTS[flag].usual)]) for flag in switches)
        if self.tool.key_form and (flag := _MEGATRON_FLAGS["layout.recompute"]) in flags:
            switches.append(flag)
            yield self._written(flag, ["none" if self.tool.key_form.startswith("-") else "null"])
        if others := [self._written(flag, None) for flag in flags if flag not in switches]:
            yield f"drop {' '.join(others)}"

    def _written(self, flag: str, values: list[str] | None) -> str:
        """With no values, the name alone. A config that holds Megatron's arguments knows them by their names."""
        if not self.tool.key_form:
            return shlex.join([flag, *(values or ())])
        argument = _argument(flag)
        section, dot, _ = (self._own_key("layout.tp") or "").rpartition(".")
        name = self._own_key(_KEYS.get(flag, "")) or f"{section}{dot}{argument.name}"
        if values is None:
            return self.tool.key_form.format(name, "").rstrip(": ")
        several = " ".join(values) if self.tool.key_form.startswith("-") else f"[{', '.join(values)}]"
        one = shlex.join(values or [_text(not argument.usual)])
        return self.tool.key_form.format(name, several if len(values) > 1 else one)

    def _stated(self, key: str) -> str:
        """The words that the user's files say it in, if they do."""
        own = self.sources.get(key)
        return own.source if own and own.basis in (Basis.STATED, Basis.OVERRIDE) else ""

    def _own_key(self, key: str) -> str | None:
        own = self.sources.get(key)
        named = own and own.basis is not Basis.GIVEN and re.fullmatch(r"-*([\w.]+)", own.source)
        return named[1] if named else None


def _argument(flag: str) -> Argument:
    """A switch that the table lacks is known by its name, less any `no`."""
    return _ARGUMENTS.get(flag) or Argument(flag.replace("--no-", "--"), flag.startswith("--no-"))


def _with_conditional_keys(made: Attempt) -> dict[str, Any]:
    """Some tools have keys that count only in a pipeline, or that join two settings."""
    settings, pipelined = made.settings, made.layout.pp > 1
    in_pipeline = {
        "schedule": settings["schedule"],
        "split": list(made.layout.stage_layers),
        "pipeline_micro_batch_size": settings["micro_batch_size"],
        "pipeline_micro_batches": settings["flushed_micro_batches"],
    }
    return settings | {name: value if pipelined else None for name, value in in_pipeline.items()}


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(str, value))}]"
    return "null" if value is None else str(value).lower()


def _megatron_flags(attempt: Attempt) -> dict[str, list[str]]:
    flags = plan_flags(attempt.workload, attempt.layout, features_of(attempt.workload, attempt.layout))
    return {str(flag): [str(value) for value in values] for flag, *values in flags if flag != "--train-iters"}


def _megatron_environment(attempt: Attempt) -> Mapping[str, str]:
    try:
        return megatron.write(attempt.workload, attempt.layout).environment
    except InputError:  # a model that only the user's own code builds
        return {}
