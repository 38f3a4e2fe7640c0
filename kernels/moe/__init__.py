"""Mixture-of-experts ops: choosing experts, and moving tokens to them and back."""

from .permutation import expert_slots, permute, permute_reference, unpermute, unpermute_reference
from .router import sigmoid_gate_topk_renorm, sigmoid_gate_topk_renorm_reference, topk_gate, topk_gate_reference

__all__ = [
    "expert_slots",
    "permute",
    "permute_reference",
    "sigmoid_gate_topk_renorm",
    "sigmoid_gate_topk_renorm_reference",
    "topk_gate",
    "topk_gate_reference",
    "unpermute",
    "unpermute_reference",
]
