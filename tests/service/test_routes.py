import json

import pytest

import meshplan
from meshplan.storage.cost_tables import set_active_table
from meshplan.storage.store import open_store


def problems(response):
    assert response.status_code == 422, response.text
    return {problem["field"]: problem["msg"] for problem in response.json()["detail"]}


def test_health(server):
    assert server.get("/").json() == {"status": "ok"}


def test_an_estimate_is_the_librarys(server, job):
    job["layout"] = {"tp": 2, "pp": 2}
    assert server.post("/v1/estimate", json=job).json() == meshplan.estimate(job).model_dump(mode="json")


def test_a_loose_value_is_noted(server, job):
    job["train"]["seq_len"] = "8k"
    response = server.post("/v1/estimate", json=job)
    assert response.json()["seq_len"] == 8192
    assert "seq_len" in json.loads(response.headers["Meshplan-Notes"])[0]


@pytest.mark.parametrize("route", ["/v1/estimate", "/v1/searches", "/v1/timeline", "/v1/export?to=trace"])
@pytest.mark.parametrize(
    ("section", "key", "value"),
    [("train", "seq_len", -1), ("train", "seq_lne", 1), ("cluster", "gpu", "H1000"), ("train", "precision", "\ud800")],
)
def test_bad_input_names_its_field(server, job, route, section, key, value):
    job[section][key] = value
    response = server.post(route, content=json.dumps(job), headers={"Content-Type": "application/json"})
    assert list(problems(response)) == [f"{section}.{key}"]


@pytest.mark.parametrize("route", ["/v1/estimate", "/tab2/analyze"])
@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'"job.yaml"', b"\xff\xfe\xfd", b"[" * 100_000, b'{"sim": NaN}', b"1" * 5000],
    ids=lambda body: repr(body[:12]),
)
def test_a_body_that_is_no_job_gets_422(server, route, body):
    assert problems(server.post(route, content=body, headers={"Content-Type": "application/json"}))


def test_a_key_given_twice_is_not_guessed_at(server, job):
    body = json.dumps(job).replace('"seq_len"', '"seq_len": 1024, "seq_len"')
    assert "twice" in server.post("/v1/estimate", content=body, headers={"Content-Type": "application/json"}).text


