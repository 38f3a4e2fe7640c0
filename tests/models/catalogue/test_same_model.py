"""A config that was read and written again builds, in transformers, the model that the original builds."""

import copy
import json

import pytest

from meshplan.models.catalogue import builtin_models, load_model
from meshplan.models.catalogue.huggingface.families import FAMILIES
from meshplan.models.catalogue.huggingface.writer import MODEL_TYPES, transformers_config

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SEQ_LEN = 24
TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 40}
TINY |= {"bos_token_id": None, "eos_token_id": None}
DECODER = TINY | {"num_key_value_heads": 1, "intermediate_size": 24, "head_dim": 16}
MOE = DECODER | {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED = {"n_routed_experts": 8, "first_k_dense_replace": 1, "n_group": 2, "topk_group": 1}
MLA = MOE | ROUTED | {"num_key_value_heads": 2, "kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 8}
MLA |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 16}
SHAPES = dict.fromkeys(FAMILIES, DECODER) | {
    "gemma2": DECODER | {"sliding_window": 8},
    "gemma3": DECODER | {"sliding_window": 8, "sliding_window_pattern": 2},
    "phi3": DECODER | {"pad_token_id": None},
    "gpt2": TINY,
    "gpt_neox": TINY | {"intermediate_size": 24},
    "mpt": TINY,
    "mixtral": MOE | {"num_local_experts": 4},
    **dict.fromkeys(("olmoe", "qwen3_moe"), MOE | {"num_experts": 4}),
    "qwen2_moe": MOE | {"num_experts": 4, "shared_expert_intermediate_size": 8},
    "deepseek_v2": MLA | {"topk_method": "group_limited_greedy"},
    **dict.fromkeys(("deepseek_v3", "kimi_k2"), MLA),
    "glm4_moe": MOE | ROUTED,
    "gpt_oss": MOE | {"num_local_experts": 4, "sliding_window": 8},
    "llama4": MOE | {"num_local_experts": 4, "intermediate_size_mlp": 24, "no_rope_layers": [1, 0]},
}

SHORT = {"original_max_position_embeddings": 16}
YARN = {"type": "yarn", "factor": 3.0, "beta_fast": 2.0, "beta_slow": 0.5, **SHORT}
SCALINGS = {
    "linear": {"type": "linear", "factor": 3.0},
    "dynamic": {"rope_type": "dynamic", "factor": 3.0},
    "llama3": {"rope_type": "llama3", "factor": 3.0, "low_freq_factor": 0.5, "high_freq_factor": 2.0, **SHORT},
    "yarn": YARN | {"truncate": False, "attention_factor": 1.7},
    "yarn_mscale": YARN | {"mscale": 1.3, "mscale_all_dim": 0.6},
    "longrope": {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [2.5] * 8, **SHORT},
    "proportional": {"rope_type": "proportional", "factor": 2.0, "partial_rotary_factor": 0.5},
}
UNSCALED = {"rms_norm_eps": 0.3, "rope_theta": 37.0, "attention_dropout": 0.2, "pad_token_id": 5}
LLAMA = UNSCALED | {"rope_scaling": SCALINGS["llama3"]}
AUX_LOSS = {"router_aux_loss_coef": 0.4, "output_router_logits": True}
GEMMA = {"query_pre_attn_scalar": 7, "final_logit_softcapping": 1.5}
DEEPSEEK = UNSCALED | {"rope_scaling": SCALINGS["yarn_mscale"], "routed_scaling_factor": 1.9}
UNUSUAL = dict.fromkeys(FAMILIES, LLAMA) | {
    "gemma2": LLAMA | GEMMA | {"attn_logit_softcapping": 0.5},
    "gemma3": LLAMA | GEMMA | {"rope_local_base_freq": 11.0},
    "phi3": UNSCALED
    | SHORT
    | {"partial_rotary_factor": 0.5, "resid_pdrop": 0.3, "max_position_embeddings": 64}
    | {"rope_scaling": {"type": "su", "short_factor": [1.5] * 4, "long_factor": [2.5] * 4}},
    "nemotron": {"norm_eps": 0.3, "rope_theta": 37.0, "partial_rotary_factor": 1.0, "attention_dropout": 0.2},
    "gpt2": {"layer_norm_epsilon": 0.3, "attn_pdrop": 0.2, "resid_pdrop": 0.3, "embd_pdrop": 0.4}
    | {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"layer_norm_eps": 0.3, "rotary_emb_base": 37, "rotary_pct": 1.0, "rope_scaling": SCALINGS["linear"]}
    | {"attention_dropout": 0.2, "hidden_dropout": 0.3},
    "mpt": {"layer_norm_epsilon": 0.3, "attn_config": {"softmax_scale": 0.9, "clip_qkv": 0.5}},
    "mixtral": LLAMA | AUX_LOSS | {"router_jitter_noise": 0.3},
    "olmoe": LLAMA | AUX_LOSS | {"norm_topk_prob": True, "clip_qkv": 0.3},
    **dict.fromkeys(("qwen2_moe", "qwen3_moe"), LLAMA | AUX_LOSS | {"norm_topk_prob": True}),
    "deepseek_v2": DEEPSEEK,
    **dict.fromkeys(("deepseek_v3", "kimi_k2"), DEEPSEEK | {"norm_topk_prob": False, "rope_interleave": False}),
    "glm4_moe": LLAMA | {"partial_rotary_factor": 0.25, "routed_scaling_factor": 1.9, "norm_topk_prob": False},
    "gpt_oss": LLAMA | AUX_LOSS | {"swiglu_limit": 0.4, "swiglu_alpha": 0.9},
    "llama4": LLAMA | {"floor_scale": 4, "attn_scale": 0.8},
}


def config_of(family, *others):
    keys = {"model_type": MODEL_TYPES.get(family, family), **SHAPES[family]}
    for other in others:
        keys |= other
    return keys


def build(keys):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(keys))
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    built = transformers.AutoModelForCausalLM.from_config(config, **options)
    torch.manual_seed(0)
    for parameter in built.parameters():  # large, so that caps and clamps bite
        torch.nn.init.normal_(parameter, std=0.4)
    return built


