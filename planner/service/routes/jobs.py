"""A job as a request's body. The job file's own reader checks it; the schema here only describes it."""

import json
from typing import Annotated, Any

from fastapi import Body, Response
from pydantic import BaseModel, WithJsonSchema

from ....models.base.errors import InputError
from ....models.catalogue import builtin_models
from ....models.catalogue.gpus import known_gpu
from ....models.inputs.job_file import NETWORK_FIELDS
from ....models.inputs.jobs import job_to_dict, load_job
from ....models.jobs.job import Job, LayoutPins, Reliability, SearchSettings, Software, Train
from ...importing.imported import dotted
from ..problems import SeveralInputErrors, problems_of

NOTES_HEADER = "Meshplan-Notes"
MAX_NOTES = 10  # proxies limit a header's size
_EXAMPLE = {
    "model": "llama-3.1-8b",
    "cluster": {"gpu": "H100_80G_SXM", "num_gpus": 16, "price_per_gpu_hour": 2.5},
    "train": {"seq_len": 8192, "global_batch_size": 128, "total_tokens": "1T"},
    "layout": {"tp": 2},
}


def _one_or_more(schema: dict[str, Any]) -> dict[str, Any]:
    return {"anyOf": [schema, {"type": "array", "items": schema}]}


def _section(model: type[BaseModel]) -> dict[str, Any]:
    schema = model.model_json_schema()
    return _inlined(schema, schema.get("$defs", {}))


def _inlined(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """An inner section stands in its place, since its reference would not resolve in the API's document."""
    for field in schema["properties"].values():
        for index, option in enumerate(field.get("anyOf", ())):
            if "$ref" in option:
                field["anyOf"][index] = _inlined(definitions[option["$ref"].rpartition("/")[2]], definitions)
    return {key: schema[key] for key in ("type", "properties", "required", "additionalProperties") if key in schema}


def _job_schema() -> dict[str, Any]:
    name_or_inline = {"anyOf": [{"type": "string"}, {"type": "object"}]}
    train, layout = _section(Train), _section(LayoutPins)
    train["properties"]["total_tokens"] = {"anyOf": [{"type": "number"}, {"type": "string"}], "examples": ["15T"]}
    layout["properties"] = {
        axis: _one_or_more(schema["items"]) if "items" in schema else schema
        for axis, schema in layout["properties"].items()
    }
    cluster = {
        "gpu": _one_or_more(name_or_inline) | {"description": "A catalogue name, or an entry, perhaps with a `base`."},
        "num_gpus": _one_or_more({"type": "integer"}),
        "gpus_per_node": {"type": "integer"},
        "scaleout_gbps": {"type": "number"},
        "pod_gpus": {"type": "integer"},
        "oversubscription": {"type": "number"},
        "host_memory_gib": {"type": "number"},
        "price_per_gpu_hour": {"anyOf": [{"type": "number"}, {"type": "object"}]},
    }
    properties = {
        "name": {"type": "string"},
        "model": name_or_inline | {"description": "A built-in name, or a config inline. Never a path or a Hub id."},
        "cluster": {"type": "object", "properties": cluster, "required": ["gpu"]},
        "train": train,
        "software": _section(Software),
        "layout": layout,
        "search": _section(SearchSettings),
        "reliability": _section(Reliability),
    }
    return {"title": "Job", "type": "object", "properties": properties, "required": ["model", "cluster", "train"]}


JobBody = Annotated[dict[str, Any], Body(examples=[_EXAMPLE]), WithJsonSchema(_job_schema())]


def job_of(body: dict[str, Any], response: Response) -> Job:
    """What loose values were taken as goes in a header, as a command prints it on stderr."""
    try:
        job = load_job(body, allow_files=False)
    except InputError as error:
        raise SeveralInputErrors(problems_of(body, error)) from error
    if job.notes:
        response.headers[NOTES_HEADER] = json.dumps(job.notes[:MAX_NOTES])
    return job


def stated_keys(job: Job) -> dict[str, Any]:
    """The shortest body that gives the job: dotted keys, no defaults, and a built-in model by its name."""
    whole = job_to_dict(job)
    sections = job.model_dump(mode="json", exclude={"name", "model", "cluster"}, exclude_defaults=True)
    if sections.get("layout", {}).get("offload") == {}:
        sections["layout"]["offload"] = False
    entries = [known_gpu(gpu.name) or gpu for gpu in job.cluster.gpus]
    cluster = {
        key: value
        for key, value in whole["cluster"].items()
        if key not in NETWORK_FIELDS or any(getattr(entry, key) != value for entry in entries)
    }
    named = {"name": job.name} if job.name != job.model.name else {}
    model = job.model.name if job.model in builtin_models() else whole["model"]
    return dotted({**named, "model": model, "cluster": cluster, **sections})
