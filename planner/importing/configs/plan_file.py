"""plan.json, which the train.py of a DeepSpeed or accelerate launch folder reads, and the model beside it."""

from pathlib import Path, PurePath

from ....models.base.messages import located
from ....models.files.documents import parse_document
from ...exports.accelerate import PLAN_COMMENT
from ...exports.hugging_face import MODEL_FILE, PLAN_FILE, PLAN_KEYS
from ..findings import ACCUMULATION, Basis, Findings
from ..sources import Files, Source
from .common import TRAINER, Config, content_of
from .names import by_name_if_builtin
from .options import entries_of

_OWN_KEYS = ("recomputed_layers", "scan_packages", "micro_batches")


def is_plan(config: Config) -> bool:
    return all(map(config.has, _OWN_KEYS))


def read_plan(config: Config) -> list[Findings]:
    options = config.options("launch folder's plan")
    options.found.state(TRAINER, "meshplan's train.py", PLAN_FILE, Basis.INFERRED)
    for name, job_key in PLAN_KEYS.items():
        options.put(job_key, options.raw(name), name)
    options.put_count(ACCUMULATION, "micro_batches")
    options.put("cluster.num_gpus", options.count("ranks"), "ranks", at_most=Basis.INFERRED)
    options.put("layout.shard_size", options.count("shard_size"), "shard_size", at_most=Basis.INFERRED)
    options.put("software.attention", "flash" if options.flag("fused_scans") else "unfused", "fused_scans")
    layers = options.size("recomputed_layers")
    full = options.flag("recomputes_all", otherwise=bool(layers))
    options.put("layout.recompute", "full" if full else "none", "recomputed_layers")
    if layers and not full:
        options.put("layout.recompute_layers", [layers], "recomputed_layers")
    if options.size("offloaded_layers"):
        options.put("layout.offload.activations", options.real("offloaded_share", otherwise=1), "offloaded_layers")
    for name in ("rank", "targets", "base_dtype"):
        options.put(f"train.lora.{name}", options.raw(f"lora.{name}"), f"lora.{name}")
    if config.file.endswith(PLAN_FILE) and (model := _beside(MODEL_FILE, config.file, config.folder, config.files)):
        options.found.state("model", by_name_if_builtin(content_of(model)), MODEL_FILE, Basis.INFERRED)
    return [options.found]


def plan_with(source: Source, files: Files) -> list[Findings]:
    """The plan that belongs to an exported config: in its folder, or else in its comment."""
    if plan := plan_beside(source, files):
        return read_plan(Config(entries_of(content_of(plan)), plan.name, plan.folder, files))
    if not (comment := source.text.partition(PLAN_COMMENT)[2].partition("\n")[0]):
        return []
    with located(file=source.name, within="the last comment"):  # the keys above it may have been edited, and win
        entries = entries_of(parse_document(comment, ".json"), basis=Basis.INFERRED)
    return read_plan(Config(entries, source.name, source.folder, files))


def plan_beside(source: Source, files: Files) -> Source | None:
    plan = _beside(PLAN_FILE, source.name, source.folder, files)
    return plan if plan and all(f'"{key}"' in plan.text for key in _OWN_KEYS) else None


def _beside(name: str, neighbour: str, folder: Path | None, files: Files) -> Source | None:
    """These names are common, so no other folder is searched."""
    given = any(PurePath(source.name) == PurePath(neighbour).with_name(name) for source in files.given)
    here = folder is not None and (folder / name).is_file()
    return files.find(name, folder) if given or here else None
