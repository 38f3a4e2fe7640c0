"""The file that `allocate` reads, to a fleet and back."""

import os
from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, ValidationInfo

from ..base.errors import InputError
from ..base.fields import Name, Reading, Section, as_name, choice, listed, real, validate
from ..base.limits import check_limit
from ..base.messages import did_you_mean, located, shown
from ..base.scalars import Note, folded, parse_count, parse_real
from ..catalogue.gpus import known_gpu
from ..files.documents import read_document
from ..files.text import PathLike
from ..jobs.fleet import Fleet, FleetJob, FleetObjective, Pool
from ..jobs.job import GpuCounts, Job, Several
from .job_file import ClusterSection, resolve_cluster
from .jobs import job_to_dict, load_job

FleetSource = PathLike | Mapping[str, Any] | Fleet

MAX_POOLS = 32
MAX_FLEET_JOBS = 200
LONGEST_DEADLINE_DAYS = 10**6
LARGEST_COST = 10**15


def parse_money(value: object, note: Note) -> float:
    """Budgets are spoken of as 800k or 5M."""
    if isinstance(value, str) and value.rstrip()[-1:].isalpha():
        return parse_count(value.strip("$\u20ac\u00a3\u00a5 "), note, binary=False)
    return parse_real(value, note, thousands=True)


def _money(value: object, info: ValidationInfo) -> float:
    return parse_money(value, (info.context or Reading()).about("max_cost"))


class PoolEntry(ClusterSection):
    name: Name | None = None


class JobEntry(Section):
    name: Name | None = None
    job: Any
    deadline_days: Annotated[float, real(1e-4, LONGEST_DEADLINE_DAYS, fix="It counts days from the start.")] | None = (
        None
    )
    after: Several[Name] = ()
    gpu: Several[Name] = ()
    num_gpus: GpuCounts = ()


class FleetFile(Section):
    name: Name | None = None
    fleet: Any
    jobs: Any
    objective: Annotated[FleetObjective, choice(FleetObjective, {"time": "makespan"})] = "makespan"
    max_cost: Annotated[float, real(1e-6, LARGEST_COST), BeforeValidator(_money)] | None = None
    time_budget_s: Annotated[float, real(0, 10**6, thousands=True)] = 45.0


def load_fleet(source: FleetSource, *, allow_files: bool = True) -> Fleet:
    """A job's path starts from the file's folder. Without `allow_files`, nothing is read from disk or from the Hub."""
    if isinstance(source, Fleet):
        return source
    file = os.fspath(source) if isinstance(source, str | os.PathLike) and allow_files else None
    content, reading = read_document(file) if file else source, Reading()
    with located(file=file):
        if isinstance(content, Mapping) and "train" in content and "fleet" not in content:
            raise InputError("this is one job", fix="`allocate` takes a file with `fleet` and `jobs`.")
        written = validate(FleetFile, content, reading)
        pools = _pools(written, reading)
        jobs = []
        for number, entry in _numbered(written.jobs, "jobs", MAX_FLEET_JOBS):
            with located(within=f"jobs.{number}"):
                folder = Path(file).parent if file else None
                jobs.append(_fleet_job(validate(JobEntry, entry, reading), pools, folder, allow_files, reading))
        _check_order(jobs)
    return Fleet(
        name=written.name or as_name(Path(file).stem if file else "fleet"),
        pools=tuple(pools),
        jobs=tuple(jobs),
        objective=written.objective,
        max_cost=written.max_cost,
        time_budget_s=written.time_budget_s,
        notes=tuple(reading.notes),
    )


def fleet_to_dict(fleet: Fleet) -> dict[str, Any]:
    """A file that needs no other, and asks the same. This is the form that is stored."""

    def pool_entry(pool: Pool) -> dict[str, Any]:
        on_the_pool = fleet.jobs[0].job.model_copy(update={"cluster": pool.cluster(pool.num_gpus)})
        return {"name": pool.name, **job_to_dict(on_the_pool)["cluster"]}

    def job_entry(entry: FleetJob) -> dict[str, Any]:
        job = {name: section for name, section in job_to_dict(entry.job).items() if name != "cluster"}
        return entry.model_dump(mode="json", exclude={"job", "pools"}) | {"gpu": list(entry.pools), "job": job}

    entries = {"fleet": list(map(pool_entry, fleet.pools)), "jobs": list(map(job_entry, fleet.jobs))}
    return fleet.model_dump(mode="json", exclude={"pools", "jobs"}) | entries


def _numbered(value: object, field: str, most: int) -> list[tuple[int, Any]]:
    with located(within=field):
        if not (entries := listed(value)):
            raise InputError("the list is empty")
        check_limit(len(entries), most, "entries")
    return list(enumerate(entries, start=1))


