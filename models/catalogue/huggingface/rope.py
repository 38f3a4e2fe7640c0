"""Rotary positions, from `rope_theta` and `rope_scaling` or from transformers 5's `rope_parameters`."""

from collections.abc import Mapping
from typing import Any

from ...architecture.model import Architecture
from ...architecture.numerics import Rope, RopeScaling
from ...base.errors import InputError
from ...base.messages import located
from ...base.scalars import folded
from .config import Config
from .parts import Traits

_ORIGINAL = "original_max_position_embeddings"
SCALING_KEYS: dict[str, dict[str, str]] = {  # for each kind, its fields besides `factor`, and their keys
    "linear": {},
    "dynamic": {},
    "proportional": {},
    "llama3": {"original_max_positions": _ORIGINAL, **{key: key for key in ("low_freq_factor", "high_freq_factor")}},
    "yarn": {
        "original_max_positions": _ORIGINAL,
        **{key: key for key in ("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim", "attention_factor")},
    },
    "longrope": {
        "original_max_positions": _ORIGINAL,
        "attention_factor": "attention_factor",
        "short_factors": "short_factor",
        "long_factors": "long_factor",
    },
}
_BY_IMAGE_AXIS = ("mrope_section", "mrope_interleaved")  # text has one position on every axis, so this is plain RoPE
_UNKNOWN = RopeScaling(kind="unknown")


def rope(
    config: Config,
    model: Architecture,
    *,
    base_key: str = "rope_theta",
    fraction_key: str | None = None,
    interleaved: bool = False,
    renamed_kinds: Mapping[str, str] | None = None,
    read_elsewhere: tuple[str, ...] = (),
) -> Rope:
    """`fraction_key` is for the families whose code can rotate a part of a head."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if key == "rope_scaling":
        config.expect("rope_parameters", config.get(key))  # transformers drops it whole
    section = config.section(key)
    for name in (*read_elsewhere, *_BY_IMAGE_AXIS):
        section.get(name)
    found = section_rope(config, model, key, section, base_key, fraction_key, renamed_kinds or {})
    config.expect("rope_theta", found.base)
    config.expect("partial_rotary_factor", found.fraction)
    return found.model_copy(update={"interleaved": interleaved})


def rope_by_layer_type(config: Config, model: Architecture, fraction_key: str | None = None) -> Traits:
    """Gemma 3's: `rope_theta` and `rope_scaling` are those of the layers without a window."""
    with located(within="rope_parameters"):
        by_type = config.section("rope_parameters")
        full, sliding = by_type.section("full_attention"), by_type.section("sliding_attention")
    by_type.leave_unread()
    full_key = "rope_parameters.full_attention"
    if config.get("rope_scaling"):
        full_key, full = "rope_scaling", config.section("rope_scaling", over=full)
    whole = section_rope(config, model, full_key, full, "rope_theta", fraction_key, {})
    local = section_rope(
        config, model, "rope_parameters.sliding_attention", sliding, "rope_local_base_freq", fraction_key, {}
    )
    return {"rope": whole, "local_rope": None if local == whole else local}


def section_rope(
    config: Config,
    model: Architecture,
    key: str,
    section: Config,
    base_key: str,
    fraction_key: str | None,
    renamed_kinds: Mapping[str, str],
) -> Rope:
    """A value in the section goes before the same one outside it."""
    kind_key = "type" if section.get("rope_type") is None else "rope_type"
    stated = section.get(kind_key) or "default"
    kind = folded(stated) if isinstance(stated, str) else "unknown"
    kind = renamed_kinds.get(kind, kind)
    section.get("type")  # a saved config keeps the older spelling beside the newer
    fraction_key = fraction_key or ("partial_rotary_factor" if kind == "proportional" else None)
    base, fraction = config.real(base_key), config.real(fraction_key, most=1) if fraction_key else None
    lengths = config.optional_count("max_position_embeddings"), config.optional_count(_ORIGINAL)
    with located(within=key):
        base = section.real("rope_theta") or base
        if fraction_key:
            fraction = section.real("partial_rotary_factor", most=1) or fraction
        else:
            section.expect("partial_rotary_factor", 1)
        attention, scaling = model.attention, None
        frequencies = (
            int((attention.latent.rope_dim if attention.latent else attention.head_dim) * (fraction or 1)) // 2
        )
        if kind in SCALING_KEYS:
            scaling = _scaling(section, kind, frequencies, *lengths)
        elif kind != "default":
            section.leave(kind_key)
            scaling = _UNKNOWN
        elif section.get("full_attention") or section.get("sliding_attention"):
            section.leave("full_attention", "sliding_attention")
            scaling = _UNKNOWN
    section.leave_unread()
    return Rope.model_validate({"base": base, "fraction": fraction or 1.0, "scaling": scaling})


def _scaling(section: Config, kind: str, frequencies: int, longest: int | None, original: int | None) -> RopeScaling:
    fields = {name: _parameter(section, key) for name, key in SCALING_KEYS[kind].items()}
    if kind == "dynamic":
        fields["original_max_positions"] = longest
    elif "original_max_positions" in fields:
        fields["original_max_positions"] = original or fields["original_max_positions"] or longest
    factor, trained_length = section.real("factor"), fields.get("original_max_positions")
    if factor is None and kind in ("yarn", "longrope") and longest and trained_length:
        factor = longest / trained_length
    needed = {"factor": factor or kind == "proportional"}
    needed |= {key: fields[name] for name, key in SCALING_KEYS[kind].items() if name in RopeScaling.needs(kind)}
    if missing := [key for key, value in needed.items() if not value]:
        raise InputError("missing", field=missing[0], fix=f"Add it: {kind} scaling needs it.")
    if kind == "dynamic" and not longest:
        raise InputError("dynamic scaling needs max_position_embeddings", fix="Add that key to the config.")
    if kind == "longrope" and {len(fields["short_factors"]), len(fields["long_factors"])} != {frequencies}:
        section.leave("short_factor", "long_factor")  # made for another head size, as in a config that was edited
        return _UNKNOWN
    given = {name: value for name, value in fields.items() if value is not None}
    return RopeScaling.model_validate({"kind": kind, "factor": factor or 1.0, **given})


def _parameter(section: Config, key: str) -> Any:
    if key == _ORIGINAL:
        return section.optional_count(key, least=1)
    if key == "truncate":
        return None if section.get(key) is None else section.flag(key)
    if key in ("short_factor", "long_factor"):
        return section.reals(key)
    return section.real(key, zero=True) or None  # transformers takes a zero as absent
