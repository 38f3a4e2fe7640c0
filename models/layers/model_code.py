"""Where a family's Hugging Face model code departs from Llama's in what it runs and saves, but not in what it computes.

Read from the modeling files of transformers 5.17. Frameworks that have their own layers do not run this code.
"""

from typing import NamedTuple

from ..graph.style import Style


class ModelCode(NamedTuple):
    joins_queries: bool = False  # a rotated and an unrotated part are concatenated, which puts heads before tokens
    slices_projections: bool = False  # the gate and the MLP's input come from one matrix, as q, k and v do
    fp32_softmax: bool = True  # of stored attention scores
    fp32_router: bool = False  # the router's input is copied to fp32
    fp32_expert_weights: bool = False  # so the weighted outputs of the experts are fp32 too
    runs_every_expert: bool = False  # on every token, and the router's scores zero what was not chosen
    packs_delta_projections: bool = False  # Gated DeltaNet's queries, keys, values and gate come from one matrix


_DEEPSEEK = ModelCode(joins_queries=True, fp32_router=True, fp32_expert_weights=True)
_PARTLY_ROTARY = ModelCode(joins_queries=True)
_FP32_ROUTER = ModelCode(fp32_router=True, fp32_expert_weights=True)
_BY_FAMILY = {
    "deepseek_v32": _DEEPSEEK,
    "ernie4_5_moe": _FP32_ROUTER,
    "glm4_moe_lite": _DEEPSEEK,
    "glm_moe_dsa": _DEEPSEEK,
    "granitemoehybrid": ModelCode(slices_projections=True),
    "hy_v3": _FP32_ROUTER,
    "kimi_linear": _FP32_ROUTER,
    "mimo_v2_flash": _DEEPSEEK._replace(fp32_softmax=False),
    "minimax_m2": ModelCode(joins_queries=True, fp32_expert_weights=True),
    "mistral4": _PARTLY_ROTARY,
    "nemotron_h": _FP32_ROUTER,
    "qwen3_5": _PARTLY_ROTARY,
    "qwen3_5_moe": _PARTLY_ROTARY,
    "qwen3_next": _PARTLY_ROTARY._replace(packs_delta_projections=True),
    "qwen4_exp": _PARTLY_ROTARY,
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "kimi_k2": _DEEPSEEK,
    "glm4_moe": _DEEPSEEK,
    "gpt2": ModelCode(fp32_softmax=False),
    "gpt_neox": ModelCode(joins_queries=True),
    "gpt_oss": ModelCode(fp32_softmax=False),
    "llama4": ModelCode(fp32_softmax=False, runs_every_expert=True),
    "mixtral": ModelCode(fp32_expert_weights=True),
    "nemotron": ModelCode(joins_queries=True),
    "phi3": ModelCode(joins_queries=True, slices_projections=True),
}


def model_code(family: str, style: Style) -> ModelCode:
    return _BY_FAMILY.get(family.removesuffix("_text"), ModelCode()) if style.runs_model_code else ModelCode()
