"""LoRA through peft, and its 4-bit base through bitsandbytes. Only a plan with LoRA needs them."""

import re
from typing import Any

import torch
from training import COMPUTE_DTYPE, PLAN
from transformers.pytorch_utils import Conv1D

FEED_FORWARD = re.compile("mlp|ffn|feed_forward|expert|up_proj|down_proj|latent_proj")


def adapt_layer(layer: Any, dtype: torch.dtype) -> None:
    """Freezes it, and gives its planned matrices adapters that train in `dtype`."""
    layer.requires_grad_(False)
    matrices = [name for name, module in layer.named_modules() if isinstance(module, torch.nn.Linear | Conv1D)]
    if PLAN.lora["base_dtype"] == "nf4":
        for name in matrices:
            layer.set_submodule(name, _quantized(layer.get_submodule(name)))
        layer.is_loaded_in_4bit = True  # peft picks its kind of layer by this
    if targets := list(filter(_is_target, matrices)):
        _inject(layer, targets, dtype)


def adapt_ends(model: Any, dtype: torch.dtype) -> None:
    """The same for what lies outside the layers."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".lora_" in name)
    if "lm_head" in PLAN.lora["targets"]:
        head = torch.nn.ModuleDict({"head": model.get_output_embeddings()})
        _inject(head, ["head"], dtype)
        model.set_output_embeddings(head["head"])


def _is_target(name: str) -> bool:
    wanted = set(PLAN.lora["targets"])
    named = wanted & {"all", "all-linear", name.rpartition(".")[2]}
    return bool(named) or ("attention" in wanted and not FEED_FORWARD.search(name))


def _inject(module: Any, targets: list[str], dtype: torch.dtype) -> None:
    import peft

    rank = PLAN.lora["rank"]
    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets), module)
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)


def _quantized(linear: Any) -> Any:
    """NF4 with quantized scales. Packed into floats, it can be sharded like any other weight."""
    from bitsandbytes.nn import Linear4bit, Params4bit

    weight = linear.weight.T.contiguous() if isinstance(linear, Conv1D) else linear.weight
    packing: dict[str, Any] = {"quant_type": "nf4", "compress_statistics": True, "quant_storage": COMPUTE_DTYPE}
    result = Linear4bit(weight.shape[1], weight.shape[0], compute_dtype=COMPUTE_DTYPE, device="meta", **packing)
    result.weight, result.bias = Params4bit(weight.data, requires_grad=False, module=result, **packing), linear.bias
    return result.to(weight.device)
