"""Finds a config's family and reads it. Of a multimodal config, that is the language model."""

import re
from collections.abc import Mapping
from typing import Any

from ...architecture.model import Architecture
from ...base.errors import InputError
from ...base.fields import Reading, as_name, validate
from ...base.messages import located
from ...base.scalars import folded, is_blank, with_key_names
from .config import SIZE_KEYS, Config
from .families import FAMILIES, RELATIVES
from .numerics import read_numerics
from .refusals import FAMILIES_READ, check_unread_layers, refuse_other_families_kinds, refuse_what_is_never_modelled
from .towers import WRAPPERS, left_out
from .unknown import read_unknown_family

_BY_SPELLING = {folded(name + ending): name for name in (*FAMILIES, *RELATIVES, *WRAPPERS) for ending in ("", "_text")}
_CLASS_ENDING = re.compile("(For[A-Z].*|LMHeadModel|Model)$")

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


def read_config(
    keys: dict[str, Any], name: str | None, reading: Reading, infer_family: bool = False, may_build: bool = False
) -> Architecture:
    """With `may_build`, a family that is not known is built by transformers, in a process of its own."""
    refuse_what_is_never_modelled(keys)
    stated, field = _stated_type(keys)
    known = _BY_SPELLING.get(folded(stated)) if isinstance(stated, str) else None
    if isinstance(keys.get("text_config"), Mapping) and (known in WRAPPERS or known is None):
        return _language_model(keys, known, name, reading, infer_family, may_build)
    if known in WRAPPERS and (keys.get("vision_config") or known not in (*FAMILIES, *RELATIVES)):
        raise InputError("missing", field="text_config", fix="Add it: it describes the language model.")
    if known:
        return _read_family(keys, known, name, reading, stated=True)
    if stated is not None:
        return read_unknown_family(keys, stated, field, _name(keys, name, str(stated)), reading, may_build)
    if not infer_family:
        raise InputError("missing", field="model_type", fix=f"Add it. {FAMILIES_READ}")
    inferred = _inferred_family(Config(keys, {}, reading))
    reading.note(f"model: there is no model_type, so the keys were read as {inferred}'s")
    return _read_family(keys, inferred, name, reading, stated=False)


def _read_family(
    keys: dict[str, Any], model_type: str, name: str | None, reading: Reading, stated: bool
) -> Architecture:
    name = _name(keys, name, model_type)
    if relative := RELATIVES.get(model_type):
        model_type, keys = relative.family, keys | relative.fixed
    family = FAMILIES[model_type]
    if relative:
        shapes = {key: value for key, value in relative.defaults.items() if key not in family.numerics_defaults}
        family = family._replace(
            defaults=family.defaults | shapes, numerics_defaults=family.numerics_defaults | relative.defaults
        )
    if not stated:  # one model's sizes say nothing about a model that only looks like it
        family = family._replace(
            defaults={key: value for key, value in family.defaults.items() if key not in SIZE_KEYS}
        )
    refuse_other_families_kinds(keys, model_type)
    config = Config(keys, family.defaults, reading)
    traits = family.read(config)
    if config.defaulted:
        taken = ", ".join(f"{key} {value}" for key, value in config.defaulted.items())
        config.note(f"took transformers' defaults for {model_type}: {taken}")
    may_have_experts = traits.get("experts") or "num_experts" in family.defaults or config.was_read("enable_moe_block")
    if not may_have_experts and (config.optional_count("num_experts") or 0) > 1:
        fix = "Remove it, or name a family with experts, such as mixtral."
        raise InputError(f"{model_type} models have no experts", field=config.spelling("num_experts"), fix=fix)
    model = validate(Architecture, traits | {"name": name, "family": model_type}, reading)
    check_unread_layers(config, model)
    return model.model_copy(update={"numerics": read_numerics(keys, family, model, reading)})


def _language_model(
    keys: dict[str, Any], wrapper: str | None, name: str | None, reading: Reading, infer_family: bool, may_build: bool
) -> Architecture:
    """The whole model's `tie_word_embeddings` goes before the language model's, as in transformers."""
    names = {key: keys[key] for key in ("name", "_name_or_path") if key in keys}
    tied = {key: keys[key] for key in ("tie_word_embeddings",) if keys.get(key) is not None}
    inner = Reading()
    with located(within="text_config"):
        text = {"model_type": WRAPPERS[wrapper].text_type if wrapper else None} | with_key_names(keys["text_config"])
        text.pop("text_config", None)
        model = read_config(text | names | tied, name, inner, infer_family, may_build)
    towers = left_out(keys, WRAPPERS.get(wrapper or ""), model.hidden_size)
    reading.note(f"model: only the language model is planned, without {towers}")
    for note in inner.notes:
        reading.note(note)
    return model


def _stated_type(keys: dict[str, Any]) -> tuple[object, str]:
    """And the key that states it."""
    stated, classes = keys.get("model_type"), keys.get("architectures")
    if is_blank(stated) and isinstance(classes, list) and classes and isinstance(classes[0], str):
        return _CLASS_ENDING.sub("", classes[0][:100]) or None, "architectures"
    return None if is_blank(stated) else stated, "model_type"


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
