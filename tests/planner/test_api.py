import re
from pathlib import Path

import pytest

import meshplan
from meshplan.planner import api
from meshplan.planner.search import run
from meshplan.storage.plans import count_plans
from meshplan.storage.searches import load_search
from meshplan.storage.settings import save_rank_weights
from meshplan.storage.store import open_store

ROOT = Path(__file__).parents[2]
JOB = {
    "model": "llama-3.2-1b",
    "cluster": {"gpu": "H100_80G_SXM", "num_gpus": 8},
    "train": {"seq_len": 2048, "global_batch_size": 64, "total_tokens": "100B"},
    "search": {"top": 3, "refine": False},
}


def test_every_public_name_loads():
    assert all(getattr(meshplan, name).__name__ == name for name in meshplan.__all__)
    assert not hasattr(meshplan, "serach")


def test_the_manuals_python_runs(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec("\n".join(re.findall(r"```python\n(.*?)```", Path("docs/commands.md").read_text(), re.DOTALL)), {})
    assert capsys.readouterr().out.splitlines()[-1].startswith("train.seq_len ")


def test_the_manual_names_every_key_of_the_results():
    manual = (ROOT / "docs" / "commands.md").read_text()
    assert [
        key for kind in (meshplan.Plan, meshplan.SearchResult) for key in kind.model_fields if f"`{key}`" not in manual
    ] == []


def test_a_search_is_stored_whole(any_db):
    job = meshplan.load_job(JOB)
    result = meshplan.search(job, any_db)
    with open_store(any_db) as store:
        stored = load_search(store, result.search_id)
    assert (stored.job, stored.result) == (job, result)


def test_each_plan_of_a_mixed_cluster_is_the_estimate_of_its_own_job():
    cluster = {"gpu": ["h100", "h200"], "num_gpus": [2, 4], "price_per_gpu_hour": {"h100": 2, "h200": 3}}
    pins = {"tp": 1, "pp": 1, "zero": 1, "micro_batch_size": 1, "recompute": "none"}
    result = meshplan.search(JOB | {"cluster": cluster, "layout": pins, "search": {"top": 10, "refine": False}})
    assert len({(plan.gpu, plan.num_gpus) for plan in result.plans}) == 4
    for plan in result.plans:
        job, _ = api.load_plan(plan.plan_id)
        assert meshplan.estimate(job).model_dump() == plan.model_dump(exclude={"plan_id", "rank", "refined_from"})


def test_raising_from_progress_cancels_and_stores_nothing():
    def cancel(phase, done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        meshplan.search(JOB, progress=cancel)
    assert count_plans(open_store()) == 0


def test_searching_again_keeps_the_old_plans():
    first = meshplan.search(JOB)
    second = api.search_again(first.search_id)
    store = open_store()
    assert load_search(store, second.search_id).replaces_search_id == first.search_id
    assert [plan.layout for plan in second.plans] == [plan.layout for plan in first.plans]
    assert count_plans(store) == 6


def test_a_search_starts_from_the_stored_rank_weights(monkeypatch):
    weights = meshplan.search(JOB).trials[-1].weights
    save_rank_weights(open_store(), weights, {})
    seen, run_search = {}, run.run_search
    monkeypatch.setattr(run, "run_search", lambda job, **options: seen.update(options) or run_search(job, **options))
    meshplan.search(JOB)
    assert seen["rank_weights"] == weights


def test_bad_input_names_its_field():
    with pytest.raises(meshplan.InputError) as raised:
        meshplan.estimate(JOB | {"train": {"seq_len": 0, "global_batch_size": 1}})
    assert raised.value.field == "train.seq_len"
