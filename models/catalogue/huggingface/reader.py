"""Finds a config's family, refuses what is not modelled, and reads the rest."""

import re
from collections.abc import Mapping
from typing import Any

from ...architecture.model import Architecture
from ...base.errors import InputError
from ...base.fields import Reading, as_name, validate
from ...base.messages import located, nearest, shown
from ...base.scalars import folded, is_blank, with_key_names
from .config import SIZE_KEYS, Config
from .families import FAMILIES
from .numerics import read_numerics

_BY_SPELLING = {folded(name + ending): name for name in FAMILIES for ending in ("", "_text")}
_CLASS_ENDING = re.compile("(For[A-Z].*|LMHeadModel|Model)$")
_WITH_VISION_TOWER = ("gemma3", "llama4")
_SUPPORTED = f"The families that are read: {', '.join(sorted(FAMILIES))}."

# What is not modelled, by the model_type or the keys that give it away. These also hide in ordinary-looking configs.
_NOT_MODELLED = {
    "Mamba (state-space) layers": re.compile(r"mamba|ssm_|[jzb]amba$|nemotron_h|falcon_h1|hybrid_override_pattern"),
    "linear attention layers": re.compile(r"linear_(attn|conv|key|num|value)|full_attention_interval|qwen3_next"),
    "recurrent layers": re.compile(r"rwkv|xlstm|recurrent_gemma|lru_width"),
    "sparse attention indexers": re.compile(r"index_(topk|n_heads)|deepseek_v32"),
    "encoder-decoder models": re.compile(r"(m|um|long)?t5|m?bart$|whisper|num_decoder_layers|encoder_layers"),
    "encoder-only models": re.compile(r"(distil|al|modern|ro|de)?berta?(_v2)?$"),
}
_NOT_MODELLED_IF_SET = {
    "is_encoder_decoder": "encoder-decoder models",
    "add_cross_attention": "cross-attention layers",
    "use_bidirectional_attention": "bidirectional attention layers",
}
_ANY_NOT_MODELLED = re.compile("|".join(sign.pattern for sign in _NOT_MODELLED.values()))

# The first row whose keys are all present names the family.
_TELLING_KEYS = (
    (("kv_lora_rank",), "deepseek_v3"),
    (("intermediate_size_mlp",), "llama4"),
    (("swiglu_limit",), "gpt_oss"),
    (("shared_expert_intermediate_size",), "qwen2_moe"),
    (("n_shared_experts",), "glm4_moe"),
    (("first_k_dense_replace",), "glm4_moe"),
    (("moe_intermediate_size",), "qwen3_moe"),
    (("num_experts", "clip_qkv"), "olmoe"),
    (("num_experts",), "mixtral"),
    (("query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping"), "gemma2"),
    (("query_pre_attn_scalar",), "gemma3"),
    (("max_window_layers", "attention_bias"), "qwen3"),
    (("max_window_layers",), "qwen2"),
    (("use_parallel_residual",), "gpt_neox"),
    (("n_embd",), "gpt2"),
    (("expansion_ratio",), "mpt"),
    (("resid_pdrop",), "phi3"),
    (("sliding_window",), "mistral"),
    ((), "llama"),
)


