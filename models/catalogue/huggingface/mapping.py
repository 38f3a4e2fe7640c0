"""Maps what transformers built and ran (see kernels/meta_model.py) onto our layer kinds, or says what does not map."""

import re
from collections import defaultdict
from math import prod
from typing import Any

from ...architecture.blocks import blocks_of
from ...architecture.counts import parameter_counts
from ...architecture.model import Architecture, Layer
from ...base.errors import InputError
from ...base.fields import Reading, validate
from .mapping_parts import Call, Shapes, Unmapped, attention, feed_forward, is_norm, scan
from .parts import Traits

_PLACEMENTS = {"NMNF": "pre", "NNMF": "pre", "NM": "pre", "NF": "pre", "MNFN": "post", "NMNNFN": "both"}
_STEPS = {"N": "norm", "M": "mixer", "F": "feed-forward"}
_RESIDUAL_DROPOUT = re.compile(r"(resid(ual)?_|hidden_)?(pdrop|dropout)(_prob)?$")
_NO_ATTENTION = {"num_heads": 1, "num_kv_heads": 1, "head_dim": 1, "rotary": False}


def map_model(built: dict[str, Any], name: str, family: str) -> Architecture:
    """Raises `Unmapped` unless every layer, and the whole, has exactly the parameters that transformers built."""
    if built["layers"] is None:
        raise Unmapped("it has no stack of layers")
    if not built["causal"]:
        raise Unmapped("it has bidirectional attention or cross-attention, as an encoder does")
    if "stopped" in built:
        last = f" after {built['calls'][-1]['name']}" if built["calls"] else ""
        raise Unmapped(f"its forward pass could not be followed{last}: {built['stopped']}")
    inside = re.compile(re.escape(built["layers"]) + r"\.(\d+)\.(.+)")
    shapes: dict[int | None, Shapes] = defaultdict(dict)
    calls: dict[int | None, list[Call]] = defaultdict(list)
    for key, shape in built["shapes"].items():
        match = inside.fullmatch(key)
        shapes[match and int(match[1])][match[2] if match else key] = shape
    for call in built["calls"]:
        match = inside.fullmatch(call["name"])
        calls[match and int(match[1])].append(call | {"name": match[2]} if match else call)

    traits = _ends(shapes.pop(None, {}), calls[None], built)
    attentions: list[Traits] = []
    traits["layers"] = [_layer(shapes[index], calls[index], traits, attentions, built) for index in range(len(shapes))]
    traits |= {"attention": (attentions or [_NO_ATTENTION])[0], "attention_variants": attentions[1:]}
    traits.setdefault("mlp_size", traits["experts"]["mlp_size"] if "experts" in traits else traits["hidden_size"])
    try:
        model = validate(Architecture, traits | {"name": name, "family": family}, Reading())
    except InputError as error:
        raise Unmapped(str(error)) from None
    _check_counts(model, shapes, built["shapes"])
    return model


def _ends(shapes: Shapes, calls: list[Call], built: dict[str, Any]) -> Traits:
    """The embedding, any learned positions, the last norm and the head."""
    tables = [call["name"] for call in calls if "Embedding" in call["class"] and f"{call['name']}.weight" in shapes]
    norms, config = [call for call in calls if is_norm(call)], built["config"]
    if not tables or len(tables) > 2 or (len(tables) == 2 and not re.search("pos|wpe", tables[1])):
        raise Unmapped(f"its embeddings ({', '.join(tables) or 'none'}) are not one of tokens and one of positions")
    if len(norms) != 1 or f"{norms[0]['name']}.weight" not in shapes:
        raise Unmapped("it does not have one norm, with weights, outside its layers")
    vocab, hidden = shapes[f"{tables[0]}.weight"]
    head, norm = calls[-1]["name"], norms[0]
    if (
        others := shapes.keys()
        - {f"{each}.weight" for each in (*tables, head, norm["name"])}
        - {f"{norm['name']}.bias"}
    ):
        raise Unmapped(f"no layer kind has its {', '.join(sorted(others)[:4])}")
    rms = "RMS" in norm["class"]
    return {
        "hidden_size": hidden,
        "vocab_size": vocab,
        "tied_embeddings": f"{head}.weight" not in shapes,
        "learned_positions": shapes[f"{tables[1]}.weight"][0] if tables[1:] else 0,
        "norm": ("rms_fp32_scale" if built["fp32_norm"] else "rms") if rms else "layer",
        "norm_bias": f"{norm['name']}.bias" in shapes,
        "logit_softcap": any(value for key, value in config.items() if re.match(r"(final_)?logits?_soft_?cap", key)),
        "residual_dropout": any(value for key, value in config.items() if _RESIDUAL_DROPOUT.match(key)),
    }


