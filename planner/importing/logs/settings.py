"""What a log says of its run's settings."""

import re
from typing import Any

from ....models.base.errors import InputError
from ....models.base.values import CURRENT_YEAR
from ....models.catalogue import load_model
from ....models.catalogue.gpus import known_gpu
from .. import megatron
from ..configs import read_mapping
from ..configs.names import state_model
from ..findings import PARAMETERS, VOCABULARY, Basis, Findings
from ..sources import Files, Source
from .dumps import braced_dump, call_dump, megatron_dump, yaml_dump
from .footprint import read_footprint
from .scan import Scan, number
from .torchtitan import read_torchtitan

_FRAMEWORKS = {
    **dict.fromkeys(("Megatron-LM", "NeMo"), "megatron"),
    **{"torchtitan": "torchtitan", "DeepSpeed": "deepspeed", "Trainer": "transformers"},
}
_DEGREES = {"tensor": "layout.tp", "pipeline": "layout.pp", "context": "layout.cp"}
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_FEWEST_ARGUMENTS = 5
_MOST_ADAPTER_SHARE = 0.03


def tool_of(scan: Scan) -> str:
    """Tools run within one another, so the outermost that left a sign is named."""
    signs = {
        "NeMo": scan.dumps.keys() & {"yaml", "task"},
        "Megatron-LM": scan.arguments,
        "Trainer": "trainer" in scan.dumps,
    }
    order = ("NeMo", "Megatron-LM", "torchtitan", "nanotron", "Automodel", "Trainer", "DeepSpeed")
    return next((tool for tool in order if scan.tools[tool] or signs.get(tool)), "")  # type: ignore[index]


def read_settings(scan: Scan, source: Source, files: Files) -> list[Findings]:
    """The first of them has what the log's own lines say."""
    if not scan.arguments:  # a paste may lack the dump's heading
        loose = megatron_dump(source.text)
        scan.arguments = loose if len(loose) >= _FEWEST_ARGUMENTS and "micro_batch_size" in loose else {}
    tool = tool_of(scan)
    name = "Megatron-DeepSpeed" if scan.arguments.get("deepspeed") == "True" else tool or "training"
    found = Findings(source.name, f"{name} log")
    dumped = read_torchtitan(scan, source, files) if tool == "torchtitan" else _dumped_configs(scan, source, files)
    _read_megatron(scan, found)
    _read_trainer(scan, found)
    framework = _FRAMEWORKS.get("DeepSpeed" if tool == "Trainer" and scan.tools["DeepSpeed"] else tool)
    if not dumped:
        found.default("software.framework", framework, "the log's lines")
    if device := scan.facts.get("device"):
        if gpu := known_gpu(device[0]):
            found.state("cluster.gpu", gpu.name, "CUDA capacity")
        else:
            found.ask("cluster.gpu", f"it ran on {device[0]}, which is no built-in GPU's name")
    if size := scan.facts.get("size"):
        found.state(PARAMETERS, number(size[0]) or None, "total parameters")
    if scan.year and 2017 <= scan.year < CURRENT_YEAR:
        found.state("software.year", scan.year, "the log's dates", Basis.INFERRED)
        found.note(f"year: the log is of {scan.year}, and so is its software taken to be")
    for each in (found, *dumped):
        each.kind = found.kind
        each.settings = {key: it._replace(basis=_as_logged(it.basis)) for key, it in each.settings.items()}
    return [found, *dumped]


def _as_logged(basis: Basis) -> Basis:
    return Basis.LOGGED if basis >= Basis.STATED else basis


def _dumped_configs(scan: Scan, source: Source, files: Files) -> list[Findings]:
    if scan.arguments:
        return []
    parsers = {"yaml": yaml_dump, "task": yaml_dump, "trainer": call_dump, "engine": braced_dump}
    dumps = {
        name: content for name, parse in parsers.items() if name in scan.dumps and (content := parse(scan.dumps[name]))
    }
    if "trainer" in dumps:  # its config is named by a path, and the engine prints it with every `auto` filled in
        dumps["trainer"]["deepspeed"] = dumps.pop("engine", None) or dumps["trainer"].get("deepspeed")
    return [found for content in dumps.values() for found in read_mapping(content, source, files) or ()]