def _pools(written: FleetFile, reading: Reading) -> list[Pool]:
    pools: dict[str, Pool] = {}
    for number, given in _numbered(written.fleet, "fleet", MAX_POOLS):
        with located(within=f"fleet.{number}"):
            entry = validate(PoolEntry, given, reading)
            try:
                cluster = resolve_cluster(entry, reading)
            except InputError as error:
                error.field = error.field and error.field.removeprefix("cluster").lstrip(".")
                raise
            if len(cluster.gpus) > 1:
                raise InputError("a pool has one GPU type", field="gpu", fix="Give each type an entry of its own.")
            if len(cluster.num_gpus) != 1:
                raise InputError("expected one count", field="num_gpus", fix="Say how many GPUs the pool has.")
            (gpu,), (price,) = cluster.gpus, cluster.prices_per_gpu_hour
            if price is None and (written.objective == "cost" or written.max_cost):
                needs = "the cost objective" if written.objective == "cost" else "max_cost"
                raise InputError(f"{needs} needs a price for {gpu.name}", field="price_per_gpu_hour", fix="Add one.")
            name = entry.name or (f"{gpu.name} #{number}" if gpu.name in pools else gpu.name)
            if name in pools:
                raise InputError(f"two pools are called {shown(name)}", field="name", fix="Rename one.")
            pools[name] = Pool(name=name, gpu=gpu, num_gpus=cluster.num_gpus[0], price_per_gpu_hour=price)
    return list(pools.values())


def _fleet_job(
    entry: JobEntry, pools: list[Pool], folder: Path | None, allow_files: bool, reading: Reading
) -> FleetJob:
    allowed = _named_pools(entry.gpu, pools) if entry.gpu else pools
    with located(within="job"):
        source = entry.job
        if isinstance(source, str) and not allow_files:
            raise InputError("no file is read here", fix="Give the job inline.")
        if isinstance(source, str):
            source = (folder or Path()) / os.path.expanduser(source.strip())  # noqa: PTH111 - pathlib's can raise
        job, names_a_gpu = _job(source, allowed, folder, allow_files)
        if job.train.total_tokens is None:
            fix = "Give them, as in total_tokens: 15T."
            raise InputError("a schedule needs the tokens to train on", field="train.total_tokens", fix=fix)
    name, counts = entry.name or job.name, job.cluster.num_gpus
    search = job.search.model_copy(update={"objective": "time", "use_all_gpus": True})  # the schedule picks the size
    for note in job.notes:
        reading.note(f"{name}: {note}")
    if names_a_gpu:
        reading.note(
            "a job's own cluster gives way to the fleet; `gpu` and `num_gpus` beside its name narrow the choice"
        )
    return FleetJob(
        name=name,
        job=job.model_copy(update={"name": name, "search": search}),
        deadline_days=entry.deadline_days,
        after=entry.after,
        pools=tuple(pool.name for pool in allowed),
        num_gpus=entry.num_gpus or (counts if len(counts) > 1 or not names_a_gpu else ()),
    )


def _job(source: Any, pools: list[Pool], folder: Path | None, allow_files: bool) -> tuple[Job, bool]:
    """Also whether it is complete as it stands. If not, it is read on the first pool that has its precision."""
    for pool in (None, *pools):
        on_the_pool = {"cluster.gpu": pool.gpu, "search.objective": "time"} if pool else None
        try:
            return load_job(source, overrides=on_the_pool, allow_files=allow_files, folder=folder), pool is None
        except InputError as error:
            if pool is pools[-1] or error.field not in ("cluster.gpu", "cluster.price_per_gpu_hour", "train.precision"):
                raise
    raise AssertionError("a fleet has a pool")


def _named_pools(names: Sequence[str], pools: list[Pool]) -> list[Pool]:
    """By a pool's own name, or else by its GPU's."""
    chosen: set[str] = set()
    for name in names:
        gpu = known_gpu(name)
        found = [pool for pool in pools if pool.name == name] or [
            pool
            for pool in pools
            if folded(pool.name) == folded(name) or (gpu and gpu.name in (pool.gpu.name, pool.gpu.base))
        ]
        if not found:
            fix = f"It has {', '.join(pool.name for pool in pools)}."
            raise InputError(f"the fleet has no {shown(name)}", field="gpu", fix=fix)
        chosen.update(pool.name for pool in found)
    return [pool for pool in pools if pool.name in chosen]


def _check_order(jobs: list[FleetJob]) -> None:
    names = [job.name for job in jobs]
    for number, job in enumerate(jobs, start=1):
        if job.name in names[: number - 1]:
            fix = "Give each a name of its own."
            raise InputError(f"two jobs are called {shown(job.name)}", field=f"jobs.{number}.name", fix=fix)
        for earlier in job.after:
            if earlier not in names:
                fix = did_you_mean(earlier, names, "Name another job of this file.")
                raise InputError(f"no job is called {shown(earlier)}", field=f"jobs.{number}.after", fix=fix)
    try:
        TopologicalSorter({job.name: job.after for job in jobs}).prepare()
    except CycleError as error:
        circle = " after ".join(reversed(error.args[1]))
        raise InputError(f"they wait in a circle: {circle}", field="jobs", fix="Drop one `after`.") from None
