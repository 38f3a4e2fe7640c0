"""The JOB argument and the flags that override its fields, for every command that takes a job."""

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from ...models.base.errors import InputError
from .common import print_note

if TYPE_CHECKING:
    from ...models.jobs.job import Job

Command = Callable[..., None]


class Flag(NamedTuple):
    """Values stay text here: the input layer reads `15T` and `h100` as it does in a file."""

    field: str
    metavar: str  # empty for an on/off flag
    help: str

    @property
    def key(self) -> str:
        return self.field.split(".", 1)[-1].replace(".", "_")

    @property
    def option(self) -> str:
        return "--" + self.key.replace("_", "-")


JOB_FLAGS = (
    Flag("model", "MODEL", "A built-in name, a config.json or its folder, or a Hub id."),
    Flag("cluster.gpu", "GPU", "A name or alias from `meshplan gpus`."),
    Flag("cluster.num_gpus", "N", "How many GPUs."),
    Flag("cluster.gpus_per_node", "N", "GPUs in a scale-up (NVLink) domain."),
    Flag("cluster.scaleout_gbps", "GBPS", "Network gigabits a second per GPU."),
    Flag("cluster.pod_gpus", "N", "GPUs under one non-blocking block of the network."),
    Flag("cluster.oversubscription", "RATIO", "Between pods: 3 leaves a third of the bandwidth."),
    Flag("cluster.price_per_gpu_hour", "[GPU=]PRICE", "Gives the cost. Such as 2.5, or h100=2.5 for each GPU."),
    Flag("train.seq_len", "N", "Tokens a sequence."),
    Flag("train.global_batch_size", "N", "Sequences an optimizer step."),
    Flag("train.total_tokens", "N", "Such as 15T. Gives days and GPU-hours."),
    Flag("train.precision", "NAME", "bf16, fp16, fp8, fp4 or fp32."),
    Flag("train.optimizer", "NAME", "adam or muon."),
    Flag("train.optimizer_state_dtype", "NAME", "fp32, bf16 or int8."),
    Flag("train.lora.rank", "N", "Fine-tune with LoRA, at this rank."),
    Flag("software.framework", "NAME", "megatron, torchtitan, deepspeed, transformers or generic."),
    Flag("name", "TEXT", "The job's name in the database."),
)
LAYOUT_FLAGS = (
    Flag("layout.dp", "N", "Data parallelism."),
    Flag("layout.tp", "N", "Tensor parallelism."),
    Flag("layout.pp", "N", "Pipeline stages."),
    Flag("layout.cp", "N", "Context parallelism."),
    Flag("layout.ep", "N", "Expert parallelism."),
    Flag("layout.etp", "N", "The experts' tensor parallelism."),
    Flag("layout.vpp", "N", "Model chunks a stage."),
    Flag("layout.zero", "N", "ZeRO stage, 0 to 3."),
    Flag("layout.micro_batch_size", "N", "Sequences a micro-batch."),
    Flag("layout.recompute", "NAME", "none, selective or full."),
    Flag("layout.schedule", "NAME", "Such as 1f1b or interleaved."),
    Flag("layout.recompute_modules", "NAME", "What selective recomputes, such as mlp,layernorm."),
    Flag("layout.offload.optimizer", "SHARE", "Of the optimizer's state that the host keeps, up to 1."),
)
SEARCH_FLAGS = (
    Flag("search.objective", "NAME", "time, gpu_hours, cost or balanced."),
    Flag("search.top", "N", "How many plans."),
    Flag("search.max_gpus", "N", "The most to try, without --num-gpus."),
    Flag("search.max_memory_fraction", "X", "The share of memory that a plan may use."),
    Flag("search.refine", "", "Also choose switches, and each stage's layers and recompute."),
    Flag("search.distinct", "", "List each mesh's best layout, or else the plain best ones."),
    Flag("search.use_all_gpus", "", "Without it, the GPU count is a ceiling."),
    Flag("search.batch_tolerance", "X", "The share by which the global batch may move."),
    Flag("search.time_budget_s", "S", "Past it, the best so far and its gap."),
    Flag("search.seed", "N", "Seeds the reranking."),
)

_REQUIRED = ("model", "cluster.gpu", "train.seq_len", "train.global_batch_size")
_FOR_IMPORT = ("env.", "model.vocab_size")
_PANELS = {"layout": "Layout", "search": "Search"}


