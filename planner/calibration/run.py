"""One run of `calibrate`, from its sources to its tables."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from ...models.base.errors import InputError, MeshplanError
from ...models.hardware.gpu import Gpu
from ...models.jobs.job import Job
from ...storage.cost_tables import TableRecord
from ...storage.store import Store
from .. import api
from .history import accept_waiting
from .local_gpu import local_device, profile_device, under_torchrun, why_busy
from .schedule import calibration_lock, fresh_table
from .sources.imports import Import
from .sources.nccl import read_nccl_logs
from .sources.profiles import card_of, read_profile
from .sources.training_runs import read_site_runs
from .tables import waiting_tables
from .update import TableUpdate, update_tables


@dataclass(frozen=True)
class Request:
    profiles: Sequence[Path] = ()
    nccl_logs: Sequence[Path] = ()
    runs: Sequence[Path] = ()
    gpu: Gpu | None = None
    collectives: Sequence[str] = ()
    ranks: int | None = None
    nodes: int | None = None
    job: Job | None = None  # its shapes are profiled too
    device: str = "auto"
    max_age: timedelta | None = None
    accept: bool = False


@dataclass
class Calibration:
    tables: list[TableUpdate] = field(default_factory=list)
    skipped: Literal["fresh", "busy", "locked"] | None = None
    notes: list[str] = field(default_factory=list)
    waiting: list[TableRecord] = field(default_factory=list)  # for --accept, from this run or an earlier one


def calibrate(request: Request, db: api.Database, progress: api.Progress) -> Calibration:
    """Files are read before the database is opened, so that a bad one leaves no trace."""
    if under_torchrun():
        fix = "Run `meshplan profile --out FILE` under it, then `meshplan calibrate --from FILE`."
        raise InputError("calibrate does not run under torchrun", fix=fix)
    imports = _read_files(request)
    with api.opened(db, create=True) as store:
        calibration = _calibrated(store, request, imports, progress)
        calibration.waiting = waiting_tables(store, request.gpu.name if request.gpu else None)
        return calibration


def _calibrated(store: Store, request: Request, imports: list[Import], progress: api.Progress) -> Calibration:
    if request.max_age is None:
        if imports:
            return _imported(store, imports, request.accept)
        if request.accept and (accepted := accept_waiting(store, request.gpu.name if request.gpu else None)):
            return Calibration(accepted)
    with calibration_lock(store) as locked:
        if not locked:
            return Calibration(skipped="locked", notes=["another calibrate is running on this database"])
        if not imports:
            return _profiled(store, request, progress)
        fresh = {one.gpu: _fresh(store, one.gpu, request) for one in imports}
        due = [one for one in imports if not fresh[one.gpu]]
        calibration = _imported(store, due, request.accept) if due else Calibration(skipped="fresh")
        calibration.notes += [_fresh_note(record) for record in fresh.values() if record]
        return calibration


def _read_files(request: Request) -> list[Import]:
    if not request.nccl_logs and (request.collectives or request.ranks or request.nodes):
        raise InputError("--collective, --ranks and --nodes describe a log", fix="Give the log with --nccl.")
    imports = [one for path in request.profiles for one in read_profile(path, request.gpu)]
    imports += read_nccl_logs(request.nccl_logs, request.gpu, request.collectives, request.ranks, request.nodes)
    for path in request.runs:
        own = read_site_runs(path, request.gpu, request.job)
        wanted = [one for one in own if request.gpu is None or one.gpu == request.gpu.name]
        if not wanted:
            problem = f"its runs are on {', '.join(one.gpu for one in own)}"
            raise InputError(problem, file=str(path), fix="Leave out --gpu: each run names its own.")
        wanted[0].notes += [f"{path}: left out the runs on {one.gpu}" for one in own if one not in wanted]
        imports += wanted
    return imports


def _imported(store: Store, imports: list[Import], accept: bool) -> Calibration:
    return Calibration(
        update_tables(store, imports, accept), notes=list(dict.fromkeys(note for one in imports for note in one.notes))
    )


def _profiled(store: Store, request: Request, progress: api.Progress) -> Calibration:
    if request.gpu and (fresh := _fresh(store, request.gpu.name, request)):  # known without importing torch
        return Calibration(skipped="fresh", notes=[_fresh_note(fresh)])
    device = local_device(request.device)
    card = card_of(device.type, device.name, request.gpu)
    # A host without a GPU has no table of its own to keep fresh, so any will do.
    gpu = card.name if card else None if request.device == "auto" else device.type
    if fresh := _fresh(store, gpu, request):
        return Calibration(skipped="fresh", notes=[_fresh_note(fresh)])
    if busy := why_busy(device):
        return Calibration(skipped="busy", notes=[busy])
    with TemporaryDirectory(prefix="meshplan-") as folder:
        path = Path(folder, "profile.jsonl")
        summary = profile_device(path, request.device, (), request.job, store, progress)
        if summary is None or not summary.measurements:
            raise MeshplanError(f"no kernel could be timed on {device.name}. `meshplan profile` says why.")
        imports = read_profile(path, request.gpu)
    imports[0].source = f"profile of {summary.device}"
    imports[0].notes += [f"skipped {it['kernel']}: {it['reason']}" for it in summary.skipped]
    return _imported(store, imports, request.accept)


def _fresh(store: Store, gpu: str | None, request: Request) -> TableRecord | None:
    return None if request.max_age is None else fresh_table(store, gpu, request.max_age)


def _fresh_note(record: TableRecord) -> str:
    made = f"table {record.cost_table_id} of {record.gpu} is fresh, from {record.created_at:%Y-%m-%d %H:%M} UTC"
    return made if record.active else f"{made}; it is not the active one (`meshplan tables` lists them)"
