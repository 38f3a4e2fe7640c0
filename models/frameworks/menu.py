"""What a search may choose in a framework, beyond the axes. Nothing here changes the training's numerics."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..base.values import CpKind
from ..layout.savings import Offload
from .rules import Candidate

FUSED_LOSS_YEAR = 2024  # Liger's kernel, and the chunked loss
OFFLOAD_YEAR = 2024  # of FSDP2, and of transformers' checkpoints


class Option(NamedTuple):
    keys: dict[str, Any]  # of a job's `layout`
    where: Callable[[Candidate[Any]], Any] | None = None  # the meshes on which it can be the best; None: any


AS_IS = Option({})


class Menu(NamedTuple):
    """A list of options is left out whole where the job states one of its keys."""

    per_layout: tuple[str, ...] = ()  # they cost no memory, so `Framework.quickest` takes the best that launches
    rivals: tuple[list[Option], ...] = ()  # of each list one is taken, and any may be the quickest
    ladders: tuple[list[Option], ...] = ()  # each rung is leaner than the one before it, and never quicker


def cp_kinds(kinds: Iterable[CpKind]) -> list[Option]:
    """They are all alike at cp = 1, which the first one covers."""
    first, *others = kinds
    return [Option({"cp_kind": first}), *(Option({"cp_kind": kind}, splits_context) for kind in others)]


def either_loss() -> list[Option]:
    """Chunks save the logits' memory and traffic, but make the head's matmuls small."""
    return [Option({"fused_loss": True}), Option({"fused_loss": False})]


def offloads(*steps: dict[str, Any]) -> list[Option]:
    return [AS_IS, *(Option({"offload": Offload(**step)}) for step in steps)]


def splits_context(candidate: Candidate[Any]) -> Any:
    return candidate.axes.mesh.cp > 1


def splits_experts(candidate: Candidate[Any]) -> Any:
    return candidate.axes.mesh.ep > 1
