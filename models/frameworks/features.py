"""What a layout really gets of the features that a job asks for. Prices and exports both read it."""

from typing import Literal, NamedTuple

from ..architecture.blocks import Block
from ..architecture.model import Architecture
from ..graph.ops import Style
from ..hardware.gpu import Gpu
from ..jobs.job import Software
from ..layout.placement import Group

Dispatcher = Literal["alltoall", "deepep", "hybridep"]
CpKind = Literal["ring", "all_to_all", "all_gather"]


class Stack(NamedTuple):
    """What is the same for every layout of a workload."""

    model: Architecture
    gpu: Gpu
    software: Software
    style: Style


class Situation(NamedTuple):
    """All of a layout that its features may depend on. Prices are remembered by it, so it names no more."""

    tp: Group
    cp: Group
    ep: Group
    etp: Group
    sequence_parallel: int
    shards_gradients: bool
    recomputes_layers: bool  # some or all of them, whole
    pairs_passes: bool  # the schedule can run one micro-batch's forward beside another's backward


class Features(NamedTuple):
    tp_overlap: bool
    ep_overlap: bool
    dispatcher: Dispatcher
    cuda_graphs: bool  # of the parts of an MoE model's layers whose shapes are fixed
    full_cp_kind: CpKind = "ring"
    window_cp_kind: CpKind = "ring"

    def cp_kind(self, block: Block) -> CpKind:
        return self.window_cp_kind if block.window else self.full_cp_kind
