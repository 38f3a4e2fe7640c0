"""Hyper-connections: several residual streams, which each part reads and writes through learned mixtures."""

from typing import Annotated

from pydantic import Field

from ..base.values import Frozen
from .part import Heads, Width


class HyperConnections(Frozen):
    streams: Heads
    # With a rank, a low-rank gate over all channels reads the streams, in place of each norm.
    # Without, a part reads a weighted sum, and a doubly stochastic matrix mixes the streams.
    gate_rank: Width | None = None
    sinkhorn_iterations: Annotated[int, Field(ge=1, le=1000)] = 20
