import sqlite3
import sys
from contextlib import closing

import pytest

import meshplan
from meshplan.models.architecture.counts import parameter_counts
from meshplan.models.base.errors import InputError
from meshplan.models.catalogue import builtin_models, load_model
from meshplan.models.catalogue.huggingface.writer import transformers_config
from meshplan.planner.calibration.local_gpu import LocalDevice
from meshplan.planner.exports.stored import plan_folder
from meshplan.planner.verification import run

TINY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 256}
TINY_FAMILIES = ["phi3", "olmo2", "nemotron", "gemma2", "gpt_neox", "gpt2", "qwen2_moe", "olmoe"]
FEW_KEY_HEADS = {"num_key_value_heads": 4}
MODELS = [*builtin_models(), *(load_model({"model_type": name, **TINY, **FEW_KEY_HEADS}) for name in TINY_FAMILIES)]
ONE_OF_EACH_FAMILY = {model.family: model for model in MODELS if model.family != "mpt"}


def stored_plan(model_type="llama", gpu="H100", layout=None, **software):
    job = {
        "model": {"model_type": model_type, **TINY, **FEW_KEY_HEADS},
        "cluster": {"gpu": gpu, "num_gpus": 16},
        "train": {"seq_len": 16, "global_batch_size": 64},
        "software": {"framework": "transformers", **software},
        "layout": {"zero": 1, "tp": 1, "cp": 1, "pp": 1, "micro_batch_size": 2}
        | (layout or {"zero": 3, "shard_size": 8}),
        "search": {"top": 1, "refine": False},
    }
    return meshplan.search(job).plans[0]


@pytest.fixture
def h100(monkeypatch):
    """Passes the CPU off as an H100. The rank really runs."""
    pytest.importorskip("torch")
    pytest.importorskip("accelerate")
    monkeypatch.setattr(run, "local_device", lambda *_: LocalDevice("cuda", "NVIDIA H100 80GB HBM3"))
    monkeypatch.setattr(run, "why_busy", lambda device: None)


@pytest.mark.parametrize("model", [model for model in MODELS if model.family != "mpt"], ids=lambda model: model.name)
def test_a_config_reads_back_as_its_architecture(model):
    assert load_model(transformers_config(model)).layers == model.layers


@pytest.mark.parametrize("family", ONE_OF_EACH_FAMILY)
def test_transformers_builds_the_planned_model(family):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = ONE_OF_EACH_FAMILY[family]
    if not model.attention_variants:  # fewer layers might leave a variant unused
        model = model.model_copy(update={"layers": model.layers[:4]})
    with torch.device("meta"):
        built = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**transformers_config(model))
        )
    assert sum(parameter.numel() for parameter in built.parameters()) == parameter_counts(model).total


def test_an_architecture_that_its_family_cannot_build_is_refused():
    with pytest.raises(InputError, match="parallel_residual would differ"):
        transformers_config(load_model("llama-2-7b").model_copy(update={"parallel_residual": True}))


def test_verify_prints_and_stores_predicted_against_measured(cli, db, h100):
    plan = stored_plan()
    report = cli("verify", plan.plan_id, "--device", "cpu", "--json").json
    assert report["predicted_compute_time_s"] == pytest.approx(plan.compute_time_s)
    assert report["time_error"] == pytest.approx(plan.compute_time_s / report["measured_compute_time_s"] - 1)
    assert meshplan.estimate(report["run"]["job"]).layout == plan.layout
    with closing(sqlite3.connect(db)) as connection:
        rows = connection.execute("SELECT plan_id, predicted_allocated_gib, measured_compute_time_s FROM verifications")
        assert rows.fetchall() == [(plan.plan_id, plan.peak_allocated_gib, report["measured_compute_time_s"])]


def test_a_plan_for_another_gpu_is_predicted_for_the_one_at_hand(cli, h100):
    plan = stored_plan(gpu="A100")
    outcome = cli("verify", plan.plan_id, "--device", "cpu")
    assert outcome.code == 0 and "compute time" in outcome.out
    assert "the prediction here is for this GPU, H100_80G_SXM" in outcome.err


def test_the_rank_runs_the_plans_own_export():
    plan = stored_plan(framework="deepspeed", layout={"zero": 2, "recompute": "full"})
    assert run.rank_files(meshplan.planner.api.load_plan(plan.plan_id)[0], plan) == plan_folder(plan.plan_id).files


def test_another_framework_gets_a_clear_message(cli):
    outcome = cli("verify", stored_plan(framework="megatron", layout={"zero": 1}).plan_id)
    assert outcome.code == 2 and "transformers and deepspeed plans only" in outcome.err


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("raise ModuleNotFoundError(\"No module named 'fla'\")", "needs fla: pip install fla-core"),
        ("raise ModuleNotFoundError(\"No module named 'accelerate'\")", "pip install 'meshplan[verify]'"),
        ("raise ValueError('no such kernel')", "the rank did not run: ValueError: no such kernel"),
    ],
)
def test_a_rank_that_fails_says_why(cli, h100, monkeypatch, script, words):
    files = run.rank_files
    monkeypatch.setattr(run, "rank_files", lambda *plan: files(*plan) | {"train.py": script})
    outcome = cli("verify", stored_plan().plan_id, "--device", "cpu")
    assert outcome.code == 1 and words in outcome.err


def test_the_cpu_never_stands_in_for_a_gpu(cli):
    pytest.importorskip("torch")
    outcome = cli("verify", stored_plan().plan_id, "--device", "cpu")
    assert outcome.code == 1 and "needs a CUDA or ROCm GPU" in outcome.err
    assert cli("verify", 999).code == 2


def test_without_torch_it_names_the_extra_that_has_all_it_needs(cli, monkeypatch):
    plan_id = stored_plan().plan_id
    monkeypatch.setitem(sys.modules, "meshplan.kernels.extra", None)
    outcome = cli("verify", plan_id)
    assert outcome.code == 1 and "meshplan[verify]" in outcome.err
