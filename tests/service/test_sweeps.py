"""One job's searches on several GPU types and counts, and their one ranking."""

import pytest

import meshplan
from meshplan.models.inputs.jobs import load_job
from meshplan.planner.service.routes.jobs import stated_keys

PRICES = {"H100_80G_SXM": 2.5, "A100_80G_SXM": 0.5, "B200_180G_SXM": 20}


@pytest.fixture
def job():
    return {
        "model": "llama-3.2-1b",
        "cluster": {"gpu": list(PRICES), "num_gpus": 8, "price_per_gpu_hour": PRICES},
        "train": {"seq_len": 2048, "global_batch_size": 2048},
        "layout": {"tp": 1, "pp": 1, "cp": 1, "zero": 1},
        "search": {"top": 2, "refine": False},
    }


def ranking(server, job):
    sweep_id = server.post("/v1/sweeps", json=job).json()["id"]
    for search_id in sweep_id.split(","):
        server.wait(search_id)
    return server.get(f"/v1/sweeps/{sweep_id}/ranking").json()


def test_cost_ranks_by_the_prices_even_without_total_tokens(server, job):
    job["search"]["objective"] = "cost"
    found = ranking(server, job)
    costs = [PRICES[plan["gpu"]] * 8 / 3600 * plan["step_time_s"] * 1e9 / 2048**2 for plan in found["plans"]]
    assert costs == sorted(costs) == pytest.approx([plan["cost_per_billion_tokens"] for plan in found["plans"]])
    assert [plan["gpu"][:4] for plan in found["plans"]] == ["A100"] * 2 + ["H100"] * 2 + ["B200"] * 2
    assert found["cheapest_rank"] == 1
    assert load_job(found["job"]) == load_job(job)


@pytest.mark.slow
def test_the_order_is_that_of_one_search_over_all_with_failures_and_a_moved_batch(server, job):
    job["cluster"] = {"gpu": "h100", "num_gpus": [8, 24, 1024]}
    job["layout"] |= {"micro_batch_size": 1, "recompute": "none"}
    job["reliability"] = {"failures_per_gpu_year": 100, "checkpoint_gb_per_s": 0.5, "restart_s": 3000}
    job["search"] |= {"batch_tolerance": 0.02, "top": 1}
    found = ranking(server, job)
    job["search"]["top"] = 3
    whole = meshplan.search(job, server.db, store=False)
    assert [plan["num_gpus"] for plan in found["plans"]] == [plan.num_gpus for plan in whole.plans]
    assert found["plans"] != sorted(found["plans"], key=lambda plan: plan["step_time_s"])
    assert (found["recommended_rank"], found["cheapest_rank"]) == (whole.recommended_rank, None)


def test_a_type_without_a_listed_plan_still_has_its_best(server, job):
    job["cluster"] = {"gpu": ["b200", "rtx4090"], "num_gpus": 8, "price_per_gpu_hour": 3}
    job["search"] |= {"top": 1}
    found = server.get(f"/v1/sweeps/{server.wait(server.start(job))['id']}/ranking").json()
    [listed], [unlisted] = found["plans"], found["best_by_gpu"]
    assert (listed["gpu"], unlisted["gpu"]) == ("B200_180G_SXM", "RTX_4090")
    assert unlisted["cost_per_billion_tokens"] == pytest.approx(3 * 8 / 3600 * unlisted["step_time_s"] * 1e9 / 2048**2)


def test_a_plan_that_two_ceilings_lead_to_is_listed_once(server, job):
    job["cluster"] = {"gpu": "h100", "num_gpus": [8, 9]}
    job["search"] |= {"use_all_gpus": False, "top": 1}
    found = ranking(server, job)
    assert (len(found["searches"]), [plan["num_gpus"] for plan in found["plans"]]) == (2, [8])


@pytest.mark.parametrize(
    ("typed", "counts"), [("16,384", [16384]), ("1k, 1024", [1024]), ("8,192, 16,384", [8192, 16384])]
)
def test_counts_are_read_as_in_a_job_file(server, job, typed, counts):
    job["cluster"] = {"gpu": "h100", "num_gpus": typed}
    job["train"]["global_batch_size"], job["layout"]["micro_batch_size"] = 16384, 1
    assert [count for search in ranking(server, job)["searches"] for count in search["num_gpus"]] == counts


def test_searches_of_different_jobs_have_no_ranking(server, job):
    job["cluster"]["gpu"] = "h100"
    first = server.start(job)
    job["train"]["seq_len"] = 1024
    refused = server.get(f"/v1/sweeps/{first},{server.start(job)}/ranking")
    assert refused.status_code == 422 and "different jobs" in refused.text
    assert server.get(f"/v1/sweeps/{first},task-99999").status_code == 404


def test_every_faulty_field_is_named_and_no_other(server, job):
    job["cluster"] |= {"num_gpus": "lots", "price_per_gpu_hour": PRICES | {"A100_80G_SXM": "cheap"}}
    job["train"] |= {"seq_len": "long", "lora": {"rank": "low", "targets": "all"}}
    job |= {"model": "lama", "reliability": {"restart_s": 60, "checkpoint_gb_per_s": 1}}
    job["search"]["objective"] = "cost"
    assert sorted(problem["field"] for problem in server.post("/v1/sweeps", json=job).json()["detail"]) == [
        "cluster.num_gpus",
        "cluster.price_per_gpu_hour.A100_80G_SXM",
        "model",
        "reliability.failures_per_gpu_year",
        "train.lora.rank",
        "train.seq_len",
    ]


def test_a_jobs_stated_keys_give_the_job_and_pin_nothing_more(job):
    assert "cluster.gpus_per_node" not in stated_keys(load_job(job))
    job["cluster"] = {"gpu": ["h100", {"base": "gb200", "name": "ours"}], "scaleout_gbps": 100}
    job |= {"name": "mine", "model": {"model_type": "gpt2", "n_layer": 3}, "layout": {"offload": False}}
    assert load_job(stated_keys(load_job(job))) == load_job(job)
