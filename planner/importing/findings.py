"""What a reader finds in one file, and what is known once several files are put together."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from ...models.architecture.model import Architecture
from ...models.base.errors import InputError
from ...models.base.messages import located, shown
from ...models.base.scalars import parse_count

# Facts that are no keys of a job, but from which some follow.
NODES = "run.nodes"
GPUS_PER_HOST = "run.gpus_per_host"  # processes that the launcher starts on each node
ACCUMULATION = "run.accumulation"  # micro-batches a step on each data-parallel rank
VOCABULARY = "run.vocab_size"  # of a model whose shape is given, but whose tokenizer is only named
PARAMETERS = "run.parameters"  # as a log counts them
REFUSAL = "run.refusal"  # why the framework would not start it, where no key of the job can show that
TOKENS_PER_GPU_S = "run.tokens_per_s_per_gpu"
TIMED_STEPS = "run.timed_steps"
RESERVED_BY_RANK = "run.peak_reserved_gib_by_rank"
JOB_KEY_FOR = {  # what the user gives in place of each
    **dict.fromkeys((NODES, GPUS_PER_HOST), "cluster.num_gpus"),
    ACCUMULATION: "train.global_batch_size",
    VOCABULARY: "model.vocab_size",
}


class Basis(IntEnum):
    """How sure a value is. A surer one wins, and two stated ones that differ are a conflict."""

    DEFAULT = 0  # the framework's, as the file is silent
    INFERRED = 1  # from a name, or from other figures
    STATED = 2
    OVERRIDE = 3  # a command line's, over the config that it names
    LOGGED = 4  # what really ran
    PLANNED = 5  # in a job file that comes with the others
    GIVEN = 6  # by a flag of meshplan's


class Setting(NamedTuple):
    value: Any  # as a job file would write it; or a `Later`
    source: str  # the file's own key or flag, which is what its owner would edit
    file: str
    basis: Basis


class Later(NamedTuple):
    """A value that needs other files or flags. It may return None for no value."""

    work_out: Callable[["Known"], Any]


class Lacking(Exception):
    """A value cannot be worked out until the user gives `key`."""

    def __init__(self, key: str):
        super().__init__(key)
        self.key = key


class NoSettingsError(InputError):
    """A file that may well lie beside a run's others, as its training code does, but tells nothing."""


@dataclass
class Findings:
    """Keys are a job's, dotted (`layout.tp`), a measurement's (`measured.step_time_s`), or the `run.` facts above."""

    file: str
    kind: str  # such as "Megatron-LM script"
    settings: dict[str, Setting] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    unmodelled: list[str] = field(default_factory=list)  # settings that change memory or time, as the file has them
    questions: dict[str, str] = field(default_factory=dict)  # keys that must come from elsewhere, each with why

    def state(self, key: str, value: Any, source: str, basis: Basis = Basis.STATED) -> None:
        """None states nothing. Within one file, the last of the surest values stands."""
        if value is not None and (key not in self.settings or self.settings[key].basis <= basis):
            self.settings[key] = Setting(value, source, self.file, basis)

    def default(self, key: str, value: Any, source: str) -> None:
        self.state(key, value, source, Basis.DEFAULT)

    def later(self, key: str, work_out: Callable[["Known"], Any], source: str, basis: Basis = Basis.STATED) -> None:
        self.state(key, Later(work_out), source, basis)

    def ask(self, key: str, why: str) -> None:
        """Unless a flag or another file gives the key, the import fails and says this. No default will do."""
        self.questions.setdefault(key, why)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def not_modelled(self, text: str) -> None:
        if text not in self.unmodelled:
            self.unmodelled.append(text)


