"""The job's form and its results."""

import re
import zipfile

import pytest

pytestmark = pytest.mark.slow

expect = pytest.importorskip("playwright.sync_api").expect

SMALL = "/ui#/plan?model=llama-3.2-1b&num_gpus=8&seq_len=2048&global_batch_size=64&refine=false&top=3"


def find_plans(page):
    """Returns the rows of the ranking, once all searches have ended."""
    with page.expect_response("**/ranking"):
        page.get_by_role("button", name="Find plans").press("Enter")
    expect(page.get_by_role("progressbar")).to_have_count(0)
    return page.get_by_role("table", name="Ranked plans").locator("tbody tr")


def plan_ids(rows):
    return [int(link.get_attribute("href").rpartition("/")[2]) for link in rows.get_by_role("link").all()]


def test_a_setting_reaches_the_plan_and_its_launch_folder(page):
    page.goto(SMALL)
    page.get_by_text("Optimizer and fine-tuning").click()
    page.get_by_label("Optimizer state").select_option("bf16")
    find_plans(page).get_by_role("link").first.click()
    expect(page.get_by_text("Optimizer state: bf16")).to_be_visible()
    with page.expect_download() as saved:
        page.get_by_role("button", name="Download the launch folder").click()
    with zipfile.ZipFile(saved.value.path()) as archive:
        assert archive.getinfo("launch.sh").external_attr >> 16 & 0o111
        assert "--exp-avg-dtype bf16" in archive.read("megatron.args").decode()


def test_from_the_form_to_a_comparison_by_keyboard(page, server):
    page.goto(SMALL)
    page.get_by_role("button", name="Add a GPU type").press("Enter")
    page.keyboard.type("MI325")
    page.keyboard.press("Tab")
    page.keyboard.type("0.5")
    page.get_by_label("Price per GPU-hour", exact=True).first.fill("20")
    page.get_by_label("GPU counts").fill("8, 16")
    rows = find_plans(page)
    expect(page.get_by_role("button", name="Find plans")).to_be_focused()
    expect(page.get_by_role("region", name="Best plan on MI325X")).to_contain_text("datasheet only")
    expect(page.get_by_role("region", name="Best plan on H100")).not_to_contain_text("datasheet only")
    expect(page.get_by_role("img", name="Days against cost").locator("svg")).to_contain_text("MI325X")
    page.get_by_role("button", name="Show all 12").press("Enter")
    plans = [server.get(f"/v1/plans/{plan_id}").json() for plan_id in plan_ids(rows)]
    assert plans == sorted(plans, key=lambda plan: plan["step_time_s"])
    assert page.get_by_role("group", name="Ranked plans").evaluate("it => it.scrollWidth <= it.clientWidth")
    soundest = min(plans, key=lambda plan: plan["expected_step_time_s"])
    assert plan_ids(rows.filter(has_text="recommended")) == [soundest["plan_id"]]
    low_s = soundest["step_time_interval_s"][0]
    expect(page.get_by_role("region", name="Recommended")).to_contain_text(f"likely {low_s * 1000:.0f} ms to")

    by_cost = sorted(plans, key=lambda plan: plan["cost"])
    page.get_by_role("button", name="Cost", exact=True).press("Enter")
    expect(page.get_by_role("button", name="Cost", exact=True)).to_be_focused()
    assert plan_ids(rows) == [plan["plan_id"] for plan in by_cost]
    expect(rows.first).to_contain_text("cheapest")
    expect(rows.first).to_contain_text(f"${float(format(by_cost[0]['cost'], '.4g')):,.0f}")

    rows.first.get_by_role("checkbox").press("Space")
    rows.last.get_by_role("checkbox").press("Space")
    page.get_by_role("button", name="Compare these two").press("Enter")
    ratio = by_cost[-1]["cost"] / by_cost[0]["cost"]
    expect(page.get_by_role("table", name="Figures").get_by_role("row", name="Cost")).to_contain_text(
        f"+{ratio - 1:.1%}"
    )


def test_the_form_is_that_of_the_plans_beside_it(page, server, job):
    job["layout"] = {"tp": [2, 4], "pp": 1}
    job["cluster"] |= {"pod_gpus": 8, "oversubscription": 3}
    page.goto(f"/ui#/plan?model=gpt2&seq_len=77&search={server.start(job)}")
    expect(page.get_by_role("table", name="Ranked plans")).to_be_visible()
    shown = {"Model": "llama-3.1-8b", "Sequence length": "4096", "Total tokens": "100B", "GPUs per pod": "8"}
    for label, value in (shown | {"GPUs per node": "", "Job keys": "layout.tp: 2, 4\nlayout.pp: 1"}).items():
        expect(page.get_by_label(label, exact=True)).to_have_value(value)
    for length, dimmed in (("2048", 1), ("4096", 0)):
        page.get_by_label("Sequence length").fill(length)
        expect(page.locator(".outdated", has_text="Ranked plans")).to_have_count(dimmed)
    page.get_by_role("table", name="Ranked plans").get_by_role("link").first.click()
    expect(page.get_by_role("region", name="Placement")).to_contain_text("crossed by dp")


