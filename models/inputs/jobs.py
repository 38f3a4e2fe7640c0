"""Job files to jobs, and back."""

import itertools
import os
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from ..architecture.model import Architecture
from ..base.errors import InputError
from ..base.fields import Reading, as_name, listed, validate
from ..base.limits import MAX_SWEEP_CELLS, check_limit
from ..base.messages import located, shown
from ..base.scalars import add_key, is_blank, with_key_names
from ..catalogue import load_model
from ..catalogue.gpus import known_gpu
from ..catalogue.stored import model_to_dict
from ..files.documents import read_document
from ..files.text import PathLike
from ..frameworks.megatron_settings import has_module
from ..hardware.gpu import Gpu
from ..jobs.job import Cluster, Job
from ..layout.seating import pod_note
from .job_file import NETWORK_FIELDS, JobFile, resolve_cluster

JobSource = PathLike | Mapping[str, Any] | Job

_SECTIONS = ("cluster", "train", "software", "layout", "search", "reliability")
# Measured runs are known by their stored form, so a job that uses none of these keeps the form of release 0.1.
_STORED_UNLESS_DEFAULT = {
    "train": ("optimizer", "optimizer_state_dtype", "master_weights"),
    "search": ("distinct", "use_all_gpus", "batch_tolerance"),
}
_INNER_SECTIONS = ("lora", "offload")
_SWEPT_SECTIONS = ("train", "software")
_FEWEST_DEFAULT_GPUS = 8


class _Document(NamedTuple):
    content: dict[str, Any]
    file: str | None
    model_folder: Path | None  # what a model's path is relative to; None is the working folder


def load_job(
    source: JobSource,
    *,
    overrides: Mapping[str, Any] | None = None,
    allow_files: bool = True,
    folder: Path | None = None,
) -> Job:
    """Reads and validates a job.

    `overrides` replace the source's values, as {"train": {"seq_len": 4096}} or {"train.seq_len": 4096}; None in them
    changes nothing. Without `allow_files`, nothing is read from disk or from the Hub. A model's path starts
    from the job file's folder or, for a job given as a mapping, from `folder`.
    """
    if isinstance(source, Job) and not overrides:
        return _checked(source)
    document = _document(source, overrides, allow_files)
    with located(file=document.file):
        return job_from_mapping(
            document.content, Reading(), document.model_folder or folder, allow_files, document.file
        )


def job_from_mapping(
    content: Mapping[str, Any], reading: Reading, folder: Path | None, allow_files: bool = True, file: str | None = None
) -> Job:
    """For readers of files that hold jobs among other things."""
    content = _by_section(content)
    for field, _ in _swept_fields(content):
        raise InputError("a list here makes a sweep", field=field, fix="Give one value, or run `meshplan sweep`.")
    written = validate(JobFile, content, reading)
    model = _model(written.model, folder, allow_files, reading)
    return _checked(_job(written, model, resolve_cluster(written.cluster, reading), file, reading))


def load_sweep(source: JobSource, *, overrides: Mapping[str, Any] | None = None, allow_files: bool = True) -> list[Job]:
    """One job for each distinct model, setting, GPU and GPU count.

    A cell that cannot be planned, such as fp8 on an A100, is listed with the rest: `load_job(cell)` gives its error.
    """
    document = _document(source, overrides, allow_files)
    with located(file=document.file):
        content, reading = document.content, Reading()
        axes = dict(_swept_fields(content))
        first = validate(JobFile, _overridden(content, {field: values[0] for field, values in axes.items()}), reading)
        clusters = _single_clusters(resolve_cluster(first.cluster, reading), first.search.max_gpus)
        cells = len(clusters) * prod(map(len, axes.values()))
        check_limit(cells, MAX_SWEEP_CELLS, "cells in a sweep", fix=f"This one has {cells:,}: split it.")
        references = axes.pop("model", [first.model])
        models = dict.fromkeys(_model(each, document.model_folder, allow_files, reading) for each in references)
        settings = {}
        for values in itertools.product(*axes.values()):
            written = validate(JobFile, _overridden(content, dict(zip(axes, values, strict=True))), reading)
            settings[written.train, written.software] = written
        product = itertools.product(models, settings.values(), clusters)
        jobs = [_job(written, model, cluster, document.file, reading) for model, written, cluster in product]
        if all(map(_fault, jobs)):
            _checked(jobs[0])
        return jobs


def job_to_dict(job: Job) -> dict[str, Any]:
    """A job file that needs no other file and loads as the same job. This is the form that is stored."""
    sections = job.model_dump(mode="json", exclude={"name", "model", "cluster"}, exclude_none=True)
    for section, names in _STORED_UNLESS_DEFAULT.items():
        stated = getattr(job, section).model_dump(exclude_defaults=True)
        sections[section] = {name: it for name, it in sections[section].items() if name in stated or name not in names}
    sections["layout"] = {axis: values for axis, values in sections["layout"].items() if values != []}
    return {"name": job.name, "model": model_to_dict(job.model), "cluster": _cluster_to_dict(job.cluster), **sections}