def step(keys):
    """Logits, loss and the embedding's gradient of a training step, with seeded weights and dropout."""
    built, tokens = build(keys).train(), torch.arange(SEQ_LEN)[None]
    output = built(tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    results = output.logits, output.loss, built.get_input_embeddings().weight.grad
    return torch.cat([result.detach().flatten() for result in results])


def rewritten(keys):
    model = load_model(keys)
    assert not model.numerics.not_carried
    return json.loads(json.dumps(transformers_config(model)))


@pytest.mark.parametrize("family", FAMILIES)
def test_unusual_values_survive_and_each_one_matters(family):
    keys = config_of(family, UNUSUAL[family])
    original = step(keys)
    assert torch.equal(step(rewritten(keys | {"model_type": family})), original)
    saved = json.loads(build(keys).config.to_json_string(use_diff=False))  # with rope_parameters
    assert load_model(saved).numerics == load_model(keys).numerics
    for key in UNUSUAL[family].keys() - ({"partial_rotary_factor"} if family == "phi3" else set()):
        others = {name: value for name, value in UNUSUAL[family].items() if name != key}
        assert not torch.equal(step(config_of(family, others)), original), key


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_keys_have_transformers_defaults(family):
    keys = config_of(family)
    theirs, ours = build(keys).config, build(rewritten(keys)).config
    for key in ("initializer_range", *UNUSUAL[family].keys() - {"attn_config", "rope_scaling"}):
        if hasattr(theirs, key):
            assert getattr(ours, key) == getattr(theirs, key), key
    assert torch.equal(step(rewritten(keys)), step(keys))


@pytest.mark.parametrize("kind", SCALINGS)
@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
def test_every_scaling_survives_in_both_spellings(kind, spelling):
    plain = config_of("llama", {"max_position_embeddings": 20, "rope_theta": 37.0})
    keys = plain | {spelling: SCALINGS[kind] | {"rope_theta": 53.0}}
    assert torch.equal(step(rewritten(keys)), step(keys))
    assert not torch.equal(step(keys), step(plain | {"rope_theta": 53.0}))


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("gemma3", {"rope_parameters": {"full_attention": {"rope_theta": 9.0}, "sliding_attention": YARN}}),
        ("gpt_oss", {"rope_parameters": {"rope_type": "default"}}),
        ("gpt_oss", {"rope_scaling": None}),
        ("llama", {"rope_scaling": SCALINGS["llama3"], "original_max_position_embeddings": 8}),
        ("llama", {"pad_token_id": -30, "rope_scaling": SCALINGS["dynamic"]}),
        ("llama4", {"attn_temperature_tuning": False, "floor_scale": 4, "attention_chunk_size": 8}),
        ("llama4", {"no_rope_layers": [0, 1], "attention_chunk_size": 8, "layer_types": ["chunked_attention"] * 2}),
    ],
)
def test_corners_survive(family, keys):
    keys = config_of(family, keys)
    assert torch.equal(step(rewritten(keys)), step(keys))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_fields_mean_what_transformers_computes(family):
    """Other frameworks' exports read the fields, so a round trip is not enough."""
    keys = config_of(family, UNUSUAL[family])
    keys.pop("rope_scaling", None)
    keys |= {"rope_scaling": {"rope_type": "default"}} if family == "gpt_oss" else {}
    model, built = load_model(keys), build(keys).eval()
    numerics, modules = model.numerics, dict(built.named_modules())

    norm = [module for module in modules.values() if "Norm" in type(module).__name__][-1]
    hidden = torch.randn(5, model.hidden_size)
    hidden -= hidden.mean(-1, keepdim=True)
    normed = hidden * (hidden.square().mean(-1, keepdim=True) + numerics.norm_epsilon).rsqrt()
    expected = normed * (norm.weight + numerics.zero_centered_norm) + (norm.bias if model.norm_bias else 0)
    torch.testing.assert_close(norm(hidden), expected)

    embedding = built.get_input_embeddings()
    torch.testing.assert_close(embedding(torch.tensor(3)), embedding.weight[3] * numerics.embedding_scale)
    assert embedding.padding_idx == numerics.padding_token

    attention = next(module for module in modules.values() if type(module).__name__.endswith("Attention"))
    scale = attention.softmax_scale if family == "mpt" else attention.scaling
    assert scale == pytest.approx(numerics.attention_scale or model.attention.head_dim**-0.5)

    tables = {name.rpartition(".")[2]: table for name, table in built.named_buffers()}
    width = model.attention.latent.rope_dim if model.attention.latent else model.attention.head_dim
    names = ("full_attention_inv_freq", "sliding_attention_inv_freq") if numerics.local_rope else ("inv_freq",)
    for rope, name in zip((numerics.rope, numerics.local_rope), names, strict=False):
        assert (name in tables) == bool(rope)
        if rope:
            rotated = int(width * rope.fraction)
            torch.testing.assert_close(tables[name], rope.base ** -(torch.arange(0, rotated, 2) / rotated))


