"""The page, end to end in headless Chromium. With MESHPLAN_SCREENSHOTS set to a folder, it leaves pictures there."""

import json
import os
import re
import shutil
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

PATIENCE_MS = 60_000
MARKUP = "<img src=x onerror=alert(1)><b>bold"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("Chromium is not on PATH: scripts/install_test_tools.sh installs it")
    expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def page(browser, server, request):
    """Fails the test on a script error, a dialog, a blocked resource, or a request to anywhere else."""
    faults = []
    with browser.new_context(base_url=server.url, viewport={"width": 1440, "height": 900}) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(("http://127.0.0.1", "data:")) or faults.append(sent.url))
        yield page
        if folder := os.environ.get("MESHPLAN_SCREENSHOTS"):
            page.screenshot(path=Path(folder) / f"{request.node.name}.png", full_page=True)
    assert faults == []


@pytest.fixture
def plan(server, job):
    job["layout"] = {"pp": 2, "tp": 2, "vpp": 1, "cp": 1}
    return server.wait(server.start(job))["plans"][0]


def error_beside(page, label):
    return page.locator(".field", has=page.get_by_label(label, exact=True)).locator(".error")


def test_a_setting_reaches_the_plan_and_its_launch_folder(page, server):
    page.goto("/ui#/plan?model=llama-3.2-1b&num_gpus=8&seq_len=2048&global_batch_size=64")
    page.get_by_text("Optimizer and fine-tuning").click()
    page.get_by_label("LoRA rank").fill("many")
    page.get_by_label("LoRA rank").press("Enter")
    expect(error_beside(page, "LoRA rank")).to_contain_text("many")
    page.get_by_label("LoRA rank").fill("")
    page.get_by_label("Optimizer state").select_option("bf16")
    page.get_by_role("button", name="Find plans").click()
    page.get_by_role("table", name="Ranked plans").get_by_role("link").first.click()
    expect(page.get_by_text("Optimizer state: bf16")).to_be_visible()
    with page.expect_download() as saved:
        page.get_by_role("button", name="Download the launch folder").click()
    with zipfile.ZipFile(saved.value.path()) as archive:
        assert archive.getinfo("launch.sh").external_attr >> 16 & 0o111
        assert "--exp-avg-dtype bf16" in archive.read("megatron.args").decode()


def test_from_the_form_to_a_comparison_by_keyboard(page, server):
    page.goto("/ui")
    page.get_by_label("Model", exact=True).select_option("llama-3.1-8b")
    page.get_by_role("button", name="Add a GPU type").press("Enter")
    page.keyboard.type("H200")
    page.keyboard.press("Tab")
    page.keyboard.type("3")
    page.get_by_label("Price per GPU-hour").first.fill("2")
    page.get_by_label("GPU counts").fill("8, 16")
    page.get_by_label("Total tokens").press("Enter")

    expect(page.get_by_role("button", name="Show all 20")).to_be_visible()
    expect(page.get_by_role("region", name=re.compile("Best plan on"))).to_have_count(2)
    expect(page.get_by_role("img", name="Days against cost").locator("svg")).to_contain_text("H200_141G_SXM")
    rows = page.get_by_role("table", name="Ranked plans").locator("tbody tr")
    shown = rows.all_inner_texts()
    ids = [link.get_attribute("href").rpartition("/")[2] for link in rows.get_by_role("link").all()]
    times = [server.get(f"/v1/plans/{plan_id}").json()["step_time_s"] for plan_id in ids]
    assert times == sorted(times)

    page.reload()  # the address alone gives the same view
    expect(page.get_by_role("button", name="Show all 20")).to_be_visible()
    assert rows.all_inner_texts() == shown
    expect(page.get_by_label("GPU counts")).to_have_value("8, 16")

    rows.first.get_by_role("checkbox").press("Space")
    rows.last.get_by_role("checkbox").press("Space")
    page.get_by_role("button", name="Compare these two").press("Enter")
    expect(page.get_by_role("row", name="Step time")).to_contain_text(f"+{times[-1] / times[0] - 1:.1%}")


def test_errors_stand_beside_their_field(page):
    page.goto("/ui")
    page.get_by_label("Sequence length").fill("long")
    page.get_by_role("button", name="Find plans").click()
    expect(error_beside(page, "Sequence length")).to_contain_text("'long'")
    expect(page.get_by_label("Sequence length")).to_be_focused()

    page.get_by_label("Sequence length").fill("4096")
    page.get_by_label("Model", exact=True).select_option(label="Paste a config…")
    for text, complaint in (("{", "not JSON"), ('{"model_type": "llama", "hidden_size": -1}', "hidden_size")):
        page.get_by_label("Hugging Face config.json").fill(text)
        page.get_by_role("button", name="Find plans").click()
        expect(error_beside(page, "Hugging Face config.json")).to_contain_text(complaint)
    expect(error_beside(page, "Sequence length")).to_be_hidden()


