"""`export --dir`, and the scripts that every framework's folder has. tests/launch trains from such folders."""

import os
import shutil
import subprocess

import pytest

import meshplan
from meshplan.models.frameworks.megatron import Megatron
from meshplan.models.layout.rule import Rule

FRAMEWORKS = ("megatron", "torchtitan", "deepspeed", "transformers")


def stored_plan(framework="megatron", num_gpus=16):
    job = {
        "model": "llama-3.2-1b",
        "cluster": {"gpu": "h100", "num_gpus": num_gpus},
        "train": {"seq_len": 4096, "global_batch_size": 32},
        "software": {"framework": framework},
        "search": {"top": 1, "refine": False},
    }
    return meshplan.search(job).plans[0].plan_id


def programs(folder, **scripts):
    """An environment whose PATH has these shell scripts first."""
    folder.mkdir()
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (folder / name).chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_folder_holds_the_export_and_sound_scripts(cli, tmp_path, framework):
    plan_id, folder = stored_plan(framework), tmp_path / "a b" / "$(run)"
    written, export = cli("export", plan_id, "--dir", folder, "--json").json, meshplan.export_plan(plan_id)
    assert sorted(written["files"]) == sorted(map(str, folder.iterdir()))
    assert (folder / export.file_name).read_text() == export.text
    shown = subprocess.check_output(["bash", "-c", "source environment.sh; env"], cwd=folder, text=True, env={})
    assert export.environment and {*map("=".join, export.environment.items())} <= set(shown.splitlines())
    if shutil.which("shellcheck"):
        subprocess.run(["shellcheck", "-x", "launch.sh", "launch.sbatch", "your_settings.sh"], cwd=folder, check=True)


def test_under_slurm_each_host_has_its_own_rank_and_meets_the_first(tmp_path):
    folder = tmp_path / "launch"
    meshplan.write_plan_folder(stored_plan("torchtitan"), folder)
    environment = programs(
        tmp_path / "bin",
        scontrol="printf 'first\\nsecond\\n'",
        srun='while [[ $1 == --* ]]; do shift; done; for id in 0 1; do SLURM_NODEID=$id "$@"; done',
        torchrun='echo "$@"',
    )
    environment |= {"SLURM_JOB_NODELIST": "x", "SLURM_CPUS_ON_NODE": "8", "SLURM_SUBMIT_DIR": str(folder)}
    lines = subprocess.check_output([folder / "launch.sbatch"], env=environment | {"NODE_RANK": "0"}, text=True)
    for rank, line in zip((0, 1), lines.splitlines(), strict=True):
        assert line.startswith(f"--nnodes 2 --nproc-per-node 8 --node-rank {rank} --master-addr first ")


def test_a_host_that_does_not_know_its_rank_does_not_start(tmp_path):
    meshplan.write_plan_folder(stored_plan(), tmp_path / "launch")
    environment = programs(tmp_path / "bin", torchrun="echo started")
    done = subprocess.run([tmp_path / "launch/launch.sh"], env=environment, capture_output=True, text=True)
    assert done.returncode and not done.stdout
    assert "set NODE_RANK" in done.stderr


def test_an_edited_file_is_never_replaced(cli, tmp_path):
    plan_id = stored_plan()
    assert [cli("export", plan_id, "--dir", tmp_path).code for _ in range(2)] == [0, 0]
    (tmp_path / "your_settings.sh").write_text("mine")
    (tmp_path / "megatron.args").unlink()
    outcome = cli("export", plan_id, "--dir", tmp_path)
    assert (outcome.code, (tmp_path / "your_settings.sh").read_text()) == (2, "mine")
    assert "your_settings.sh" in outcome.err and not (tmp_path / "megatron.args").exists()
    assert cli("export", plan_id, "--dir", tmp_path / "launch.sh").code == 2


def test_a_stored_plan_that_a_newer_rule_refuses_exports_with_a_warning(cli, monkeypatch):
    plan_id = stored_plan()
    monkeypatch.setattr(Megatron, "own_rules", lambda self, candidate: [Rule("newer_rule", False, "it needs more")])
    outcome = cli("export", plan_id)
    assert outcome.code == 0 and outcome.out.startswith("--num-layers")
    assert "newer_rule" in outcome.err
