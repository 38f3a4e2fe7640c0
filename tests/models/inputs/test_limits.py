import pytest

from meshplan.models.base import limits
from meshplan.models.base.errors import InputError
from meshplan.models.files.documents import parse_document
from meshplan.models.inputs.jobs import load_job, load_sweep
from meshplan.models.inputs.runs import read_runs

JOB = {"model": {"model_type": "llama"}, "cluster": {"gpu": "H100"}, "train": {"seq_len": 8, "global_batch_size": 8}}


@pytest.mark.parametrize(
    ("field", "limit"),
    [
        ("cluster.num_gpus", limits.MAX_GPUS),
        ("search.max_gpus", limits.MAX_GPUS),
        ("search.top", limits.MAX_TOP),
        ("train.seq_len", limits.MAX_SEQ_LEN),
        ("train.global_batch_size", limits.MAX_GLOBAL_BATCH_SIZE),
        ("train.total_tokens", limits.MAX_TOTAL_TOKENS),
        ("layout.vpp", limits.MAX_VPP),
        ("model.num_hidden_layers", limits.MAX_LAYERS),
        ("model.vocab_size", limits.MAX_WIDTH),
    ],
)
def test_a_limit_is_allowed_and_one_more_is_refused_by_name(field, limit):
    section, key = field.split(".")
    load_job(JOB | {section: JOB.get(section, {}) | {key: limit}})
    with pytest.raises(InputError, match=f"{field}: {limit + 1} is past the limit of {limit:,}"):
        load_job(JOB | {section: JOB.get(section, {}) | {key: limit + 1}})


@pytest.mark.parametrize(
    ("read", "limit"),
    [
        (load_job, limits.MAX_JOB_BYTES),
        (lambda path: load_job(JOB | {"model": path}), limits.MAX_CONFIG_BYTES),
        (read_runs, limits.MAX_DATA_BYTES),
    ],
)
def test_file_size(tmp_path, read, limit):
    with (tmp_path / "large.json").open("wb") as file:
        file.truncate(limit + 1)
    with pytest.raises(InputError, match=rf"large\.json: past the limit of {limit:,} bytes"):
        read(tmp_path / "large.json")


@pytest.mark.parametrize(("suffix", "form"), [(".json", '{{"a": {}}}'), (".yaml", "a: {}"), (".toml", "a = {}")])
def test_nesting(suffix, form):
    def nested(depth):
        return form.format("[" * (depth - 1) + "]" * (depth - 1))

    assert "a" in parse_document(nested(limits.MAX_NESTING), suffix)
    for depth in (limits.MAX_NESTING + 1, 100_000):
        with pytest.raises(InputError, match="32 levels of nesting"):
            parse_document(nested(depth), suffix)


def test_a_long_dotted_key_is_nesting_too():
    with pytest.raises(InputError, match="levels of nesting"):
        parse_document("a." * 100_000 + "a = 1", ".toml")


def test_yaml_that_some_parsers_refuse():
    text = "a:\t1\t# tabs\nb: {path: C:\\models}\nc: [&x 1, *x, &x 2, *x]\nd: {<<: {e: 1, f: 1}, f: 2}"
    assert parse_document(text, ".yaml") == {
        "a": 1,
        "b": {"path": "C:\\models"},
        "c": [1, 1, 2, 2],
        "d": {"e": 1, "f": 2},
    }


def test_yaml_aliases():
    assert parse_document("a: &a [1, 2]\nb: *a", ".yaml") == {"a": [1, 2], "b": [1, 2]}
    doubling = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    for text, message in (
        ("a: &a 1\nb: [" + "*a, " * 101 + "]", "100 YAML aliases"),
        (doubling, "50,000 values"),
        ("a: &a [*a]", "follows no complete anchor"),
    ):
        with pytest.raises(InputError, match=message):
            parse_document(text, ".yaml")


def test_sweep_cells_and_lists():
    many = list(range(1, 1001))
    with pytest.raises(InputError, match=r"50,000 cells in a sweep\. This one has 12,000,000"):
        load_sweep(JOB | {"train": {"seq_len": many, "global_batch_size": many}})
    with pytest.raises(InputError, match=r"layout\.tp: past the limit of 1,000 values"):
        load_job(JOB | {"layout": {"tp": [*many, 1]}})