def test_all_errors_stand_beside_their_fields_at_once(page, error_beside):
    page.goto(f"{SMALL}&gpu=H100_80G_SXM&price=2&gpu=B200_180G_SXM&price=dear&lora.rank=many")
    page.get_by_label("Sequence length").fill("long")
    page.get_by_label("GPU counts").fill("lots")
    page.get_by_label("Model", exact=True).select_option(label="Paste a config…")
    config = "Hugging Face config.json"
    for text, complaint in (("{", "not JSON"), ('{"model_type": "llama", "hidden_size": -1}', "hidden_size")):
        page.get_by_label(config).fill(text)
        page.get_by_role("button", name="Find plans").click()
        expect(error_beside(config)).to_contain_text(complaint)
    for label, word in {"Sequence length": "'long'", "GPU counts": "'lots'", "LoRA rank": "'many'"}.items():
        expect(error_beside(label)).to_contain_text(word)
    expect(page.get_by_label("Price per GPU-hour", exact=True).last).to_have_attribute("aria-invalid", "true")
    expect(page.locator("[aria-invalid]")).to_have_count(5)
    expect(page.get_by_label(config)).to_be_focused()


def test_a_pasted_config_is_planned_and_comes_back_with_its_address(page):
    page.goto(f"{SMALL}&seq_len=1024")
    page.get_by_label("Model", exact=True).select_option(label="Paste a config…")
    page.get_by_label("Hugging Face config.json").fill('{"model_type": "gpt2", "n_layer": 3}')
    shown = find_plans(page).all_inner_texts()
    page.reload()
    expect(page.get_by_role("region", name="Ranked plans")).to_contain_text("gpt2")
    assert find_plans(page).all_inner_texts() == shown


def test_a_failed_poll_is_retried_and_a_new_submit_cancels_the_last(page, server, long_job):
    busy = [server.start(long_job) for _ in range(4)]  # as many as a server has workers at most
    page.route(re.compile(r"/v1/sweeps/task-\d+$"), lambda route: route.abort(), times=1)
    page.goto(f"/ui#/plan?search={busy[0]}")
    expect(page.get_by_role("status")).to_contain_text("Trying again")
    expect(page.get_by_role("status")).to_contain_text(re.compile(r"\d of [\d,]+"))
    assert page.get_by_role("progressbar").evaluate("bar => bar.value") > 0

    page.goto(f"{SMALL}&num_gpus={', '.join(map(str, range(8, 168, 8)))}")
    with page.expect_response("**/v1/sweeps") as first:
        page.get_by_role("button", name="Find plans").click()
    expect(page.get_by_role("status")).to_contain_text("0 of 20 done")
    assert "search=task-" in page.url
    with page.expect_response(lambda response: response.request.method == "DELETE"):
        page.get_by_role("button", name="Find plans").click()
    assert server.get(f"/v1/sweeps/{first.value.json()['id']}").json()["ended"] == 20
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_text("Cancelled. (20 of 20 searches)")).to_be_visible()
    assert server.get(f"/v1/sweeps/{','.join(busy)}").json()["ended"] == 0  # they were not this tab's
    server.delete(f"/v1/sweeps/{','.join(busy)}")


def test_a_moved_batch_and_spared_gpus_are_told(page):
    page.goto(f"{SMALL}&num_gpus=9&global_batch_size=63")
    page.get_by_label("Use all GPUs").select_option(label="No")
    page.get_by_label("Batch tolerance").fill("2%")
    page.get_by_text("Other keys").click()
    page.get_by_label("Job keys").fill("layout.dp: 8")
    find_plans(page)
    recommended = page.get_by_role("region", name="Recommended")
    expect(recommended).to_contain_text("on 8 \N{MULTIPLICATION SIGN} H100")
    expect(recommended).to_contain_text("Its global batch is 64, not 63.")
    expect(page.get_by_role("table", name="What is proven")).to_contain_text("up to 9")


def test_a_refusal_gives_the_need_and_not_the_rules_name(page, server, job):
    job["cluster"]["num_gpus"], job["layout"] = 12, {"tp": 3, "pp": 1, "cp": 1}
    found = server.wait(server.start(job))
    assert "tp_divides_heads" in found["reasons"][0]
    page.goto(f"/ui#/plan?search={found['id']}")
    expect(page.get_by_role("region", name="Nothing fits")).to_contain_text("rule: tp must divide the 32 attention")


def test_what_does_not_fit_stands_below_the_plans_and_offers_a_way_out(page):
    page.goto(f"{SMALL}&model=llama-3.1-8b&num_gpus=1, 8")
    find_plans(page)
    ranked, unfit = (page.get_by_role("region", name=name) for name in ("Ranked plans", "Where nothing fits"))
    assert ranked.bounding_box()["y"] < unfit.bounding_box()["y"]
    expect(page.get_by_role("table", name="What is proven")).to_contain_text("8 \N{MULTIPLICATION SIGN} H100_80G_SXM")
    unfit.get_by_text("Nothing fits 1 \N{MULTIPLICATION SIGN} H100").click()
    unfit.get_by_role("listitem").filter(has_text="cluster.num_gpus").get_by_role("button").click()
    expect(page.get_by_label("GPU counts")).to_have_value(re.compile(r"^[2-8]$"))
    expect(unfit).to_be_hidden()
    expect(ranked).to_be_visible()
