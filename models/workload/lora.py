"""Which of a model's matrices a job's LoRA targets name."""

from ..architecture.blocks import Block, Blocks
from ..base.errors import InputError
from ..frameworks.stack import Stack
from ..graph.adapters import Adapters, adaptable
from ..jobs.job import Lora

_QKV = ("q_proj", "k_proj", "v_proj")
# Graphs name matrices as Llama's model code does. These are other families' names for them.
ALIASES: dict[str, dict[str, tuple[str, ...]]] = {
    "gpt2": {"c_attn": _QKV, "c_fc": ("up_proj",), "c_proj": ("o_proj", "down_proj")},
    "gpt_neox": {
        "query_key_value": _QKV,
        "dense": ("o_proj",),
        "dense_h_to_4h": ("up_proj",),
        "dense_4h_to_h": ("down_proj",),
    },
    "mixtral": {"w1": ("gate_proj",), "w2": ("down_proj",), "w3": ("up_proj",)},
    "mpt": {"Wqkv": _QKV, "out_proj": ("o_proj",)},
    "phi3": {"qkv_proj": _QKV},
}
_EVERY_MATRIX = ("all", "all-linear")


def adapters_of(block: Block, named: frozenset[str], lora: Lora, stack: Stack) -> Adapters:
    """As in peft, `all` leaves the head alone. Quantisation does too."""
    matrices = named | (_names(block) if block.is_layer and set(_EVERY_MATRIX) & set(lora.targets) else set())
    mixers, four_bits = "attention" in lora.targets and block.is_layer, lora.base_dtype == "nf4" and block.is_layer
    casts = stack.casts_adapter_inputs and not four_bits  # peft's 4-bit layer leaves its input to autocast
    return Adapters(lora.rank, matrices, mixers, casts, four_bits)


def named_matrices(blocks: Blocks, lora: Lora) -> frozenset[str]:
    known: dict[str, tuple[str, ...]] = {
        name: (name,) for block in {*blocks.layers, blocks.head} for name in _names(block)
    }
    if "gate_proj" in known:
        known["gate_up_proj"] = ("gate_proj", "up_proj")
    known |= ALIASES.get(blocks.model.family, {})
    for target in lora.targets:
        if target not in (*known, *_EVERY_MATRIX, "attention"):
            fix = f"Write all, attention, or some of {', '.join(sorted(known))}."
            problem = f"{blocks.model.name} has no matrix named {target!r} that can take an adapter"
            raise InputError(problem, field="train.lora.targets", fix=fix)
    return frozenset(name for target in lora.targets for name in known.get(target, ()))


def _names(block: Block) -> set[str]:
    return {weight.name for op in block.plain_graph.ops for weight in adaptable(op)}
