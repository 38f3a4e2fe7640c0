"""The numerics that several families share, each as its reader and its writer."""

from typing import Any

from ...architecture.model import Architecture
from ...architecture.numerics import Numerics, Rope
from . import numerics as reads
from . import numerics_writer as writes
from .config import Config
from .family import Keys, Numeric
from .parts import Traits
from .rope import rope

AUX_LOSS = {"router_aux_loss_coef": 0.001}


def usual(epsilon: float, positions: int, **others: Any) -> Keys:
    return {"rms_norm_eps": epsilon, "max_position_embeddings": positions, **others}


def fixed(**traits: Any) -> Numeric:
    """What the family's code does whatever the config says."""
    return Numeric(lambda config, model: traits, lambda numerics: {})


def scales(**fields: str) -> Numeric:
    """Positive numbers, as key=field."""
    return Numeric(
        lambda config, model: {name: config.real(key) for key, name in fields.items()}, writes.named(**fields)
    )


def carried(*keys: str) -> Numeric:
    """Numbers and switches that only one family has. Each is of the type of its default."""

    def read(config: Config, model: Architecture) -> Traits:
        return {"family_keys": [(key, config.like_default(key)) for key in keys]}

    return Numeric(read, lambda numerics: {key: value for key, value in numerics.family_keys if key in keys})


def only(key: str, *built: object) -> Numeric:
    """A key of the makers' own code, of which transformers builds these values alone."""

    def read(config: Config, model: Architecture) -> Traits:
        config.expect(key, *built)
        return {}

    return Numeric(read, lambda numerics: {})


def unused(*keys: str) -> Numeric:
    """Keys that the family's configs carry over from another's, and that neither its code nor its makers' reads."""

    def read(config: Config, model: Architecture) -> Traits:
        for key in keys:
            config.get(key)
        return {}

    return Numeric(read, lambda numerics: {})


def query_scaled_rope(interleave_key: str | None = None) -> Numeric:
    """Mistral's: `rope_parameters` also say how queries grow with their position."""

    def read(config: Config, model: Architecture) -> Traits:
        interleaved = interleave_key is not None and config.flag(interleave_key)
        section = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
        scale, period = section.real(_BETA, zero=True), section.optional_count(_ORIGINAL, least=1)
        # With latent attention, the factor only tells the rotary part from the whole head.
        own = (_BETA, _ORIGINAL, "max_position_embeddings", *["partial_rotary_factor"] * bool(interleave_key))
        return {
            "rope": rope(config, model, interleaved=interleaved, read_elsewhere=own),
            "query_scaling": {"scale": scale, "floor_positions": period} if scale and period else None,
        }

    def write(numerics: Numerics) -> Keys:
        rotary, scaling = numerics.rope or Rope(), numerics.query_scaling
        growth = {_BETA: scaling.scale, _ORIGINAL: scaling.floor_positions} if scaling else {_BETA: 0.0, _ORIGINAL: 1}
        keys = {"rope_parameters": growth | writes.scaling_keys(rotary) | {"rope_theta": rotary.base}}
        return keys | ({interleave_key: rotary.interleaved} if interleave_key else {})

    return Numeric(read, write)


_BETA, _ORIGINAL = "llama_4_scaling_beta", "original_max_position_embeddings"
_WRITE_AUX_LOSS = {"router_aux_loss_coef": "aux_loss_coefficient"}
WRITE_JITTERED_ROUTER = writes.router_keys(router_jitter_noise="jitter", **_WRITE_AUX_LOSS)
WRITE_DEEPSEEK_ROUTER = writes.router_keys(
    scoring_func="score",
    norm_topk_prob="normalize_top_k",
    routed_scaling_factor="scale",
    aux_loss_alpha="aux_loss_coefficient",
    seq_aux="aux_loss_per_sequence",
)

DECODER = Numeric(reads.decoder, writes.named(rms_norm_eps="norm_epsilon", attention_dropout="attention_dropout"))
WHOLE_ROPE = Numeric(reads.rope_with(), writes.whole_rope)
PARTIAL_ROPE = Numeric(reads.rope_with(fraction_key="partial_rotary_factor"), writes.partial_rope)
INTERLEAVED_ROPE = Numeric(reads.rope_with(interleaved=True), writes.whole_rope)
DEEPSEEK_ROPE = Numeric(reads.deepseek_v3_rope, writes.joined(writes.whole_rope, writes.deepseek_v3))
QWEN_ROUTER = Numeric(reads.qwen_router, writes.router_keys(norm_topk_prob="normalize_top_k", **_WRITE_AUX_LOSS))
BIASED_ROUTER = Numeric(reads.biased_router, WRITE_DEEPSEEK_ROUTER)
LLAMA = (DECODER, WHOLE_ROPE)
GRANITE_SCALES = scales(
    embedding_multiplier="embedding_scale",
    attention_multiplier="attention_scale",
    residual_multiplier="residual_scale",
    logits_scaling="logit_divisor",
)
GRANITE_DEFAULTS = dict.fromkeys(
    ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling"), 1.0
)


def plain_router(**traits: Any) -> Numeric:
    """One whose config states only the auxiliary loss."""
    return Numeric(lambda config, model: reads.router(config, **traits), writes.router_keys(**_WRITE_AUX_LOSS))
