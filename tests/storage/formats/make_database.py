"""Writes REVISION.db beside this file: a database of today's format, with rows in every table.

Run it once for each new migration. The older files stay as they are, since they stand for what users have.
The measurements, the runs and the verification in it are made up.
"""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import meshplan
from meshplan.storage.schema import REVISION
from meshplan.storage.store import open_store
from meshplan.storage.tasks import TaskOutcome, create_task, end_task
from meshplan.storage.verifications import save_verification

JOB = {
    "model": "llama-3.2-1b",
    "cluster": {"gpu": "h100", "num_gpus": 16, "price_per_gpu_hour": 2.5},
    "train": {"seq_len": 4096, "global_batch_size": 64, "total_tokens": "1T"},
    "layout": {"tp": 1, "pp": 1, "cp": 1},
    "search": {"top": 2, "refine": False},
}
OWN_MODEL = {"name": "modèle", "model_type": "qwen3", "num_hidden_layers": 6, "vocab_size": 32000}
OWN_GPU = {"base": "h200", "memory_gib": 120}
SEARCHES = {
    "experts": {"model": "qwen1.5-moe-a2.7b", "layout": {"pp": 2, "vpp": 2, "ep": 4}, "train.precision": "fp8"},
    "refined": {"layout": {"pp": 4, "vpp": 1}, "search.refine": True},
    "torchtitan": {"software": {"framework": "torchtitan", "compiled": True}, "search.objective": "cost"},
    "deepspeed": {"software.framework": "deepspeed", "cluster.num_gpus": [8, 16]},
    "own model and GPU": {
        "model": OWN_MODEL,
        "cluster.gpu": [OWN_GPU, "h100"],
        "software.framework": "generic",
        "layout": {"pp": 2, "schedule": "zbv"},
        "reliability": {"failures_per_gpu_year": 0.2, "checkpoint_gb_per_s": 50, "restart_s": 900},
    },
    "qlora": {"software.framework": "transformers", "train.lora": {"rank": 8, "base_dtype": "nf4"}},
    "muon": {"train.optimizer": "muon", "train.mean_document_len": 1024},
    "offload": {"software.framework": "deepspeed", "layout.offload": {"optimizer": True}},
    "hybrid": {"model": "qwen3.5-35b-a3b", "cluster.num_gpus": 32, "layout": {"tp": 1, "pp": 2, "cp": 1, "vpp": 1}},
    "a moved batch": {"cluster.num_gpus": 24, "search.batch_tolerance": 0.2},
    "racks": {"cluster.gpu": "gb200", "cluster.num_gpus": 72},
    "nothing fits": {"model": "llama-3.1-405b"},
}


def nccl_log(bus_gb_per_s):
    lines = ["# Collective test starting: all_reduce_perf"]
    for size in (2**20, 2**25, 2**30):
        time_us = 30 + 1.875 * size / bus_gb_per_s / 1e3
        rate = size / time_us / 1e3
        lines.append(f"{size} {size // 4} float sum -1" + f" {time_us:.1f} {rate:.2f} {1.875 * rate:.2f} 0" * 2)
    return "\n".join(lines)


def profile():
    device = {"device": "NVIDIA H100 80GB HBM3", "device_type": "cuda", "software": {"torch": "2.11.0"}}
    gemm = {"op": "gemm", "dtype": "bf16", "spread_us": 2, "measured_at": "2026-03-01T10:00:00+00:00", **device}
    times_us = {4096: 210, 8192: 1700, 16384: 1}  # the last is set aside
    return [gemm | {"shape": dict.fromkeys("mnk", size), "time_us": time} for size, time in times_us.items()]


def fill(folder, db):
    def run(*args, **files):
        for name, text in files.items():
            (folder / name).write_text(text)
        program = Path(sys.executable).with_name("meshplan")
        subprocess.run([program, *args, "--db", db], cwd=folder, check=True, stdout=subprocess.DEVNULL)

    def search(name, overrides):
        return meshplan.search(meshplan.load_job(JOB, overrides={"name": name, **overrides}), db)

    link = "--gpu", "h100", "--ranks", "16", "--nodes", "2"
    replaced = search("transformers", {"software.framework": "transformers"})
    run("calibrate", "--nccl", "log", *link, "--accept", log=nccl_log(300))
    run("replan")
    run("tune", "--scenarios", "3", "--trials", "2")
    for name, overrides in SEARCHES.items():
        search(name, overrides)
    jobs = [{"name": "base", "job": JOB, "deadline_days": 90}, {"name": "anneal", "job": JOB, "after": "base"}]
    meshplan.allocate({"fleet": JOB["cluster"], "jobs": [job | {"num_gpus": 16} for job in jobs]}, db)
    measured = {"job": JOB, "measured": {"step_time_s": 1.1 * meshplan.estimate(JOB, db).step_time_s}}
    timed = "\n".join(map(json.dumps, profile()))
    run("calibrate", "--from", "profile", "--runs", "runs", "--accept", profile=timed, runs=json.dumps(measured))
    run("calibrate", "--nccl", "log", *link, log=nccl_log(100))  # it waits for --accept
    cells = JOB | {"cluster": {"gpu": ["h100", "a100"], "num_gpus": 8}, "train": JOB["train"] | {"precision": "fp8"}}
    run("sweep", "job", "--workers", "1", job=json.dumps(cells))  # the A100's cell fails
    with open_store(db) as store:
        for outcome in (TaskOutcome("done", replaced.search_id), TaskOutcome("failed", error="its worker died")):
            end_task(store, create_task(store, meshplan.load_job(JOB)), outcome)
        figures = {"predicted_allocated_gib": 20.0, "measured_allocated_gib": 20.2}
        figures |= {"predicted_compute_time_s": 0.5, "measured_compute_time_s": 0.52}
        save_verification(store, {"plan_id": replaced.plans[0].plan_id, "device": "made up", "notes": [], **figures})


def main():
    target = Path(__file__).with_name(f"{REVISION}.db")
    if target.exists():
        sys.exit(f"{target.name} exists, and a released format's database is never made again")
    with TemporaryDirectory() as folder:
        db = Path(folder, "meshplan.db")
        fill(Path(folder), db)
        with closing(sqlite3.connect(db)) as source, closing(sqlite3.connect(target)) as copy:
            source.backup(copy)


if __name__ == "__main__":
    main()