class Known:
    """Several files' findings under the user's own values. Each key is settled when it is first asked for."""

    def __init__(self, found: Iterable[Findings], load_model: Callable[[Any], Architecture]):
        self._found, self._load_model = list(found), load_model
        self._settled: dict[str, Setting | None] = {}
        self._open: list[str] = []

    def keys(self) -> list[str]:
        return list(dict.fromkeys(key for each in self._found for key in (*each.settings, *each.questions)))

    def get(self, key: str, otherwise: Any = None) -> Any:
        try:
            setting = self.setting(key)
        except Lacking:
            return otherwise
        return otherwise if setting is None else setting.value

    def need(self, key: str, otherwise: Any = None) -> Any:
        """`otherwise` stands for a key that no file mentions, but not for one that a file could not tell."""
        setting = self.setting(key)
        if setting is None and otherwise is None:
            raise Lacking(key)
        return otherwise if setting is None else setting.value

    def count(self, key: str, otherwise: int | None = None) -> int:
        value = self.need(key, otherwise)
        setting = self.setting(key)
        with located(file=setting.file if setting else None, within=setting.source if setting else key):
            if isinstance(value, list | tuple):
                raise InputError(f"a run has one value, not {shown(value)}", fix="Pick one.")
            number = parse_count(value, lambda _: None)
            if number < 1:
                raise InputError(f"must be at least 1, got {shown(value)}")
        return number

    def model(self) -> Architecture:
        return self._load_model(self.need("model"))

    def data_parallel(self) -> int:
        if self.get("layout.dp") is not None:
            return self.count("layout.dp")
        gpus, others = self.count("cluster.num_gpus"), self.model_parallel()
        if gpus % others:
            problem = f"tp * pp * cp = {others} does not divide the {gpus} GPUs"
            raise InputError(problem, field="cluster.num_gpus", fix="Give another count with --num-gpus.")
        return gpus // others

    def model_parallel(self) -> int:
        return self.count("layout.tp", 1) * self.count("layout.pp", 1) * self.count("layout.cp", 1)

    def setting(self, key: str) -> Setting | None:
        if key in self._settled:
            return self._settled[key]
        if key in self._open:  # it follows from itself
            raise Lacking(key)
        self._open.append(key)
        try:
            self._settled[key] = self._settle(key)
        finally:
            self._open.pop()
        return self._settled[key]

    def _settle(self, key: str) -> Setting | None:
        offers = [each.settings[key] for each in self._found if key in each.settings]
        lacking = Lacking(key) if any(key in each.questions for each in self._found) else None
        for basis in sorted({offer.basis for offer in offers}, reverse=True):
            if lacking and basis is Basis.DEFAULT:
                break
            values = []
            for offer in (each for each in offers if each.basis is basis):
                try:
                    value = offer.value.work_out(self) if isinstance(offer.value, Later) else offer.value
                except Lacking as error:
                    lacking = lacking or error
                else:
                    values += [] if value is None else [offer._replace(value=value)]
            if values:
                return self._agreed(key, values)
        if lacking:
            raise lacking
        return None

    def _agreed(self, key: str, offers: list[Setting]) -> Setting:
        first, *others = offers
        for other in others if first.basis >= Basis.STATED else ():
            if differ(other.value, first.value):
                said = " but ".join(map(described, (first, other)))
                own = "" if key.startswith(("measured.", "run.")) else f", or settle it with {flag_for(key)}"
                raise InputError(f"the files disagree: {said}", field=key, fix=f"Give the files of one run{own}.")
        return first


def flag_for(key: str) -> str:
    """How the user gives this key."""
    key = JOB_KEY_FOR.get(key, key)
    return "--" + key.split(".", 1)[-1].replace(".", "-").replace("_", "-") if key in _FLAGGED else f"--set {key}=VALUE"


def differ(first: Any, second: Any) -> bool:
    return _plain(first) != _plain(second)


def described(setting: Setting) -> str:
    value = "a shape of its own" if isinstance(setting.value, Mapping) else shown(setting.value)
    return f"{setting.file} has {value} ({setting.source})"


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items() if key != "name"}
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else str(value).lower()


_FLAGGED = frozenset(
    {
        "model",
        *(f"cluster.{name}" for name in ("gpu", "num_gpus", "gpus_per_node")),
        *(f"train.{name}" for name in ("seq_len", "global_batch_size", "total_tokens", "precision", "optimizer")),
        *("train.optimizer_state_dtype", "train.lora.rank", "software.framework"),
        *(f"layout.{name}" for name in ("dp", "tp", "pp", "cp", "ep", "etp", "vpp", "zero", "micro_batch_size")),
        *(f"layout.{name}" for name in ("recompute", "schedule", "recompute_modules", "offload.optimizer")),
    }
)