def _read_megatron(scan: Scan, found: Findings) -> None:
    if world := scan.facts.get("world"):
        found.state("cluster.num_gpus", number(world[0]), "using world size")
        for axis, size in re.findall(r"(tensor|pipeline|context)[-a-z]*?-parallel size: (\d{1,9})", world[1]):
            found.state(_DEGREES[axis], int(size), f"{axis}-parallel size")
    if length := scan.facts.get("length"):
        found.state("train.seq_len", number(length[0]), "actual seqlen")
    if scan.arguments:
        megatron.read_arguments(scan.arguments, found, origin="dump")
        found.state("cluster.num_gpus", _count(scan.arguments.get("world_size")), "world_size")
        found.state(PARAMETERS, _built_parameters(scan), "number of parameters")
        if scan.arguments.get("deepspeed") == "True" and "engine" in scan.dumps:
            stage = re.search(r'"stage": ([0-3])', scan.dumps["engine"])
            found.state("layout.zero", stage and int(stage[1]), "zero_optimization.stage")
    elif billions := scan.facts.get("billions"):  # with a dump the shape is sure, and this count is only a formula's
        found.state(PARAMETERS, round(float(billions[0]) * 1e9) or None, "Total number of parameters")
        read_footprint(scan, found)
    if scan.batch:
        found.state("train.global_batch_size", scan.batch, "--global-batch-size")
    if vocabulary := scan.facts.get("vocabulary"):
        found.state(VOCABULARY, number(vocabulary[0]), "padded vocab")


def _built_parameters(scan: Scan) -> int | None:
    """Where the log has every shard once. A fork's model may not be what its arguments say."""
    tp, pp, ep = (
        _count(scan.arguments.get(f"{axis}_model_parallel_size")) or 1 for axis in ("tensor", "pipeline", "expert")
    )
    repeats_embedding = pp > 1 and scan.arguments.get("untie_embeddings_and_output_weights") != "True"
    return (
        sum(scan.shards.values()) or None if len(scan.shards) == tp * pp and ep == 1 and not repeats_embedding else None
    )


def _count(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"[1-9]\d{0,8}", text) else None


def _read_trainer(scan: Scan, found: Findings) -> None:
    if scan.arguments:
        return
    micro, batch, steps = (
        number(scan.facts.get(name, ("0",))[0]) for name in ("micro_batch", "global_batch", "accumulation")
    )
    if micro and batch and steps:
        found.state("layout.micro_batch_size", micro, "per_device_train_batch_size")
        found.state("train.global_batch_size", batch, "Total train batch size")
        found.state("layout.dp", batch // (micro * steps) or None, "Total train batch size", Basis.INFERRED)
    if "recomputes" in scan.facts:
        found.state("layout.recompute", "full", "gradient_checkpointing")
    if zero := scan.facts.get("zero"):
        found.state("software.framework", "deepspeed", "DeepSpeed's lines")
        found.state("layout.zero", int(zero[1]), "zero_optimization.stage")
        found.state("train.precision", _PRECISIONS.get(zero[0]), "DeepSpeed's lines", Basis.INFERRED)
    if "model" in scan.dumps and (config := _model_config(braced_dump(scan.dumps["model"]))):
        found.state("model", config, "Model config")
    elif path := scan.facts.get("checkpoint") or scan.facts.get("hub_checkpoint"):
        state_model(found, path[0].replace("--", "/"), "the checkpoint", None)
    if dtype := scan.facts.get("dtype"):
        found.state("train.precision", _PRECISIONS.get(dtype[0]), "compute dtype", Basis.INFERRED)
    trainable, total = map(number, scan.facts.get("trainable", ("0", "0")))
    if trainable < _MOST_ADAPTER_SHARE * total:
        found.ask("train.lora.rank", f"the log trains only {trainable:,} of {total:,} parameters, as LoRA does")


def _model_config(content: dict[str, Any] | None) -> dict[str, Any] | None:
    try:
        return content if content and load_model(content, allow_files=False) else None
    except InputError:  # another file, or the user, may still name the model
        return None
