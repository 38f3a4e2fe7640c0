"""A decoder-only transformer, described by what it computes. Nothing downstream reads its name or family."""

from typing import Literal

from .values import Frozen


class LatentAttention(Frozen):
    """Multi-head latent attention (MLA). `Attention.head_dim` is then the query width, rotary part included."""

    query_rank: int | None
    kv_rank: int
    rope_dim: int
    value_dim: int


class Attention(Frozen):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["none", "head", "full", "unweighted"] = "none"  # over one head, all heads, or without weights
    sinks: bool = False
    rotary: bool = True
    fused_qkv: bool = False  # one projection in the Hugging Face model code
    softcap: bool = False
    dropout: bool = False
    latent: LatentAttention | None = None

    @property
    def value_dim(self) -> int:
        return self.latent.value_dim if self.latent else self.head_dim


class Experts(Frozen):
    count: int
    top_k: int
    mlp_size: int
    shared_mlp_size: int = 0  # all shared experts together
    shared_gate: bool = False
    bias: bool = False
    router_bias: bool = False  # a trained one; a load-balancing buffer is no parameter
    groups: int = 1  # node-limited routing: a token reaches `top_groups` of these
    top_groups: int = 1


class Layer(Frozen):
    moe: bool = False
    window: int | None = None  # keys that a query can see, at most


class Architecture(Frozen):
    name: str
    family: str  # the Hugging Face model_type
    hidden_size: int
    vocab_size: int
    layers: tuple[Layer, ...]
    attention: Attention
    mlp_size: int  # of the dense layers
    gated_mlp: bool = True
    activation: Literal["silu", "gelu", "gelu_tanh", "gelu_new", "relu", "relu2", "clamped_silu"] = "silu"
    mlp_bias: bool = False
    experts: Experts | None = None
    norm: Literal["rms", "rms_fp32_scale", "layer"] = "rms"  # rms_fp32_scale: the weight is applied before downcasting
    norm_bias: bool = False
    norm_placement: Literal["pre", "post", "both"] = "pre"
    parallel_residual: bool = False
    residual_dropout: bool = False
    tied_embeddings: bool = False
    learned_positions: int = 0
    logit_softcap: bool = False
    mtp_layers: int = 0  # multi-token prediction, on top of `layers`
    max_positions: int | None = None

    @property
    def num_layers(self) -> int:
        return len(self.layers)
