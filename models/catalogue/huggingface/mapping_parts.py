"""One mixer or feed-forward that transformers built and ran, as one of ours."""

import re
from collections import Counter
from math import prod
from typing import Any

from .parts import Traits

Call = dict[str, Any]  # of one module, as kernels/meta_model.py records it
Shapes = dict[str, list[int]]  # of parameters, by name

_ACTIVATIONS = {
    **dict.fromkeys(("SiLU", "SiLUActivation"), "silu"),
    **dict.fromkeys(("GELU", "GELUActivation"), "gelu"),
    **dict.fromkeys(("NewGELUActivation", "FastGELUActivation", "QuickGELUActivation"), "gelu_new"),
    "GELUTanh": "gelu_tanh",
    "ReLU": "relu",
    "ReLUSquaredActivation": "relu2",
    "XIELUActivation": "xielu",
}
_MAMBA2 = {
    "heads": "num_heads",
    "head_dim": "head_dim",
    "state_size": "ssm_state_size",
    "groups": "n_groups",
    "conv_kernel": "conv_kernel_size",
    "chunk_size": "chunk_size",
}
_GATED_DELTA = {
    "key_heads": "num_k_heads",
    "value_heads": "num_v_heads",
    "key_dim": "head_k_dim",
    "value_dim": "head_v_dim",
    "conv_kernel": "conv_kernel_size",
}
_KIMI_DELTA = {"heads": "num_heads", "head_dim": "head_dim", "conv_kernel": "conv_kernel_size"}
_LATENT = {"kv_rank": "kv_lora_rank", "rope_dim": "qk_rope_head_dim"}


class Unmapped(Exception):
    """Says which part of a model is not modelled."""


def is_norm(call: Call) -> bool:
    return "Norm" in call["class"]


def _linears(calls: list[Call], shapes: Shapes) -> list[Call]:
    """In the order of their calls. One that runs twice, or never, does not cost what its weights suggest."""
    found = [call for call in calls if call["kind"] == "module" and len(shapes.get(f"{call['name']}.weight", ())) == 2]
    runs = Counter(f"{call['name']}.weight" for call in found)
    if odd := [key for key, shape in shapes.items() if len(shape) > 1 and runs[key] != 1]:
        raise Unmapped(f"no layer kind has its {odd[0]} of shape {shapes[odd[0]]}, or runs it as it does")
    return found


def _biased(call: Call, shapes: Shapes) -> bool:
    return f"{call['name']}.bias" in shapes


def attention(core: Call, shapes: Shapes, calls: list[Call], built: dict[str, Any]) -> tuple[Traits, int | None]:
    """And its window."""
    linears = _linears(calls, shapes)
    if len(linears) < 2:
        raise Unmapped(f"its {core['name']} has no projections of its own")
    *inputs, output = linears
    heads, kv_heads, head_dim, value_dim = (core[key] for key in ("heads", "kv_heads", "head_dim", "value_dim"))
    traits = {
        "num_heads": heads,
        "num_kv_heads": kv_heads,
        "head_dim": head_dim,
        "qkv_bias": any(_biased(call, shapes) for call in inputs),
        "output_bias": _biased(output, shapes),
        "rotary": built["rotary"],
        **{key: core[key] for key in ("softcap", "sinks", "dropout")},
    }
    if all(key in core["sizes"] for key in _LATENT.values()):
        latent = {name: core["sizes"][key] for name, key in _LATENT.items()}
        traits["latent"] = latent | {"query_rank": core["sizes"].get("q_lora_rank"), "value_dim": value_dim}
        return traits, _window(core)
    beyond = sum(call["outputs"] for call in inputs) - heads * head_dim - kv_heads * (head_dim + value_dim)
    if beyond not in (0, heads * value_dim):
        raise Unmapped(
            f"its {', '.join(call['name'] for call in inputs)} make more or less than queries, keys, values and a gate"
        )
    if norms := [call for call in calls if is_norm(call)]:
        if len(norms) != 2:
            raise Unmapped(f"its {', '.join(call['name'] for call in norms[:4])} are not a query norm and a key norm")
        weight = shapes.get(f"{norms[0]['name']}.weight")
        traits["qk_norm"] = "unweighted" if weight is None else "head" if weight == [head_dim] else "full"
    traits |= {"output_gate": beyond > 0, "fused_qkv": len(inputs) == 1}
    return traits | {"value_head_dim": None if value_dim == head_dim else value_dim}, _window(core)


def _window(core: Call) -> int | None:
    if (mask := core["mask"]) is None:
        raise Unmapped(f"its {core['name']} does not attend by a causal or sliding mask")
    if not mask["causal"]:
        raise Unmapped("bidirectional attention layers are not modelled")
    seen, seen_by_next = mask["keys"]
    if seen == mask["of"]:
        return None
    if seen != seen_by_next:
        raise Unmapped(f"its {core['name']} attends in blocks")
    return seen


