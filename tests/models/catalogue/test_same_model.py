"""A config that was read and written again builds, in transformers, the model that the original builds."""

import copy
import json
import re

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
WINDOW_FIRST = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = {"global_head_dim": 32, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 40}
GEMMA4 |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
GATED_DELTA = {"full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
GATED_DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
QWEN_HYBRID = MOE | GATED_DELTA | {"num_experts": 4, "shared_expert_intermediate_size": 8}
QWEN4 = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8, "hc_lowrank": 8}
QWEN4 |= {"indexer_compress_ratio": 2, "ple_layer_ids": [1], "ngram_vocab_size_base": 50, "eos_token_id": 7}
KIMI = {"layer_types": ["linear_attention", "full_attention"], "linear_num_heads": 2, "linear_head_dim": 8}
KIMI |= {"num_experts": 8, "pad_token_id": None}
NEMOTRON_H = {"hybrid_override_pattern": "M*E-", "num_hidden_layers": 4, "mamba_num_heads": 4, "mamba_head_dim": 8}
NEMOTRON_H |= {"ssm_state_size": 8, "n_groups": 2, "chunk_size": 8, "moe_shared_expert_intermediate_size": 8}
GRANITE_HYBRID = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}
GRANITE_HYBRID |= {"num_local_experts": 4, "shared_intermediate_size": 8, "position_embedding_type": "rope"}
INDEXER = {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 4}
DEEPSEEK_V4 = {"head_dim": 16, "qk_rope_head_dim": 8, "q_lora_rank": 8, "o_groups": 2, "o_lora_rank": 8}
DEEPSEEK_V4 |= {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "compress_rate_hca": 8, "sliding_window": 4}
DEEPSEEK_V4 |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_hash_layers": 1}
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
    "smollm3": DECODER | {"no_rope_layer_interval": 2, "pad_token_id": None},
    "olmo3": DECODER | WINDOW_FIRST,
    "mistral4": MLA | {"head_dim": 24},
    "glm4_moe_lite": MLA,
    "minimax_m2": MOE | {"num_local_experts": 4},
    "hy_v3": MOE | {"num_experts": 4},
    "ernie4_5_moe": DECODER | {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 16},
    "mimo_v2_flash": MOE | ROUTED | WINDOW_FIRST | {"v_head_dim": 8, "head_dim": 24},
    "gemma4": DECODER | WINDOW_FIRST | GEMMA4,
    "qwen3_5": DECODER | GATED_DELTA,
    **dict.fromkeys(("qwen3_next", "qwen3_5_moe"), QWEN_HYBRID),
    "qwen4_exp": QWEN_HYBRID | QWEN4,
    "kimi_linear": {key: value for key, value in MLA.items() if key != "n_routed_experts"} | KIMI,
    "nemotron_h": MOE | ROUTED | NEMOTRON_H,
    "granitemoehybrid": MOE | GRANITE_HYBRID,
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), MLA | INDEXER),
    "deepseek_v4": TINY | INDEXER | DEEPSEEK_V4,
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
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 2.0}
NO_ROPE = {key: value for key, value in UNSCALED.items() if key != "rope_theta"}
MISTRAL = NO_ROPE | {"rope_parameters": SCALINGS["yarn_mscale"] | {"rope_theta": 37.0, "llama_4_scaling_beta": 0.7}}
BY_LAYER_TYPE = {"full_attention": SCALINGS["linear"] | {"rope_theta": 37.0}, "sliding_attention": {"rope_theta": 11.0}}
BY_LAYER_TYPE = {kind: {"rope_type": rope.get("type", "default")} | rope for kind, rope in BY_LAYER_TYPE.items()}
UNNORMALIZED = {"routed_scaling_factor": 1.9, "norm_topk_prob": False}
QWEN = LLAMA | {"partial_rotary_factor": 0.5}
TIME_STEPS = {"time_step_limit": [0.6, 0.9]}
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
    "granite": LLAMA | GRANITE,
    "seed_oss": LLAMA | {"residual_dropout": 0.3},
    "apertus": NO_ROPE | {"rope_scaling": SCALINGS["linear"] | {"rope_theta": 37.0}},
    "ministral3": MISTRAL,
    "mistral4": MISTRAL | UNNORMALIZED | {"rope_interleave": False},
    "glm4_moe_lite": DEEPSEEK | UNNORMALIZED | {"rope_interleave": False},
    "minimax_m2": LLAMA | AUX_LOSS | {"rotary_dim": 8, "router_jitter_noise": 0.3},
    "hy_v3": LLAMA | {"router_scaling_factor": 1.9},
    "ernie4_5_moe": {key: LLAMA[key] for key in LLAMA.keys() - {"attention_dropout"}}
    | AUX_LOSS
    | {"moe_norm_min": 0.99},
    "mimo_v2_flash": NO_ROPE
    | UNNORMALIZED
    | {
        "rope_parameters": {kind: rope | {"partial_rotary_factor": 0.5} for kind, rope in BY_LAYER_TYPE.items()},
        "attention_value_scale": 0.4,
    },
    "gemma4": NO_ROPE | {"rope_parameters": BY_LAYER_TYPE, "final_logit_softcapping": 1.5},
    "qwen3_next": QWEN | AUX_LOSS | {"norm_topk_prob": False},
    "qwen3_5": QWEN,
    "qwen3_5_moe": QWEN | AUX_LOSS,
    "qwen4_exp": QWEN
    | AUX_LOSS
    | {"norm_topk_prob": False, "seed": 5, "output_gate_type": "sigmoid", "eos_token_id": 9},
    "kimi_linear": NO_ROPE | {"routed_scaling_factor": 1.9, "moe_renormalize": False},
    "nemotron_h": UNNORMALIZED | TIME_STEPS | {"layer_norm_epsilon": 0.3, "attention_dropout": 0.2},
    "granitemoehybrid": LLAMA | GRANITE | AUX_LOSS | TIME_STEPS,
    **dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), DEEPSEEK | UNNORMALIZED),
    "deepseek_v4": UNSCALED
    | AUX_LOSS
    | {"rope_scaling": YARN, "compress_rope_theta": 53.0, "routed_scaling_factor": 1.9}
    | {"swiglu_limit": 0.4, "hc_eps": 0.1, "scoring_func": "sigmoid", "num_hash_layers": 2},
}


