import json

import pytest

from meshplan.models.architecture.counts import parameter_counts
from meshplan.models.base.errors import InputError
from meshplan.models.catalogue import builtin_models, load_model, model_credit
from meshplan.models.catalogue.huggingface.writer import transformers_config
from meshplan.models.catalogue.stored import model_to_dict
from meshplan.models.hardware.kernels import visible_keys

SHAPE = {
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "intermediate_size": 96,
    "vocab_size": 100,
}
LLAMA = {"model_type": "llama", **SHAPE}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
MLA = {"kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8}


@pytest.mark.parametrize(
    ("name", "total", "active"),
    [  # transformers' counts, so that they are checked where it is not installed
        ("gpt2", 124_439_808, 124_439_808),
        ("llama-3.1-405b", 405_853_388_800, 405_853_388_800),
        ("gemma-3-27b", 27_009_346_304, 27_009_346_304),
        ("gpt-oss-20b", 20_914_757_184, 4_187_440_704),
        ("llama-4-scout", 107_769_861_120, 17_172_894_720),
        ("deepseek-v3", 671_026_404_352, 37_552_282_624),
        ("kimi-k2", 1_026_408_209_408, 32_861_477_888),
        ("qwen3-next-80b-a3b", 79_674_391_296, 3_874_929_408),
        ("qwen3.5-27b", 26_895_998_464, 26_895_998_464),
        ("kimi-linear-48b-a3b", 49_122_675_072, 3_484_453_248),
        ("nemotron-3-super-120b-a12b", 120_668_687_360, 12_770_216_960),
        ("granite-4.0-h-tiny", 6_939_037_248, 1_465_470_528),
        ("deepseek-v4-flash", 284_332_230_231, 13_799_622_231),
        ("glm-5", 743_911_199_232, 41_784_709_632),
        ("gemma-4-26b-a4b", 25_233_141_760, 3_822_530_560),
    ],
)
def test_parameter_counts(name, total, active):
    assert parameter_counts(load_model(name))[:2] == (total, active)


def test_an_mtp_module_is_one_more_layer_with_a_projection_and_three_norms():
    model = load_model("deepseek-v3")
    deeper = model.model_copy(update={"layers": (*model.layers, model.layers[-1])})
    layer = parameter_counts(deeper).total - parameter_counts(model).total
    assert parameter_counts(model).mtp == layer + 2 * 7168 * 7168 + 3 * 7168
    assert parameter_counts(load_model("kimi-k2")).mtp == 0


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("window", [None, 7, 16, 100])
def test_visible_keys_are_the_masks_area(window, chunked):
    seq_len, band = 40, window or 40
    earlier_keys = [query % band if chunked else min(query, band) for query in range(seq_len)]
    diagonal_cells = [0.5 if chunked or query < band else 0 for query in range(seq_len)]
    assert visible_keys(seq_len, window, chunked) == pytest.approx(sum(earlier_keys + diagonal_cells) / seq_len)


def test_builtin_models_have_credit_and_survive_storage():
    assert len(builtin_models()) >= 25
    for model in builtin_models():
        notes = []
        assert load_model(f" {model.name.upper().replace('-', '_')} ", allow_files=False) == model
        assert load_model(json.loads(json.dumps(model_to_dict(model))), notes=notes) == model
        assert model_credit(model.name) and not notes


def test_a_file_a_folder_and_an_inline_config_agree(tmp_path):
    folder = tmp_path / "modèles" / "tiny"
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(LLAMA), encoding="utf-16")
    expected = load_model(LLAMA | {"name": "tiny"})
    for reference in (folder, folder / "config.json", "modèles/tiny", "modèles\\tiny\\config.json"):
        assert load_model(reference, folder=tmp_path) == expected
    with pytest.raises(InputError, match="neither files nor the Hub"):
        load_model(str(folder), allow_files=False)


def test_a_folder_named_like_a_builtin_model_is_pointed_out(tmp_path):
    (tmp_path / "gpt2").mkdir()
    (tmp_path / "gpt2" / "config.json").write_text(json.dumps(LLAMA))
    notes = []
    assert load_model("gpt2", folder=tmp_path, notes=notes).family == "gpt2"
    assert "write ./gpt2" in notes[0]
    assert load_model("./gpt2", folder=tmp_path).family == "llama"


