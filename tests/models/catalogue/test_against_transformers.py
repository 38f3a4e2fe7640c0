"""The readers against the models that transformers builds from the same configs."""

import copy
import json
import random
from importlib.resources import files

import pytest

from meshplan.models.architecture.counts import forward_flops_per_token, parameter_counts
from meshplan.models.catalogue import load_model
from meshplan.models.catalogue.huggingface import classic, indexed, linear_attention, mamba
from meshplan.models.catalogue.huggingface.families import FAMILIES
from meshplan.models.catalogue.huggingface.writer import MODEL_TYPES, transformers_config
from meshplan.models.hardware.kernels import visible_keys

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

BUILTIN = json.loads(files("meshplan.models.catalogue").joinpath("data/models.json").read_bytes())["models"]
SWITCHES = [
    "tie_word_embeddings",
    "attention_bias",
    "mlp_bias",
    "qkv_bias",
    "use_qk_norm",
    "use_parallel_residual",
    "use_sliding_window",
]
DROPOUTS = ["attention_dropout", "attn_pdrop", "resid_pdrop", "hidden_dropout"]


def their_config(keys):
    keys = copy.deepcopy(keys)
    family = keys.pop("model_type")
    return transformers.AutoConfig.for_model(MODEL_TYPES.get(family, family), **keys)


def build(keys, device="meta", **options):
    config = their_config(keys)
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING  # Mistral 4 is listed elsewhere
    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForPreTraining
    with torch.device(device):
        return auto.from_config(config, **options)


def top_k(config):
    return getattr(config, "top_k_experts", None) or config.num_experts_per_tok


def their_counts(built):
    total = active = 0
    for name, parameter in built.named_parameters():
        total += parameter.numel()
        routed = ".experts." in name
        active += parameter[0].numel() * top_k(built.config) if routed else parameter.numel()
    return total, active


def random_config(family, seed):
    """Small, with every key that the family's config class knows set at random or left to its default."""
    draw = random.Random(f"{family} {seed}")
    known = their_config({"model_type": family}).to_dict()
    heads, layers = draw.choice([4, 8]), draw.randint(4, 7)
    hidden = heads * draw.choice([8, 12])
    always = {
        **dict.fromkeys(["hidden_size", "n_embd", "d_model"], hidden),
        **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers"], layers),
        **dict.fromkeys(["num_attention_heads", "n_head", "n_heads"], heads),
        **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], draw.choice([8, 16])),
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
        **{key: 8 * draw.randint(2, 20) for key in known if "intermediate_size" in key},
        "num_key_value_heads": heads if "kv_lora_rank" in known else draw.choice([1, 2, heads]),
        "num_experts_per_tok": draw.randint(1, 3),
        "vocab_size": draw.randint(50, 300),
        "n_group": 2,
        "topk_group": 1,
    }
    sometimes = {
        **{key: draw.random() < 0.5 for key in SWITCHES},
        **{key: draw.choice([0.0, 0.1]) for key in DROPOUTS},
        **{
            key: 8 * draw.randint(1, 4)
            for key in ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
        },
        "q_lora_rank": draw.choice([None, 24]),
        "n_inner": draw.choice([None, 72]),
        "n_positions": 77,
        "n_shared_experts": draw.randint(1, 3),
        "first_k_dense_replace": draw.randint(0, 3),
        "decoder_sparse_step": draw.randint(1, 3),
        "mlp_only_layers": [1],
        "interleave_moe_layer_step": draw.randint(1, 2),
        "no_rope_layer_interval": 3,
        "sliding_window": 6,
        "attention_chunk_size": 4,
        "max_window_layers": 3,
        "final_logit_softcapping": draw.choice([None, 20.0]),
    }
    keys = {key: value for key, value in always.items() if key in known}
    keys |= {key: value for key, value in sometimes.items() if key in known and draw.random() < 0.7}
    free_head_dim = "num_key_value_heads" in known and "kv_lora_rank" not in known and family != "olmoe"
    if free_head_dim and draw.random() < 0.5:
        keys["head_dim"] = 16
    if family not in classic.FAMILIES:
        keys |= {key: value for key, value in newer_keys(draw).items() if key in known}
        keys |= own_keys(family, draw, keys)
    return {"model_type": family, **keys}


