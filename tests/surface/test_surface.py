"""What users' scripts and SQL are written against must stay: additions pass, removals and renames fail.

pinned.txt has a line for each subject, with its facts. After adding to the surface, pin the additions with
`MESHPLAN_PIN_SURFACE=1 pytest tests/surface`, which never drops a fact.
"""

import inspect
import json
import os
import shutil
import sqlite3
from contextlib import closing
from importlib import import_module
from pathlib import Path

import pytest
import typer

import meshplan
from meshplan.models.catalogue import builtin_gpus, builtin_models
from meshplan.planner.cli.main import COMMANDS, build_app
from meshplan.planner.service.app import create_app
from meshplan.planner.service.settings import Settings
from meshplan.storage.store import open_store

PINNED = Path(__file__).with_name("pinned.txt")
ROOT = Path(__file__).parents[2]
REQUIRED = "!"  # ends the one kind of fact that may go, but not come
KERNELS = {
    "activation": "swiglu",
    "device": """DeviceError PeakMemory available_backends available_devices describe_device memory_stats
        pin_memory_helps resolve_amp resolve_device synchronize""",
    "graphs": "GraphRunner GraphRunner.__call__ GraphRunner.report bucket_slots first_profitable padding_waste",
    "loss": "cross_entropy",
    "moe": "expert_slots permute sigmoid_gate_topk_renorm topk_gate unpermute",
    "norm": "rms_norm",
}
JOB = "--model gpt2 --gpu h100 --seq-len 1024 --global-batch-size 16 --tp 1 --pp 1"
FAILURES = " ".join(
    f"--set reliability.{key}=1" for key in ("failures_per_gpu_year", "checkpoint_gb_per_s", "restart_s")
)
INVOCATIONS = [
    f"estimate {JOB} --num-gpus 8 --total-tokens 1B {FAILURES}",
    f"search {JOB} --num-gpus 8 --top 1 --no-refine",
    f"size {JOB} --top 1",
    f"sweep {JOB} --num-gpus 8 --top 1 --workers 1",
    "tune --scenarios 3 --trials 1",
    "model deepseek-v3",
    "models",
    "gpus",
    "plans",
    "show 1",
    "export 1 --to trace",
    "validate examples/runs.csv",
    "calibrate --runs examples/runs.csv --accept",
    "tables",
    "tables compare 2",
    "tables activate 1",
    "tables rollback",
    "replan",
    "import examples/pretrain-llama-8b.sh",
    f"check {JOB} --num-gpus 8",
    f"trials {JOB} --num-gpus 8 --no-refine",
    "allocate examples/fleet.yaml --workers 1",
]
KEYED_BY_DATA = {"weights", "site_factors", "site_fits", "job", "change", "observed"}


def breaks(pinned, now):
    found = [f"{subject} is gone" for subject in pinned if subject not in now]
    for subject in pinned.keys() & now.keys():
        found += [f"{subject} lost {fact}" for fact in pinned[subject] - now[subject] if not fact.endswith(REQUIRED)]
        needed = [fact for fact in now[subject] - pinned[subject] if fact.endswith(REQUIRED)]
        old_sections = {"", *pinned[subject]}  # a new section that may be left out can need what it likes
        found += [f"{subject} now needs {fact}" for fact in needed if fact.rpartition(".")[0] in old_sections]
    return sorted(found)


def check(kind, now):
    lines = (line.partition(": ") for line in PINNED.read_text().splitlines())
    everything = {subject: set(facts.split()) for subject, _, facts in lines}
    now = {f"{kind} {subject}": {"exists", *facts} for subject, facts in now.items()}
    pinned = {subject: facts for subject, facts in everything.items() if subject.startswith(f"{kind} ")}
    assert breaks(pinned, now) == []
    if os.environ.get("MESHPLAN_PIN_SURFACE"):
        ordered = sorted((everything | now).items())
        PINNED.write_text("".join(f"{subject}: {' '.join(sorted(facts))}\n" for subject, facts in ordered))
    else:
        assert pinned


def python_facts(value):
    if hasattr(value, "model_fields"):
        yield from value.model_fields
    elif inspect.isclass(value) and issubclass(value, Exception):
        yield from (f"is:{base.__name__}" for base in value.__mro__[1:-3])
    else:
        for position, (name, parameter) in enumerate(inspect.signature(value).parameters.items()):
            yield name
            if parameter.kind != parameter.KEYWORD_ONLY:
                yield f"{name}@{position}"
            if parameter.default is not parameter.empty:
                yield f"{name}={parameter.default!r}".replace(" ", "")
            elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                yield name + REQUIRED


def command_facts(name, command):
    facts = set()
    for parameter in command.params:
        names = [*parameter.opts, *parameter.secondary_opts]
        if parameter.param_type_name == "argument":
            names = [f"argument@{[it for it in command.params if it.param_type_name == 'argument'].index(parameter)}"]
        facts.update(names, [names[0] + REQUIRED] * parameter.required)
    yield name, facts
    for inner_name, inner in getattr(command, "commands", {}).items():
        yield from command_facts(f"{name} {inner_name}", inner)


def is_inner_estimate(keys, prefix):
    """An estimate's keys are pinned once, where it is the whole answer."""
    return prefix and "time_breakdown_s" in keys