def gpu_counts(cluster: Cluster, max_gpus: int) -> tuple[int, ...]:
    """The counts that a search or a sweep covers: the cluster's own, or else doublings up to `max_gpus`."""
    doublings = (_FEWEST_DEFAULT_GPUS << shift for shift in range(max_gpus.bit_length()))
    return cluster.num_gpus or tuple(count for count in doublings if count <= max_gpus) or (max_gpus,)


def _document(source: JobSource, overrides: Mapping[str, Any] | None, allow_files: bool) -> _Document:
    file = None
    if isinstance(source, Job):
        source = job_to_dict(source)
    elif isinstance(source, str | os.PathLike) and allow_files:
        file = os.fspath(source)
        source = read_document(file)
    if not isinstance(source, Mapping):
        raise InputError(f"a job is keys with values, not {shown(source)}")
    with located(file=file):
        content = _by_section(source)
        if "model_type" in content and "model" not in content:
            raise InputError("this is a model's config, not a job", fix="Name it under `model` in a job file.")
        changes = _by_section(overrides or {})
        folder = Path(file).parent if file and changes.get("model") is None else None
        return _Document(_overridden(content, changes), file, folder)


def _by_section(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with plain key names, in which `train.seq_len` stands under `train`."""
    content = with_key_names(mapping)
    for name in _SECTIONS:
        if isinstance(content.get(name), Mapping):
            with located(within=name):
                content[name] = with_key_names(content[name])
    for key in [key for key in content if "." in key]:
        name, _, field = key.partition(".")
        if name in _SECTIONS and isinstance(content.setdefault(name, {}), dict):
            with located(within=name):
                add_key(content[name], field, content.pop(key))
    for name in _SECTIONS:
        if isinstance(content.get(name), dict):
            with located(within=name):
                content[name] = _with_inner_sections(content[name])
    for name in ("cluster", "train"):  # so that an error names the missing field, not just its section
        if is_blank(content.get(name)):
            content[name] = {}
    return content


def _with_inner_sections(section: dict[str, Any]) -> dict[str, Any]:
    """A copy in which `lora.rank` stands under `lora`, and `offload.weights` under `offload`."""
    nested = {
        key: value for key, value in section.items() if key.partition(".")[0] not in _INNER_SECTIONS or "." not in key
    }
    for key in sorted(section.keys() - nested.keys()):
        inner, _, field = key.partition(".")
        if section[key] is not None:
            with located(within=inner):
                nested[inner] = with_key_names(nested.get(inner) or {})
            add_key(nested[inner], field, section[key])
    return nested


def _overridden(content: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    content = dict(content)
    for name, value in _by_section(overrides).items():
        if name in _SECTIONS and isinstance(value, dict):
            changes = {field: change for field, change in value.items() if change is not None}
            old = content.get(name) or {}
            if changes and isinstance(old, dict):
                for inner in _INNER_SECTIONS:
                    if isinstance(changes.get(inner), Mapping) and isinstance(old.get(inner), Mapping):
                        changes[inner] = with_key_names(old[inner]) | with_key_names(changes[inner])
                content[name] = old | changes
        elif value is not None:
            content[name] = value
    return content


def _swept_fields(content: dict[str, Any]) -> list[tuple[str, list[Any]]]:
    fields = {"model": content.get("model")}
    for name in _SWEPT_SECTIONS:
        if isinstance(section := content.get(name), dict):
            fields.update((f"{name}.{field}", value) for field, value in section.items())
    if isinstance(lora := fields.get("train.lora"), Mapping):
        lora = with_key_names(lora)
        fields.update((f"train.lora.{field}", lora.get(field)) for field in ("rank", "base_dtype"))
    swept = []
    for field, value in fields.items():
        if isinstance(value, list | tuple):
            with located(within=field):
                if not value or any(is_blank(each) or isinstance(each, list | tuple) for each in value):
                    raise InputError(f"expected a value or a list of values, got {shown(value)}")
                swept.append((field, listed(value)))
    return swept


def _single_clusters(cluster: Cluster, max_gpus: int) -> list[Cluster]:
    counts = gpu_counts(cluster, max_gpus)
    check_limit(len(cluster.gpus) * len(counts), MAX_SWEEP_CELLS, "cells in a sweep")
    return [
        Cluster(gpus=(gpu,), num_gpus=(count,), prices_per_gpu_hour=(price,))
        for gpu, price in zip(cluster.gpus, cluster.prices_per_gpu_hour, strict=True)
        for count in counts
    ]


def _model(reference: object, folder: Path | None, allow_files: bool, reading: Reading) -> Architecture:
    with located(within="model"):
        return load_model(reference, folder=folder, allow_files=allow_files, notes=reading.notes)


def _job(written: JobFile, model: Architecture, cluster: Cluster, file: str | None, reading: Reading) -> Job:
    train, notes = written.train, list(reading.notes)
    if train.total_tokens and train.total_tokens < max(train.seq_len * train.global_batch_size, 10**6):
        notes.append(
            f"total_tokens: taken as {train.total_tokens:,} tokens, which is hardly one step; "
            "for billions or trillions, write 500B or 15T"
        )
    if written.layout.gpus_per_rack:
        notes += [f"gpus_per_rack: {gpu.name} has no racks" for gpu in cluster.gpus if not gpu.has_racks]
    if 0 < model.learned_positions < train.seq_len:
        notes.append(f"seq_len: longer than the {model.learned_positions:,} positions that the model has weights for")
    notes += [*_idle_settings(written, model), *dict.fromkeys(filter(None, map(pod_note, cluster.gpus)))]
    return Job(
        name=written.name or (as_name(Path(file).stem) if file else model.name),
        model=model,
        cluster=cluster,
        train=train,
        software=written.software,
        layout=written.layout,
        search=written.search,
        reliability=written.reliability,
        notes=tuple(notes),
    )


def _idle_settings(written: JobFile, model: Architecture) -> list[str]:
    """Notes and not errors, as a sweep may cross them with jobs in which they count."""
    train, software, layout = written.train, written.software, written.layout
    idle = {
        "fp8_recipe: changes nothing without precision: fp8": software.fp8_recipe and train.precision != "fp8",
        "mean_document_len: changes nothing above seq_len": (train.mean_document_len or 0) > train.seq_len,
        "dispatcher: changes nothing in a model without experts": (
            (software.dispatcher or layout.dispatcher) and not model.experts
        ),
        "recompute_modules: changes nothing without recompute: selective": (
            layout.recompute_modules and layout.recompute and "selective" not in layout.recompute
        ),
    }
    for name, value in layout.switches().items():
        note = f"software.{name}: changes nothing, as layout.{name} is {str(value).lower()}"
        idle[note] = getattr(software, name) not in (None, value)
    offloaded = layout.offload.activations if layout.offload else ()
    for key, names in (("recompute_modules", layout.recompute_modules), ("offload.activations", offloaded)):
        if lacking := [name for name in (names if isinstance(names, tuple) else ()) if not has_module(model, name)]:
            idle[f"{key}: {model.name} has no {' or '.join(lacking)}, so naming it saves nothing"] = True
    return [note for note, holds in idle.items() if holds]


def _checked(job: Job) -> Job:
    if fault := _fault(job):
        raise fault
    return job


def _fault(job: Job) -> InputError | None:
    """What is wrong with the fields taken together. Layouts are the engine's to judge."""
    precision = job.train.precision
    if job.train.lora and not job.train.lora.targets:
        return InputError("no matrix is named", field="train.lora.targets", fix="Name some, or write all.")
    for gpu, price in zip(job.cluster.gpus, job.cluster.prices_per_gpu_hour, strict=True):
        if gpu.peak_tflops(precision) is None:
            fix = f"Choose bf16, or another GPU, or give this one's {precision}_tflops."
            return InputError(f"{gpu.name} has no {precision} matmuls", field="train.precision", fix=fix)
        if job.search.objective == "cost" and price is None:
            problem = f"the cost objective needs a price for {gpu.name}"
            return InputError(problem, field="cluster.price_per_gpu_hour", fix="Add one, or rank by gpu_hours.")
    return None


def _cluster_to_dict(cluster: Cluster) -> dict[str, Any]:
    first, *others = cluster.gpus
    network = {
        name: getattr(first, name)
        for name in NETWORK_FIELDS
        if getattr(first, name) is not None
        and all(getattr(gpu, name) == getattr(first, name) for gpu in others)
        and (name != "host_memory_gib" or first.host_memory_gib != (known_gpu(first.name) or first).host_memory_gib)
    }
    references = [_gpu_reference(gpu, network) for gpu in cluster.gpus]
    written = {"gpu": references if others else references[0], **network}
    if cluster.num_gpus:
        written["num_gpus"] = list(cluster.num_gpus) if len(cluster.num_gpus) > 1 else cluster.num_gpus[0]
    prices = cluster.prices_per_gpu_hour
    if len(set(prices)) > 1:
        written["price_per_gpu_hour"] = {gpu.name: price for gpu, price in zip(cluster.gpus, prices, strict=True)}
    elif prices[0] is not None:
        written["price_per_gpu_hour"] = prices[0]
    return written


def _gpu_reference(gpu: Gpu, network: dict[str, Any]) -> str | dict[str, Any]:
    entry = known_gpu(gpu.name)
    return gpu.name if entry and entry.model_copy(update=network) == gpu else gpu.model_dump(mode="json")