def read_config(keys: dict[str, Any], name: str | None, reading: Reading, infer_family: bool = False) -> Architecture:
    _refuse_what_is_not_modelled(keys)
    family = _stated_family(keys)
    if isinstance(keys.get("text_config"), Mapping) and family in (*_WITH_VISION_TOWER, None):
        return _language_model(keys, family, name, reading, infer_family)
    if family:
        defaults = FAMILIES[family].defaults
    elif infer_family:
        family = _inferred_family(Config(keys, {}, reading))
        reading.note(f"model: there is no model_type, so the keys were read as {family}'s")
        # One model's sizes say nothing about a model that only looks like it.
        defaults = {key: value for key, value in FAMILIES[family].defaults.items() if key not in SIZE_KEYS}
    else:
        raise InputError("missing", field="model_type", fix=f"Add it. {_SUPPORTED}")
    config = Config(keys, defaults, reading)
    traits = FAMILIES[family].read(config)
    if config.defaulted:
        taken = ", ".join(f"{key} {value}" for key, value in config.defaulted.items())
        config.note(f"took transformers' defaults for {family}: {taken}")
    if not traits.get("experts") and "num_experts" not in defaults and (config.optional_count("num_experts") or 0) > 1:
        fix = "Remove it, or name a family with experts, such as mixtral."
        raise InputError(f"{family} models have no experts", field=config.spelling("num_experts"), fix=fix)
    model = validate(Architecture, traits | {"name": _name(keys, name, family), "family": family}, reading)
    return model.model_copy(update={"numerics": read_numerics(keys, defaults, model, reading)})


def _language_model(
    keys: dict[str, Any], family: str | None, name: str | None, reading: Reading, infer_family: bool
) -> Architecture:
    inherited = {key: keys[key] for key in ("name", "_name_or_path", "tie_word_embeddings") if key in keys}
    with located(within="text_config"):
        text = {"model_type": family} | inherited | with_key_names(keys["text_config"])
        text.pop("text_config", None)
        reading.note("model: only the language model is planned, without its vision tower")
        return read_config(text, name, reading, infer_family)


def _refuse_what_is_not_modelled(keys: dict[str, Any]) -> None:
    model_type = keys.get("model_type")
    named = f"{shown(model_type)} is not supported: " if isinstance(model_type, str) else ""
    words = [key for key, value in keys.items() if value is not None]
    if isinstance(model_type, str):
        words.insert(0, model_type.lower().replace("-", "_"))
    found = [
        what
        for word in filter(_ANY_NOT_MODELLED.match, words)
        for what, sign in _NOT_MODELLED.items()
        if sign.match(word)
    ]
    config = Config(keys, {}, Reading())
    found += [what for key, what in _NOT_MODELLED_IF_SET.items() if key in keys and config.flag(key)]
    kinds = config.items("layer_types") or ()
    if any(kind == "linear_attention" for kind in kinds):
        found.append("linear attention layers")
    if found:
        raise InputError(f"{named}{found[0]} are not modelled", fix=_SUPPORTED)


def _stated_family(keys: dict[str, Any]) -> str | None:
    stated, field = keys.get("model_type"), "model_type"
    classes = keys.get("architectures")
    if is_blank(stated) and isinstance(classes, list) and classes and isinstance(classes[0], str):
        stated, field = _CLASS_ENDING.sub("", classes[0][:100]), "architectures"
    if is_blank(stated):
        return None
    if isinstance(stated, str) and (family := _BY_SPELLING.get(folded(stated))):
        return family
    fix = _SUPPORTED
    if isinstance(keys.get("text_config"), Mapping):
        fix = f"To plan its language model alone, give its text_config as the model. {fix}"
    elif isinstance(stated, str) and (match := nearest(stated, FAMILIES, cutoff=0.8)):
        fix = f"The nearest is {match}. {fix}"
    raise InputError(f"the family {shown(stated)} is not modelled", field=field, fix=fix)


def _inferred_family(config: Config) -> str:
    def present(key: str) -> bool:
        return config.spelling(key) is not None if key == "clip_qkv" else config.get(key) is not None

    has_experts = (config.optional_count("num_experts") or 0) > 1 or present("kv_lora_rank")
    return next(
        family
        for keys, family in _TELLING_KEYS
        if all(map(present, keys)) and (has_experts or "num_experts" not in FAMILIES[family].defaults)
    )


def _name(keys: dict[str, Any], from_path: str | None, family: str) -> str:
    names = (keys.get("name"), from_path, keys.get("_name_or_path"), family)
    return as_name(next(name for name in names if isinstance(name, str) and name.strip()))
