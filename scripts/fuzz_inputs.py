"""Fuzzes the readers with atheris (`pip install atheris`). Anything but a result or an InputError is a finding.

    python scripts/fuzz_inputs.py yaml -max_total_time=60

The first argument is a target; the rest go to libFuzzer. To replay a finding, pass its crash-* file.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import atheris

os.environ["HF_HUB_OFFLINE"] = "1"  # a mutated model name may look like a Hub id

with atheris.instrument_imports(include=["meshplan"]):
    import meshplan.models.inputs.yaml_documents  # noqa: F401 (otherwise imported late, without instrumentation)
    from meshplan.models.base.errors import InputError
    from meshplan.models.base.scalars import parse_count, parse_real
    from meshplan.models.catalogue import load_model
    from meshplan.models.catalogue.huggingface.families import FAMILIES
    from meshplan.models.files.documents import parse_document
    from meshplan.models.files.text import decode_text
    from meshplan.models.inputs.jobs import job_to_dict, load_job
    from meshplan.models.inputs.runs import read_runs
    from meshplan.models.jobs.job import Job

EXAMPLES = Path(__file__).parents[1] / "examples"
TOML_JOB = 'model = "gpt2"\ncluster.gpu = ["H100", {base = "A100", tdp_w = 3e2}]\n'
TOML_JOB += '[train]\nseq_len = "8k"\nglobal_batch_size = 8'

Reader = Callable[[bytes], list[Job]]


def job_reader(suffix: str) -> Reader:
    return lambda data: [load_job(parse_document(decode_text(data), suffix), allow_files=False)]


def read_config(data: bytes) -> list[Job]:
    model = load_model(parse_document(decode_text(data), ".yaml"), infer_family=True)
    return [load_job({"model": model, "cluster.gpu": "H100", "train.seq_len": 8, "train.global_batch_size": 8})]


def read_number(data: bytes) -> list[Job]:
    parse = parse_count if len(data) % 2 else parse_real
    parse(decode_text(data), lambda _: None, decimal_mark=(None, ".", ",")[len(data) % 3])
    return []


def runs_reader(path: Path) -> Reader:
    def read(data: bytes) -> list[Job]:
        path.write_bytes(data)
        return [run.job for run in read_runs(path)]

    return read


def targets(folder: Path) -> dict[str, tuple[Reader, list[str]]]:
    """Each target's reader, and the inputs that it starts from."""
    stored = [job_to_dict(load_job(EXAMPLES / name)) for name in ("deepseek-v3.yaml", "own-model-and-gpu.yaml")]
    configs = [
        "\n".join(f"{key}: {value}" for key, value in {"model_type": name, **family.defaults}.items())
        for name, family in FAMILIES.items()
    ]
    table = (EXAMPLES / "runs.csv").read_text()
    runs = [table, table.replace(",", ";"), json.dumps({"job": stored[0], "measured": {"oom": True}})]
    return {
        "yaml": (
            job_reader(".yaml"),
            [*(path.read_text() for path in EXAMPLES.glob("*.yaml")), "a: &a {b: 1}\n<<: *a"],
        ),
        "json": (job_reader(".json"), [json.dumps(job) for job in stored]),
        "toml": (job_reader(".toml"), [TOML_JOB]),
        "config": (read_config, configs),
        "numbers": (read_number, ["1,024", "14.8 T", "1e12", "1.234,5", "95%", "8k"]),
        "runs": (runs_reader(folder / "runs"), runs),
    }


def check(read: Reader, data: bytes) -> None:
    try:
        jobs = read(data)
    except InputError as error:
        str(error).encode()
        return
    for job in jobs:
        stored = json.dumps(job_to_dict(job), allow_nan=False)
        assert load_job(json.loads(stored), allow_files=False) == job


def main() -> None:
    corpus = Path(tempfile.mkdtemp(prefix="meshplan-fuzz-"), "corpus")  # libFuzzer exits without any clean-up
    corpus.mkdir()
    known = targets(corpus.parent)
    if len(sys.argv) < 2 or sys.argv[1] not in known:
        sys.exit(f"usage: fuzz_inputs.py {'|'.join(known)} [libFuzzer's arguments]")
    (read, seeds), arguments = known[sys.argv[1]], sys.argv[2:]
    for index, seed in enumerate(seeds):
        (corpus / str(index)).write_text(seed)
    inputs = [] if any(not argument.startswith("-") for argument in arguments) else [str(corpus)]
    atheris.Setup([sys.argv[0], "-timeout=2", *arguments, *inputs], lambda data: check(read, data))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
