"""One plan, two plans, and the list of all."""

import json
import re

import pytest

from meshplan.storage.cost_tables import set_active_table
from meshplan.storage.store import open_store

pytestmark = pytest.mark.slow

expect = pytest.importorskip("playwright.sync_api").expect


def test_a_plans_detail_follows_each_change(page, server, plan, error_beside):
    page.goto(f"/ui#/plans/{plan['plan_id']}")
    for name in ("Memory per stage", "Where the step's time goes", "Traffic", "Pipeline timeline"):
        expect(page.get_by_role("img", name=name).locator("svg, canvas").first).to_be_visible()
    parts = page.locator("table[aria-label*='time goes'] tbody tr")
    expect(parts).to_have_count(sum(time_s > 0 for time_s in plan["time_breakdown_s"].values()))
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_text("Copied.")).to_be_visible()
    export = server.get(f"/v1/plans/{plan['plan_id']}/export?to=megatron").json()
    assert page.evaluate("navigator.clipboard.readText()") == export["text"]
    with page.expect_download() as trace:
        page.get_by_role("button", name="Download the trace").click()
    assert json.loads(trace.value.path().read_text())["traceEvents"]

    tp, listing = page.get_by_label("Tensor (tp)", exact=True), page.get_by_label("megatron.args")
    tp.press("ArrowUp")
    expect(listing).to_contain_text("--tensor-model-parallel-size 4")
    expect(page.get_by_label("Data (dp)", exact=True)).to_have_value("2")
    page.reload()
    expect(listing).to_contain_text("--tensor-model-parallel-size 4")

    tp.fill("3")
    expect(error_beside("Tensor (tp)")).to_contain_text("does not divide")
    tp.fill("1")
    page.get_by_label("Micro-batch", exact=True).fill("8")
    expect(page.get_by_role("alert").filter(has_text="Does not fit")).to_contain_text("activations")
    page.get_by_role("link", name="Compare with it").click()
    expect(page.get_by_role("table", name="What differs")).to_contain_text("micro_batch_size")


def test_the_whole_layout_is_shown_and_edited_and_a_lost_split_is_told(page, server, job, plan):
    page.goto(f"/ui#/plans/{plan['plan_id']}")
    listing, split = page.get_by_label("megatron.args"), page.get_by_label("Layers in each chunk")
    expect(split).to_have_value("9, 9, 9, 5")
    expect(page.get_by_role("region", name="Estimate")).to_contain_text("recomputes 4 whole layers")
    expect(listing).not_to_contain_text("--tp-comm-overlap")
    expect(page.get_by_label("Recompute", exact=True).locator("option:checked")).to_have_text("by stage")
    page.get_by_label("tp overlap").select_option("true")
    expect(listing).to_contain_text("--tp-comm-overlap")
    page.get_by_role("button", name="Back to the stored layout").click()

    page.get_by_label("Pipeline (pp)", exact=True).fill("4")
    del job["layout"]["stage_layers"], job["layout"]["recompute_layers"]
    balanced = server.post("/v1/estimate", json=job).json()
    lost = page.get_by_text("“Layers in each chunk” and “Layers recomputed whole, by stage” went back")
    expect(lost).to_contain_text(f"to {balanced['step_time_s']:.2f} s and {balanced['peak_memory_gib']:.1f} GiB")
    split.fill("5, 4, 4, 4, 4, 4, 4, 3")
    expect(page.get_by_role("region", name="Estimate")).to_contain_text("3\N{EN DASH}5 layers a chunk")
    page.get_by_role("button", name="Search the rest").click()
    expect(page.get_by_role("table", name="Ranked plans").get_by_role("link").first).to_contain_text("tp 2 · pp 4")


def test_the_form_says_what_is_estimated_when_schedule_and_vpp_pull_apart(page, plan):
    page.goto(f"/ui#/plans/{plan['plan_id']}")
    schedule, vpp = page.get_by_label("Schedule"), page.get_by_label("Chunks (vpp)", exact=True)
    stored = page.get_by_label("megatron.args").inner_text()
    schedule.select_option("1f1b")
    expect(vpp).to_have_value("1")
    expect(page.get_by_label("megatron.args")).not_to_have_text(stored)
    vpp.fill("2")
    expect(schedule).to_have_value("interleaved")
    expect(page.get_by_label("megatron.args")).to_have_text(stored)

    schedule.select_option("zb1p")  # which Megatron lacks
    expect(page.get_by_text("There is no export of a layout that will not launch")).to_be_visible()
    expect(page.get_by_role("alert").filter(has_text="Will not launch")).not_to_contain_text(re.compile(r"\w_\w+:"))


def test_an_old_export_cannot_be_copied_while_the_new_one_is_on_its_way(page, plan, hold):
    page.goto(f"/ui#/plans/{plan['plan_id']}")
    listing = page.get_by_label("megatron.args")
    expect(listing).to_be_visible()
    release = hold("**/v1/export?*")
    with page.expect_request("**/v1/export?*"):
        page.get_by_label("Tensor (tp)", exact=True).fill("4")
    expect(page.get_by_role("region", name="Estimate")).to_contain_text("was")
    assert listing.evaluate("it => it.closest('[inert]') !== null")
    release()
    expect(listing).to_contain_text("--tensor-model-parallel-size 4")
    page.get_by_role("button", name="Copy").click()