def test_a_pasted_config_is_planned(page):
    page.goto("/ui#/plan?num_gpus=8&seq_len=1024&global_batch_size=64")
    page.get_by_label("Model", exact=True).select_option(label="Paste a config…")
    page.get_by_label("Hugging Face config.json").fill('{"model_type": "gpt2"}')
    page.get_by_role("button", name="Find plans").click()
    expect(page.get_by_role("img", name="Days against GPU-hours")).to_be_visible()
    expect(page.get_by_role("region", name="Ranked plans")).to_contain_text("gpt2")


def test_a_search_shows_progress_and_can_be_cancelled(page, server, long_job):
    search_id = server.start(long_job)
    page.goto(f"/ui#/plan?search={search_id}")
    expect(page.get_by_role("status")).to_contain_text(re.compile(r"· \w+ [\d,]+ of [\d,]+"))
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_text("Cancelled.")).to_be_visible()
    assert server.wait(search_id)["status"] == "cancelled"


def test_a_plans_detail_follows_each_change(page, server, plan):
    page.goto(f"/ui#/plans/{plan['plan_id']}")
    for name in ("Memory per stage", "Where the step's time goes", "Traffic", "Pipeline timeline"):
        expect(page.get_by_role("img", name=name).locator("svg, canvas").first).to_be_visible()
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
    expect(error_beside(page, "Tensor (tp)")).to_contain_text("does not divide")
    tp.fill("1")
    page.get_by_label("Recompute").select_option("none")
    page.get_by_label("Micro-batch", exact=True).fill("8")
    expect(page.get_by_role("alert").filter(has_text="Does not fit")).to_contain_text("activations")
    page.get_by_role("link", name="Compare with it").click()
    expect(page.get_by_role("table", name="What differs")).to_contain_text("micro_batch_size")


def test_names_stay_text(page, server, job):
    job["cluster"]["gpu"] = {"base": "H100", "name": MARKUP}
    job["model"] = server.get(f"/v1/plans/{server.wait(server.start(job))['plans'][0]['plan_id']}").json()["job"][
        "model"
    ]
    job["model"]["name"] = MARKUP
    found = server.wait(server.start(job))
    first, second = (plan["plan_id"] for plan in found["plans"][:2])
    for view in ("plans", f"plans/{first}", f"compare?a={first}&b={second}", f"plan?search={found['id']}"):
        page.goto(f"/ui#/{view}")
        expect(page.locator("main")).to_contain_text(MARKUP)
        expect(page.locator("main img, main b")).to_have_count(0)
    chart = page.locator(".chart")
    expect(chart.locator("svg")).to_be_visible()
    chart.evaluate("it => echarts.getInstanceByDom(it).dispatchAction({type: 'showTip', seriesIndex: 0, dataIndex: 0})")
    expect(chart.locator("div div div").filter(has_text=MARKUP).first).to_be_visible()
    expect(page.locator("main img, main b")).to_have_count(0)


def test_stale_plans_are_marked_and_cost_tables_drawn(page, server, job, slow_network):
    job["cluster"]["gpu"] = "H20_96G"
    server.wait(server.start(job))
    table_id = slow_network(server.db, "H20_96G")
    server.wait(server.start(job))
    page.goto("/ui#/plans?gpu=H20_96G")
    rows = page.get_by_role("table", name="Stored plans").locator("tbody tr")
    expect(rows).to_have_count(8)
    expect(rows.filter(has_text="stale")).to_have_count(4)
    page.get_by_label("Cost table").select_option("Current")
    expect(rows).to_have_count(4)
    assert "stale=false" in page.url

    page.goto(f"/ui#/cost-tables?id={table_id}")
    expect(page.get_by_role("img", name="Collectives")).to_contain_text("all reduce")
    page.get_by_role("link", name="builtin-").first.click()
    expect(page.get_by_role("img", name="Matmuls and attention")).to_contain_text("bf16 peak")


def test_no_view_scrolls_sideways_in_a_narrow_window(page, server, plan):
    page.set_viewport_size({"width": 360, "height": 740})
    plan_id, search_id = plan["plan_id"], server.get(f"/v1/plans/{plan['plan_id']}").json()["search_id"]
    views = {
        f"plan?search={search_id}": "Ranked plans",
        "plans": "Next",
        f"compare?a={plan_id}&b={plan_id + 1}": "What differs",
        "cost-tables": "Share of the roofline",
        f"plans/{plan_id}": "Export to",
    }
    for view, last_words in views.items():
        page.goto(f"/ui#/{view}")
        expect(page.locator("main")).to_contain_text(last_words)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, view


def test_the_page_asks_for_the_token(page, serving, db):
    with serving(db, "--token", "sesame", "--workers", "1") as guarded:
        page.goto(f"{guarded.url}/ui")
        for token, outcome in (("wrong", "That token was refused."), ("sesame", "Plan a run")):
            page.get_by_label("Token", exact=True).fill(token)
            page.keyboard.press("Enter")
            expect(page.get_by_text(outcome)).to_be_visible()


def test_the_openapi_page_works_offline(page):
    page.goto("/docs")
    expect(page.get_by_text("/v1/estimate")).to_be_visible()
