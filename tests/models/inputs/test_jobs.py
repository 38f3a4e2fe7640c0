import json
import pickle
from pathlib import Path

import pytest

from meshplan.models.base.errors import InputError
from meshplan.models.inputs.jobs import job_to_dict, load_job, load_sweep

EXAMPLES = Path(__file__).parents[3] / "examples"
EXAMPLE_JOBS = sorted(path for path in EXAMPLES.glob("*.yaml") if path.stem != "fleet")
STORED = Path(__file__).with_name("stored_job.json")
JOB = {
    "name": "café",
    "model": "llama-3.1-8b",
    "cluster": {"gpu": "H100_80G_SXM", "num_gpus": 1024, "price_per_gpu_hour": 2.5},
    "train": {"seq_len": 8192, "global_batch_size": 2048, "total_tokens": 10**12},
    "software": {"compiled": True, "tp_overlap": False},
    "layout": {"tp": [1, 2], "recompute": "none"},
}
YAML = """\
name: café
model: llama-3.1-8b
cluster:
  gpu: H100_80G_SXM
  num_gpus: 1024
  price_per_gpu_hour: 2.5
train: {seq_len: 8192, global_batch_size: 2048, total_tokens: 1e12}
software: {compiled: true, tp_overlap: false}
layout: {tp: [1, 2], recompute: none}
"""
LOOSE_YAML = """\
---
# A plan

Name: café
MODEL: " Llama_3.1_8B "
Cluster:
\u00a0\u00a0GPU: h100 80g
  Num GPUs: 1,024
  price-per-gpu-hour: 2,50
  gpus_per_node:
train.seq_len: "8192"
train:
  <<: {global_batch_size: 1, precision: BFloat16}
  global_batch_size: 2_048.0
  total_tokens: 1 T
software: {compiled: yes, tp_overlap: No, framework: Megatron-LM}
layout:
  tp: 1, 2
  recompute: off
search:
"""
TOML = """\
name = "café"
model = "llama-3.1-8b"
software = { compiled = true, tp_overlap = "no" }
layout = { tp = [1, 2], recompute = "None" }
[cluster]
gpu = "H100"
num_gpus = 1_024
price_per_gpu_hour = 2.5
[train]
seq_len = 8192
global_batch_size = 2048
total_tokens = 1e12
"""
FORMS = [
    (f"```yaml\n{YAML}```\n", ".yaml"),
    (YAML, ".yaml"),
    (LOOSE_YAML, ".YML"),
    (TOML, ".toml"),
    (json.dumps(JOB, indent=1), ".json"),
]


