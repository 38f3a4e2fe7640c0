"""The families whose layers are all softmax attention and an MLP or experts, up to gpt-oss and Llama 4."""

from typing import Any

from . import dense, numerics, numerics_writer, sparse
from . import shapes_writer as writes
from .family import Family, Numeric, moe, sized
from .numerics_parts import (
    AUX_LOSS,
    BIASED_ROUTER,
    DECODER,
    DEEPSEEK_ROPE,
    INTERLEAVED_ROPE,
    LLAMA,
    PARTIAL_ROPE,
    QWEN_ROUTER,
    WRITE_DEEPSEEK_ROUTER,
    WRITE_JITTERED_ROUTER,
    usual,
)
from .numerics_writer import joined, named
from .rope import rope_by_layer_type

_QWEN = {"sliding_window": 4096, "max_window_layers": 28}
_QWEN2_MOE = moe(60, 4, 1408, shared_expert_intermediate_size=5632, decoder_sparse_step=1, qkv_bias=True, **_QWEN)
_QWEN3_MOE = moe(128, 8, 768, decoder_sparse_step=1, sliding_window=4096)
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
_DEEPSEEK_V2 = moe(64, None, 1407, n_shared_experts=2, **_MLA)
_DEEPSEEK_V3 = moe(256, 8, 2048, n_shared_experts=1, first_k_dense_replace=3, **_MLA)
_NODE_LIMITED = {"n_group": 8, "topk_group": 4}
_GLM4_MOE = moe(128, 8, 1408, n_shared_experts=1, first_k_dense_replace=1)
_GPT_OSS = moe(128, 4, head_dim=64, sliding_window=128, attention_bias=True)
_LLAMA4 = moe(16, 1) | {
    "head_dim": 128,
    "intermediate_size_mlp": 16384,
    "interleave_moe_layer_step": 1,
    "no_rope_layer_interval": 4,
    "attention_chunk_size": 8192,
    "use_qk_norm": True,
}

_GEMMA_NUMERICS = {"query_pre_attn_scalar": 256, "pad_token_id": 0}
_DEEPSEEK_V3_NUMERICS = usual(1e-6, 4096, routed_scaling_factor=2.5, norm_topk_prob=True, rope_interleave=True)
_GPT_OSS_ROPE: dict[str, Any] = {
    "rope_theta": 150_000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}
_GEMMA_SCALES = Numeric(numerics.gemma, numerics_writer.gemma)
_DROPOUTS = named(resid_pdrop="residual_dropout", embd_pdrop="embedding_dropout")
_GPT_NEOX_KEYS = named(
    layer_norm_eps="norm_epsilon", attention_dropout="attention_dropout", hidden_dropout="residual_dropout"
)
_QWEN_WINDOWS = (writes.decoder, writes.qwen, writes.window_by_layer)
_LOCAL_EXPERTS = writes.expert_keys("num_local_experts", "intermediate_size")

_DEEPSEEK = Family(
    sparse.deepseek_v3,
    sized(7168, 61, 128, 128, 18432, 129280, **_DEEPSEEK_V3),
    (writes.decoder, writes.deepseek_experts),
    (DECODER, DEEPSEEK_ROPE, BIASED_ROUTER),
    _DEEPSEEK_V3_NUMERICS,
)

