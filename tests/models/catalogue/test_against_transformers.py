"""The readers against the models that transformers builds from the same configs."""

import copy
import json
import random
from importlib.resources import files

import pytest

from meshplan.models.architecture.counts import forward_flops_per_token, parameter_counts
from meshplan.models.catalogue import load_model
from meshplan.models.catalogue.huggingface.families import FAMILIES
from meshplan.models.hardware.kernels import visible_keys

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

BUILT_AS = {"kimi_k2": "deepseek_v3", "gemma3": "gemma3_text", "llama4": "llama4_text"}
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
    return transformers.AutoConfig.for_model(BUILT_AS.get(family, family), **keys)


def build(keys, device="meta", **options):
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(their_config(keys), **options)


def their_counts(built):
    total = active = 0
    for name, parameter in built.named_parameters():
        total += parameter.numel()
        routed = ".experts." in name
        active += parameter[0].numel() * built.config.num_experts_per_tok if routed else parameter.numel()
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
    return {"model_type": family, **keys}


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


def assert_same_traits(model, built):
    config, modules = built.config, dict(built.named_modules())
    layers = next(module for module in modules.values() if isinstance(module, torch.nn.ModuleList))
    assert [layer.moe for layer in model.layers] == [
        ".experts" in str(dict(x.named_parameters()).keys()) for x in layers
    ]
    assert [layer.window for layer in model.layers] == their_windows(config)
    assert (model.norm == "layer") == any(isinstance(module, torch.nn.LayerNorm) for module in modules.values())
    norms = {name for name, child in layers[0].named_children() if "Norm" in type(child).__name__}
    assert model.norm_placement == (
        "both" if len(norms) == 4 else "post" if "post_feedforward_layernorm" in norms else "pre"
    )
    assert model.attention.fused_qkv == any(
        name.endswith(("qkv_proj", "Wqkv", "c_attn", "query_key_value")) for name in modules
    )
    assert model.attention.rotary == any(name.endswith("rotary_emb") for name in modules)
    assert model.attention.dropout == any(getattr(config, key, 0) for key in ("attention_dropout", "attn_pdrop"))
    assert model.residual_dropout == any(getattr(config, key, 0) for key in ("resid_pdrop", "hidden_dropout"))
    assert model.parallel_residual == getattr(config, "use_parallel_residual", False)
    assert model.logit_softcap == bool(getattr(config, "final_logit_softcapping", None))
    activations = {
        type(module).__name__ for name, module in modules.items() if name.endswith(("act", "act_fn", "activation_fn"))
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
        }[model.activation]
    )


def their_windows(config):
    sizes = {
        "full_attention": None,
        "sliding_attention": getattr(config, "sliding_window", None),
        "chunked_attention": getattr(config, "attention_chunk_size", None),
    }
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [sizes[kind] for kind in kinds]


@pytest.mark.parametrize(
    "family", sorted(FAMILIES.keys() - {"llama4"})
)  # Llama 4's code runs every expert on every token
def test_flops_are_those_that_pytorch_counts(family):
    from torch.utils.flop_counter import FlopCounterMode

    keys, seq_len = random_config(family, seed=0), 16
    model = load_model(keys)
    built = build(keys, "cpu", attn_implementation="eager", experts_implementation="eager")
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        built(torch.arange(seq_len)[None], use_cache=False)
    by_module = counter.get_flop_counts()
    rotary_tables = sum(sum(flops.values()) for name, flops in by_module.items() if name.endswith("rotary_emb"))
    attention = model.attention
    masked_keys = sum(seq_len - visible_keys(seq_len, layer.window) for layer in model.layers)  # eager code scores all
    masked_flops = 2 * attention.num_heads * (attention.head_dim + attention.value_dim) * masked_keys
    expected = seq_len * (forward_flops_per_token(model, seq_len) + masked_flops)
    assert counter.get_total_flops() - rotary_tables == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    "family", [family for family in FAMILIES if family not in ("gpt2", "gpt_neox", "mpt", "nemotron")]
)
def test_rms_norms_scale_in_the_precision_that_the_trait_says(family):
    keys = random_config(family, seed=0)
    norm = build(keys).model.norm.to(torch.bfloat16)
    hidden = torch.empty(4, keys["hidden_size"], dtype=torch.bfloat16, device="meta", requires_grad=True)
    last_step = type(norm(hidden).grad_fn).__name__
    assert (load_model(keys).norm == "rms_fp32_scale") == last_step.startswith("ToCopy")
