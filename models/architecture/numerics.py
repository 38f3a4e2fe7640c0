"""What a model computes, beyond its shapes. No estimate reads any of it; an export needs all of it.

Each default is the plain case, not a family's: `catalogue.numerics_of` gives a model's own values.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ..base import limits
from ..base.errors import InputError
from ..base.fields import Name
from ..base.values import Frozen

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
ScoreScale = Annotated[float, Field(ge=1e-6)]
Rate = Annotated[float, Field(ge=0, le=1)]
Positions = Annotated[int, Field(ge=1, le=limits.MAX_POSITIONS)]
PerFrequency = Annotated[tuple[Positive, ...], Field(max_length=limits.MAX_HEAD_DIM)]
ScalingKind = Literal["linear", "dynamic", "yarn", "longrope", "llama3", "proportional", "unknown"]

_NEEDED_BY_KIND = {
    "dynamic": ("original_max_positions",),
    "yarn": ("original_max_positions",),
    "longrope": ("original_max_positions", "short_factors", "long_factors"),
    "llama3": ("original_max_positions", "low_freq_factor", "high_freq_factor"),
}


class RopeScaling(Frozen):
    """Kinds and parameters mean what they do in transformers. No export can build `unknown`: see `not_carried`."""

    kind: ScalingKind
    factor: Positive = 1.0
    original_max_positions: Positions | None = None  # dynamic, yarn, longrope and llama3
    low_freq_factor: Positive | None = None  # llama3
    high_freq_factor: Positive | None = None  # llama3
    beta_fast: Positive = 32.0  # yarn
    beta_slow: Positive = 1.0  # yarn
    truncate: bool = True  # yarn: the ramp starts and ends on whole dimensions
    mscale: NonNegative | None = None  # yarn
    mscale_all_dim: NonNegative | None = None  # yarn; latent attention scales its scores by this one too
    attention_factor: Positive | None = None  # yarn and longrope: on cos and sin. None: derived from the others
    short_factors: PerFrequency = ()  # longrope, up to `original_max_positions`
    long_factors: PerFrequency = ()  # longrope, past them

    @staticmethod
    def needs(kind: str) -> tuple[str, ...]:
        return _NEEDED_BY_KIND.get(kind, ())

    @model_validator(mode="after")
    def _complete(self) -> Self:
        for name in self.needs(self.kind):
            if not getattr(self, name):
                raise InputError("missing", field=name, fix=f"Add it: {self.kind} scaling needs it.")
        return self


class Rope(Frozen):
    base: Positive = 10_000.0
    fraction: Annotated[float, Field(gt=0, le=1)] = 1.0  # of a head, or of `LatentAttention.rope_dim`
    interleaved: bool = False  # neighbouring dimensions rotate together, and not the two halves
    scaling: RopeScaling | None = None


class TemperatureTuning(Frozen):
    """A layer without RoPE scales its queries by 1 + scale * log(1 + floor((position + 1) / floor_positions))."""

    scale: NonNegative
    floor_positions: Positions


class Router(Frozen):
    """Mixtral's softmax, top-k and normalisation give the same weights as gpt-oss's top-k and then softmax."""

    score: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    score_before_top_k: bool = True  # otherwise the top logits are chosen, and only those are scored
    normalize_top_k: bool = False  # the chosen scores are divided by their sum
    scale: Positive = 1.0  # on the chosen scores, last
    balancing_bias: bool = False  # an untrained bias for each expert, which only the choice sees
    weights_inputs: bool = False  # a score multiplies the expert's input, and not its output
    fp32_logits: bool = False
    jitter: NonNegative = 0.0  # in training, the input is multiplied by noise within 1 ± this
    aux_loss_coefficient: NonNegative = 0.0
    aux_loss_per_sequence: bool = False
    outputs_logits: bool = False  # transformers adds the auxiliary loss only then


class Numerics(Frozen):
    norm_epsilon: NonNegative = 1e-5
    zero_centered_norm: bool = False  # a norm multiplies by 1 + weight
    init_std: NonNegative = 0.02
    embedding_scale: Positive = 1.0
    residual_scale: Positive = 1.0  # on what a mixer or a feed-forward adds to the residual stream
    logit_divisor: Positive = 1.0
    padding_token: Annotated[int, Field(ge=0, le=limits.MAX_WIDTH)] | None = None  # its embedding gets no gradient

    rope: Rope | None = None  # None with learned positions or ALiBi
    local_rope: Rope | None = None  # of the layers with a window, where it differs from `rope`
    compressed_rope: Rope | None = None  # of the layers that also attend to compressed keys
    layers_without_rope: Annotated[tuple[int, ...], Field(max_length=limits.MAX_LAYERS)] = ()  # counted from 0
    alibi_max_bias: Positive | None = None  # None without ALiBi. The gentlest slope is 2 ** -this

    attention_scale: ScoreScale | None = None  # on the scores, before YaRN's share. None: head_dim ** -0.5
    attention_scale_by_layer: bool = False  # the scores are also divided by the layer's number, counted from 1
    fp32_attention_scores: bool = False
    temperature_tuning: TemperatureTuning | None = None
    query_scaling: TemperatureTuning | None = None  # the same formula, in every layer
    value_scale: Positive = 1.0
    clip_qkv: Positive | None = None
    attention_softcap: Positive | None = None
    logit_softcap: Positive | None = None

    attention_dropout: Rate = 0.0
    residual_dropout: Rate = 0.0
    embedding_dropout: Rate = 0.0

    swiglu_limit: Positive | None = None  # `clamped_silu` clamps the gate from above and the other half both ways
    swiglu_alpha: Positive | None = None  # and gives gate * sigmoid(alpha * gate) * (other + 1)
    router: Router | None = None  # None without experts

    time_step_least: NonNegative = 0.0  # Mamba-2 clamps its time steps to these
    time_step_most: Positive | None = None

    # Numbers and switches that one family alone has, under its config's keys.
    family_keys: Annotated[tuple[tuple[Name, bool | int | float], ...], Field(max_length=limits.MAX_KEYS)] = ()
    # Of a model that was read from transformers' modules: its config as JSON. The fields above say nothing of it.
    own_config: Annotated[str, Field(max_length=limits.MAX_JOB_BYTES)] | None = None

    # What the config states and no field here holds, as "key value". Users' text, for notes and errors only.
    not_carried: Annotated[tuple[Name, ...], Field(max_length=limits.MAX_LIST_LENGTH)] = ()
    assumed: Name | None = None  # what a built-in model has without a source