def changed(**overrides):
    return load_job(JOB, overrides={key.replace("__", "."): value for key, value in overrides.items()})


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_however_it_was_saved(tmp_path, encoding, newline):
    for text, suffix in FORMS:
        for name in (f"план 計画{suffix}", "job.txt"):
            (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
            job = load_job(tmp_path / name)
            assert job == load_job(JOB) and job.notes == ()


LEAST = "model: gpt2\ncluster: {gpu: H100}\ntrain: {seq_len: 8, global_batch_size: 4}\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_a_short_file_keeps_its_one_accent(tmp_path, encoding):
    for name in ("é", "Müller", "Größe", "año", "São", "Øl", "à", "€2", "£5", "œuvre", "ÉCOLE"):
        for ending in ("", "\n"):  # an even number of bytes could be UTF-16
            (tmp_path / "job.yaml").write_text(f"{LEAST}name: {name}{ending}", encoding=encoding)
            assert load_job(tmp_path / "job.yaml").name == name


@pytest.mark.parametrize(("comment", "encoding"), [("síť", "cp1250"), ("Обучение", "cp1251"), ("データ。", "cp932")])
def test_a_comment_in_another_code_page_does_no_harm(tmp_path, comment, encoding):
    for ending in ("", "\n"):
        (tmp_path / "job.yaml").write_text(f"# {comment}\n{LEAST}{ending}", encoding=encoding)
        assert load_job(tmp_path / "job.yaml").train.global_batch_size == 4


def test_names_keep_their_letters_and_lose_control_characters():
    assert changed(name="cafe\u0301").name == "café"
    assert changed(name="a\x1b[2J\0\ud800\nb").name == "a?[2J?? b"


def test_defaults(tmp_path):
    (tmp_path / "least.yaml").write_text(
        "model: gpt2\ncluster: {gpu: GB200}\ntrain: {seq_len: 8, global_batch_size: 4}"
    )
    job = load_job(tmp_path / "least.yaml")
    assert (job.name, job.train.precision, job.software.framework) == ("least", "bf16", "megatron")
    assert (job.cluster.num_gpus, job.cluster.prices_per_gpu_hour, job.cluster.gpus[0].gpus_per_node) == (
        (),
        (None,),
        72,
    )
    assert tuple(dict(job.search).values()) == ("time", 10, "auto", 16384, 0.95, True, True, True, 0, 60, 0)
    assert not any(dict(job.layout).values()) and job.reliability is None


@pytest.mark.parametrize(
    ("field", "value", "same_as", "note"),
    [
        ("train__seq_len", "8k", 8192, "seq_len: '8k' was taken as 8,192"),
        ("train__total_tokens", "14800", 14800, "total_tokens: taken as 14,800 tokens"),
        ("cluster__num_gpus", "64,128", 64128, "'64,128' was taken as one number"),
        ("cluster__scaleout_gbps", "1,600", 1600, "'1,600' was taken as 1600"),
    ],
)
def test_ambiguous_values_are_noted_and_notes_do_not_change_a_job(field, value, same_as, note):
    job, plain = changed(**{field: value}), changed(**{field: same_as})
    assert note in job.notes[0]
    assert job == plain and hash(job) == hash(plain) and job_to_dict(job) == job_to_dict(plain)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train__seq_length": 8}, "train.seq_length: unknown key. Did you mean seq_len?"),
        ({"seq_len": 8}, "seq_len: unknown key. Did you mean train.seq_len?"),
        ({"train__micro_batch_size": 8}, "Did you mean layout.micro_batch_size?"),
        ({"layout__tensor_parallel_size": 8}, "Did you mean layout.tp?"),
        ({"clustr": {"gpu": "H100"}}, "Did you mean cluster?"),
        ({"search__xyz": 1}, "The keys here are objective, top"),
        ({"train__seq_len": " "}, "train.seq_len: missing"),
        ({"train__seq_len": -1}, "train.seq_len: must be at least 1, got -1"),
        ({"train__seq_len": True}, "train.seq_len: expected a number"),
        ({"train__seq_len": [8, 16]}, "train.seq_len: a list here makes a sweep"),
        ({"train__global_batch_size": "4M"}, "It counts sequences, not tokens"),
        ({"train__precision": "bf61"}, "Did you mean bf16?"),
        ({"train__precision": "fp8", "cluster__gpu": "A100"}, "train.precision: A100_80G_SXM has no fp8"),
        ({"train": "long"}, "train: expected keys with values"),
        ({"layout__zero": [1, 4]}, "layout.zero: 4 is past the limit of 3"),
        ({"layout__recompute": True}, "layout.recompute: True is not one of none, selective, full"),
        ({"search__max_memory_fraction": 95}, "write 0.95 or 95%"),
        ({"search__time_budget_s": float("nan")}, "search.time_budget_s: expected a finite number"),
        ({"search__objective": "cost", "cluster__price_per_gpu_hour": {"B200": 5}}, "needs a price for H100_80G_SXM"),
        ({"cluster__price_per_gpu_hour": {"H101": 2}}, "no GPU is called 'H101'"),
        ({"cluster__price_per_gpu_hour": {"H100": 2, "H100 SXM": 3}}, "given twice"),
        ({"cluster__gpu": []}, "cluster.gpu: the list is empty"),
        ({"cluster__gpu": {"base": "H100", "memory_gib": 0}}, "cluster.gpu.memory_gib: must be at least"),
        ({"model": {"model_type": "llama", "vocab_size": "many"}}, "model.vocab_size: expected a number"),
        ({"reliability__restart_s": 60}, "reliability.failures_per_gpu_year: missing"),
    ],
)
def test_errors_name_the_field_and_the_fix(overrides, message):
    with pytest.raises(InputError) as caught:
        changed(**overrides)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", YAML + "name: other\n", "name: given twice, as 'café' and on line 10 as 'other'"),
        ("a.yaml", YAML + "Name: other\n", "name: given twice"),
        ("a.yaml", YAML + "train.seq_len: 8\n", "train.seq_len: given twice"),
        ("a.json", '{"train": {"seq_len": 1, "seq_len": 2}}', "seq_len: given twice, as 1 and as 2"),
        ("a.toml", "name = 'a'\nname = 'b'\n", "Give each key once"),
        ("a.yaml", YAML.replace("1024", "[1,024]"), "cluster.num_gpus: '024' has a leading zero"),
        ("a.yaml", YAML.replace("1024", "1.000"), "'1.000' is ambiguous"),
        ("a.yaml", YAML.replace("  gpu", "\tgpu"), "Indent with spaces"),
        ("a.yaml", YAML + "---\n" + YAML, "2 YAML documents"),
        ("a.yaml", "model: !!python/name:os.getcwd", "is not read"),
        ("a.yaml", "- 1", "expected keys with values"),
        ("a.yaml", "\n", "the file is empty"),
        ("a.json", '{\n"name": 1\noops}', "not valid JSON at line 3"),
        ("a.json", '{"model_type": "llama"}', "a model's config, not a job"),
        ("a.yaml", "PK\x03\x04", "a workbook"),
    ],
)
def test_faults_in_a_file_name_it(tmp_path, name, content, message):
    (tmp_path / name).write_text(content, encoding="utf-8")
    with pytest.raises(InputError) as caught:
        load_job(tmp_path / name)
    assert caught.value.file == str(tmp_path / name) and message in str(caught.value)


