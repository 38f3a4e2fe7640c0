"""The layers that Megatron's arguments describe: GPTModel's frequencies, or HybridModel's pattern."""

import re
from typing import Any

from ....models.base.errors import InputError
from ....models.base.limits import MAX_LAYERS, check_limit
from ....models.base.messages import located, shown
from ...exports.megatron.mixer_flags import COMPRESSED_SYMBOLS, RECURRENT_SYMBOLS
from .arguments import Arguments, UnsettledError
from .patterns import per_layer

Layer = dict[str, Any]

_MIXERS = {symbol: mixer for mixer, symbol in RECURRENT_SYMBOLS.items() if mixer}
_WHOLE_LAYERS = re.compile(r"(?:[^E|-][E-]|\|)++")
_DELTA_VARIANTS = ("gdn", "gated_delta_net")
VARIANT_RATIOS = tuple(COMPRESSED_SYMBOLS)  # a compressed layer's `variant` is its place here


def layers_of(args: Arguments) -> tuple[list[Layer], list[Layer]]:
    """The model's, and those of its prediction modules where a pattern names them."""
    if pattern := args["hybrid_layer_pattern"]:
        _, *modules = pattern.split("/")
        chunks = pattern_chunks(args)
        return [layer for chunk in chunks for layer in chunk], [_layer(args, module) for module in modules]
    if args["hybrid_attention_ratio"]:
        raise UnsettledError("--hybrid-attention-ratio leaves the order of the layers to Megatron")
    count = args["num_layers"]
    check_limit(count, MAX_LAYERS, "layers", field=args.source("num_layers"))
    layers: list[Layer] = [{} for _ in range(count)]
    experts = args["num_experts"] or 0  # forks count a dense MLP as one
    if experts > 1 or (experts >= args["moe_router_topk"] and not args["deepspeed"]):
        name, by_period = ("expert_interval", "last") if args["deepspeed"] else ("moe_layer_freq", "first")
        _mark(layers, switched(args, name, count, by_period), moe=True)
    if window := _window(args):
        every = args["window_attn_skip_freq"] is None
        _mark(layers, [True] * count if every else switched(args, "window_attn_skip_freq", count), window=window)
    if (variant := args["experimental_attention_variant"]) in _DELTA_VARIANTS:
        _mark(layers, switched(args, "linear_attention_freq", count), mixer="gated_delta", window=None)
    elif variant not in (None, "dsa"):
        raise UnsettledError(f"--experimental-attention-variant {variant} is not modelled")
    return layers, []


def switched(args: Arguments, name: str, layers: int, by_period: str = "but_last") -> list[bool]:
    with located(within=args.source(name)):
        return per_layer(str(args[name]), layers, by_period)


def pattern_chunks(args: Arguments) -> list[list[Layer]]:
    """A mixer and a feed-forward are one of our layers where all come in such pairs."""
    main = args["hybrid_layer_pattern"].strip("'\"").partition("/")[0]
    check_limit(len(main), 3 * MAX_LAYERS, "layers", field=args.source("hybrid_layer_pattern"))
    size = symbols_a_layer(args)
    return [[_layer(args, chunk[at : at + size]) for at in range(0, len(chunk), size)] for chunk in main.split("|")]


def symbols_a_layer(args: Arguments) -> int:
    return 2 if _WHOLE_LAYERS.fullmatch((args["hybrid_layer_pattern"] or "").strip("'\"").partition("/")[0]) else 1


def _layer(args: Arguments, symbols: str) -> Layer:
    mixer = symbols.rstrip("E-")
    layer: Layer = {"moe": symbols.endswith("E"), "feed_forward": mixer != symbols}
    compressed = list(COMPRESSED_SYMBOLS.values())
    if mixer in compressed:
        return layer | {"variant": compressed.index(mixer), "window": args["csa_window_size"]}
    if mixer in ("*", "+", "D"):
        return layer
    if mixer not in ("", "M", "G"):
        raise InputError(f"the layer {shown(symbols)} is not modelled", field=args.source("hybrid_layer_pattern"))
    return layer | {"mixer": _MIXERS.get(mixer)}


def _mark(layers: list[Layer], chosen: list[bool], **fields: Any) -> None:
    for layer, is_chosen in zip(layers, chosen, strict=True):
        layer.update(fields if is_chosen else {})


def _window(args: Arguments) -> int | None:
    left = re.search(r"-?\d{1,10}", args["window_size"] or "")
    return int(left[0]) + 1 if left and int(left[0]) > 0 else None
