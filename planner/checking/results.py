"""What a check returns. `model_dump(mode="json")` is the documented JSON."""

from typing import Literal

from pydantic import JsonValue

from ...models.base.values import Frozen
from ...models.inputs.runs import Measured
from ...models.jobs.results import Estimate, Plan

Verdict = Literal["fits", "tight", "does_not_fit", "will_not_launch"]


class Holder(Frozen):
    name: str
    gib: float


class Fullest(Frozen):
    """The fullest stage, at its peak."""

    stage: int
    limit_gib: float  # above it, a run is tight
    holders: tuple[Holder, ...]  # the largest first; they sum to the estimate's peak_memory_gib


class Cause(Frozen):
    """One thing that would, alone, give the measured step time."""

    factor: str
    times: float  # how much longer it would have to take than was assumed
    advice: str


class Speed(Frozen):
    verdict: Literal["normal", "slow", "fast"]
    times_expected: float  # the measured step time over the expected one
    causes: tuple[Cause, ...] = ()  # the most ordinary first


class Fix(Frozen):
    change: dict[str, JsonValue]  # dotted job keys and their values
    summary: str
    edits: tuple[str, ...]  # in the words of the user's own tool
    changes_numerics: bool
    estimate: Estimate


class Check(Frozen):
    verdict: Verdict
    refusals: tuple[str, ...]  # the launch rules that stop the run
    doubts: tuple[str, ...]  # where the log, or the run's own tool, knows better than the estimate
    estimate: Estimate | None  # None where the layout does not even divide the GPUs, layers or batch
    fullest: Fullest | None
    measured: Measured | None
    speed: Speed | None
    fixes: tuple[Fix, ...]  # the best first, and last those that change the numerics
    best: Plan | None  # for the same GPUs and batch; None where nothing fits them
    best_edits: tuple[str, ...]
    best_is_proven: bool
    tool: str  # whose words the edits are in
    job: dict[str, JsonValue]
    notes: tuple[str, ...]
    unmodelled: tuple[str, ...]  # settings of the files that change memory or time, and that the estimates leave out

    @property
    def passes(self) -> bool:
        return self.verdict in ("fits", "tight")