def test_what_is_no_file(tmp_path):
    for path, message in ((tmp_path / "none.yaml", "no such file"), (tmp_path, "a folder"), ("a\0b", "cannot be read")):
        with pytest.raises(InputError, match=message):
            load_job(path)


def test_a_models_path_starts_at_the_job_file_but_a_flags_at_the_working_folder(tmp_path, monkeypatch):
    for folder, layers in ((tmp_path, 1), (tmp_path / "jobs", 2)):
        folder.mkdir(exist_ok=True)
        (folder / "m.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": layers}))
    (tmp_path / "jobs" / "job.json").write_text(json.dumps(JOB | {"model": "m.json"}))
    monkeypatch.chdir(tmp_path)
    assert load_job("jobs/job.json", overrides={"model": None}).model.num_layers == 2
    assert load_job("jobs/job.json", overrides={"model": "m.json"}).model.num_layers == 1
    assert load_job(JOB | {"model": "m.json"}, folder=Path("jobs")).model.num_layers == 2
    for source in ("jobs/job.json", JOB | {"model": "m.json"}):
        with pytest.raises(InputError):
            load_job(source, allow_files=False)


def test_prices_go_by_any_name_and_a_custom_gpu_falls_back_on_its_base():
    gpus = ["A100", {"base": "H100", "memory_gib": 95}, {"base": "H100", "name": "mine"}, "B200"]
    job = changed(cluster__gpu=gpus, cluster__price_per_gpu_hour={"a100 80g": 1, "H100": "$2", "Mine": 3, "H20": 9})
    assert job.cluster.prices_per_gpu_hour == (1, 2, 3, None)
    assert load_job(job_to_dict(job)) == job


@pytest.mark.parametrize("path", EXAMPLE_JOBS, ids=lambda path: path.stem)
def test_examples_load_without_notes_and_survive_storage(path):
    for job in load_sweep(path):
        assert job.notes == ()
        assert load_job(json.loads(json.dumps(job_to_dict(job))), allow_files=False) == job
        assert pickle.loads(pickle.dumps(job)) == job


def test_the_first_stored_form_still_loads():
    job = load_job(STORED)
    assert job.model == changed(model="deepseek-v3").model.model_copy(update={"numerics": None})
    assert [(gpu.base, gpu.gpus_per_node) for gpu in job.cluster.gpus] == [(None, 16), ("H100_80G_SXM", 16)]
    assert (job.layout.tp, job.layout.stage_layers, job.reliability.restart_s) == ((1, 2), (30, 31), 600)


def test_a_sweep_is_the_product_of_its_distinct_values():
    lists = {"model": ["gpt2", "GPT2", "qwen3-8b"], "train.seq_len": [512, "512", 1024], "software.compiled": [0, 1]}
    jobs = load_sweep(JOB, overrides=lists | {"cluster": {"gpu": ["A100", "H100"], "num_gpus": [8, 16, 96]}})
    assert len(jobs) == len(set(jobs)) == 2 * 2 * 2 * 2 * 3
    assert changed(model="gpt2", train__seq_len=512, cluster__gpu="A100", cluster__num_gpus=96) in jobs


def test_a_sweep_without_counts_doubles_up_to_max_gpus():
    jobs = load_sweep(JOB | {"cluster": {"gpu": "H100"}, "search": {"max_gpus": 100}})
    assert [job.cluster.num_gpus for job in jobs] == [(8,), (16,), (32,), (64,)]


def test_a_cell_that_cannot_be_planned_fails_alone():
    good, bad = load_sweep(JOB, overrides={"cluster.gpu": "A100", "train.precision": ["bf16", "fp8"]})
    assert load_job(good) is good
    with pytest.raises(InputError, match="no fp8"):
        load_job(bad)
    with pytest.raises(InputError, match="no fp8"):
        load_sweep(JOB, overrides={"cluster.gpu": "A100", "train.precision": ["fp8"]})
