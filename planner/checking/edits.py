"""The difference between two layouts, as what to edit in the user's own tool."""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from ...models.base.errors import InputError
from ...models.workload.workload import features_of
from ..exports import megatron
from ..exports.megatron.plan_flags import plan_flags
from ..importing.findings import Basis, Setting
from .attempt import Attempt
from .tools import JOB_FILE, Spellings, Tool

# These follow from the others, so a tool need have no word for them.
_DERIVED = frozenset(
    {
        *("dp", "shards", "sequence_parallel", "accumulation", "global_batch_size", "micro_batch_tokens"),
        *("flushed_micro_batches", "flushed_sequences", "pipeline_micro_batches", "pipeline_micro_batch_size"),
    }
)
_MEGATRON_FLAGS = {
    "layout.tp": "--tensor-model-parallel-size",
    "layout.pp": "--pipeline-model-parallel-size",
    "layout.cp": "--context-parallel-size",
    "layout.ep": "--expert-model-parallel-size",
    "layout.etp": "--expert-tensor-parallel-size",
    "layout.vpp": "--num-virtual-stages-per-pipeline-rank",
    "layout.stage_layers": "--pipeline-model-parallel-layout",
    "layout.sequence_parallel": "--sequence-parallel",
    "layout.micro_batch_size": "--micro-batch-size",
    "layout.recompute": "--recompute-granularity",
    "train.global_batch_size": "--global-batch-size",
}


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
        before, after = (_with_pipeline_keys(each.settings) for each in (self.theirs, new))
        unsure = {key.partition(".")[2] for key in self.mended}
        unsure |= {"accumulation", "pipeline_micro_batch_size"} if unsure else set()
        differing = [name for name, value in after.items() if value != before[name] or name in unsure]
        lines = [f"launch on {new.layout.num_gpus:,} GPUs"] * ("num_gpus" in differing)
        differing = [name for name in differing if name != "num_gpus"]
        if "gpus_per_rack" in differing:
            differing.remove("gpus_per_rack")
            lines.append(f"use {new.layout.gpus_per_rack or 'all'} GPUs of each rack")
        if self.tool.spellings is None:
            unspelt = [name for name in differing if name in ("lora.rank", "compiled")]
            return Edits(lines + list(self._megatron(new, differing)), unspelt)
        if self.tool is JOB_FILE:
            return Edits([f"{name}: {_text(after[name])}" for name in differing if name not in _DERIVED], [])
        words = {name.replace(".", "_"): _text(value) for name, value in after.items()}
        words["stage_layers"] = _text(list(new.layout.stage_layers))
        templates = {name: _template(self.tool.spellings, name, after[name]) for name in differing}
        lines += dict.fromkeys(template.format(**words) for template in templates.values() if template)
        return Edits(lines, [name for name, template in templates.items() if template is None and name not in _DERIVED])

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
        dropped = [flag for flag in before if flag not in after]
        if not self.tool.key_form:  # they may have said it with a flag that the export does not use
            for key, flag in _MEGATRON_FLAGS.items():
                own = self.sources.get(key)
                theirs = own.source if own and own.basis in (Basis.STATED, Basis.OVERRIDE) else ""
                if re.fullmatch(r"--[\w-]+", theirs) and theirs not in before and before.get(flag) != after.get(flag):
                    dropped = [each for each in dropped if each != flag] + [theirs]
        yield from (self._written(flag, values) for flag, values in after.items() if before.get(flag) != values)
        if dropped:
            yield f"drop {' '.join(self._written(flag, None) for flag in dict.fromkeys(dropped))}"

    def _written(self, flag: str, values: list[str] | None) -> str:
        """With no values, the name alone."""
        if not self.tool.key_form:
            return shlex.join([flag, *(values or ())])
        key = next((key for key, its in _MEGATRON_FLAGS.items() if its == flag), "")
        name, own = flag[2:].replace("-", "_"), self.sources.get(key)
        if own and own.basis is not Basis.GIVEN and " " not in own.source:
            name = own.source.lstrip("-")
        if values is None:
            return self.tool.key_form.format(name, "").rstrip(": ")
        if name.startswith("no_") and not values:
            name, values = name.removeprefix("no_"), ["false"]
        several = " ".join(values) if self.tool.key_form.startswith("-") else f"[{', '.join(values)}]"
        return self.tool.key_form.format(name, several if len(values) > 1 else shlex.join(values or ["true"]))


def _with_pipeline_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """Some tools have keys that count only in a pipeline."""
    pipelined = settings["pp"] > 1
    return settings | {
        "pipeline_micro_batch_size": settings["micro_batch_size"] if pipelined else None,
        "pipeline_micro_batches": settings["flushed_micro_batches"] if pipelined else None,
    }


def _template(spellings: Spellings, name: str, value: Any) -> str | None:
    """A setting that has lost its meaning needs no edit."""
    if value is None and name not in ("stage_layers", "recompute_layers"):
        return ""
    spelling = spellings.get(name)
    return spelling.get(value) if isinstance(spelling, Mapping) else spelling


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
