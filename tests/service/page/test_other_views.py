"""Checks, trials and fleets, and what holds for every view."""

import gzip
import zipfile

import pytest
import yaml

from meshplan.planner.calibration.sources.training_logs import TRIAL_JOB_FILE

pytestmark = pytest.mark.slow

expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = "<img src=x onerror=alert(1)><b>bold"
SCRIPT = "NPROC_PER_NODE=4 swift sft --model Qwen/Qwen3-8B --train_type full --max_length 8192 --deepspeed zero2 "
DROP = """([name, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([Uint8Array.from(bytes)], name));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


def test_a_dropped_script_is_checked_once_its_gaps_are_filled(page, error_beside):
    page.goto("/ui#/check")
    packed = gzip.compress((SCRIPT + "--per_device_train_batch_size 4").encode("utf-16"))
    expect(page.get_by_role("form", name="Run")).to_be_visible()
    page.evaluate(DROP, [f"{MARKUP}.sh.gz", list(packed)])
    expect(page.get_by_role("form", name="Run")).to_contain_text(f"{MARKUP}.sh")
    page.get_by_role("button", name="Check").click()
    expect(error_beside("GPU")).to_contain_text("the files do not tell")
    page.get_by_label("GPU", exact=True).select_option("H100_80G_SXM")
    page.get_by_role("button", name="Check").click()
    expect(page.get_by_role("region", name="Verdict")).to_contain_text("It does not fit.")
    expect(page.get_by_role("table", name="What to change")).to_contain_text("--use_liger_kernel true")
    expect(page.locator("main img, main b")).to_have_count(0)
    page.get_by_label("Script, config or log").fill("another run")
    expect(page.locator(".outdated")).to_contain_text("It does not fit.")


def test_long_logs_are_cut_to_one_request_and_it_says_so(page):
    page.goto("/ui#/check")
    log = (
        b"first line\n"
        + b"\x1b[0mchatter\n" * 30_000
        + b" iteration 1/ 9 | elapsed time per iteration (ms): 90.0 |\nlast line\n"
    )
    page.get_by_label("Or files").set_input_files([{"name": name, "mimeType": "", "buffer": log} for name in "abc"])
    expect(page.get_by_role("button", name="Remove")).to_have_count(3)
    page.get_by_label("Script, config or log").fill(SCRIPT)
    page.get_by_label("GPU", exact=True).select_option("H100_80G_SXM")
    with page.expect_response("**/v1/check") as answer:
        page.get_by_role("button", name="Check").click()
    script, *logs = (file["text"] for file in answer.value.request.post_data_json["files"])
    assert script == SCRIPT and all(text.startswith("first line\n") and text.endswith("last line\n") for text in logs)
    expect(page.get_by_text("only its start and its end were read")).to_have_count(3)


def test_a_trials_folder_launches_its_layout_and_names_its_job(page, server, job):
    job["layout"] = {"pp": 1, "cp": 1, "zero": 1}
    page.goto(f"/ui#/plan?search={server.start(job)}")
    page.get_by_role("link", name="Suggest trial runs").click()
    last = page.get_by_role("table", name="Trial runs").locator("tbody tr").last
    with page.expect_download() as saved:
        last.get_by_role("button", name="Download").click()
    with zipfile.ZipFile(saved.value.path()) as archive:
        layout = server.post("/v1/estimate", json=yaml.safe_load(archive.read(TRIAL_JOB_FILE))).json()["layout"]
        assert f"--micro-batch-size {layout['micro_batch_size']} " in archive.read("megatron.args").decode()
    expect(last).to_contain_text(f"dp {layout['dp']}")
    expect(last).to_contain_text(f"micro-batch {layout['micro_batch_size']}")


def test_a_fleet_is_drawn_to_scale_or_told_what_clashes(page, server, error_beside):
    job = {"model": "gpt2", "train": {"seq_len": 1024, "global_batch_size": 64, "total_tokens": "100B"}}
    job["search"] = {"refine": False}
    jobs = [{"name": MARKUP, "job": job}, {"name": "later", "job": job, "after": [MARKUP], "num_gpus": 8}]

    def allocate(**first):
        page.goto("/ui#/fleet")
        fleet = {"fleet": [{"gpu": "h100", "num_gpus": 8}], "jobs": [jobs[0] | {"num_gpus": 8} | first, jobs[1]]}
        page.get_by_label("Fleet and jobs").fill(yaml.safe_dump(fleet))
        page.get_by_role("button", name="Allocate").click()

    allocate(deadline_days="soon")
    expect(error_beside("Fleet and jobs")).to_contain_text("jobs.1.deadline_days")
    allocate(deadline_days=0.001)
    expect(page.get_by_role("region", name="No schedule meets the demands")).to_contain_text(MARKUP)
    allocate()
    bars = page.get_by_role("group", name="Gantt chart").get_by_role("link")
    expect(bars).to_have_count(2)
    first, second = (bar.bounding_box() for bar in bars.all())
    assert (second["x"], second["width"]) == pytest.approx((first["x"] + first["width"], first["width"]), rel=0.02)
    expect(page.locator("main img, main b")).to_have_count(0)
    bars.last.click()
    expect(page.get_by_role("heading", name="gpt2 on H100")).to_be_visible()


def test_names_stay_text(page, server, job):
    job["cluster"] |= {"gpu": {"base": "H100", "name": MARKUP}, "num_gpus": [16, 32]}
    job["layout"] = {"tp": 2, "pp": 1, "cp": 1, "zero": 1, "micro_batch_size": 1, "recompute": "none"}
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


def test_no_view_scrolls_sideways_in_a_narrow_window(page, server, plan):
    page.set_viewport_size({"width": 360, "height": 740})
    plan_id, search_id = plan["plan_id"], server.get(f"/v1/plans/{plan['plan_id']}").json()["search_id"]
    views = {
        f"plan?search={search_id}": "Ranked plans",
        "plans": "Next",
        "check": "Other keys",
        "fleet": "Stored allocations",
        f"compare?a={plan_id}&b={plan_id}&b.tp=4": "What differs",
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