def test_a_request_cannot_name_a_file_or_a_hub_id(server, job, tmp_path):
    config = {"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert meshplan.estimate(job | {"model": str(tmp_path)})
    assert server.post("/v1/estimate", json=job | {"model": config}).is_success
    for reference in (str(tmp_path), str(tmp_path / "config.json"), "some-org/some-model"):
        for route in ("/v1/estimate", "/v1/searches"):
            assert "model" in problems(server.post(route, json=job | {"model": reference}))
        legacy = {"sim": {"model": reference, "train": {"seq_len": 8, "global_batch_size": 8}}}
        assert "sim.model" in problems(server.post("/tab1/analyze", json=legacy))


def test_a_search_gives_the_librarys_plans_and_stores_them(server, job):
    found = server.wait(server.start(job))
    expected = meshplan.search(job, store=False)
    assert found["status"] == expected.status
    assert [plan["layout"] for plan in found["plans"]] == [
        plan.layout.model_dump(mode="json") for plan in expected.plans
    ]
    assert server.get(f"/v1/searches/{found['search_id']}").json()["plans"] == found["plans"]
    assert server.delete(f"/v1/searches/{found['id']}").json() == found

    best = found["plans"][0]
    detail = server.get(f"/v1/plans/{best['plan_id']}").json()
    assert detail.items() >= best.items()
    assert server.post("/v1/estimate", json=detail["job"]).json().items() <= best.items()


def test_a_search_in_which_nothing_fits_says_why(server, job):
    found = server.wait(server.start(job | {"model": "llama-3.1-405b"}))
    assert (found["status"], found["plans"]) == ("infeasible", [])
    assert found["reasons"]


def test_plans_are_filtered_ordered_and_paged(server, job):
    search_id = server.wait(server.start(job))["search_id"]

    def page(**query):
        return server.get("/v1/plans", params={"search_id": search_id, **query}).json()

    assert [[plan["rank"] for plan in page(limit=3, offset=at)["plans"]] for at in (0, 3, 6)] == [[1, 2, 3], [4], []]
    assert page(limit=1, model="llama-3.1-8b", stale=False)["total"] == 4
    assert page(model="' OR 1=1 --")["total"] == page(stale=True)["total"] == 0
    assert page(gpu=" h100", model=page()["plans"][0]["model"].upper()) == page()
    assert list(problems(server.get("/v1/plans", params={"limit": 0}))) == ["limit"]


def test_an_export_is_the_commands(server, job, cli):
    plan_id = server.wait(server.start(job))["plans"][0]["plan_id"]
    export = server.get(f"/v1/plans/{plan_id}/export", params={"to": "megatron"}).json()
    assert export == cli("export", plan_id, "--to", "megatron", "--json", "--db", server.db).json
    assert server.post("/v1/export?to=megatron", json=server.get(f"/v1/plans/{plan_id}").json()["job"]).json() == export
    assert "made for megatron" in problems(server.get(f"/v1/plans/{plan_id}/export?to=deepspeed"))["to"]


def test_a_long_timeline_keeps_its_start_and_its_end(server, job):
    job["layout"] = {"pp": 16}
    job["train"]["global_batch_size"] = 1024
    timeline = server.post("/v1/timeline", json=job).json()
    forwards = {event["micro_batch"] for event in timeline["events"] if event["kind"] == "forward"}
    assert {0, 1023} <= forwards
    assert 512 not in forwards
    assert timeline["omitted_s"][0] < timeline["omitted_s"][1]


def test_the_catalogues_are_the_commands(server, cli):
    assert server.get("/v1/models").json() == cli("models", "--json").json
    assert server.get("/v1/gpus").json() == cli("gpus", "--json").json
    assert server.get("/v1/models/gpt2?seq_len=512").json() == cli("model", "gpt2", "--seq-len", 512, "--json").json
    assert server.post("/v1/model", json={"model_type": "gpt2"}).json()["total_params"] == 124_439_808


def test_no_built_in_measurement_beats_the_roofline(server):
    built_in = [table for table in server.get("/v1/cost-tables").json() if table["cost_table_id"] is None]
    measurements = server.get(f"/v1/cost-tables/{built_in[0]['id']}").json()["measurements"]
    gemms = [each for each in measurements if each["op"] == "gemm"]
    assert gemms
    assert all(each["time_us"] >= each["roofline_us"] for each in gemms)
    assert all(each["flops"] == 2 * each["shape"]["m"] * each["shape"]["n"] * each["shape"]["k"] for each in gemms)


def test_a_new_cost_table_is_used_at_once_and_makes_plans_stale(server, job, slow_network):
    job["cluster"]["gpu"] = "H800_80G_SXM"
    before = server.wait(server.start(job))["plans"][0]
    table_id = slow_network(server.db, "H800_80G_SXM")
    detail = server.get(f"/v1/plans/{before['plan_id']}").json()
    after = server.post("/v1/estimate", json=detail["job"]).json()
    assert detail["stale"]
    assert after["cost_table_id"] == table_id
    assert after["step_time_s"] > before["step_time_s"]
    assert "stale" in server.get(f"/v1/plans/{before['plan_id']}/export?to=trace").json()["notes"][0]
    table = server.get(f"/v1/cost-tables/{table_id}").json()
    assert table["active"]
    assert {each["op"] for each in table["measurements"]} == {"all_reduce"}
    with open_store(server.db) as store:
        set_active_table(store, "H800_80G_SXM", None)
    assert not server.get(f"/v1/plans/{before['plan_id']}").json()["stale"]


@pytest.mark.parametrize(
    "path",
    ["plans/999999", f"plans/{10**30}", "searches/task-999999", "searches/x", "cost-tables/9", "models/x", "sql"],
)
def test_what_does_not_exist_is_404(server, path):
    assert server.get(f"/v1/{path}").status_code == 404