def config_of(family, *others):
    keys = {"model_type": MODEL_TYPES.get(family, family), **SHAPES[family]}
    for other in others:
        keys |= other
    return keys


def build(keys):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(keys))
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    auto = (
        transformers.AutoModelForPreTraining if config.model_type == "mistral4" else transformers.AutoModelForCausalLM
    )
    built = auto.from_config(config, **options)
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
    for key in ("initializer_range", *UNUSUAL[family].keys() - {"attn_config", "rope_scaling", "rope_parameters"}):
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
    keys |= {"rope_scaling": {"rope_type": "default"}} if family in ("gpt_oss", "apertus") else {}
    if family in ("ministral3", "mistral4"):
        keys["rope_parameters"] = keys["rope_parameters"] | {"factor": 1.0}
    elif "rope_parameters" in keys:
        keys["rope_parameters"] = {kind: rope | {"factor": 1.0} for kind, rope in keys["rope_parameters"].items()}
    model, built = load_model(keys), build(keys).eval()
    numerics, modules = model.numerics, dict(built.named_modules())

    norms = [
        each
        for each in modules.values()
        if type(each).__name__.endswith(("Norm", "Norm1P")) and hasattr(each, "weight")
    ]
    norm = [each for each in norms if not getattr(each, "group_size", None)][-1]
    hidden = torch.randn(5, len(norm.weight))
    hidden -= hidden.mean(-1, keepdim=True)
    normed = hidden * (hidden.square().mean(-1, keepdim=True) + numerics.norm_epsilon).rsqrt()
    expected = normed * (norm.weight + numerics.zero_centered_norm) + (norm.bias if model.norm_bias else 0)
    torch.testing.assert_close(norm(hidden), expected)

    embedding = built.get_input_embeddings()
    embedded = embedding(torch.tensor(3)) * getattr(built.base_model, "embedding_multiplier", 1)
    torch.testing.assert_close(embedded, embedding.weight[3] * numerics.embedding_scale)
    assert embedding.padding_idx == numerics.padding_token

    attention = next(each for each in modules.values() if re.search("(?<!Delta)Attention$", type(each).__name__))
    scale = attention.softmax_scale if family == "mpt" else attention.scaling
    assert scale == pytest.approx(numerics.attention_scale or model.attention.head_dim**-0.5)

    tables = {name.rpartition(".")[2]: table for name, table in built.named_buffers()}
    width = model.attention.latent.rope_dim if model.attention.latent else model.attention.head_dim
    names = ("full_attention_inv_freq", "sliding_attention_inv_freq") if numerics.local_rope else ("inv_freq",)
    names = ("main_inv_freq", "compress_inv_freq") if numerics.compressed_rope else names
    widths = [width, width]
    if compressed := model.attention.compressed:
        widths = [compressed.rope_dim] * 2
    elif numerics.local_rope:
        widths = [model.attention_of(layer).head_dim for layer in reversed(model.layers)]
    ropes = numerics.rope, numerics.local_rope or numerics.compressed_rope
    for rope, name, width in zip(ropes, names, widths, strict=False):
        assert (name in tables) == bool(rope)
        if rope:
            rotated = int(width * rope.fraction)
            torch.testing.assert_close(tables[name], rope.base ** -(torch.arange(0, rotated, 2) / rotated))


@pytest.mark.parametrize("unusual", [False, True])
@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if "num_experts" in family.defaults])
def test_the_routers_fields_give_transformers_weights(family, unusual):
    keys = config_of(family, UNUSUAL[family] if unusual else {}, {"topk_group": 2, "moe_norm_min": 1e-12})
    ours = load_model(keys).numerics.router
    built = build(keys)
    theirs = [module for module in built.modules() if type(module).__name__.endswith("Router")][-1]
    biases = [value for name, value in built.state_dict().items() if name.endswith("e_score_correction_bias")]
    assert ours.balancing_bias == bool(biases)
    for bias in biases:
        bias.zero_()
    passed_bias = biases[:1] if family in ("minimax_m2", "hy_v3") else []
    hidden = torch.randn(5, TINY["hidden_size"])
    logits = torch.nn.functional.linear(hidden, theirs.weight, getattr(theirs, "bias", None))
    score = {
        "sigmoid": torch.sigmoid,
        "softmax": lambda values: values.softmax(-1),
        "sqrtsoftplus": lambda values: torch.nn.functional.softplus(values).sqrt(),
    }[ours.score]
    weights = score(logits).topk(2).values if ours.score_before_top_k else score(logits.topk(2).values)
    weights = ours.scale * weights / (weights.sum(-1, keepdim=True) if ours.normalize_top_k else 1)
    torch.testing.assert_close(theirs(hidden, *passed_bias)[0 if family == "llama4" else 1].topk(2).values, weights)


@pytest.mark.parametrize("model", builtin_models(), ids=lambda model: model.name)
def test_transformers_accepts_every_builtin_model_and_saves_it_unchanged(model):
    config = transformers.AutoConfig.for_model(**transformers_config(model))
    saved = load_model(json.loads(config.to_json_string(use_diff=False)))
    assert saved.numerics == model.numerics.model_copy(update={"assumed": None})