def test_compare_names_all_that_differs_between_the_jobs(page, server, job, plan):
    job["cluster"] |= {"scaleout_gbps": 50, "price_per_gpu_hour": 3}
    job["train"]["total_tokens"] = "1T"
    other = server.wait(server.start(job))["plans"][0]
    page.goto(f"/ui#/compare?a={plan['plan_id']}&b={other['plan_id']}")
    names = page.get_by_role("table", name="What differs").locator("tbody td:first-child")
    expect(names).to_have_text(["cluster.scaleout_gbps", "cluster.price_per_gpu_hour", "train.total_tokens"])
    expect(page.get_by_role("row", name="Days")).to_contain_text("%")
    expect(page.locator(".better, .worse")).to_have_count(0)  # ten times the tokens make no worse a plan


def test_a_stale_plan_is_marked_and_its_edits_are_measured_by_todays_table(page, server, job, slow_network):
    job["cluster"]["gpu"] = "H20_96G"
    job["layout"] = {"pp": 1, "tp": 1, "cp": 1, "zero": 1, "micro_batch_size": 1, "recompute": "full"}
    old = server.wait(server.start(job))["plans"][0]
    table_id = slow_network(server.db, "H20_96G")
    new = server.wait(server.start(job))["plans"][0]
    job["layout"]["recompute"] = "none"
    edited_s = server.post("/v1/estimate", json=job).json()["step_time_s"]
    assert old["step_time_s"] < edited_s < new["step_time_s"]  # so the old table would give the wrong sign
    gain = f"\N{MINUS SIGN}{1 - edited_s / new['step_time_s']:.1%}"
    page.goto(f"/ui#/plans/{old['plan_id']}?recompute=none")
    expect(page.get_by_role("region", name="Estimate")).to_contain_text(gain)
    page.get_by_role("link", name="Compare with it").click()
    expect(page.get_by_role("row", name="Step time")).to_contain_text(gain)
    page.goto(f"/ui#/compare?a={old['plan_id']}&b={new['plan_id']}")
    expect(page.get_by_role("table", name="What differs")).to_contain_text(f"cost tablebuilt-in{table_id}")

    page.goto("/ui#/plans?gpu=H20_96G")
    rows = page.get_by_role("table", name="Stored plans").locator("tbody tr")
    expect(rows).to_have_count(2)
    expect(rows.filter(has_text="stale")).to_have_count(1)
    page.get_by_label("Cost table").select_option("Current")
    expect(rows).to_have_count(1)
    assert "stale=false" in page.url


def test_cost_tables_are_drawn_and_the_built_in_one_stays_in_use(page, server, slow_network):
    table_id = slow_network(server.db, "H100_80G_SXM")
    try:
        page.goto(f"/ui#/cost-tables?id={table_id}")
        expect(page.get_by_role("img", name="Collectives")).to_contain_text("all reduce")
        expect(page.get_by_role("row", name="builtin-H100_80G_SXM")).to_contain_text(f"what table {table_id} has not")
    finally:
        with open_store(server.db) as store:
            set_active_table(store, "H100_80G_SXM", None)
    page.get_by_role("link", name="builtin-").first.click()
    expect(page.get_by_role("img", name="Matmuls and attention")).to_contain_text("bf16 peak")


def test_the_list_tells_runs_apart_and_follows_the_latest_filter(page, server, job, plan, hold):
    job |= {"model": "qwen3-8b", "layout": {"tp": 2, "pp": 1, "cp": 1, "zero": 1}}
    job["cluster"]["num_gpus"], job["train"]["global_batch_size"] = 2048, 1024
    found = server.wait(server.start(job))["plans"]
    page.goto("/ui#/plans")
    rows = page.get_by_role("table", name="Stored plans").locator("tbody tr")
    expect(rows.first).to_contain_text("bf16, 1,024 \N{MULTIPLICATION SIGN} 4,096, 100B tokens")
    ticked = page.get_by_label(f"Compare plan {plan['plan_id']}", exact=True)
    expect(rows.filter(has=ticked)).to_contain_text("recomputes 4 whole layers")
    ticked.check()

    release = hold("**/v1/plans?*")
    for label, text in (("Model", "llama"), ("Model", "Qwen3"), ("GPU count", "2,048")):
        page.get_by_label(label, exact=True).fill(text)
        with page.expect_request("**/v1/plans?*"):
            page.keyboard.press("Tab")
    expect(page.locator(".outdated")).to_have_count(0)
    release()
    assert rows.count() == rows.filter(has_text="qwen3-8b").count() == len(found)
    page.get_by_role("button", name=f"Untick plan {plan['plan_id']}").click()
    expect(page.get_by_role("button", name="Untick")).to_have_count(0)
