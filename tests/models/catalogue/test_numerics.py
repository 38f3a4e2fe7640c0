import json

import pytest

from meshplan.models.base.errors import InputError
from meshplan.models.catalogue import builtin_models, load_model, numerics_notes, numerics_of
from meshplan.models.catalogue.huggingface.writer import transformers_config, transformers_notes
from meshplan.models.catalogue.stored import model_to_dict

LLAMA = {"model_type": "llama", "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 8}
LLAMA |= {"intermediate_size": 96, "vocab_size": 100}
LONGROPE = {"type": "longrope", "short_factor": [1, 1.5, 2, 3], "long_factor": [2, 3, 4, 5]}


@pytest.mark.parametrize(
    ("name", "base", "scaling", "epsilon"),
    [
        ("llama-2-7b", 1e4, None, 1e-5),
        ("llama-3.1-70b", 5e5, ("llama3", 8), 1e-5),
        ("llama-3.2-1b", 5e5, ("llama3", 32), 1e-5),
        ("gemma-3-27b", 1e6, ("linear", 8), 1e-6),
        ("deepseek-v3", 1e4, ("yarn", 40), 1e-6),
        ("qwen3-8b", 1e6, None, 1e-6),
    ],
)
def test_builtin_models_have_their_own_values(name, base, scaling, epsilon):
    numerics = load_model(name).numerics
    found = numerics.rope.scaling and (numerics.rope.scaling.kind, numerics.rope.scaling.factor)
    assert (numerics.rope.base, found, numerics.norm_epsilon) == (base, scaling, epsilon)


def test_only_builtin_models_without_a_source_have_a_note():
    assert {model.name for model in builtin_models() if numerics_notes(model)} == {
        "granite-4.0-h-tiny",
        "kimi-k2",
        "nemotron-4-340b",
    }


def test_numerics_survive_storage_and_can_be_hashed():
    model = load_model(LLAMA | {"rope_scaling": LONGROPE | {"stretch": 2}})
    assert model.numerics.rope.scaling.long_factors == (2, 3, 4, 5) and model.numerics.not_carried
    assert {load_model(json.loads(json.dumps(model_to_dict(model))))} == {model}


@pytest.mark.parametrize("model", builtin_models(), ids=lambda model: model.name)
def test_a_model_stored_without_numerics_keeps_its_form_and_exports_with_a_note(model):
    stored = {key: value for key, value in model_to_dict(model).items() if key != "numerics"}
    old = load_model(stored)
    assert old.numerics is None and model_to_dict(old) == stored
    assert load_model(transformers_config(old)).numerics == numerics_of(old)
    assert "family's defaults" in transformers_notes(old)[0]


def test_the_defaults_for_an_old_model_follow_what_it_did_record():
    def defaults(keys):
        return numerics_of(load_model(keys).model_copy(update={"numerics": None}))

    assert defaults({"model_type": "mixtral", "rope_theta": 5}).rope.base == 1e6
    assert defaults(LLAMA | {"attention_dropout": 0.3}).attention_dropout == 0.1
    assert defaults({"model_type": "gpt2", "attn_pdrop": 0}).attention_dropout == 0
    assert defaults({"model_type": "gemma2", "final_logit_softcapping": None}).logit_softcap is None
    assert defaults({"model_type": "llama4", "no_rope_layer_interval": 24}).layers_without_rope == (23, 47)


@pytest.mark.parametrize(
    ("keys", "named", "exports"),
    [
        ({"rope_scaling": {"type": "mrope"}}, "rope_scaling.type 'mrope'", False),
        ({"rope_scaling": LONGROPE | {"short_factor": [1]}}, "rope_scaling.short_factor [1]", False),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "rope_parameters.full_attention", False),
        ({"rope_scaling": {"type": "linear", "factor": 2, "alpha": 3}}, "rope_scaling.alpha 3", True),
        ({"rope_scaling": {"type": "default"}, "rope_parameters": {"rope_theta": 9}}, "rope_parameters", True),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5", True),
        ({"embedding_multiplier": 12}, "embedding_multiplier 12", True),
        ({"rope_thetta": 9}, "rope_thetta 9", True),
        ({"hidden_act": "quick_gelu"}, "hidden_act 'quick_gelu'", True),
        ({"model_type": "gemma3", "attn_logit_softcapping": 50}, "attn_logit_softcapping 50", True),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func 'softmax'", True),
        ({"model_type": "mpt", "attn_config": {"alibi": False}}, "attn_config.alibi False", True),
    ],
)
def test_what_is_not_carried_is_named_and_still_planned(keys, named, exports):
    notes = []
    model = load_model(LLAMA | keys, notes=notes)
    assert named in notes[-1] and named in numerics_notes(model)[0]
    if exports:
        assert named in transformers_notes(model)[0] and transformers_config(model)["hidden_size"] == 64
    else:
        with pytest.raises(InputError, match=r"RoPE scaling is not known \(rope_"):
            transformers_config(model)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rope_theta": 0}, "rope_theta: must be above 0"),
        ({"rope_theta": "large"}, "rope_theta: expected a number"),
        ({"rms_norm_eps": -1e-5}, "rms_norm_eps: must be at least 0"),
        ({"attention_dropout": 10}, "attention_dropout: 10.0 is past the limit of 1"),
        ({"rope_scaling": 8}, "rope_scaling: expected keys with values"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor: missing"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "rope_parameters.low_freq_factor: missing"),
        ({"rope_scaling": LONGROPE | {"long_factor": [1, None]}}, "rope_scaling.long_factor: expected a number"),
        ({"model_type": "mpt", "attn_config": {"clip_qkv": "x"}}, "attn_config.clip_qkv: expected a number"),
    ],
)
def test_bad_values_name_their_key(keys, message):
    with pytest.raises(InputError, match=message):
        load_model(LLAMA | keys)


def test_loose_values():
    loose = {"RoPE Theta": "5e5", "rms_norm_eps": None, "rope_scaling": {"Type": " Linear", "FACTOR": "2,5"}}
    exact = {"rope_theta": 500000, "rope_scaling": {"rope_type": "linear", "factor": 2.5}}
    assert load_model(LLAMA | loose) == load_model(LLAMA | exact)


def test_stored_numerics_must_agree_with_the_shapes():
    stored = model_to_dict(load_model(LLAMA))
    stored["numerics"]["attention_dropout"] = 0.1
    with pytest.raises(InputError, match=r"numerics\.attention_dropout: given, but the model has none"):
        load_model(stored)


def test_no_text_of_the_users_enters_a_written_config():
    model = load_model(LLAMA | {"name": "mine", "_name_or_path": "mine", "mine_scale": "mine"})
    assert "mine" not in json.dumps(transformers_config(model))
    with pytest.raises(InputError, match="family is not known"):
        transformers_config(model.model_copy(update={"family": "LLAMA"}))


def test_what_transformers_cannot_build_is_refused_by_name():
    with pytest.raises(InputError, match="mlp_size would differ"):
        transformers_config(load_model({"model_type": "mpt", "expansion_ratio": 2}))
    with pytest.raises(InputError, match="attention dropout for MPT"):
        transformers_config(load_model({"model_type": "mpt", "attn_config": {"attn_pdrop": 0.1}}))
    stored = model_to_dict(load_model(LLAMA))
    stored["numerics"]["embedding_scale"] = 12
    with pytest.raises(InputError, match=r"numerics\.embedding_scale would differ"):
        transformers_config(load_model(stored))