def test_a_multimodal_config_gives_its_language_model_and_says_what_it_assumed():
    notes, text = [], {key: value for key, value in SHAPE.items() if key != "vocab_size"}
    model = load_model({"model_type": "gemma3", "text_config": text, "vision_config": {"hidden_size": 8}}, notes=notes)
    assert (model.hidden_size, model.vocab_size, model.tied_embeddings) == (64, 262208, True)
    assert "vision tower" in notes[0] and "vocab_size 262208" in notes[1]


def test_loose_keys_and_values():
    loose = {"Model Type": " Llama ", "HIDDEN_SIZE": "64", "n_layers": 4.0, "num-attention-heads": "8"}
    loose |= {"intermediate_size": "9.6e1", "vocab_size": 100, "tie_word_embeddings": "no", "top_k": 50}
    assert load_model(loose) == load_model(LLAMA)


def test_architectures_name_the_family_where_model_type_is_absent():
    assert load_model({"architectures": ["Qwen3MoeForCausalLM"]}).family == "qwen3_moe"
    assert load_model({"architectures": ["GPT2LMHeadModel"]}).family == "gpt2"


@pytest.mark.parametrize(
    ("keys", "family", "moe_layers"),
    [
        ({}, "llama", 0),
        ({"num_experts": 0, "moe_intermediate_size": 0}, "llama", 0),
        ({"max_window_layers": 4}, "qwen2", 0),
        ({"num_local_experts": 4, "num_experts_per_tok": 2}, "mixtral", 4),
        ({"num_experts": 4, **EXPERTS}, "qwen3_moe", 4),
        ({"n_routed_experts": 4, "first_k_dense_replace": 1, **EXPERTS}, "glm4_moe", 3),
        ({"n_routed_experts": 4, **EXPERTS, **MLA}, "deepseek_v3", 4),
        (MLA, "deepseek_v3", 0),
    ],
)
def test_the_family_is_inferred_only_on_request_and_lends_no_sizes(keys, family, moe_layers):
    notes = []
    model = load_model(SHAPE | keys, infer_family=True, notes=notes)
    assert (model.family, sum(layer.moe for layer in model.layers)) == (family, moe_layers)
    assert not (model.experts and model.experts.shared_mlp_size)
    assert family in notes[0]
    with pytest.raises(InputError, match="model_type: missing"):
        load_model(SHAPE | keys)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "jamba"}, "'jamba' is not supported: Mamba-1"),
        ({"model_type": "rwkv"}, "recurrent layers"),
        ({"model_type": "bamba"}, "its Mamba .* are read for nemotron_h, granitemoehybrid alone"),
        (LLAMA | {"layer_types": ["mamba"] * 32}, "layers of type 'mamba'"),
        (LLAMA | {"layers_block_type": ["mamba"] * 32}, "layers_block_type: layers of type 'mamba'"),
        (LLAMA | {"kv_lora_rank": 512}, "llama models have no latent attention"),
        (LLAMA | {"moe_num_experts": 8}, "llama models have no experts"),
        (LLAMA | {"per_layer_config": {"0": {"head_dim": 8}}}, "sizes that differ by layer"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "MX"}, "layers of type 'X'"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "bidirectional"),
        ({"model_type": "mistral3", "vision_config": {"hidden_size": 8}}, "text_config: missing"),
        (LLAMA | {"mamba_d_state": 16}, "Mamba"),
        (SHAPE | {"full_attention_interval": 4}, "linear attention"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 32}, "layers of type 'linear_attention'"),
        ({"model_type": "qwen3", "layer_types": ["conv"] * 32}, "layers of type 'conv'"),
        ({"model_type": "t5"}, "'t5' is not supported: encoder-decoder"),
        (LLAMA | {"is_encoder_decoder": True}, "encoder-decoder"),
        ({"model_type": "bert"}, "encoder-only"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "cross-attention"),
        ({"model_type": "deepseek_v3", "index_topk": 2048}, "sparse attention"),
        ({"model_type": "falcon"}, "'falcon' is not modelled"),
        (
            {"model_type": "llava", "text_config": {"model_type": "falcon"}},
            "text_config.model_type: the family 'falcon'",
        ),
        ({"model_type": "llama", "hiden_size": 64}, "Did you mean hidden_size"),
        (LLAMA | {"n_embd": 128}, "hidden_size and n_embd mean the same"),
        (LLAMA | {"num_key_value_heads": 3}, "num_key_value_heads: 3 does not divide 8"),
        (LLAMA | {"num_local_experts": 8}, "llama models have no experts"),
        (LLAMA | {"num_hidden_layers": 0}, "num_hidden_layers: must be at least 1"),
        (LLAMA | {"hidden_act": "mish"}, "hidden_act: 'mish' is not one of"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "9 is more than the 8 experts"),
        ({"model_type": "gpt_oss", "layer_types": ["full_attention"]}, "lists 1 of the 36 layers"),
        ("llama-3.1-7b", "Did you mean llama-3.1-"),
        ("configs/missing.json", "no model config at"),
        (70, "expected a model's name"),
    ],
)
def test_refusals_name_the_cause(config, message):
    with pytest.raises(InputError, match=message):
        load_model(config, infer_family=True, allow_files=isinstance(config, str))