@pytest.mark.parametrize("unusual", [False, True])
@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if "num_experts" in family.defaults])
def test_the_routers_fields_give_transformers_weights(family, unusual):
    keys = config_of(family, UNUSUAL[family] if unusual else {}, {"topk_group": 2})
    ours = load_model(keys).numerics.router
    theirs = next(module for module in build(keys).modules() if type(module).__name__.endswith("Router"))
    assert ours.balancing_bias == hasattr(theirs, "e_score_correction_bias")
    hidden = torch.randn(5, TINY["hidden_size"])
    logits = torch.nn.functional.linear(hidden, theirs.weight, getattr(theirs, "bias", None))
    score = torch.sigmoid if ours.score == "sigmoid" else lambda values: values.softmax(-1)
    weights = score(logits).topk(2).values if ours.score_before_top_k else score(logits.topk(2).values)
    weights = ours.scale * weights / (weights.sum(-1, keepdim=True) if ours.normalize_top_k else 1)
    torch.testing.assert_close(theirs(hidden)[0 if family == "llama4" else 1].topk(2).values, weights)


@pytest.mark.parametrize("model", builtin_models(), ids=lambda model: model.name)
def test_transformers_accepts_every_builtin_model_and_saves_it_unchanged(model):
    config = transformers.AutoConfig.for_model(**transformers_config(model))
    saved = load_model(json.loads(config.to_json_string(use_diff=False)))
    assert saved.numerics == model.numerics.model_copy(update={"assumed": None})
