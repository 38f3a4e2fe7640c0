"""torchtitan's config, from its dump or else from the lines that it logs as it sets up."""

import re
from math import prod
from typing import Any

from ...exports.torchtitan.words import Parallelism, Training
from ..configs import read_mapping
from ..configs.names import with_layers
from ..findings import ACCUMULATION, Basis, Findings
from ..sources import Files, Source
from .dumps import braced_dump, sections_dump
from .scan import Scan, number

_AXES = {
    **{"tp": Parallelism.TP, "pp": Parallelism.PP, "cp": Parallelism.CP, "ep": Parallelism.EP},
    **{"dp_replicate": Parallelism.REPLICATE, "dp_shard": Parallelism.SHARD, "etp": "expert_tensor_parallel_degree"},
}
_WITHIN_OTHERS = ("ep", "etp")
_SHAPE = {
    **{"dim": "hidden_size", "n_layers": "num_hidden_layers", "n_heads": "num_attention_heads"},
    **{"n_kv_heads": "num_key_value_heads", "vocab_size": "vocab_size"},
}


def read_torchtitan(scan: Scan, source: Source, files: Files) -> list[Findings]:
    degrees = _degrees(scan)
    dump = braced_dump(scan.dumps["json"]) if "json" in scan.dumps else sections_dump(scan.dumps.get("sections", ""))
    content = dump or _from_lines(scan, degrees)
    found = (read_mapping(content, source, files) if content else None) or []
    if found and not (dump or scan.facts.keys() & {"batch", "tokens"}):  # a part of a log: its silence is no default
        found[0].settings = {key: it for key, it in found[0].settings.items() if it.basis > Basis.DEFAULT}
        found[0].settings.pop(ACCUMULATION, None)
    for each in found[:1]:
        _read_lines(scan, degrees, each)
    return found


def _read_lines(scan: Scan, degrees: dict[str, int], found: Findings) -> None:
    """What only the run could know."""
    if degrees:
        gpus = prod(size for axis, size in degrees.items() if axis not in _WITHIN_OTHERS)
        found.state("cluster.num_gpus", gpus, "the device mesh")
    if batch := scan.facts.get("batch"):
        found.state("train.global_batch_size", number(batch[1]), "training.global_batch_size")
    chunks = [len(re.findall(r"layers\.\d", scan.stages.get(at, ""))) for at in range(len(scan.stages))]
    if chunks and "norm" in scan.stages.get(len(chunks) - 1, "") and max(scan.stages) == len(chunks) - 1:
        found.state("layout.stage_layers", chunks, "parallelism.module_fqns_per_model_part")
        found.state("layout.vpp", max(len(chunks) // degrees.get("pp", len(chunks)), 1), "the stages")
    if not (flavor := scan.facts.get("flavor")):
        return
    if flavor[0] == "llama3":
        _read_llama(flavor[2], found)
    named, layers = found.settings.get("model"), re.search(r"\bn_layers\"?[=:] ?([1-9]\d{0,2})\b", flavor[2])
    if named and layers and named.basis is Basis.INFERRED:  # trials cut a flavor short in its code
        found.settings["model"] = named._replace(value=with_layers(named.value, int(layers[1])))


def _degrees(scan: Scan) -> dict[str, int]:
    if listed := scan.facts.get("degrees"):
        return {axis: int(size) for axis, size in re.findall(r"(\w++)=([1-9]\d{0,6})", listed[0]) if axis in _AXES}
    if not (mesh := scan.facts.get("mesh")):
        return {}
    sizes = dict(zip(re.findall(r"\w++", mesh[0]), map(int, re.findall(r"[1-9]\d{0,6}", mesh[1])), strict=False))
    inside = sizes.get("dp_shard_in_ep", 0)  # expert parallelism borrows these ranks, and those of cp
    shards = sizes.get("dp_shard") or sizes.get("dp") or sizes.get("dp_shard_mod_ep", 1) * max(inside, 1)
    experts = {"ep": inside * sizes.get("cp", 1)} if inside else {}
    return {axis: size for axis, size in sizes.items() if axis in _AXES} | {"dp_shard": shards} | experts


def _from_lines(scan: Scan, degrees: dict[str, int]) -> dict[str, Any]:
    facts = scan.facts
    content: dict[str, Any] = {"parallelism": {str(_AXES[axis]): size for axis, size in degrees.items()}}
    if named := facts.get("flavor") or facts.get("named_size"):
        content["model"] = {"name": named[0], "flavor": named[1]}
    schedule, flush = facts.get("schedule", ("", "1"))
    if schedule:
        content["parallelism"][str(Parallelism.SCHEDULE)] = schedule
    if tokens := facts.get("tokens"):
        each, step, length = map(number, tokens)
        sizes = {Training.MICRO_BATCH_TOKENS: each // max(number(flush), 1), Training.STEP_TOKENS: step}
        content["training"] = {str(key): size for key, size in (sizes | {Training.SEQ_LEN: length}).items()}
        content["parallelism"] |= {str(Parallelism.MICRO_BATCHES): number(flush)} if schedule else {}
    elif batch := facts.get("batch"):
        local, whole, length = map(number, batch)
        content["training"] = {"local_batch_size": local, "global_batch_size": whole, "seq_len": length}
        content["parallelism"]["pipeline_parallel_microbatch_size"] = max(local // max(number(flush), 1), 1)
        content |= _switches(facts, content)
    if "offloads" in facts:
        content.setdefault("training", {})[str(Training.OFFLOADS)] = True
    return {name: section for name, section in content.items() if section}


def _switches(facts: dict[str, tuple[str, ...]], content: dict[str, Any]) -> dict[str, Any]:
    """Each logs a line when it is on. Which selective policy ran is not logged."""
    mode = facts.get("checkpointing", ("none",))[0].lower().removesuffix("ac")
    switches = {
        "activation_checkpoint": {"mode": mode, "selective_ac_option": "op"},
        "compile": {"enable": "compiled" in facts},
        "parallelism": content["parallelism"] | {"enable_async_tensor_parallel": "async_tp" in facts},
    }
    if float8 := facts.get("float8"):
        switches["model"] = content.get("model", {}) | {"converters": ["float8"]}
        switches["float8"] = {"recipe_name": float8[0] or "tensorwise"}
    return switches


def _read_llama(arguments: str, found: Findings) -> None:
    """For a flavor of the user's own. The MLP's width follows from the others as in Meta's reference code."""
    values = dict(re.findall(r"(\w++)\"?[=:] ?(\d{1,9}(?:\.\d{1,9})?)", arguments))
    if "model" in found.settings or not values.keys() >= {"dim", "n_layers", "n_heads", "vocab_size", "multiple_of"}:
        return
    config = {theirs: int(float(values[ours])) for ours, theirs in _SHAPE.items() if ours in values}
    width = int(int(8 * config["hidden_size"] / 3) * float(values.get("ffn_dim_multiplier", 1)))
    multiple = max(int(float(values["multiple_of"])), 1)
    config["intermediate_size"] = -(-width // multiple) * multiple
    found.state("model", {"model_type": "llama", **config}, "model.flavor")
