"""The kinds of layer, against closed forms: FLOPs, split rules, the stored form, and what an estimate owns up to."""

from dataclasses import replace

import pytest

from meshplan.models.architecture.blocks import blocks_of
from meshplan.models.architecture.counts import block_forward_flops_per_token
from meshplan.models.base.errors import InputError
from meshplan.models.catalogue import load_model
from meshplan.models.catalogue.stored import model_from_dict, model_to_dict
from meshplan.models.costs.calls import job_kernels
from meshplan.models.estimates.validity import outside_validation
from meshplan.models.hardware.kernels import MixingKernel
from meshplan.models.hardware.table import ANALYTIC_TABLE, CostTable
from meshplan.models.inputs.workloads import estimate_job, workload_of

HIDDEN, SEQ_LEN = 1024, 8192
ATTENTION = {"num_heads": 16, "num_kv_heads": 4, "head_dim": 64}
MAMBA = {"mamba2": {"heads": 24, "head_dim": 64, "state_size": 128, "groups": 4}}
GATED_DELTA = {"gated_delta": {"key_heads": 4, "value_heads": 16, "key_dim": 128, "value_dim": 128}}
KIMI_DELTA = {"kimi_delta": {"heads": 8, "head_dim": 128}}
LATENT = {"query_rank": 256, "kv_rank": 512, "rope_dim": 64, "value_dim": 128}
INDEXER = {"heads": 64, "head_dim": 128, "top_k": 2048}
SPARSE = {"num_heads": 16, "num_kv_heads": 16, "head_dim": 192, "latent": LATENT, "indexer": INDEXER}
COMPRESSED = {"query_rank": 256, "rope_dim": 64, "output_groups": 4, "output_rank": 128}


def stored(*layers, **parts):
    shape = {"hidden_size": HIDDEN, "vocab_size": 4096, "mlp_size": 3072, "attention": ATTENTION}
    return {"name": "toy", "family": "toy", "layers": list(layers), **shape, **parts}


def only(mixer):
    (name,) = mixer
    return stored({"mixer": name, "feed_forward": False, "count": 2}, **mixer)


def layer_flops(content, seq_len=SEQ_LEN):
    return block_forward_flops_per_token(blocks_of(model_from_dict(content)).layers[0], seq_len)


def test_recurrent_flops_are_megatrons_counts_and_do_not_grow_with_the_sequence():
    inner, convolved = 24 * 64, 24 * 64 + 2 * 4 * 128
    mamba = 2 * HIDDEN * (2 * inner + convolved + 24) + 7 * inner * 128 + 2 * 4 * convolved
    keys, values = 4 * 128, 16 * 128
    delta = 2 * HIDDEN * (2 * keys + 3 * values + 2 * 16) + 8 * 16 * 128**2 + 2 * 4 * (2 * keys + values)
    width = 8 * 128
    kimi = 2 * (4 * HIDDEN * width + 2 * 128 * (HIDDEN + width) + HIDDEN * 8) + 8 * 8 * 128**2 + 2 * 4 * 3 * width
    for mixer, flops in ((MAMBA, mamba), (GATED_DELTA, delta), (KIMI_DELTA, kimi)):
        assert layer_flops(only(mixer)) == layer_flops(only(mixer), 16 * SEQ_LEN) == flops


def test_past_top_k_only_the_indexer_grows_with_the_sequence():
    def by_query(seq_len):
        seen = range(1, seq_len + 1)
        return sum(2 * 64 * 128 * keys + 2 * 16 * (576 + 512) * min(keys, 2048) for keys in seen) / seq_len

    model = stored({"feed_forward": False}, attention=SPARSE)
    growth = layer_flops(model, 8 * SEQ_LEN) - layer_flops(model)
    assert growth == pytest.approx(by_query(8 * SEQ_LEN) - by_query(SEQ_LEN), rel=1e-3)


