"""Any input gives a value that can be stored and read back, or an InputError. Nothing else escapes."""

import contextlib
import copy
import json
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from meshplan.models.architecture.counts import forward_flops_per_token, parameter_counts
from meshplan.models.base.errors import InputError
from meshplan.models.base.fields import key_paths
from meshplan.models.catalogue import load_model
from meshplan.models.catalogue.huggingface.config import SIZE_KEYS
from meshplan.models.catalogue.huggingface.families import FAMILIES
from meshplan.models.inputs.job_file import JobFile
from meshplan.models.inputs.jobs import job_to_dict, load_job
from meshplan.models.inputs.runs import read_runs

EXAMPLES = Path(__file__).parents[3] / "examples"
STORED = json.loads(Path(__file__).with_name("stored_job.json").read_text())
seeded = settings(
    derandomize=True, deadline=None, database=None, max_examples=300, suppress_health_check=list(HealthCheck)
)

WORDS = ["", "8k", "1,024", "2,5", "1e400", "15T", "yes", "null", "fp8", "H100", "gpt2", "full", "\0", "\ud800", "1, 2"]
scalars = (
    st.integers(-1, 9)
    | st.sampled_from([None, True, 10**5000, *WORDS])
    | st.integers()
    | st.floats()
    | st.text(max_size=4)
)
keys = st.sampled_from(["base", "name", "count", "moe", "H100", "model_type", "attn_pdrop", 1, None])
values = scalars | st.lists(scalars | st.just([]), max_size=3) | st.dictionaries(keys, scalars, max_size=2)
CONFIG_KEYS = sorted(
    {*SIZE_KEYS, *(key for family in FAMILIES.values() for key in family.defaults)}
    | {
        "model_type",
        "architectures",
        "text_config",
        "layer_types",
        "attn_config",
        "moe_layers",
        "no_rope_layers",
        "name",
    }
    | {"mlp_only_layers", "moe_layer_freq", "max_position_embeddings", "is_encoder_decoder", "topk_method"}
)


def paths_in(value):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [path for key, child in children for path in [(key,), *((key, *rest) for rest in paths_in(child))]]


def assert_storable(job):
    stored = json.dumps(job_to_dict(job), allow_nan=False, ensure_ascii=False).encode()
    assert load_job(json.loads(stored), allow_files=False) == job


@contextlib.contextmanager
def or_a_clear_error():
    try:
        yield
    except InputError as error:
        assert 0 < len(str(error)) < 1000 and str(error).isprintable()


@seeded
@given(st.dictionaries(st.sampled_from(sorted({*paths_in(STORED), *key_paths(JobFile)}, key=str)), values, max_size=2))
def test_any_value_in_any_field(changes):
    written, job = copy.deepcopy(STORED), None
    for (*sections, key), value in changes.items():
        with contextlib.suppress(LookupError, TypeError):  # the other change replaced its section
            place = written
            for section in sections:
                place = place[section]
            place[key] = value
    with or_a_clear_error():
        job = load_job(written, allow_files=False)
    if job:
        assert_storable(job)


@seeded
@given(st.sampled_from([None, *FAMILIES]), st.dictionaries(st.sampled_from(CONFIG_KEYS), values, max_size=3))
def test_any_config(family, changes):
    model = None
    with or_a_clear_error():
        model = load_model({"model_type": family} | changes, infer_family=True)
    if model:
        counts = parameter_counts(model)
        assert 0 < counts.active <= counts.total and forward_flops_per_token(model, 128) > 0
        assert_storable(load_job(STORED | {"model": model}))


edits = st.lists(
    st.tuples(
        st.floats(0, 1), st.integers(0, 3), st.sampled_from([bytes([b]) for b in b"\"'\n\t ,;:-#&*!|>[]{}0.\0\xff"])
    ),
    max_size=3,
)


def damaged(data, edits):
    for where, length, new in edits:
        start = int(where * len(data))
        data = data[:start] + new + data[start + length :]
    return data


@seeded
@given(edits)
def test_any_damage_to_a_file(tmp_path, edits):
    (tmp_path / "job.yaml").write_bytes(damaged((EXAMPLES / "own-model-and-gpu.yaml").read_bytes(), edits))
    (tmp_path / "runs.csv").write_bytes(damaged((EXAMPLES / "runs.csv").read_bytes(), edits))
    jobs = []
    with or_a_clear_error():
        jobs.append(load_job(tmp_path / "job.yaml"))
    with or_a_clear_error():
        jobs += [run.job for run in read_runs(tmp_path / "runs.csv")]
    for job in jobs:
        assert_storable(job)
