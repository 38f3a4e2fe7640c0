"""The distinct pieces that a model is made of. Everything is priced once per block, then counted."""

from functools import lru_cache
from typing import Literal, NamedTuple

from .model import Architecture


class Block(NamedTuple):
    role: Literal["embedding", "layer", "mtp", "head"]
    moe: bool = False
    window: int | None = None

    @property
    def is_layer(self) -> bool:
        return self.role in ("layer", "mtp")


EMBEDDING = Block("embedding")
HEAD = Block("head")


def layer_blocks(model: Architecture) -> list[Block]:
    """One block for each layer, in model order."""
    return [_layer_block(layer.moe, layer.window) for layer in model.layers]


@lru_cache(maxsize=1024)
def _layer_block(moe: bool, window: int | None) -> Block:
    return Block("layer", moe, window)


def mtp_block(model: Architecture) -> Block:
    """A multi-token prediction module: a layer like the last, with its own pass through the shared head."""
    return Block("mtp", model.layers[-1].moe, model.layers[-1].window)
