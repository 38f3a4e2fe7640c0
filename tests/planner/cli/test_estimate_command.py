import io
import json
import os
import signal
import sys

import pytest

from meshplan.planner import batch
from meshplan.planner.cli.common import number

JOB = {"model": "gpt2", "cluster": {"gpu": "h100", "num_gpus": 8}, "train": {"seq_len": 1024, "global_batch_size": 64}}
TINY_LLAMA = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 1000,
}


def line(line_id, **changes):
    return json.dumps({"id": line_id, "job": JOB | changes})


def answers(cli, path, lines, encoding="utf-8"):
    path.write_text("\r\n".join(lines), encoding=encoding)
    outcome = cli("estimate", "--batch", path)
    assert outcome.code == 0
    return [json.loads(answer) for answer in outcome.out.splitlines()]


def test_an_estimate_explains_its_memory_and_time(cli, job_file, db):
    flags = [job_file, "--tp", 2, "--pp", 2]
    estimate, text = cli("estimate", *flags, "--json").json, cli("estimate", *flags).out
    assert (estimate["layout"]["dp"], estimate["layout"]["tp"], estimate["layout"]["pp"]) == (2, 2, 2)
    rows = [line.split() for line in text.splitlines()]
    for index, stage in enumerate(estimate["stages"]):
        cells = [str(index), str(stage["layers"]), *(f"{gib:.1f}" for gib in stage["memory_gib"].values())]
        assert cells in [row[: len(cells)] for row in rows]
    assert ["compute", f"{estimate['time_breakdown_s']['compute']:.3f}"] in [row[:2] for row in rows]
    assert f"{number(estimate['gpu_hours'])} GPU-hours" in text
    assert max(map(len, text.splitlines())) <= 80
    assert not db.exists()


def test_a_layout_that_does_not_fit_exits_0_and_says_so(cli, job_file):
    outcome = cli("estimate", job_file, "--model", "llama-3.1-405b")
    assert outcome.code == 0
    assert "DOES NOT FIT" in outcome.out


def test_an_impossible_layout_is_bad_input(cli, job_file):
    outcome = cli("estimate", job_file, "--dp", 8, "--tp", 2)
    assert (outcome.code, outcome.out) == (2, "")
    assert "layout" in outcome.err


def test_a_batch_line_is_the_single_estimate_with_its_id(cli, tmp_path):
    (tmp_path / "job.json").write_text(json.dumps(JOB))
    single = cli("estimate", tmp_path / "job.json", "--json").json
    lines = [line("é"), "", line(7)]
    assert answers(cli, tmp_path / "jobs.jsonl", lines, "utf-16") == [single | {"id": "é"}, single | {"id": 7}]


def test_every_bad_line_gets_its_own_answer(cli, tmp_path):
    cases = [
        ("{not json", None),
        ("[1, 2]", None),
        ("[" * 5000, None),
        ('{"id": "no job"}', "no job"),
        ('{"id": "path", "job": "job.yaml"}', "path"),
        ('{"id": "twice", "job": {"model": "a", "model": "b"}}', "twice"),
        ('{"id": NaN, "job": {}}', None),
        (line("model", model="no-such-model"), "model"),
        (line("layout", layout={"tp": 3}), "layout"),
    ]
    *bad, good = answers(cli, tmp_path / "jobs.jsonl", [*(text for text, _ in cases), line("good")])
    assert [answer["id"] for answer in bad] == [line_id for _, line_id in cases]
    for line_number, answer in enumerate(bad, start=1):
        assert set(answer) == {"id", "error"}
        assert answer["error"].startswith(f"line {line_number}: ")
        assert "a fault in meshplan" not in answer["error"]
    assert good["step_time_s"] > 0


def test_a_bug_on_one_line_spares_the_others(cli, tmp_path, monkeypatch):
    estimate_job = batch.estimate_job
    monkeypatch.setattr(
        batch, "estimate_job", lambda job, table: 1 / 0 if job.name == "x" else estimate_job(job, table)
    )
    broken, whole = answers(cli, tmp_path / "jobs.jsonl", [line(1, name="x"), line(2)])
    assert "ZeroDivisionError" in broken["error"]
    assert whole["fits"]


@pytest.mark.skipif(sys.platform != "linux", reason="workers are used on Linux only")
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("killed", [False, True])
def test_workers_give_the_same_answers_in_order_even_if_one_is_killed(cli, tmp_path, monkeypatch, killed):
    lines = [line(index, name=str(index), layout={"tp": 1 + index % 4}) for index in range(12)]
    alone = answers(cli, tmp_path / "jobs.jsonl", lines)
    estimate_job, parent = batch.estimate_job, os.getpid()

    def estimate_or_die(job, table):
        if os.getpid() != parent and job.name == "7":
            (tmp_path / "a worker ran").touch()
            if killed:
                os.kill(os.getpid(), signal.SIGKILL)
        return estimate_job(job, table)

    monkeypatch.setattr(batch, "estimate_job", estimate_or_die)
    monkeypatch.setattr(batch, "LINES_A_WORKER", 2)
    monkeypatch.setattr(batch, "LINES_A_TASK", 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    assert answers(cli, tmp_path / "jobs.jsonl", lines) == alone
    assert (tmp_path / "a worker ran").exists()


def test_a_model_path_is_relative_to_the_batch_file(cli, tmp_path):
    (tmp_path / "tiny.json").write_text(json.dumps(TINY_LLAMA))
    [answer] = answers(cli, tmp_path / "jobs.jsonl", [line(1, model="tiny.json")])
    assert answer["stages"][0]["layers"] == 2


def test_a_batch_can_come_from_stdin(cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(line("piped").encode())))
    assert cli("estimate", "--batch", "-").json["id"] == "piped"


@pytest.mark.parametrize(("flags", "named"), [([], "no such file"), (["--tp", 2], "no job flags")])
def test_a_batch_that_cannot_start_is_bad_input(cli, tmp_path, flags, named):
    outcome = cli("estimate", "--batch", tmp_path / "missing.jsonl", *flags)
    assert (outcome.code, outcome.out) == (2, "")
    assert named in outcome.err


def test_prices_go_by_gpu(cli, job_file):
    estimate = cli("estimate", job_file, "--price-per-gpu-hour=h100=2", "--price-per-gpu-hour=b200=5", "--json").json
    assert estimate["cost"] == pytest.approx(2 * estimate["gpu_hours"])


@pytest.mark.parametrize(
    ("flag", "values"),
    [
        ("--price-per-gpu-hour", ["2", "3"]),
        ("--price-per-gpu-hour", ["h100=2", "3"]),
        ("--price-per-gpu-hour", ["h100=2", "h100=3"]),
        ("--price-per-gpu-hour", ["h100=2", "H100 80G=3"]),
        ("--total-tokens", ["1T", "2T"]),
        ("--scaleout-gbps", ["100", "200"]),
    ],
)
def test_the_last_of_two_flags_never_just_wins(cli, job_file, flag, values):
    assert cli("estimate", job_file, *(f"{flag}={value}" for value in values)).code == 2
    assert cli("estimate", job_file, flag, values[0], flag, values[0]).code == 0
