"""What `trials` returns. `model_dump(mode="json")` is the documented JSON."""

from typing import Literal

from pydantic import JsonValue

from ...models.base.values import Frozen
from ...models.jobs.results import Estimate


class TrialRun(Estimate):
    id: JsonValue = None  # of the job that was given to choose from
    chance_best: float  # that no other layout is better at this site
    expected_gain: float | None  # as a fraction, over the runs reported and those listed before it; None: there is none
    folder: str | None = None


class BestRun(Estimate):
    measured_step_time_s: float


class Trials(Frozen):
    status: Literal["try", "done", "infeasible"]  # done: no further run is worth its time
    trials: tuple[TrialRun, ...] = ()
    best: BestRun | None = None  # of the job's runs that the site has reported
    tried: int = 0  # how many those are
    expected_gain: float | None = None  # of one more run, over `best`
    reasons: tuple[str, ...] = ()  # why nothing fits
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