def key_paths(value, prefix=""):
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, prefix)
    elif isinstance(value, dict):
        inner_estimate = is_inner_estimate(value, prefix)
        yield from [f"{prefix}<estimate>"] * bool(inner_estimate)
        for key, item in value.items():
            if not (inner_estimate and key in meshplan.Estimate.model_fields):
                yield prefix + key
                by_job_keys = isinstance(item, dict) and "train.seq_len" in item
                yield from () if key in KEYED_BY_DATA or by_job_keys else key_paths(item, f"{prefix}{key}.")


def schema_facts(schema, components, *, request, prefix=""):
    if "$ref" in schema:
        schema = components[schema["$ref"].rpartition("/")[2]]
    for inner in [*schema.get("anyOf", ()), *filter(None, [schema.get("items")])]:
        yield from schema_facts(inner, components, request=request, prefix=prefix)
    properties = schema.get("properties", {})
    if request:
        yield from (f"{prefix[:-1]}={choice}" for choice in schema.get("enum", ()))
        yield from (prefix + key + REQUIRED for key in schema.get("required", ()))
    if is_inner_estimate(properties, prefix):
        yield f"{prefix}<estimate>"
        properties = {key: it for key, it in properties.items() if key not in meshplan.Estimate.model_fields}
    for key, inner in properties.items():
        yield prefix + key
        yield from schema_facts(inner, components, request=request, prefix=f"{prefix}{key}.")


def json_schema(body):
    return body.get("content", {}).get("application/json", {}).get("schema", {})


def test_additions_pass_and_all_else_fails():
    def facts(function):
        return {"f": set(python_facts(function))}

    pinned = facts(lambda job, db=None: None)
    for compatible in (lambda job=1, db=None: None, lambda job, db=None, *, more=0: None):
        assert breaks(pinned, facts(compatible)) == []
    for broken in (
        lambda job: None,
        lambda work, db=None: None,
        lambda job, db=1: None,
        lambda job, *, db=None: None,
        lambda job, db=None, *, more: None,
    ):
        assert breaks(pinned, facts(broken))
    assert breaks(pinned, {}) == ["f is gone"]


def test_python_names():
    check("python", {name: python_facts(getattr(meshplan, name)) for name in meshplan.__all__})


def test_kernels():
    pytest.importorskip("torch")
    found = {}
    for module, names in KERNELS.items():
        for name in names.split():
            value = import_module(f"meshplan.kernels.{module}")
            for part in name.split("."):
                value = getattr(value, part)
            found[f"{module}.{name}"] = python_facts(value)
    check("kernel", found)


def test_commands_and_flags():
    names = [name for panel in COMMANDS.values() for name in panel]
    check("command", dict(command_facts("meshplan", typer.main.get_command(build_app(names)))))


@pytest.mark.slow
def test_json_keys(cli, db, monkeypatch):
    monkeypatch.chdir(ROOT)
    found = {}
    for invocation in INVOCATIONS:
        shutil.copyfile(ROOT / "tests" / "storage" / "formats" / "0001.db", own := db.with_name(f"{len(found)}.db"))
        monkeypatch.setenv("MESHPLAN_DB", str(own))
        outcome = cli(*(words := invocation.split()), "--json")
        assert outcome.code == 0, outcome.err
        found[" ".join(words[: 2 if words[0] == "tables" else 1])] = key_paths(json.loads(outcome.out))
    check("json", found)


def test_a_profile_and_its_lines(cli, tmp_path):
    pytest.importorskip("torch")
    summary = cli("profile", "--out", tmp_path / "out", "--device", "cpu", "--only", "gemm", "--json").json
    lines = [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]
    check("profile", {"summary": summary.keys(), "line": {key for line in lines for key in line}})


def test_routes():
    api = create_app(Settings()).openapi()
    components, found = api["components"]["schemas"], {}
    for path, methods in api["paths"].items():
        for method, operation in methods.items():
            parameters = [it for it in operation.get("parameters", ()) if it["in"] == "query"]
            query = {
                "properties": {it["name"]: it["schema"] for it in parameters},
                "required": [it["name"] for it in parameters if it["required"]],
            }
            status, answer = min(operation["responses"].items())
            route = f"{method.upper()} {path}"
            found[f"{route} takes"] = [
                *schema_facts(query, components, request=True, prefix="?"),
                *schema_facts(json_schema(operation.get("requestBody", {})), components, request=True),
            ]
            found[f"{route} gives"] = [status, *schema_facts(json_schema(answer), components, request=False)]
    check("route", found)


def test_view_columns(db):
    open_store(db).close()
    with closing(sqlite3.connect(db)) as connection:
        views = [name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'view'")]
        columns = {view: connection.execute(f"PRAGMA table_info({view})").fetchall() for view in views}
    check("view", {view: [f"{name}@{position}" for position, name, *_ in rows] for view, rows in columns.items()})


def test_catalogue_names():
    gpus = [name.replace(" ", "_") for gpu in builtin_gpus() for name in (gpu.name, *gpu.aliases)]
    check("catalogue", {"models": [model.name for model in builtin_models()], "gpus": gpus})