@pytest.mark.parametrize("model_type", ["olmo4", "olmo", "gemma", "ministral", "qwen3_omni"])
def test_no_other_family_is_suggested_for_one_that_is_not_known(model_type):
    with pytest.raises(InputError) as refusal:
        load_model(SHAPE | {"model_type": model_type}, allow_files=False)
    assert refusal.value.fix.startswith("The families that are read") and "nearest" not in str(refusal.value)


@pytest.mark.parametrize(
    ("keys", "note"),
    [
        (LLAMA | {"layer_types": ["sliding_attention"] * 4, "sliding_window": 8}, "layer_types were not followed"),
        ({"model_type": "mixtral", "mlp_layer_types": ["dense"] * 32}, "mlp_layer_types were not followed"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M-", "num_hidden_layers": 1}, "num_hidden_layers 1"),
        ({"model_type": "hy_v3", "first_k_dense_replace": 3}, "first_k_dense_replace 3 was not followed"),
        ({"model_type": "mimo_v2_flash", "hybrid_layer_pattern": [0] * 48}, "hybrid_layer_pattern was not followed"),
        ({"model_type": "kimi_linear", "tie_word_embeddings": True}, "tie_word_embeddings"),
    ],
)
def test_a_stated_shape_that_transformers_ignores_is_noted(keys, note):
    notes = []
    load_model(keys, notes=notes)
    assert [each for each in notes if note in each]


@pytest.mark.parametrize("most", [float("inf"), {"__float__": "Infinity"}, "Infinity", None])
def test_a_time_step_without_an_upper_limit_is_read_in_every_spelling(most):
    numerics = load_model({"model_type": "nemotron_h", "time_step_limit": [0.5, most]}).numerics
    assert (numerics.time_step_least, numerics.time_step_most) == (0.5, None)


def test_a_fixed_value_in_another_spelling_is_not_reported_as_lost():
    keys = {"model_type": "nemotron_h", "mamba_hidden_act": " SiLU", "hidden_dropout": "0.0"}
    assert not load_model(keys).numerics.not_carried
    assert len(load_model(keys | {"mamba_hidden_act": "gelu", "hidden_dropout": "0.1"}).numerics.not_carried) == 2


def test_an_unknown_scaling_of_compressed_layers_is_planned_and_not_exported():
    model = load_model({"model_type": "deepseek_v4", "rope_scaling": {"type": "own"}})
    with pytest.raises(InputError, match="its RoPE scaling is not known"):
        transformers_config(model)


def test_two_widths_for_the_same_experts_are_refused():
    config = {"model_type": "deepseek_v4", "moe_intermediate_size": 1024}
    assert load_model(config | {"intermediate_size": 1024}) == load_model(config)
    with pytest.raises(InputError, match="another name"):
        load_model(config | {"intermediate_size": 4096})
