from itertools import product
from math import prod

import pytest

import meshplan

# Mixtral 8x7B as an existing client sends it: without model_type.
MIXTRAL = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "vocab_size": 32000,
}
TIMES = {"step_time_s", "train_wall_hours", "train_gpu_hours"}


def sim(**train):
    return {"model": MIXTRAL, "train": {"seq_len": 4096, "global_batch_size": 256, "total_tokens": 300} | train}


def tab1(server, gpus=("H100 80G",), **train):
    response = server.post("/tab1/analyze", json={"sim": sim(**{"tab1_pod_sizes": [32]} | train), "gpu_skus": gpus})
    assert response.is_success, response.text
    return response.json()


def schemes(server, **train):
    return tab1(server, **train)["gpu_rows"][0]["feasible_schemes"]


def tab2_body(parallel, **train):
    gpu = {"num_gpus": prod(parallel.values()), "gpu_sku": "H100 80G"}
    return {"sim": sim(**train), "gpu": gpu, "parallel": {f"{axis}_size": size for axis, size in parallel.items()}}


def tab2(server, parallel, **train):
    return server.post("/tab2/analyze", json=tab2_body(parallel, **train)).json()


def estimate(parallel, zero, micro_batch_size=1):
    """The same layout in meshplan's own terms, with half of each stage's layers recomputed."""
    recomputed = [(32 // parallel["pp"] + 1) // 2] * parallel["pp"]
    layout = {"dp": parallel["dp"] * parallel["ep"], "micro_batch_size": micro_batch_size}
    return meshplan.estimate(
        {
            "model": "mixtral-8x7b",
            "cluster": {"gpu": "H100 80G"},
            "train": {"seq_len": 4096, "global_batch_size": 256},
            "software": {"framework": "generic"},
            "layout": parallel | layout | {"zero": zero, "recompute_layers": recomputed},
        }
    )


def test_tab_1_has_every_field_and_its_figures_add_up(server):
    answer = tab1(server, gpus=None)
    whole = estimate({"dp": 1, "tp": 1, "pp": 1, "ep": 1}, zero=0)
    rows = answer.pop("gpu_rows")
    assert isinstance(answer.pop("notes"), list)
    assert answer == pytest.approx(
        {
            "total_params_b": 46.702792704,
            "active_params_b": 12.879925248,
            "hbm_total_need_tb": whole.peak_allocated_gib * 1.1 / 1024,
            "hbm_system_overhead_gb": whole.peak_allocated_gib * 0.1,
            "step_flops_eflops": whole.model_flops / 1e18,
            "step_hbm_throughput_tb": whole.hbm_bytes / 2**40,
            "total_steps": 286_103,  # 300e9 / 2**20, rounded up
        }
    )
    assert [row["gpu_sku"] for row in rows] == ["A100 80G", "H100 80G", "H800 80G", "H20 96G", "Ascend 910C"]
    for row in rows:
        assert row.keys() == {"gpu_sku", "hbm_gb", "feasible_schemes"}
        assert len(row["feasible_schemes"]) == 5
        for scheme in row["feasible_schemes"]:
            roles, parallel = scheme.pop("role_breakdown_gb"), scheme.pop("parallel")
            used, hours = 1.1 * sum(roles.values()), 286_103 * scheme["step_time_s"] / 3600
            assert list(roles) == "param master_param optimizer_state param_gradient activation input_gradient".split()  # noqa: SIM905
            assert min(roles.values()) > 0
            assert scheme.pop("note")
            assert scheme.pop("zero_stage") in (2, 3)
            assert scheme.pop("worst_stage") in range(parallel["pp"])
            assert used <= 0.93 * row["hbm_gb"]
            assert scheme == pytest.approx(
                {
                    "total_gpus": prod(parallel[axis] for axis in ("dp", "tp", "pp", "ep")),
                    "per_gpu_hbm_gb": used,
                    "per_gpu_hbm_cap_gb": row["hbm_gb"],
                    "hbm_util": used / row["hbm_gb"],
                    "hbm_headroom_gb": row["hbm_gb"] - used,
                    "step_time_s": scheme["step_time_s"],
                    "train_wall_hours": hours,
                    "train_gpu_hours": hours * 32,
                }
            )


@pytest.mark.parametrize(("objective", "time_power", "gpus_power"), [("time", 1, 0), ("balanced", 2, 1)])
def test_tab_1_finds_what_brute_force_finds(server, objective, time_power, gpus_power):
    scores = []
    for gpus, tp, pp, ep, zero in product((16, 32), (1, 2, 4, 8), (1, 2, 4, 8, 16, 32), (1, 2, 4, 8), (2, 3)):
        if tp * pp * ep <= gpus and tp * ep <= 4:
            found = estimate({"dp": gpus // (tp * pp * ep), "tp": tp, "pp": pp, "ep": ep}, zero)
            if found.launchable and found.fits and found.peak_allocated_gib * 1.1 <= 0.93 * found.capacity_gib:
                scores.append((found.step_time_s * 1.1) ** time_power * gpus**gpus_power)
    best = schemes(server, tab1_pod_sizes=[16, 32], tab1_optimize_objective=objective, tab1_max_tp_ep_product=4)
    assert [each["step_time_s"] ** time_power * each["total_gpus"] ** gpus_power for each in best] == pytest.approx(
        sorted(scores)[:5]
    )


@pytest.mark.parametrize(
    "train", [{}, {"num_micro_batches": 12, "ckpt_ratio": 1}, {"use_activation_checkpoint": False}]
)
def test_a_scheme_sent_to_tab_2_takes_the_same_time(server, train):
    found = schemes(server, tab1_pod_sizes=[64, 96], **train)
    times = [tab2(server, each["parallel"], zero_stage=each["zero_stage"], **train)["step_time_s"] for each in found]
    assert times == [each["step_time_s"] for each in found] != []


def test_tab_1s_switches(server):
    assert {each["zero_stage"] for each in schemes(server, use_zero=False, tab1_pod_sizes=[128])} == {0}
    assert [TIMES & each.keys() for each in schemes(server, tab1_enable_timeline_rerank=False)] == [set()] * 5
    assert max(each["hbm_util"] for each in schemes(server, tab1_max_hbm_util=0.55)) <= 0.55
    without_effect = {"tab1_beam_per_pod": 1, "tab1_max_candidates_total": 1, "tab1_sim_per_pod": 1, "ckpt_ratio": None}
    assert tab1(server, **without_effect) == tab1(server) == tab1(server, total_tokens=300e9)
    assert len(schemes(server, tab1_sim_time_budget_s=0)) == 5
    too_small = tab1(server, tab1_pod_sizes=[2, 8192])
    assert too_small["gpu_rows"][0]["feasible_schemes"] == []
    assert all(words in " ".join(too_small["notes"]) for words in ("4,096", "no layout"))


def test_a_gpu_without_the_precision_gets_a_note_and_the_others_an_answer(server):
    body = {"sim": sim(tab1_pod_sizes=[32]) | {"precision": "fp8"}, "gpu_skus": ["A100 80G", "H100 80G"]}
    answer = server.post("/tab1/analyze", json=body).json()
    assert [len(row["feasible_schemes"]) for row in answer["gpu_rows"]] == [0, 5]
    assert any("A100" in note and "fp8" in note for note in answer["notes"])


def test_tab_2_is_an_estimate_in_that_apis_terms(server):
    parallel = {"dp": 2, "tp": 2, "pp": 4, "ep": 4}
    answer, ours = tab2(server, parallel, num_micro_batches=16), estimate(parallel, zero=2, micro_batch_size=2)
    sent = {name: size / 2**40 for name, size in ours.traffic_bytes.by_collective.items()}
    step_s, exposed = ours.step_time_s * 1.1, ours.exposed_by_link_s
    by_collective = answer.pop("comm_by_collective_tb")
    assert by_collective == pytest.approx(
        {
            "allreduce": sent["all_reduce"],
            "all2all": sent["all_to_all"],
            "allgather": sent["all_gather"],
            "reducescatter": sent["reduce_scatter"],
            "send": sent["send_recv"],
            "recv": sent["send_recv"],
            "other": 0,
        }
    )
    assert isinstance(answer.pop("notes"), list)
    assert answer == pytest.approx(
        {
            "comm_bytes_per_rank_tb": sum(by_collective.values()),
            "comm_time_scaleup_s": exposed["scaleup"],
            "comm_time_scaleout_s": exposed["scaleout"],
            "step_time": ours.step_time_s,
            "time_unit": "s",
            "step_time_s": step_s,
            "step_gpu_hours": step_s * 64 / 3600,
            "Total_gpu_hours": step_s * 64 / 3600 * 286_103,
            "Total_days": step_s * 286_103 / 86400,
            "ratio_compute": ours.compute_time_s / step_s,
            "ratio_hbm": ours.memory_bound_share,
            "ratio_comm": (ours.step_time_s - ours.compute_time_s) / step_s,
        }
    )


@pytest.mark.parametrize(("own", "in_train", "factor"), [(None, None, 1.1), (None, 0.3, 1.3), (0, 0.3, 1)])
def test_which_margin_counts(server, own, in_train, factor):
    body = tab2_body({"dp": 8, "ep": 8}, system_overhead_ratio=in_train) | {"system_overhead_ratio": own}
    answer = server.post("/tab2/analyze", json=body).json()
    assert answer["step_time_s"] == pytest.approx(answer["step_time"] * factor)


def test_what_was_changed_or_ignored_is_noted(server):
    body = tab2_body({"dp": 1, "ep": 2}, num_micro_batches=30, colour="red")
    body["sim"]["precision"] = {"kv_cache": "fp8"}
    notes = " ".join(server.post("/tab2/analyze", json=body).json()["notes"])
    assert all(words in notes for words in ("32 of size 4", "colour", "kv_cache", "does not fit"))


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"gpu": {"num_gpus": 8, "gpu_sku": "H100 80G"}}, "gpu.num_gpus"),
        ({"gpu": {"gpu_sku": "H1000"}}, "gpu.gpu_sku"),
        ({"gpu": {"gpu_sku": "H100"}, "parallel": {"dp_size": 3}}, "parallel.dp_size"),
        ({"gpu": {"gpu_sku": "H100"}, "parallel": {"pp_size": 64}}, "parallel.pp_size"),
        ({"system_overhead_ratio": 0.6}, "system_overhead_ratio"),
        ({"sim": sim(seq_len=0)}, "sim.train.seq_len"),
        ({"sim": sim() | {"precision": "int3"}}, "sim.precision"),
    ],
)
def test_bad_input_names_that_apis_field(server, change, field):
    response = server.post("/tab2/analyze", json=tab2_body({"dp": 8, "ep": 8}) | change)
    assert (response.status_code, response.json()["detail"][0]["field"]) == (422, field)
