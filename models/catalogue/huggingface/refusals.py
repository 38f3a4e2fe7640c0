"""What a config gives away that its family does not have, or that is not modelled at all."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...architecture.model import Architecture
from ...base.errors import InputError
from ...base.fields import Reading
from ...base.messages import shown
from .config import Config
from .families import FAMILIES
from .parts import by_layer

FAMILIES_READ = f"The families that are read: {', '.join(sorted(FAMILIES))}."


class _Kind(NamedTuple):
    name: str
    sign: re.Pattern[str]  # of a model_type or a key. These also hide in ordinary-looking configs
    default_keys: tuple[str, ...] = ()  # a family with a default for one of these has the kind

    @property
    def families(self) -> list[str]:
        return [name for name, family in FAMILIES.items() if family.defaults.keys() & self.default_keys]


_KINDS = (
    _Kind("Mamba-1 layers", re.compile(r"(falcon_)?mamba$|[jz]amba$")),
    _Kind("recurrent layers", re.compile(r"rwkv|xlstm|recurrent_gemma|lru_width")),
    _Kind("encoder-decoder models", re.compile(r"(m|um|long)?t5|m?bart$|whisper|num_decoder_layers|encoder_layers")),
    _Kind("encoder-only models", re.compile(r"(distil|al|modern|ro|de|xlm_ro)?berta?(_v2)?$")),
    _Kind(
        "Mamba (state-space) layers",
        re.compile(r"mamba(?!_ssm_dtype)|ssm_|bamba$|falcon_h1|hybrid_override_pattern"),
        ("ssm_state_size",),
    ),
    _Kind(
        "linear attention layers",
        re.compile(r"linear_(att|conv|key|num|value)|full_attention_interval"),
        ("linear_conv_kernel_dim",),
    ),
    _Kind("sparse attention indexers", re.compile(r"index(er)?_(topk|n_heads|budget)"), ("index_topk", "hc_count")),
    _Kind("latent attention layers", re.compile(r"kv_lora_rank"), ("q_lora_rank",)),
    _Kind("hyper-connections", re.compile(r"hc_(mult|count)"), ("hc_mult", "hc_count")),
)
_ANY_SIGN = re.compile("|".join(kind.sign.pattern for kind in _KINDS))
_NOT_MODELLED_IF_SET = {
    "is_encoder_decoder": "encoder-decoder models",
    "add_cross_attention": "cross-attention layers",
    "use_bidirectional_attention": "bidirectional attention layers",
}


def _kinds_in(keys: Mapping[str, Any]) -> Iterator[tuple[str, _Kind]]:
    model_type = keys.get("model_type")
    words = [model_type.lower().replace("-", "_")] if isinstance(model_type, str) else []
    words += [key for key, value in keys.items() if value is not None]
    for word in filter(_ANY_SIGN.match, words):
        yield from ((word, kind) for kind in _KINDS if kind.sign.match(word))


def refuse_what_is_never_modelled(keys: Mapping[str, Any]) -> None:
    found = [kind.name for _, kind in _kinds_in(keys) if not kind.default_keys]
    config = Config(keys, {}, Reading())
    # Gemma 4 says "vision" where only an image's tokens see each other.
    found += [
        what
        for key, what in _NOT_MODELLED_IF_SET.items()
        if config.get(key) == "all" or (config.get(key) != "vision" and config.flag(key))
    ]
    if found:
        model_type = keys.get("model_type")
        named = f"{shown(model_type)} is not supported: " if isinstance(model_type, str) else ""
        raise InputError(f"{named}{found[0]} are not modelled", fix=FAMILIES_READ)


def refuse_other_families_kinds(keys: Mapping[str, Any], family: str) -> None:
    for word, kind in _kinds_in(keys):
        if family not in kind.families:
            fix = f"Remove it, or give the config's own model_type. These have them: {', '.join(kind.families)}."
            raise InputError(f"{family} models have no {kind.name}", field=word[:100], fix=fix)


def unknown_family(keys: Mapping[str, Any], stated: object, field: str, why: str) -> InputError:
    """Names no nearest family: one whose name is close builds another model."""
    kind = next((kind for _, kind in _kinds_in(keys)), None)
    has = f" (its {kind.name} are read for {', '.join(kind.families)} alone)" if kind else ""
    return InputError(f"the family {shown(stated)} is not modelled{has}: {why}", field=field, fix=FAMILIES_READ)


def check_unread_layers(config: Config, model: Architecture) -> None:
    """For the keys that describe layers, where the family's code does not read them."""
    if not config.was_read("layer_types"):
        windowed = by_layer(
            config, "layer_types", {"full_attention": False, "attention": False, "sliding_attention": True}
        )
        if windowed and windowed != [layer.window is not None for layer in model.layers]:
            config.note(f"layer_types were not followed: transformers ignores them for {model.family}")
    if not config.was_read("mlp_layer_types"):
        sparse = by_layer(config, "mlp_layer_types", {"dense": False, "sparse": True, "moe": True, "hash_moe": True})
        if sparse and sparse != [layer.moe for layer in model.layers]:
            config.note(f"mlp_layer_types were not followed: transformers ignores them for {model.family}")
    if not config.was_read("per_layer_config") and config.get("per_layer_config"):
        raise InputError(f"sizes that differ by layer are not modelled for {model.family}", field="per_layer_config")