FAMILIES = {
    "llama": Family(dense.llama, sized(4096, 32, 32, None, 11008, 32000), (writes.decoder,), LLAMA, usual(1e-6, 2048)),
    "mistral": Family(
        dense.mistral,
        sized(4096, 32, 32, 8, 14336, 32000, sliding_window=4096),
        (writes.decoder, writes.one_window),
        LLAMA,
        usual(1e-6, 131072),
    ),
    "qwen2": Family(
        dense.qwen2, sized(4096, 32, 32, 32, 22016, 151936, **_QWEN), _QWEN_WINDOWS, LLAMA, usual(1e-6, 32768)
    ),
    "qwen3": Family(
        dense.qwen3,
        sized(4096, 32, 32, 32, 22016, 151936, head_dim=128, **_QWEN),
        _QWEN_WINDOWS,
        LLAMA,
        usual(1e-6, 32768),
    ),
    "gemma2": Family(
        dense.gemma2,
        sized(2304, 26, 8, 4, 9216, 256000, **_GEMMA2),
        (writes.decoder, writes.gemma, writes.window_by_layer),
        (*LLAMA, _GEMMA_SCALES),
        usual(1e-6, 8192, **_GEMMA_NUMERICS),
    ),
    "gemma3": Family(
        dense.gemma3,
        sized(2304, 26, 8, 4, 9216, 262208, sliding_window_pattern=6, **_GEMMA),
        (writes.decoder, writes.gemma, writes.window_by_layer),
        (DECODER, Numeric(rope_by_layer_type, numerics_writer.gemma3_rope), _GEMMA_SCALES),
        usual(1e-6, 131072, rope_theta=1e6, rope_local_base_freq=1e4, **_GEMMA_NUMERICS),
        model_type="gemma3_text",
    ),
    "phi3": Family(
        dense.phi3,
        sized(3072, 32, 32, None, 8192, 32064),
        (writes.decoder, writes.one_window),
        (DECODER, Numeric(numerics.phi3, joined(numerics_writer.phi3_rope, _DROPOUTS))),
        usual(1e-5, 4096, original_max_position_embeddings=4096, pad_token_id=32000),
    ),
    "olmo2": Family(
        dense.olmo2,
        sized(4096, 32, 32, None, 11008, 50304),
        (writes.decoder,),
        LLAMA,
        usual(1e-5, 2048, pad_token_id=1),
    ),
    "nemotron": Family(
        dense.nemotron,
        sized(6144, 32, 48, None, 24576, 256000, hidden_act="relu2"),
        (writes.decoder,),
        (
            Numeric(numerics.nemotron, named(norm_eps="norm_epsilon", attention_dropout="attention_dropout")),
            PARTIAL_ROPE,
        ),
        {"max_position_embeddings": 4096, "norm_eps": 1e-5, "initializer_range": 0.0134, "partial_rotary_factor": 0.5},
    ),
    "gpt2": Family(
        dense.gpt2,
        sized(768, 12, 12, None, None, 50257, **_GPT2),
        (writes.gpt2,),
        (Numeric(numerics.gpt2, joined(numerics_writer.gpt2, _DROPOUTS)),),
        {"layer_norm_epsilon": 1e-5, "embd_pdrop": 0.1, "scale_attn_weights": True},
    ),
    "gpt_neox": Family(
        dense.gpt_neox,
        sized(6144, 44, 64, None, 24576, 50432, **_GPT_NEOX),
        (writes.decoder, writes.gpt_neox),
        (Numeric(numerics.gpt_neox, joined(_GPT_NEOX_KEYS, numerics_writer.gpt_neox_rope)),),
        {"max_position_embeddings": 2048, "layer_norm_eps": 1e-5, "rotary_emb_base": 1e4, "rotary_pct": 0.25},
    ),
    "mpt": Family(
        dense.mpt,
        sized(2048, 24, 16, None, None, 50368, **_MPT),
        (writes.mpt,),
        (Numeric(numerics.mpt, numerics_writer.mpt),),
        {"layer_norm_epsilon": 1e-5},
    ),
    "mixtral": Family(
        sparse.mixtral,
        sized(4096, 32, 32, 8, 14336, 32000, **moe(8, 2)),
        (writes.decoder, writes.one_window, _LOCAL_EXPERTS),
        (*LLAMA, Numeric(numerics.mixtral, WRITE_JITTERED_ROUTER)),
        usual(1e-5, 131072, rope_theta=1e6, **AUX_LOSS),
    ),
    "olmoe": Family(
        sparse.olmoe,
        sized(2048, 16, 16, None, 2048, 50304, **moe(64, 8)),
        (writes.decoder, writes.expert_keys("num_experts", "intermediate_size")),
        (*LLAMA, Numeric(numerics.olmoe, joined(QWEN_ROUTER.write, named(clip_qkv="clip_qkv")))),
        usual(1e-5, 4096, pad_token_id=1, router_aux_loss_coef=0.01),
    ),
    "qwen2_moe": Family(
        sparse.qwen2_moe,
        sized(2048, 24, 16, 16, 5632, 151936, **_QWEN2_MOE),
        (*_QWEN_WINDOWS, writes.qwen_experts),
        (*LLAMA, QWEN_ROUTER),
        usual(1e-6, 32768, **AUX_LOSS),
    ),
    "qwen3_moe": Family(
        sparse.qwen3_moe,
        sized(2048, 24, 32, 4, 6144, 151936, **_QWEN3_MOE),
        (writes.decoder, writes.qwen, writes.one_window, writes.qwen_experts),
        (*LLAMA, QWEN_ROUTER),
        usual(1e-6, 32768, **AUX_LOSS),
    ),
    "deepseek_v2": Family(
        sparse.deepseek_v2,
        sized(4096, 32, 32, None, 11008, 102400, **_DEEPSEEK_V2),
        (writes.decoder, writes.deepseek_experts, writes.deepseek_v2),
        (DECODER, INTERLEAVED_ROPE, Numeric(numerics.deepseek_v2, WRITE_DEEPSEEK_ROUTER)),
        usual(1e-6, 2048, routed_scaling_factor=1.0),
    ),
    "deepseek_v3": _DEEPSEEK._replace(defaults=_DEEPSEEK.defaults | _NODE_LIMITED),
    "kimi_k2": _DEEPSEEK._replace(model_type="deepseek_v3"),  # routes without groups
    "glm4_moe": Family(
        sparse.glm4_moe,
        sized(4096, 46, 96, 8, 10944, 151552, **_GLM4_MOE),
        (writes.decoder, writes.qk_norm, writes.deepseek_experts),
        (DECODER, PARTIAL_ROPE, BIASED_ROUTER),
        usual(1e-5, 131072, routed_scaling_factor=1.0, norm_topk_prob=True, partial_rotary_factor=0.5),
    ),
    "gpt_oss": Family(
        sparse.gpt_oss,
        sized(2880, 36, 64, 8, 2880, 201088, **_GPT_OSS),
        (writes.decoder, writes.window_by_layer, _LOCAL_EXPERTS),
        (
            *LLAMA,
            Numeric(
                numerics.gpt_oss,
                joined(
                    numerics_writer.gpt_oss, numerics_writer.router_keys(router_aux_loss_coef="aux_loss_coefficient")
                ),
            ),
        ),
        usual(1e-5, 131072, swiglu_limit=7.0, swiglu_alpha=1.702, **_GPT_OSS_ROPE, **AUX_LOSS),
    ),
    "llama4": Family(
        sparse.llama4,
        sized(5120, 48, 40, 8, 8192, 202048, **_LLAMA4),
        (writes.decoder, writes.qk_norm, writes.llama4, _LOCAL_EXPERTS),
        (DECODER, INTERLEAVED_ROPE, Numeric(numerics.llama4, joined(numerics_writer.llama4, WRITE_JITTERED_ROUTER))),
        usual(1e-5, 131072, rope_theta=5e5, attn_temperature_tuning=True, floor_scale=8192, attn_scale=0.1, **AUX_LOSS),
        model_type="llama4_text",
    ),
}