def newer_keys(draw):
    def size():
        return 8 * draw.randint(2, 5)

    sizes = ["linear_key_head_dim", "linear_value_head_dim", "linear_head_dim", "mamba_head_dim", "ssm_state_size"]
    sizes += ["mamba_d_state", "o_lora_rank", "hc_lowrank"]
    small = ["linear_conv_kernel_dim", "conv_kernel", "mamba_d_conv", "ple_conv_kernel_size", "hc_mult", "hc_count"]
    small += ["linear_num_heads", "index_n_heads", "indexer_n_heads", "moe_k"]
    switches = ["attention_out_bias", "use_conv_bias", "mamba_conv_bias", "mamba_proj_bias", "attention_k_eq_v"]
    return {
        **{key: size() for key in sizes},
        **{key: draw.randint(2, 4) for key in small},
        **{key: draw.random() < 0.5 for key in switches},
        **{key: draw.choice([1, 2]) for key in ("n_groups", "mamba_n_groups", "o_groups", "linear_num_key_heads")},
        **{key: draw.choice([4, 8]) for key in ("linear_num_value_heads", "mamba_num_heads", "mamba_n_heads")},
        **{key: draw.randint(1, 2) for key in ("num_shared_experts", "moe_layer_interval", "moe_layer_start_index")},
        **dict.fromkeys(("chunk_size", "mamba_chunk_size", "moe_num_experts", "index_topk", "indexer_budget"), 8),
        "moe_num_shared_experts": draw.randint(0, 2),
        "moe_layer_end_index": draw.choice([-1, 3]),
        "residual_dropout": draw.choice([0.0, 0.1]),
        "moe_latent_size": draw.choice([None, 24]),
        "position_embedding_type": draw.choice(["rope", "nope"]),
        "index_head_dim": 64,
        "indexer_head_dim": 16,
        "indexer_kv_heads": 1,
        "indexer_compress_ratio": 2,
    }