def _layer(shapes: Shapes, calls: list[Call], traits: Traits, attentions: list[Traits], built: dict[str, Any]) -> Layer:
    """Adds to `traits` and `attentions` what this layer shows of the model."""
    mixers = [call for call in calls if call["kind"] in ("attention", "scan")]
    if len(mixers) > 1:
        raise Unmapped(f"a layer runs several mixers ({', '.join(call['name'] for call in mixers[:3])})")
    prefix = f"{mixers[0]['name'].partition('.')[0]}." if mixers else None
    steps: dict[str, list[Call]] = {"N": [], "M": [], "F": []}
    order = ""
    for call in calls:
        step = "M" if prefix and f"{call['name']}.".startswith(prefix) else "F"
        step = "N" if is_norm(call) and "." not in call["name"] else step
        steps[step].append(call)
        has_weights = any(key.startswith(f"{call['name']}.") for key in shapes)
        order += step if step == "N" or (has_weights and not order.endswith(step)) else ""
    layer: Traits = {"mixer": None, "feed_forward": "F" in order}
    if "F" in order:
        others = {key: shape for key, shape in shapes.items() if not (prefix and key.startswith(prefix))}
        weights = {
            key: shape
            for key, shape in others.items()
            if all(not key.startswith(f"{call['name']}.") for call in steps["N"])
        }
        found = feed_forward(weights, steps["F"], traits["hidden_size"], built["config"])
        width = found.pop("mlp_size", None)
        layer |= {
            "moe": "experts" in found,
            "mlp_size": width if width and traits.setdefault("mlp_size", width) != width else None,
        }
        _agree(traits, found)
    if order not in _PLACEMENTS:
        raise Unmapped(f"no layer kind runs in its order: {', '.join(_STEPS[step] for step in order[:12]) or 'never'}")
    _agree(traits, {"norm_placement": _PLACEMENTS[order]})
    if len(steps["N"]) == 2:
        _agree(traits, {"parallel_residual": steps["N"][0]["reads"] == steps["N"][1]["reads"]})
    own = {key: shape for key, shape in shapes.items() if prefix and key.startswith(prefix)}
    if mixers and mixers[0]["kind"] == "scan":
        layer["mixer"], sizes = scan(mixers[0], own)
        _agree(traits, {layer["mixer"]: sizes})
    elif mixers:
        heads, layer["window"] = attention(mixers[0], own, steps["M"], built)
        if heads not in attentions:
            attentions.append(heads)
        layer |= {"mixer": "attention", "variant": attentions.index(heads)}
    return Layer(**layer)


def _agree(traits: Traits, found: Traits) -> None:
    for key, value in found.items():
        if traits.setdefault(key, value) != value:
            raise Unmapped(f"its layers differ in their {key.replace('_', ' ')}")


def _check_counts(model: Architecture, by_layer: dict[int | None, Shapes], whole: Shapes) -> None:
    for index, block in enumerate(blocks_of(model).layers):
        ours, theirs = sum(weight.size for weight in block.weights), sum(map(prod, by_layer[index].values()))
        if ours != theirs:
            vectors = [key for key, shape in by_layer[index].items() if len(shape) < 2]
            differs = f"layer {index} has {theirs:,} parameters where the nearest layer kind has {ours:,}"
            raise Unmapped(f"{differs} (its vectors: {', '.join(vectors[:12]) or 'none'})")
    ours, theirs = parameter_counts(model).total, sum(map(prod, whole.values()))
    if ours != theirs:
        raise Unmapped(f"it has {theirs:,} parameters where its layer kinds have {ours:,}")
