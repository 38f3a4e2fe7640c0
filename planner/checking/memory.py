"""Which stage is the fullest, and what fills it."""

from collections import Counter

from ...models.base.arithmetic import SCALARS
from ...models.base.values import GIB
from ...models.graph.ops import Module
from ...models.graph.policy import KEEP_ALL
from ...models.jobs.results import Estimate
from ...models.layout.axes import axes_of
from ...models.memory.in_flight import StagePieces, stage_pieces
from ...models.memory.saved import Saved
from ...models.memory.stages import MemoryTerms
from ...models.pipeline.shape import Piece
from ...models.workload.workload import Workload
from .results import Fullest, Holder

DOMINANT_SHARE = 0.5  # of what a layer saves
_OWNERS: dict[Module, str] = {
    "core_attention": "attention",
    "activation": "the MLP",
    "scan": "the scan",
    **dict.fromkeys(("experts_up", "expert_activation", "experts_down"), "the experts"),
}


def fullest_stage(workload: Workload, estimate: Estimate, limit_gib: float) -> Fullest:
    index, stage = max(enumerate(estimate.stages), key=lambda pair: pair[1].peak_memory_gib)
    pipeline, parts = workload.setup.pipeline_of(estimate.layout), stage.memory_gib
    terms = MemoryTerms(SCALARS, workload, pipeline, axes_of(estimate.layout))
    held = stage_pieces(workload.setup, pipeline, index)
    logits_gib = min(_logits_bytes(terms, held) / GIB, parts["activations"])
    unallocated_gib = stage.peak_memory_gib - stage.peak_allocated_gib
    sizes = {
        "weights": parts["weights"],
        "gradients": parts["gradients"],
        "optimizer state": parts["optimizer"],
        _activations_name(terms, held): parts["activations"] - logits_gib,
        "logits and loss": logits_gib,
        "buffers": parts["other"] - unallocated_gib,
        "context and allocator": unallocated_gib,
    }
    holders = (Holder(name=name, gib=gib) for name, gib in Counter(sizes).most_common() if gib > 0)
    return Fullest(stage=index, limit_gib=limit_gib, holders=tuple(holders))


def _logits_bytes(terms: MemoryTerms[int], held: StagePieces) -> int:
    """They count only where the stage peaks at the loss, which is the first of its instants."""
    memory = terms.stage(held)
    head = next((piece for piece in memory.pieces if piece.block.role == "head"), None)
    if head is None or memory.instants[0].total < max(instant.total for instant in memory.instants):
        return 0
    peak = terms.pieces.backward_peak(head)
    return peak.saved + peak.activation_gradients


def _activations_name(terms: MemoryTerms[int], held: StagePieces) -> str:
    saved = Saved(terms.pieces, held, terms.rounds)
    layers = Counter({piece: count for piece, count in saved.counts.items() if piece.block.is_layer})
    one_bytes = sum(count * terms.pieces.of[piece].kept for piece, count in layers.items())
    if not one_bytes:
        return "activations"
    ends_bytes = sum(terms.pieces.of[piece].kept for piece in saved.counts if piece not in layers)
    in_flight = round(saved.when_freed(lambda piece: False) / (one_bytes + ends_bytes))
    details = [f"{in_flight} micro-batches in flight"] * (in_flight > 1)
    details += [f"mostly for {owner}" for owner in _dominant_owner(terms, layers.most_common(1)[0][0])]
    return f"activations ({', '.join(details)})" if details else "activations"


def _dominant_owner(terms: MemoryTerms[int], layer: Piece) -> list[str]:
    """Of a layer that is recomputed whole, only unfused attention's scores can outweigh the stage's inputs."""
    setup, sizes = terms.workload.setup, Counter[str | None]()
    policy = setup.policy(layer, terms.axes.micro.recompute)
    owners = {"attention"} if policy.checkpoints else set(_OWNERS.values())
    policy = KEEP_ALL if policy.checkpoints else policy
    for op in setup.graph(layer.block).ops:
        if not policy.replays(op):
            owner = "the MLP" if "mlp" in op.regions else _OWNERS.get(op.module)
            sizes[owner] += sum(tensor.bytes_per_token * terms.pieces.tokens[tensor.share] for tensor in op.saved)
    return [owner for owner in owners if sizes[owner] > DOMINANT_SHARE * sizes.total()]