def own_keys(family, draw, keys):
    """What must fit the other keys, and the makers' spellings, which no config class lists."""
    layers, hidden = keys.get("num_hidden_layers", 5), keys["hidden_size"]

    def pattern(kinds):
        return draw.sample([*kinds, *draw.choices(kinds, k=layers - len(kinds))], layers)

    gated_delta = draw.choice(
        [{"full_attention_interval": 3}, {"layer_types": pattern(["linear_attention", "full_attention"])}]
    )
    sparse = draw.choice([{}, {"mlp_layer_types": pattern(["dense", "sparse"])}])
    kimi = {"full_attn_layers": [2], "kda_layers": [1, *range(3, layers + 1)], "num_heads": 2, "head_dim": 24}
    ngrams = {"ple_layer_ids": draw.choice([[], [2], [1, 2]]), "ngram_size": draw.randint(2, 3), "heads_per_ngram": 2}
    ngrams |= {"ngram_vocab_size_base": draw.randint(20, 900), "ple_embed_dim": draw.choice([None, 16])}
    gemma = {
        "layer_types": (["sliding_attention", "full_attention"] * layers)[:layers],
        "head_dim": 16,
        "global_head_dim": 32,
    }
    gemma |= {"num_global_key_value_heads": draw.choice([None, 1]), "num_kv_shared_layers": draw.randint(0, 2)}
    gemma |= {"hidden_size_per_layer_input": draw.choice([0, 8]), "vocab_size_per_layer_input": keys["vocab_size"]}
    return {
        **dict.fromkeys(("qwen3_next", "qwen3_5", "qwen3_5_moe"), gated_delta | {"head_dim": 16}),
        "qwen4_exp": ngrams
        | {"full_attention_interval": 3, "head_dim": 16, "output_gate_type": draw.choice([None, "sigmoid"])},
        "kimi_linear": draw.choice([{}, {"linear_attn_config": kimi}]) | {"first_k_dense_replace": draw.randint(0, 2)},
        "nemotron_h": {"hybrid_override_pattern": "".join(pattern("ME*-")), "use_bias": draw.random() < 0.5},
        "granitemoehybrid": {
            "layer_types": pattern(["mamba", "attention"]),
            "num_local_experts": draw.choice([0, 8, 8]),
        },
        **dict.fromkeys(("glm4_moe_lite", "hy_v3"), sparse),
        "deepseek_v32": sparse | {"q_lora_rank": 24},
        "glm_moe_dsa": sparse
        | {"q_lora_rank": 24}
        | draw.choice([{"index_topk_freq": 2}, {"index_topk_pattern": "F" + "S" * (layers - 1)}]),
        "deepseek_v4": {"head_dim": 32, "qk_rope_head_dim": 8, "q_lora_rank": hidden // 2, "num_key_value_heads": 1}
        | draw.choice([{}, {"compress_ratios": [*pattern([0, 4, 128]), 0], "num_hash_layers": 1}]),
        "mimo_v2_flash": sparse
        | {"num_key_value_heads": draw.choice([1, 2]), "head_dim": 24}
        | draw.choice([{}, {"sliding_window_size": 4}]),
        "gemma4": gemma | draw.choice([{"use_double_wide_mlp": True}, {"enable_moe_block": True, "top_k_experts": 2}]),
    }.get(family, {})


@pytest.mark.parametrize("name", BUILTIN)
def test_builtin_models_have_transformers_counts(name):
    assert parameter_counts(load_model(name))[:2] == their_counts(build(BUILTIN[name]["config"]))


@pytest.mark.parametrize("family", FAMILIES)
def test_an_empty_config_takes_transformers_defaults(family):
    keys = {"model_type": family}
    if family == "deepseek_v2":  # these two have a null default that transformers cannot build with
        keys["num_experts_per_tok"] = 6
    if family == "nemotron":
        keys["num_key_value_heads"] = 8
    if family == "qwen4_exp":  # nor can it build this one's indexer
        keys |= {f"indexer_{key}": 1 for key in ("n_heads", "kv_heads", "budget", "compress_ratio")}
        keys["indexer_head_dim"] = 256
    model, built = load_model(keys), build(keys)
    assert parameter_counts(model)[:2] == their_counts(built)
    assert_same_traits(model, built)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("family", FAMILIES)
def test_random_configs_match_and_so_do_their_saved_forms(family, seed):
    keys = random_config(family, seed)
    model, built = load_model(keys), build(keys)
    assert parameter_counts(model)[:2] == their_counts(built)
    assert_same_traits(model, built)
    saved = load_model(json.loads(built.config.to_json_string(use_diff=False)))
    assert parameter_counts(saved)[:2] == their_counts(built)
    assert_same_traits(saved, built)
    if family != "mpt":  # which transformers cannot build with every ratio and rate
        assert shapes(build(transformers_config(model))) == shapes(built)


def shapes(built):
    return {name: parameter.shape for name, parameter in built.named_parameters()}


def assert_same_traits(model, built):
    config, modules = built.config, dict(built.named_modules())
    layers = next(module for module in modules.values() if isinstance(module, torch.nn.ModuleList))
    assert [layer.moe for layer in model.layers] == [
        "experts." in str(dict(x.named_parameters()).keys()) for x in layers
    ]
    assert [layer.window for layer in model.layers] == their_windows(config)
    assert [layer.mixer for layer in model.layers] == list(map(their_mixer, layers))
    assert (model.norm == "layer") == any(isinstance(module, torch.nn.LayerNorm) for module in layers[0].children())
    norms = {name for name, child in layers[0].named_children() if "Norm" in type(child).__name__}
    assert model.norm_placement == (
        "both" if len(norms) >= 4 else "post" if "post_feedforward_layernorm" in norms else "pre"
    )
    assert model.attention.fused_qkv == any(
        name.endswith(("qkv_proj", "Wqkv", "c_attn", "query_key_value")) for name in modules
    )
    assert model.attention.rotary == any(name.endswith("rotary_emb") for name in modules)
    assert model.attention.dropout == any(getattr(config, key, 0) for key in ("attention_dropout", "attn_pdrop"))
    rates = ("resid_pdrop", "residual_dropout", *["hidden_dropout"] * (model.family != "nemotron_h"))  # unread there
    assert model.residual_dropout == any(getattr(config, key, 0) for key in rates)
    assert model.parallel_residual == getattr(config, "use_parallel_residual", False)
    assert model.logit_softcap == bool(getattr(config, "final_logit_softcapping", None))
    activations = {
        type(module).__name__
        for name, module in modules.items()
        if name.endswith(("act", "act_fn", "activation_fn")) and not name.endswith("mixer.act")
    }
    assert (
        activations
        <= {
            "silu": {"SiLUActivation", "SiLU"},
            "gelu": {"GELUActivation", "GELU"},
            "gelu_tanh": {"GELUTanh"},
            "gelu_new": {"NewGELUActivation"},
            "relu2": {"ReLUSquaredActivation"},
            "clamped_silu": set(),
            "bounded_silu": {"SiLUActivation"},
            "xielu": {"XIELUActivation"},
        }[model.activation]
    )


def their_mixer(layer):
    names = " ".join(type(module).__name__ for module in layer.modules())
    kinds = {
        "GatedDeltaNet": "gated_delta",
        "DeltaAttention": "kimi_delta",
        "Mamba": "mamba2",
        "Attention": "attention",
    }
    return next((kind for name, kind in kinds.items() if name in names), None)


def their_windows(config):
    sizes = {
        "full_attention": None,
        "sliding_attention": getattr(config, "sliding_window", None),
        **dict.fromkeys(
            ("compressed_sparse_attention", "heavily_compressed_attention"), getattr(config, "sliding_window", None)
        ),
        **dict.fromkeys(("linear_attention", "indexed_attention", "moe", "mlp")),
        "chunked_attention": getattr(config, "attention_chunk_size", None),
    }
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if config.model_type == "smollm3" and not config.use_sliding_window:
        return [None] * len(kinds)
    return [sizes[kind] for kind in kinds]


# Llama 4's code runs every expert on every token, and PyTorch's fallbacks for the other mixers are not their kernels.
OTHER_FLOPS = {"llama4", *linear_attention.FAMILIES, *mamba.FAMILIES, *indexed.FAMILIES, "qwen4_exp"}


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - OTHER_FLOPS))
def test_flops_are_those_that_pytorch_counts(family):
    from torch.utils.flop_counter import FlopCounterMode

    keys, seq_len = random_config(family, seed=0), 16
    model = load_model(keys)
    built = build(keys, "cpu", attn_implementation="eager", experts_implementation="eager")
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        built(torch.arange(seq_len)[None], use_cache=False)
    by_module = counter.get_flop_counts()
    rotary_tables = sum(sum(flops.values()) for name, flops in by_module.items() if name.endswith("rotary_emb"))
    masked_flops = 0
    for layer in model.layers:  # eager code scores every key
        attention, masked_keys = model.attention_of(layer), seq_len - visible_keys(seq_len, layer.window)
        masked_flops += 2 * attention.num_heads * (attention.head_dim + attention.value_dim) * masked_keys
    expected = seq_len * (forward_flops_per_token(model, seq_len) + masked_flops)
    assert counter.get_total_flops() - rotary_tables == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    "family", [family for family in FAMILIES if family not in ("gpt2", "gpt_neox", "mpt", "nemotron")]
)
def test_rms_norms_scale_in_the_precision_that_the_trait_says(family):
    keys = random_config(family, seed=0)
    norms = [module for module in build(keys).modules() if type(module).__name__.endswith("RMSNorm")]
    norm = [module for module in norms if hasattr(module, "weight")][-1].to(torch.bfloat16)
    hidden = torch.empty(4, len(norm.weight), dtype=torch.bfloat16, device="meta", requires_grad=True)
    last_step = type(norm(hidden).grad_fn).__name__
    assert (load_model(keys).norm == "rms_fp32_scale") == last_step.startswith("ToCopy")
