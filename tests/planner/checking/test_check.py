"""`meshplan check`. Its advice is followed to the letter in the user's own file, which is then read again."""

import re
import shlex

import pytest
import yaml

import meshplan
from meshplan.models.jobs.changes import changed_job
from meshplan.planner.importing.run import import_run

SCRIPT = """\
torchrun --nproc-per-node 4 pretrain_gpt.py --num-layers 8 --hidden-size 4096 --ffn-hidden-size 14336 --swiglu \
--num-attention-heads 32 --vocab-size 128256 --untie-embeddings-and-output-weights --disable-bias-linear \
--position-embedding-type rope --attention-dropout 0 --hidden-dropout 0 --bf16 --use-distributed-optimizer \
--seq-length 4096 --global-batch-size 64 """
H100 = {"cluster.gpu": "h100", "search.refine": False}
JOB = {
    "model": "llama-3.1-8b",
    "cluster": {"gpu": "h100", "num_gpus": 8},
    "train": {"seq_len": 4096, "global_batch_size": 8},
    "software": {"framework": "transformers"},
    "layout": {"recompute": "full"},
    "search": {"refine": False},
}


@pytest.fixture
def file(tmp_path):
    def write(text, name="run.sh"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def job_with(**keys):
    return meshplan.load_job(JOB, overrides=keys)


def figures(estimate):
    return pytest.approx((estimate.peak_memory_gib, estimate.step_time_s))


def advice(result):
    """Each set of edits, with the estimate that it promises."""
    return [*((fix.edits, fix.estimate) for fix in result.fixes), (result.best_edits, result.best)]


def edited_script(text, edits):
    for edit in edits:
        verb, *words = shlex.split(edit)
        if verb != "export":
            for flag in words if verb == "drop" else [verb]:
                text = re.sub(rf" {flag}(?= |$)( [^-\s]\S*)*", "", text)
            text += "" if verb == "drop" else f" {edit}"
    return text


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        ("--micro-batch-size 16", "does_not_fit"),
        ("--micro-batch-size 3", "will_not_launch"),
        ("--micro-batch-size 1 --pipeline-model-parallel-size 2 --num-layers 7", "will_not_launch"),
        pytest.param(
            "--micro-batch-size 1 --tensor-model-parallel-size 4 --recompute-activations",
            "fits",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_megatron_script_edited_as_advised_gives_the_promised_estimate(file, flags, verdict):
    result = meshplan.check(file(SCRIPT + flags), overrides=H100)
    assert result.verdict == verdict and result.fixes
    for edits, promised in advice(result):
        estimate = meshplan.estimate(import_run(file(edited_script(SCRIPT + flags, edits)), H100).load())
        assert (estimate.peak_memory_gib, estimate.step_time_s) == figures(promised), edits
        assert estimate.launchable and estimate.peak_memory_gib <= 0.95 * estimate.capacity_gib
    for fix in result.fixes:
        assert meshplan.estimate(meshplan.load_job(result.job, overrides=fix.change)) == fix.estimate
    pasted = meshplan.estimate(result.job | {"layout": result.best.layout.model_dump(mode="json")})
    assert pasted.step_time_s == result.best.step_time_s


@pytest.mark.slow
def test_given_the_time_the_best_plan_is_the_searchs_and_its_edits_give_it(file):
    script, given = SCRIPT + "--micro-batch-size 1", H100 | {"search.refine": True, "search.time_budget_s": 600}
    result = meshplan.check(file(script), overrides=given)
    opened = result.job | {"layout": {}, "software": {"framework": "megatron"}}
    [first] = meshplan.search(meshplan.load_job(opened, overrides={"search.top": 1}), store=False).plans
    assert result.best_is_proven and result.best.step_time_s == pytest.approx(first.step_time_s, rel=0.01)
    estimate = meshplan.estimate(import_run(file(edited_script(script, result.best_edits)), H100).load())
    assert (estimate.peak_memory_gib, estimate.step_time_s) == figures(result.best)


def test_llama_factory_is_advised_in_its_own_keys(file):
    config = {"model_name_or_path": "Qwen/Qwen3-4B", "stage": "sft", "finetuning_type": "full", "cutoff_len": 8192}
    config |= {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1, "bf16": True, "template": "qwen"}
    config |= {"deepspeed": "ds.json"}
    file('{"zero_optimization": {"stage": 3, "overlap_comm": true}, "bf16": {"enabled": "auto"}}', "ds.json")
    given = H100 | {"cluster.num_gpus": 4}
    result = meshplan.check(file(yaml.dump(config), "sft.yaml"), overrides=given)
    assert (result.verdict, result.tool, result.fullest.holders[0].name) == (
        "does_not_fit", "LLaMA-Factory", "logits and loss",
    )  # fmt: skip
    assert ("enable_liger_kernel: true",) in [fix.edits for fix in result.fixes]
    assert (result.best.layout.tp, result.best.layout.cp) == (1, 1)


def test_within_the_margin_is_tight_and_passes_and_past_the_capacity_exits_3(cli, file):
    needed_gib = meshplan.estimate(JOB).peak_allocated_gib
    verdicts = {}
    for share in (0.6, 1.0):
        job = JOB | {"cluster": {"gpu": {"base": "h100", "memory_gib": needed_gib / share}, "num_gpus": 8}}
        outcome = cli("check", file(yaml.dump(job), "job.yaml"), "--json")
        verdicts[outcome.json["verdict"]] = outcome.code
        holders = outcome.json["fullest"]["holders"]
        assert sum(each["gib"] for each in holders) == pytest.approx(outcome.json["estimate"]["peak_memory_gib"])
    outcome = cli("check", file(yaml.dump(JOB), "job.yaml"), "--max-memory-fraction", 0.9 * needed_gib / 80)
    assert verdicts == {"fits": 0, "does_not_fit": 3}
    assert outcome.code == 0 and outcome.out.startswith("TIGHT") and "fix 1" in outcome.out
    assert len(outcome.out.splitlines()) <= 40 and max(map(len, outcome.out.splitlines())) <= 80


def test_fixes_of_a_healthy_run_are_quicker_and_those_of_numerics_are_marked_and_last():
    result = meshplan.check(job_with(**{"software.framework": "megatron", "layout.tp": 2}))
    assert result.fixes[0].change == {"layout.recompute": "none"}
    assert all(fix.estimate.step_time_s < 0.97 * result.estimate.step_time_s for fix in result.fixes)
    marks = [fix.changes_numerics for fix in result.fixes]
    assert marks == sorted(marks) == ["train.precision" in fix.change for fix in result.fixes] and marks[-1]


def test_several_changes_are_joined_where_no_one_is_enough():
    job = job_with(**{"model": "llama-3.1-70b", "software.framework": "deepspeed", "layout.zero": 2})
    first = meshplan.check(job).fixes[0]
    assert first.estimate.fits and len(first.change) > 1
    for key in first.change:
        fewer = meshplan.estimate(changed_job(job, {other: it for other, it in first.change.items() if other != key}))
        assert not (fewer.launchable and fewer.peak_memory_gib <= 0.95 * fewer.capacity_gib)


@pytest.mark.parametrize(("times", "verdict"), [(1, "normal"), (3, "slow"), (0.5, "fast")])
def test_a_logs_speed_is_judged(file, times, verdict):
    job = JOB | {"cluster": {"gpu": "h100", "num_gpus": 16}, "train": {"seq_len": 4096, "global_batch_size": 16}}
    took_ms = 1000 * times * meshplan.estimate(job).expected_step_time_s
    lines = (f" iteration {step}/ 100 | elapsed time per iteration (ms): {took_ms:.1f} |" for step in range(1, 12))
    speed = meshplan.check([file(yaml.dump(job), "job.yaml"), file("\n".join(lines), "run.log")]).speed
    assert (speed.verdict, speed.times_expected) == (verdict, pytest.approx(times, rel=0.02))
    assert ("scaleout" in [cause.factor for cause in speed.causes]) == (verdict == "slow")


def test_a_log_that_ran_out_overrules_the_estimate(file):
    log = file("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.", "run.log")
    result = meshplan.check([file(SCRIPT + "--micro-batch-size 2"), log], overrides=H100)
    assert result.estimate.fits and result.verdict == "does_not_fit" and result.doubts
    saving = [*(fix.estimate for fix in result.fixes), result.best]
    assert result.fixes and all(each.peak_memory_gib <= 0.9 * result.estimate.peak_memory_gib for each in saving)


def test_a_broken_rule_is_named_and_estimate_points_to_check(cli, file):
    job = file(yaml.dump(JOB | {"layout": {"pp": 2}}), "job.yaml")
    outcome = cli("check", job)
    assert outcome.code == 3 and "WILL NOT LAUNCH" in outcome.out and "set pp to 1" in outcome.out
    assert "`meshplan check`" in cli("estimate", job).out


def test_a_list_of_values_is_bad_input(cli, file):
    outcome = cli("check", file(yaml.dump(JOB), "job.yaml"), "--tp", 1, "--tp", 2)
    assert outcome.code == 2 and "layout.tp" in outcome.err


def test_estimate_and_search_take_a_script_and_its_variables(cli, file):
    script = file(SCRIPT + "--micro-batch-size $MBS --tensor-model-parallel-size 4")
    flags = "--gpu", "h100", "--set", "env.MBS=2", "--json"
    layout = cli("estimate", script, *flags).json["layout"]
    assert (layout["tp"], layout["micro_batch_size"]) == (4, 2)
    [plan] = cli("search", script, *flags, "--top", 1, "--pp", 1, "--no-refine", "--no-store").json["plans"]
    assert plan["layout"]["tp"] < 4 and plan["global_batch_size"] == 64


def test_a_tool_with_code_of_its_own_is_refused_only_by_arithmetic(file):
    config = {"base_model": "Qwen/Qwen3-4B", "sequence_len": 4096, "micro_batch_size": 1, "bf16": True}
    config |= {"gradient_accumulation_steps": 1, "gradient_checkpointing": True, "sample_packing": True}
    config |= {"fsdp_version": 2, "fsdp_config": {"reshard_after_forward": True}, "context_parallel_size": 2}
    given = H100 | {"cluster.num_gpus": 6, "train.mean_document_len": 512}
    result = meshplan.check(file(yaml.dump(config), "axolotl.yaml"), overrides=given)
    assert not result.estimate.launchable and result.verdict == "fits" and "axolotl" in result.doubts[0]
    result = meshplan.check(file(yaml.dump(config | {"tensor_parallel_size": 3}), "axolotl.yaml"), overrides=given)
    assert result.verdict == "will_not_launch" and "32 attention heads" in result.refusals[0]