def scan(call: Call, shapes: Shapes) -> tuple[str, Traits]:
    """A recurrent mixer's name among ours, and its sizes. Mamba-1 has more than one decay for each head."""
    sizes, name = call["sizes"], call["name"]
    decays = sum(prod(shape) for key, shape in shapes.items() if key.endswith(".A_log"))
    if f"{name}.forget_gate.A_log" in shapes and all(key in sizes for key in _KIMI_DELTA.values()):
        return "kimi_delta", {field: sizes[key] for field, key in _KIMI_DELTA.items()}
    if all(key in sizes for key in _MAMBA2.values()) and decays == sizes["num_heads"]:
        biases = {"conv_bias": f"{name}.conv1d.bias" in shapes, "bias": f"{name}.in_proj.bias" in shapes}
        return "mamba2", {field: sizes[key] for field, key in _MAMBA2.items()} | biases
    if all(key in sizes for key in _GATED_DELTA.values()) and decays == sizes["num_v_heads"]:
        return "gated_delta", {field: sizes[key] for field, key in _GATED_DELTA.items()}
    raise Unmapped(f"its {call['class']} is a recurrent mixer other than Mamba-2 and the two delta rules")


def feed_forward(shapes: Shapes, calls: list[Call], hidden: int, config: dict[str, Any]) -> Traits:
    routed = [call for call in calls if call["kind"] == "experts"]
    if not routed:
        return _mlp(_linears(calls, shapes), shapes, calls, hidden)
    if len(routed) > 1 or routed[0]["inputs"] != hidden:
        raise Unmapped(f"its {routed[0]['name']} do not run once, on the residual stream")
    prefix = f"{routed[0]['name']}."
    count, *matrix = shapes[f"{prefix}down_proj"]
    width = prod(matrix) // hidden
    matrices = sum(prod(shape) for key, shape in shapes.items() if key.startswith(prefix) and len(shape) == 3)
    router = [key for key, shape in shapes.items() if shape == [count, hidden] and re.search(r"router|gate\.", key)]
    if len(router) != 1:
        raise Unmapped(f"its {routed[0]['name']} have no router with a score for each")
    others = {key: shape for key, shape in shapes.items() if not key.startswith(prefix) and key != router[0]}
    linears = _linears(calls, others)
    experts = {
        "count": count,
        "top_k": routed[0]["top_k"],
        "mlp_size": width,
        "bias": f"{prefix}down_proj_bias" in shapes,
        "router_bias": any(shape in ([count], [1, count]) for shape in others.values()),
        "shared_gate": any(call["outputs"] == 1 for call in linears),
        **_groups(config, count),
    }
    traits = {"gated_mlp": matrices == 3 * count * width * hidden, "activation": _activation(routed[0]["activation"])}
    if shared := [call for call in linears if call["outputs"] > 1]:
        found = _mlp(shared, others, calls, hidden)
        experts["shared_mlp_size"] = found.pop("mlp_size")
        if found["gated_mlp"] != traits["gated_mlp"]:
            raise Unmapped("its shared and its routed experts have different forms")
        traits["mlp_bias"] = found["mlp_bias"]
    return traits | {"experts": experts}


def _groups(config: dict[str, Any], count: int) -> Traits:
    groups, reached = config.get("n_group"), config.get("topk_group")
    if isinstance(groups, int) and isinstance(reached, int) and 0 < reached <= groups and count % groups == 0:
        return {"groups": groups, "top_groups": reached}
    return {}


def _mlp(linears: list[Call], shapes: Shapes, calls: list[Call], hidden: int) -> Traits:
    *ups, down = linears or [{"name": calls[0]["name"], "inputs": 0, "outputs": 0}]
    width, widened = down["inputs"], sum(call["outputs"] for call in ups)
    if (
        not ups
        or down["outputs"] != hidden
        or widened not in (width, 2 * width)
        or {up["inputs"] for up in ups} != {hidden}
    ):
        names = ", ".join(call["name"] for call in (*ups, down)[:8])
        raise Unmapped(f"its {names} are neither an MLP nor attention that transformers lets others run")
    if norms := [call["name"] for call in calls if is_norm(call)]:
        raise Unmapped(f"no feed-forward has a norm within it, as its {norms[0]} is")
    activation = next((call["class"] for call in calls if call["class"] in _ACTIVATIONS), "feed-forward")
    return {
        "mlp_size": width,
        "gated_mlp": widened > width,
        "mlp_bias": _biased(down, shapes),
        "activation": _activation(activation),
    }


def _activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise Unmapped(f"the activation of its {'experts' if name == 'NoneType' else name} is not one that is modelled")
    return _ACTIVATIONS[name]