class JobArguments(NamedTuple):
    path: Path | None
    overrides: dict[str, Any]  # by field, such as "train.seq_len"
    further_paths: Sequence[Path] = ()  # of the same run
    searched: bool = False  # the command chooses the layout, so a launch script's own is not kept

    @property
    def paths(self) -> list[Path]:
        return [self.path, *self.further_paths] if self.path else []

    @property
    def job_overrides(self) -> dict[str, Any]:
        """Without those that only the import takes: a script's variables, and the vocabulary of its model."""
        return {key: it for key, it in self.overrides.items() if not (self.path and key.startswith(_FOR_IMPORT))}

    def source(self) -> Path | dict[str, Any]:
        """The job file, or the job of another tool's files; with no file, an empty job for the flags to fill."""
        if self.path:
            return self._imported(self.path)
        missing = [flag.option for flag in JOB_FLAGS if flag.field in _REQUIRED and flag.field not in self.overrides]
        if missing:
            raise InputError(f"missing {', '.join(missing)}", fix="Give these flags, or a job file.")
        return {}

    def _imported(self, path: Path) -> Path | dict[str, Any]:
        from ..importing.kinds import is_foreign

        if not (self.further_paths or is_foreign(path)):
            if variables := sorted(self.overrides.keys() - self.job_overrides.keys()):
                raise InputError("this applies only to another tool's files", field=variables[0], fix="Leave it out.")
            return path
        from ...models.layout.layout import SWITCHES
        from ..importing.imported import REQUIRED
        from ..importing.run import import_run

        given = self.overrides
        if self.searched:  # the files are read as one run; pins and lists then apply to its job
            given = {key: it[0] if isinstance(it, list) and it else it for key, it in given.items()}
            given = {key: it for key, it in given.items() if not key.startswith("layout.")}
        run = import_run(self.paths, given, _REQUIRED if self.searched else REQUIRED)
        for note in run.notes:
            print_note(note)
        if not self.searched:
            return run.job
        print_note("the files' own layout and switches are searched anew; `meshplan check` compares them with the best")
        software = {key: value for key, value in run.job.get("software", {}).items() if key not in SWITCHES}
        return run.job | {"software": software, "layout": {}}

    def load(self) -> "Job":
        from ...models.inputs.jobs import load_job

        try:
            job = load_job(self.source(), overrides=self.job_overrides)
        except InputError as error:
            if error.field in self.overrides and error.file == str(self.path):
                error.file = "command line"  # the file is not to blame
            raise
        for note in job.notes:
            print_note(note)
        return job


def takes_job(*groups: tuple[Flag, ...], searched: bool | None = None) -> Callable[[Command], Command]:
    """Gives a command JOB, --set and these flags. They reach its first parameter as one `JobArguments`.

    A command with the search's flags is taken to search, unless `searched` says otherwise.
    """
    flags = [flag for group in groups for flag in group]
    searches = SEARCH_FLAGS in groups if searched is None else searched

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_job(job: list[Path] | None, settings: list[str] | None, **options: Any) -> None:
            given = {flag: value for flag in flags if (value := options.pop(flag.key)) not in (None, [])}
            values = {flag.field: _value(flag, value) if flag.metavar else value for flag, value in given.items()}
            overrides, paths = dict(map(_setting, settings or ())) | values, job or []
            command(JobArguments(next(iter(paths), None), overrides, paths[1:], searches), **options)

        about = "A job file (YAML, JSON or TOML), or the launch scripts, configs and logs of one run."
        job = typer.Argument(metavar="JOB", help=about, show_default=False)
        setting = typer.Option(
            "--set", metavar="KEY=VALUE", help="Any other field, as in software.compiled=true.", rich_help_panel="Job"
        )
        parameters = [
            _parameter("job", list[Path], job),
            *map(_flag_parameter, flags),
            _parameter("settings", list[str], setting),
            *(p.replace(kind=p.KEYWORD_ONLY) for p in list(inspect.signature(command).parameters.values())[1:]),
        ]
        with_job.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_job.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_job

    return decorate


def _flag_parameter(flag: Flag) -> inspect.Parameter:
    names = flag.option if flag.metavar else f"{flag.option}/--no-{flag.option[2:]}"
    panel = _PANELS.get(flag.field.partition(".")[0], "Job")
    option = typer.Option(names, metavar=flag.metavar or None, help=flag.help, rich_help_panel=panel)
    return _parameter(flag.key, list[str] if flag.metavar else bool, option)


def _parameter(name: str, kind: Any, declaration: Any) -> inspect.Parameter:
    annotation = Annotated[kind | None, declaration]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _value(flag: Flag, texts: list[str]) -> Any:
    """A repeated flag is a list, which the input layer refuses where a field takes none: the last never just wins."""
    texts = list(dict.fromkeys(texts))
    if flag.key == "price_per_gpu_hour" and (len(texts) > 1 or "=" in texts[0]):
        prices = dict(text.rpartition("=")[::2] for text in texts)
        if "" in prices or len(prices) < len(texts):
            fix = f"Give one price, or one for each GPU: {flag.option} h100=2.5 {flag.option} b200=5."
            raise InputError("it is unclear which GPU has which price", field=flag.option, fix=fix)
        return prices
    return texts[0] if len(texts) == 1 else texts


def _setting(text: str) -> tuple[str, Any]:
    """A value in brackets or braces is read as YAML."""
    from ...models.base.messages import located, shown
    from ...models.files.documents import parse_document

    field, _, value = (part.strip() for part in text.partition("="))
    with located(within="--set"):
        if not field or not value:
            raise InputError(f"{shown(text)} is not KEY=VALUE", fix="Write, say, --set software.compiled=true.")
        return field, parse_document(f"value: {value}", ".yaml")["value"] if value[0] in "[{" else value