@pytest.mark.parametrize(
    ("mixer", "tp", "cp", "broken"),
    [
        (MAMBA, 4, 2, set()),
        (MAMBA, 2, 2, set()),
        (MAMBA, 8, 1, {"tp_divides_mamba_groups"}),
        (MAMBA, 4, 4, {"tp_cp_divide_mamba_heads"}),
        (MAMBA, 2, 3, {"cp_fits_mamba_groups"}),
        (GATED_DELTA, 2, 2, set()),
        (GATED_DELTA, 4, 2, {"tp_cp_divide_linear_heads"}),
        (KIMI_DELTA, 4, 2, set()),
        (KIMI_DELTA, 4, 4, {"tp_cp_divide_linear_heads"}),
    ],
)
def test_each_mixer_has_its_own_split_rules(estimate_of, mixer, tp, cp, broken):
    estimate = estimate_of(only(mixer), tp * cp, seq_len=6144, software={"framework": "generic"}, tp=tp, cp=cp)
    assert {warning.split(":")[0] for warning in estimate.warnings} == broken


def test_tp_must_divide_the_kv_heads_of_every_variant(estimate_of):
    model = stored({}, {"variant": 1}, attention_variants=[ATTENTION | {"num_kv_heads": 2}])
    warnings = estimate_of(model, 4, software={"framework": "torchtitan"}, tp=4).warnings
    assert any(warning.startswith("tp_divides_kv_heads") for warning in warnings)


def test_a_model_without_the_new_kinds_is_stored_as_before():
    content = model_to_dict(load_model("mixtral-8x7b"))
    assert content["layers"] == [{"count": 32, "moe": True, "window": None}]
    assert not {"mamba2", "attention_variants", "mtp_layer"} & content.keys()
    assert "indexer" not in content["attention"]
    assert "latent_size" not in content["experts"]


def test_a_hybrid_survives_storage():
    layers = {"mixer": "mamba2", "feed_forward": False}, {"mixer": None}, {"variant": 1, "mlp_size": 64}
    model = model_from_dict(stored(*layers, attention_variants=[SPARSE], mtp_layer={}, **MAMBA))
    assert model_from_dict(model_to_dict(model)) == model


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (stored({"mixer": "mamba2"}), "mamba2"),
        (stored({}, **GATED_DELTA), "gated_delta"),
        (stored({"mixer": None, "feed_forward": False}), "feed_forward"),
        (stored({"mixer": None, "window": 8}), "mixer"),
        (stored({"variant": 1}), "attention_variants"),
        (stored({"ngram_rows": 8}), "ngram_embedding"),
        (stored({}, attention=ATTENTION | {"compressed": COMPRESSED}), "compressed"),
        (stored({}, attention=SPARSE | {"output_gate": True}), "output_gate"),
    ],
)
def test_an_incoherent_model_is_refused_by_name(content, named):
    with pytest.raises(InputError, match=named):
        model_from_dict(content)


def test_an_estimate_names_the_layers_that_rest_on_formulas_until_they_are_measured(job_of):
    model = stored({"mixer": "mamba2"}, {"mixer": "gated_delta"}, {}, **MAMBA, **GATED_DELTA)
    job = job_of(model, 1, software={"framework": "generic"})
    workload, layout = workload_of(job), estimate_job(job).layout

    def doubts(table):
        measured = replace(workload, setup=replace(workload.setup, table=table))
        return [reason for reason in outside_validation(measured, layout) if "formulas" in reason]

    (doubt,) = doubts(ANALYTIC_TABLE)
    assert doubt.endswith("Mamba-2, Gated DeltaNet")
    kernels = [kernel for kernel in job_kernels(workload, layout) if isinstance(kernel, MixingKernel)]
    times_s = {kernel: 1e-3 for kernel in kernels if getattr(kernel, "rule", None) != "mamba2"}
    (doubt,) = doubts(CostTable(workload.gpu, times_s))
    assert doubt.endswith("the cost of Mamba-2")
    assert not doubts(CostTable(workload.gpu, dict.fromkeys(kernels, 1e-3)))
