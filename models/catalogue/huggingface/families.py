"""The families that are read, each with the defaults of its config class in transformers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from . import dense, sparse
from .config import Config
from .parts import Traits


class Family(NamedTuple):
    read: Callable[[Config], Traits]
    defaults: dict[str, Any]  # for absent keys; one that is not here is null, false or zero


def _family(
    read: Callable[[Config], Traits],
    hidden: int,
    layers: int,
    heads: int,
    kv_heads: int | None,
    mlp: int | None,
    vocab: int,
    **others: Any,
) -> Family:
    sizes = {
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "vocab_size": vocab,
    }
    return Family(read, {"hidden_act": "silu"} | sizes | others)


def _moe(count: int, top_k: int | None, width: int | None = None, **others: Any) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": top_k, "moe_intermediate_size": width, **others}


_QWEN = {"sliding_window": 4096, "max_window_layers": 28}
_QWEN2_MOE = _moe(60, 4, 1408, shared_expert_intermediate_size=5632, decoder_sparse_step=1, qkv_bias=True, **_QWEN)
_QWEN3_MOE = _moe(128, 8, 768, decoder_sparse_step=1, sliding_window=4096)
_GEMMA = {
    "head_dim": 256,
    "sliding_window": 4096,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}
_GEMMA2 = _GEMMA | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
_GPT2 = {
    "n_positions": 1024,
    "activation_function": "gelu_new",
    "attn_pdrop": 0.1,
    "resid_pdrop": 0.1,
    "tie_word_embeddings": True,
}
_GPT_NEOX = {"hidden_act": "gelu", "attention_bias": True, "use_parallel_residual": True}
_MPT = {"expansion_ratio": 4, "no_bias": True, "tie_word_embeddings": True}
_MLA = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_DEEPSEEK_V2 = _moe(64, None, 1407, n_shared_experts=2, **_MLA)
_DEEPSEEK_V3 = _moe(256, 8, 2048, n_shared_experts=1, first_k_dense_replace=3, **_MLA)
_NODE_LIMITED = {"n_group": 8, "topk_group": 4}
_GLM4_MOE = _moe(128, 8, 1408, n_shared_experts=1, first_k_dense_replace=1)
_GPT_OSS = _moe(128, 4, head_dim=64, sliding_window=128, attention_bias=True)
_LLAMA4 = _moe(16, 1) | {
    "head_dim": 128,
    "intermediate_size_mlp": 16384,
    "interleave_moe_layer_step": 1,
    "no_rope_layer_interval": 4,
    "attention_chunk_size": 8192,
    "use_qk_norm": True,
}

FAMILIES = {  # hidden size, layers, heads, key-value heads, MLP width, vocabulary
    "llama": _family(dense.llama, 4096, 32, 32, None, 11008, 32000),
    "mistral": _family(dense.mistral, 4096, 32, 32, 8, 14336, 32000, sliding_window=4096),
    "qwen2": _family(dense.qwen2, 4096, 32, 32, 32, 22016, 151936, **_QWEN),
    "qwen3": _family(dense.qwen3, 4096, 32, 32, 32, 22016, 151936, head_dim=128, **_QWEN),
    "gemma2": _family(dense.gemma2, 2304, 26, 8, 4, 9216, 256000, **_GEMMA2),
    "gemma3": _family(dense.gemma3, 2304, 26, 8, 4, 9216, 262208, sliding_window_pattern=6, **_GEMMA),
    "phi3": _family(dense.phi3, 3072, 32, 32, None, 8192, 32064),
    "olmo2": _family(dense.olmo2, 4096, 32, 32, None, 11008, 50304),
    "nemotron": _family(dense.nemotron, 6144, 32, 48, None, 24576, 256000, hidden_act="relu2"),
    "gpt2": _family(dense.gpt2, 768, 12, 12, None, None, 50257, **_GPT2),
    "gpt_neox": _family(dense.gpt_neox, 6144, 44, 64, None, 24576, 50432, **_GPT_NEOX),
    "mpt": _family(dense.mpt, 2048, 24, 16, None, None, 50368, **_MPT),
    "mixtral": _family(sparse.mixtral, 4096, 32, 32, 8, 14336, 32000, **_moe(8, 2)),
    "olmoe": _family(sparse.olmoe, 2048, 16, 16, None, 2048, 50304, **_moe(64, 8)),
    "qwen2_moe": _family(sparse.qwen2_moe, 2048, 24, 16, 16, 5632, 151936, **_QWEN2_MOE),
    "qwen3_moe": _family(sparse.qwen3_moe, 2048, 24, 32, 4, 6144, 151936, **_QWEN3_MOE),
    "deepseek_v2": _family(sparse.deepseek_v2, 4096, 32, 32, None, 11008, 102400, **_DEEPSEEK_V2),
    "deepseek_v3": _family(sparse.deepseek_v3, 7168, 61, 128, 128, 18432, 129280, **_DEEPSEEK_V3, **_NODE_LIMITED),
    "kimi_k2": _family(sparse.deepseek_v3, 7168, 61, 128, 128, 18432, 129280, **_DEEPSEEK_V3),  # routes without groups
    "glm4_moe": _family(sparse.glm4_moe, 4096, 46, 96, 8, 10944, 151552, **_GLM4_MOE),
    "gpt_oss": _family(sparse.gpt_oss, 2880, 36, 64, 8, 2880, 201088, **_GPT_OSS),
    "llama4": _family(sparse.llama4, 5120, 48, 40, 8, 8192, 202048, **_LLAMA4),
}  # fmt: skip
