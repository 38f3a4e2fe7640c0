import json
import subprocess
import sys

import pytest

import meshplan

SLOWER = 1.1


def compute_s(job):
    return meshplan.estimate(job).compute_time_s


def test_the_loop_from_a_profile_to_new_plans_and_back(cli, sql, profile, job):
    old = meshplan.search(job).plans[0]
    meshplan.search(job | {"cluster": {"gpu": "A100", "num_gpus": 16}})
    made = cli("calibrate", "--from", profile(SLOWER), "--json").json
    assert (made["status"], made["cost_table_id"], made["added"], made["stale_plans"]) == ("activated", 1, 27, 1)
    assert sql("SELECT gpu, stale FROM plans ORDER BY plan_id") == [("H100_80G_SXM", 1), ("A100_80G_SXM", 0)]

    (report,) = cli("replan", "--json").json["searches"]
    assert report["old_best"]["plan_id"] == old.plan_id and report["new_best"]["cost_table_id"] == 1
    assert 1.02 < report["new_best"]["step_time_s"] / old.step_time_s < SLOWER
    assert sql("SELECT plan_id, stale FROM plans ORDER BY 1") == [(1, 1), (2, 0), (3, 0)]
    assert "Nothing to replan" in cli("replan").out

    assert cli("tables", "rollback").code == 0
    assert meshplan.estimate(job).step_time_s == old.step_time_s
    assert sql("SELECT plan_id, stale FROM plans ORDER BY 1") == [(1, 0), (2, 0), (3, 1)]
    assert "Nothing to replan" in cli("replan").out  # the first search is fresh again
    assert cli("tables", "rollback").code == 2


