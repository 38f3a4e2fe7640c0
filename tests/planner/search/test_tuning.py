"""Tuning against scenarios whose truth is known, and the command end to end."""

import json
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest

import meshplan
from meshplan.planner.search.candidates import FEATURES
from meshplan.planner.search.refine import finalists
from meshplan.planner.search.rerank import (
    BOUND_ORDER,
    RANDOM_TRIALS,
    WEIGHT_RANGES,
    best_weights,
    default_rank_weights,
    shortlist,
    tune_order,
    work_order,
)
from meshplan.planner.search.run import run_search
from meshplan.planner.search.tuning.fit import fit_by_least_squares, tune
from meshplan.planner.search.tuning.scenarios import Scenario, builtin_jobs, solved, split
from meshplan.storage.settings import save_rank_weights
from meshplan.storage.store import open_store

TRUTH = BOUND_ORDER | {"sends": 0.25, "sync": 0.1}
SWEEP = {
    "model": ["llama-3.2-1b", "qwen3-0.6b", "gpt2"],
    "cluster": {"gpu": "h100", "num_gpus": 8},
    "train": {"seq_len": 1024, "global_batch_size": 64},
    "layout": {"pp": [1, 2], "vpp": [1, 2]},
}


def quiet(*_):
    pass


def made_up(seed):
    """Its timeline exceeds its bound by just what `TRUTH` says."""
    dice = np.random.default_rng(seed)
    bounds, features = dice.uniform(1, 1.2, 300), dice.uniform(0, 1, (300, len(FEATURES)))
    values = bounds * np.exp(features @ [TRUTH[name] for name in FEATURES])
    candidates = SimpleNamespace(bounds=bounds, features=features, meshes=np.arange(300), value=values.__getitem__)
    return Scenario(SimpleNamespace(model=SimpleNamespace(name=seed % 6)), candidates, values.min())


def test_tuning_learns_what_the_bound_cannot_see():
    scenarios = [made_up(seed) for seed in range(18)]
    assert fit_by_least_squares(scenarios) == pytest.approx(TRUTH, abs=1e-9)
    tuning = tune(scenarios, BOUND_ORDER, 60, 0, quiet)
    first_pick = {regret.order: regret.mean for regret in tuning.regrets if regret.simulations == 1}
    assert first_pick["least squares"] == 0
    assert first_pick["tuned"] < min(first_pick["bound alone"], first_pick["random weights"]) / 2
    lowest_bounds = [
        each.candidates.value(each.candidates.bounds.argmin()) / each.optimum for each in split(scenarios)[1]
    ]
    assert first_pick["bound alone"] == pytest.approx(np.mean(lowest_bounds) - 1)


def test_no_model_is_both_tuned_on_and_held_out():
    training, held_out = split([made_up(seed) for seed in range(18)])
    assert (len(training), len(held_out)) == (12, 6)
    assert not {each.job.model.name for each in training} & {each.job.model.name for each in held_out}


def test_a_shortlist_takes_each_mesh_once_before_any_twice():
    bounds, meshes = np.array([3.0, 2, 1, 2, 2]), np.array([0, 1, 2, 2, 3])
    candidates = SimpleNamespace(bounds=bounds, features=np.zeros((5, len(FEATURES))), meshes=meshes)
    assert [shortlist(candidates, BOUND_ORDER, length) for length in (3, 9)] == [[2, 1, 4], [2, 1, 4, 0, 3]]


def test_a_search_s_own_study_moves_towards_quicker_timelines():
    before, after, early, late = [], [], [], []
    for seed in range(4):
        scenario = made_up(seed)
        trials = tune_order(scenario.candidates, BOUND_ORDER, seed, lambda: False)
        before.append(scenario.regrets(BOUND_ORDER).mean())
        after.append(scenario.regrets(best_weights(trials)).mean())
        early += [trial.value for trial in trials[:RANDOM_TRIALS]]
        late += [trial.value for trial in trials[RANDOM_TRIALS:]]
    assert np.mean(after) < np.mean(before)
    assert np.mean(late) < np.mean(early)


def test_a_search_works_in_the_order_of_its_best_trial(monkeypatch):
    used = []
    monkeypatch.setattr(finalists, "work_order", lambda *given: used.append(given[1]) or work_order(*given))
    job = SWEEP | {"model": "llama-3.1-8b", "search": {"top": 2}}
    result = run_search(meshplan.load_job(job), rank_weights=BOUND_ORDER | {"idle": 0.3})
    assert min(trial.value for trial in result.trials) >= 1
    assert used[0] == min(result.trials, key=lambda trial: trial.value).weights


def test_a_scenarios_optimum_is_the_best_of_all_its_layouts():
    (scenario,) = solved(iter([meshplan.load_job(SWEEP | {"model": "gpt2"})]), 1, {}, quiet)
    assert scenario.optimum == min(map(scenario.candidates.value, range(len(scenario.candidates.bounds))))


def test_the_builtin_scenarios_are_seeded():
    first, again, other = (list(islice(builtin_jobs(seed), 60)) for seed in (0, 0, 1))
    assert first == again != other


def test_the_shipped_weights_are_tuned_for_todays_features():
    weights = default_rank_weights()
    assert list(weights) == list(FEATURES)
    assert all(WEIGHT_RANGES[name][0] <= weight <= WEIGHT_RANGES[name][1] for name, weight in weights.items())


def test_later_searches_start_from_the_stored_weights(cli, tmp_path, db):
    path, job = tmp_path / "sweep.json", SWEEP | {"model": "gpt2", "search": {"refine": False}}
    path.write_text(json.dumps(SWEEP))
    assert "bound alone" in cli("tune", path, "--trials", 1, "--no-store").out
    assert not db.exists()
    before = meshplan.search(job)
    assert before.trials[0].weights == default_rank_weights()

    with open_store(db) as store:
        save_rank_weights(store, TRUTH, {})
    tuned = cli("tune", path, "--trials", 1, "--json").json  # the one trial is the weights in use
    assert (tuned["weights"], tuned["rank_weights_id"], tuned["tuned_on"], tuned["held_out"]) == (TRUTH, 2, 2, 1)
    after = meshplan.search(job)
    assert after.trials[0].weights == TRUTH
    assert [plan.layout for plan in after.plans] == [plan.layout for plan in before.plans]


def test_too_few_scenarios_are_bad_input(cli, tmp_path):
    path = tmp_path / "one.json"
    path.write_text(json.dumps(SWEEP | {"model": "gpt2"}))
    outcome = cli("tune", path)
    assert (outcome.code, "Tuning needs 3" in outcome.err) == (2, True)
