import os
import re
import shlex
import sqlite3
import subprocess
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest

from meshplan.models.base.errors import InputError
from meshplan.planner.calibration import local_gpu, run
from meshplan.planner.calibration.schedule import calibration_lock, parse_age
from meshplan.storage.store import open_store

SCRIPTS = Path(__file__).parents[3] / "scripts"
SCHEDULED = "calibrate", "--if-older-than", "7d", "--json"


@pytest.fixture
def h100(tmp_path, monkeypatch, profile):
    """A host whose nvidia-smi answers as told, and whose profiler copies a prepared file."""

    def profile_device(out, *_):
        out.write_text(profile(1 + next(scales) / 100).read_text())
        return type("Summary", (), {"measurements": 27, "device": "H100", "skipped": []})

    def driver_says(answer):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{answer}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    scales = iter(range(1, 10))
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(run, "local_device", lambda name: local_gpu.LocalDevice("cuda", "NVIDIA H100 80GB HBM3"))
    monkeypatch.setattr(run, "profile_device", profile_device)
    monkeypatch.setattr(local_gpu, "UTILISATION_WINDOW_S", 0)
    driver_says("0, 3")
    return driver_says


@pytest.mark.parametrize(("text", "hours"), [("7d", 168), ("90 min", 1.5), ("1d12h", 36), ("2 Weeks", 336), ("0s", 0)])
def test_ages(text, hours):
    assert parse_age(text) == timedelta(hours=hours)


@pytest.mark.parametrize("text", ["", "7", "d", "-1d", "1M", "5ms", "1 month", "9" * 30 + "d"])
def test_what_is_not_an_age(text):
    with pytest.raises(InputError, match="such as 7d"):
        parse_age(text)


def test_it_profiles_only_when_the_table_is_old(cli, db, h100):
    assert cli(*SCHEDULED).json["cost_table_id"] == 1
    assert cli(*SCHEDULED).json["skipped"] == "fresh"
    with closing(sqlite3.connect(db)) as connection, connection:
        connection.execute("UPDATE cost_table_records SET created_at = datetime('now', '-8 days')")
    assert cli(*SCHEDULED).json["cost_table_id"] == 2
    cli("tables", "rollback")
    assert cli(*SCHEDULED).json["skipped"] == "fresh"  # a timer does not undo a rollback


def test_another_gpus_table_does_not_count(cli, h100, profile):
    cli("calibrate", "--from", profile(device="NVIDIA H200"))
    assert cli(*SCHEDULED).json["gpu"] == "H100_80G_SXM"
    assert cli(*SCHEDULED, "--from", profile(1.2)).json["skipped"] == "fresh"


@pytest.mark.parametrize(("answer", "words"), [("97, 900", "97% utilisation"), ("0, 41000", "41,000 MiB")])
def test_it_skips_a_busy_gpu(cli, h100, answer, words):
    h100(answer)
    outcome = cli(*SCHEDULED)
    assert (outcome.code, outcome.json["skipped"]) == (0, "busy") and words in outcome.err
    assert cli("tables", "--json").json == []


def test_runs_do_not_overlap(cli, db, h100):
    with open_store(db) as store, calibration_lock(store) as locked:
        assert locked and cli(*SCHEDULED).json["skipped"] == "locked"
    assert cli(*SCHEDULED).json["status"] == "activated"


@pytest.mark.parametrize("kind", ["service", "cron", "sbatch", "yaml"])
def test_the_units_commands_run(cli, h100, kind):
    text = (SCRIPTS / "scheduling" / f"meshplan-calibrate.{kind}").read_text()
    commands = re.findall(r"meshplan ((?:calibrate|replan)[\w -]*)", text)
    assert [cli(*shlex.split(command)).code for command in commands] == [0, 0]
    assert cli("tables", "--json").json[0]["active"]


def test_the_units_pass_their_checkers():
    checked = subprocess.run(["bash", SCRIPTS / "check_scheduling.sh"], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