def test_every_database_keeps_tables_alike(cli, any_db, profile, nccl_text, job, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # a PostgreSQL database's lock file goes there
    time_s = 1.3 * meshplan.estimate(job).step_time_s
    (tmp_path / "log").write_text(nccl_text())
    (tmp_path / "runs.jsonl").write_text(json.dumps({"job": job, "measured": {"step_time_s": time_s}}))
    sources = "--from", profile(), "--nccl", tmp_path / "log", "--runs", tmp_path / "runs.jsonl"
    outcomes = [cli("calibrate", *sources, "--if-older-than", "0s", "--db", any_db, "--json").json for _ in range(2)]
    assert [(it["status"], it["added"]) for it in outcomes] == [("activated", 27 + 12 + 1), ("unchanged", 0)]
    assert meshplan.estimate(job, any_db).step_time_s == pytest.approx(time_s, rel=0.1)
    assert cli("calibrate", *sources, "--if-older-than", "1h", "--db", any_db, "--json").json["skipped"] == "fresh"
    assert cli("tables", "rollback", "--db", any_db, "--json").json["cost_table_id"] is None


def test_a_second_import_adds_nothing_whatever_the_file_is_called(cli, sql, profile):
    first = profile(SLOWER)
    again = first.with_name("again.jsonl")
    again.write_text("\r\n".join(reversed(first.read_text().splitlines())), encoding="utf-8-sig")
    cli("calibrate", "--from", first)
    cli("calibrate", "--from", profile(1.15))
    assert cli("calibrate", "--from", again, "--json").json.items() >= {"added": 0, "status": "unchanged"}.items()
    assert sql("SELECT cost_table_id, active FROM cost_tables") == [(1, 0), (2, 1)]
    assert sql("SELECT COUNT(*) FROM measurements") == [(54,)]


@pytest.mark.parametrize(
    "accept", [["calibrate", "--accept"], ["calibrate", "--accept", "--from"], ["tables", "activate", 1]]
)
def test_a_far_table_waits_for_accept(cli, sql, profile, job, accept):
    before, slow = compute_s(job), profile(2)
    for _ in range(2):
        held = cli("calibrate", "--from", slow)
        assert held.code == 0 and "--accept" in held.err and "2.00 times" in held.err
    assert compute_s(job) == before and cli("tables", "--json").json[0]["needs_accept"]
    assert cli(*accept, *[slow] * (accept[-1] == "--from")).code == 0
    assert sql("SELECT cost_table_id, active FROM cost_tables") == [(1, 1)]
    assert compute_s(job) > 1.4 * before


def test_what_is_set_aside_is_kept_with_its_reason_and_not_used(cli, sql, profile, job):
    def spoil(lines):
        lines[12]["time_us"] /= 10
        lines[13] |= {"time_us": 9000, "spread_us": 8000}
        lines[14]["time_us"] = -1

    before = compute_s(job)
    outcome = cli("calibrate", "--from", profile(1, edit=spoil))
    reasons = [reason.partition(":")[0] for (reason,) in sql("SELECT set_aside FROM measurements WHERE set_aside > ''")]
    assert reasons == ["impossible", "noisy", "impossible"] and outcome.err.count("set aside") == 3
    assert compute_s(job) == pytest.approx(before)


def test_a_new_table_keeps_what_was_not_measured_again(cli, profile, nccl_text, tmp_path):
    (tmp_path / "log").write_text(nccl_text())
    cli("calibrate", "--from", profile(), "--nccl", tmp_path / "log")
    cli("calibrate", "--from", profile(1.2, shapes=[(8192, 4096, 4096), (100, 200, 300)]))
    cli("calibrate", "--from", profile(1.15, shapes=[(8192, 4096, 4096)], software={"torch": "2.13.0"}))
    # Other software's GEMMs go; the network stays.
    assert [table["measurements"] for table in cli("tables", "--json").json] == [27 + 12, 28 + 12, 1 + 12]


def test_tables_compare_with_each_other_and_with_the_built_in_one(cli, profile):
    cli("calibrate", "--from", profile(1.1))
    cli("calibrate", "--from", profile(1.21))
    for ids, ratio in (([1], 1.1), ([2], 1.1), ([0, 2], 1.21), ([2, 1], 1 / 1.1)):
        (change,) = cli("tables", "compare", *ids, "--json").json["changes"]
        assert (change["kind"], change["time_ratio"]) == ("bf16 GEMM", pytest.approx(ratio))
    assert "+21.0%" in cli("tables", "compare", 0, 2).out
    assert cli("tables", "compare", 7).code == 2


@pytest.mark.parametrize("device_type", ["cpu", "mps"])
def test_a_host_is_never_taken_for_a_gpu(cli, sql, profile, job, device_type):
    before, host = compute_s(job), profile(50, device_type=device_type)  # even with a GPU's name
    assert cli("calibrate", "--from", host, "--gpu", "H100", "--accept").code == 2
    assert cli("calibrate", "--from", host).code == 0
    assert sql("SELECT DISTINCT gpu FROM measurements") == [(device_type,)]
    assert compute_s(job) == before
    job["cluster"]["gpu"] = {"base": "H100", "name": device_type}
    assert compute_s(job) == pytest.approx(before, rel=0.3)


def test_one_gpu_is_not_taken_for_another(cli, profile, job, tmp_path):
    assert "cannot stand for A100" in cli("calibrate", "--from", profile(), "--gpu", "A100").err
    unknown = profile(device="NVIDIA H100 NVL")
    assert "not in the catalogue" in cli("calibrate", "--from", unknown).err
    plain = compute_s(job)
    custom = job | {"cluster": {"gpu": {"base": "H100", "memory_gib": 93}, "num_gpus": 16}}
    (tmp_path / "job.json").write_text(json.dumps(custom))
    assert cli("calibrate", "--from", unknown, "--job", tmp_path / "job.json").code == 0
    assert compute_s(custom) > 1.02 * plain == 1.02 * compute_s(job)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"shape": {"m": 0, "n": 1, "k": 1}}, "shape.m"),
        ({"shape": {"m": 1, "n": 1}}, "shape.k"),
        ({"time_us": "soon"}, "time_us"),
        ({"time_us": float("nan")}, "line 4"),
        ({"device_type": None}, "device_type"),
        ({"format": 2}, "Upgrade"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_stored(cli, db, profile, change, words):
    outcome = cli("calibrate", "--from", profile(edit=lambda lines: lines[3].update(change)))
    assert outcome.code == 2 and "line 4" in outcome.err and words in outcome.err and not db.exists()


def test_a_profile_that_was_cut_off_keeps_its_whole_lines(cli, profile):
    path = profile()
    path.write_text(path.read_text()[:-40])
    outcome = cli("calibrate", "--from", path, "--json")
    assert outcome.json["added"] == 26 and "cut short" in outcome.err


def test_a_run_that_is_killed_changes_nothing(cli, sql, profile):
    cli("calibrate", "--from", profile(1.1))
    program = (
        "import os, sys; from meshplan.planner.calibration import update; from meshplan.planner.cli.main import main\n"
        "update.count_plans = lambda *_: os.kill(os.getpid(), 9)\n"  # the last step before the commit
        "main(sys.argv[1:])"
    )
    arguments = ["calibrate", "--from", str(profile(1.2)), "--if-older-than", "0s"]
    assert subprocess.run([sys.executable, "-c", program, *arguments]).returncode == -9
    assert sql("SELECT cost_table_id, active FROM cost_tables") == [(1, 1)]
    assert sql("SELECT COUNT(*) FROM measurements") == [(27,)]
    assert cli(*arguments, "--json").json["status"] == "activated"  # and the lock died with it


def test_with_no_source_it_profiles_first_and_a_job_adds_its_shapes(cli, sql, tmp_path):
    pytest.importorskip("torch")
    sizes = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 3}
    job = {
        "model": {"model_type": "llama", "vocab_size": 128, **sizes},
        "cluster": {"gpu": "A100", "num_gpus": 2},
        "train": {"seq_len": 40, "global_batch_size": 2},
        "software": {"framework": "transformers", "year": 2024},  # before cuDNN's attention, which a CPU lacks
        "layout": {"tp": 1},
    }
    (tmp_path / "job.json").write_text(json.dumps(job))
    out = tmp_path / "out.jsonl"
    assert cli("profile", "--out", out, "--job", tmp_path / "job.json", "--only", "job", "--device", "cpu").code == 0
    shapes = [json.loads(line)["shape"] for line in out.read_text().splitlines()]
    assert {"m": 40, "n": 96, "k": 160, "pass": "forward"} in shapes
    assert any(shape.get("seq_len") == 40 and shape["heads"] == 3 for shape in shapes)
    assert cli("calibrate", "--device", "cpu", "--json").json["added"] > 20
    assert sql("SELECT gpu FROM cost_tables") == [("cpu",)]
    assert cli("profile", "--out", tmp_path / "absent" / "out", "--device", "cpu").code == 2
    assert cli("profile", "--out", out, "--device", "cuda:99").code == 2


def test_scans_are_screened_and_enter_the_table(cli, profile):
    def as_scans(lines):
        shape = {"rule": "kimi_delta", "backward": False, "batch": 1, "heads": 32, "key_heads": 32}
        shape |= {"key_dim": 128, "value_dim": 128, "chunk": 64}
        for line, (seq_len, time_us) in zip(lines, [(4096, 700), (8192, 20)], strict=True):
            line.update(op="scan", shape=shape | {"seq_len": seq_len}, time_us=time_us)

    result = cli("calibrate", "--from", profile(shapes=[(128,) * 3] * 2, edit=as_scans), "--json").json
    assert (result["status"], [change["kind"] for change in result["changes"]]) == ("activated", ["kimi_delta scan"])
    assert [(it["shape"]["seq_len"], it["reason"][:10]) for it in result["set_aside"]] == [(8192, "impossible")]
