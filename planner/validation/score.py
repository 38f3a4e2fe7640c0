"""Errors of predictions against measured runs, in percent."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean, median
from typing import Literal, NamedTuple

from ...models.base.errors import InputError
from ...models.base.values import Frozen
from ...models.hardware.table import CostTable
from ...models.inputs.runs import MeasuredRun
from ...models.inputs.workloads import estimate_job
from ...models.jobs.results import Estimate

Quantity = Literal["step_time_s", "compute_time_s", "peak_allocated_gib"]
QUANTITIES: tuple[Quantity, ...] = ("step_time_s", "compute_time_s", "peak_allocated_gib")
SMALLEST_SWEEP = 4  # layouts of one group, for its first pick to count


class Prediction(NamedTuple):
    """A run that could not be estimated has a `refusal` and nothing else, and counts as wholly wrong."""

    run: MeasuredRun
    step_time_s: float | None = None
    compute_time_s: float | None = None
    peak_allocated_gib: float | None = None
    fits: bool | None = None
    refusal: str | None = None
    expected_step_time_s: float | None = None
    step_time_interval_s: tuple[float, float] | None = None

    def error(self, quantity: Quantity) -> float | None:
        """Signed, in percent; None where the run did not measure it."""
        measured = getattr(self.run.measured, quantity)
        return 100 * ((getattr(self, quantity) or 0.0) / measured - 1) if measured else None


class Scores(Frozen):
    """A mean weighs sources equally, so that one large sweep cannot hide the others. None: no run measured it."""

    runs: int
    unanswered: int
    time_mean: float | None
    time_median: float | None
    time_moe_mean: float | None
    compute_mean: float | None
    memory_mean: float | None
    regret_mean: float | None  # how much slower than its sweep's best the run of least expected time was
    regret_worst: float | None
    said_fits_but_oom: float | None
    said_oom_but_ran: float | None
    regret_of_sources: float | None
    interval_holds: float | None  # the share of measured step times within the likely range
    interval_width: float | None  # the median of its upper end over its lower: a ratio


def predict(
    runs: Sequence[MeasuredRun],
    tables: Mapping[str, CostTable],
    progress: Callable[[str, int, int], None] = lambda phase, done, total: None,
) -> list[Prediction]:
    predictions = []
    for done, run in enumerate(runs):
        progress("estimate", done, len(runs))
        try:
            found = estimate_job(run.job, tables.get(run.job.cluster.gpus[0].name))
        except InputError as error:
            predictions.append(Prediction(run, refusal=str(error)))
        else:
            predictions.append(prediction_of(run, found))
    return predictions


def prediction_of(run: MeasuredRun, found: Estimate) -> Prediction:
    times_s = found.step_time_s, found.compute_time_s
    likely = found.expected_step_time_s, found.step_time_interval_s
    return Prediction(run, *times_s, found.peak_allocated_gib, found.fits, None, *likely)


def score(predictions: Sequence[Prediction]) -> Scores:
    step_errors = [abs(error) for each in predictions if (error := each.error("step_time_s")) is not None]
    regrets_by_source = [_first_pick_regrets(own) for own in by_source(predictions).values()]
    regrets = [regret for own in regrets_by_source for regret in own]
    timed = [each for each in predictions if each.run.measured.step_time_s]
    widths = [ends[1] / ends[0] for each in timed if (ends := each.step_time_interval_s)]

    def wrong_verdicts(oom: bool) -> float | None:
        return _mean([100.0 * (each.fits is not (not oom)) for each in predictions if each.run.measured.oom == oom])

    return Scores(
        runs=len(predictions),
        unanswered=sum(each.refusal is not None for each in predictions),
        time_mean=_mean_of_sources(predictions, "step_time_s"),
        time_median=median(step_errors) if step_errors else None,
        time_moe_mean=_mean_of_sources((each for each in predictions if each.run.job.model.experts), "step_time_s"),
        compute_mean=_mean_of_sources(predictions, "compute_time_s"),
        memory_mean=_mean_of_sources(predictions, "peak_allocated_gib"),
        regret_mean=_mean(regrets),
        regret_worst=max(regrets, default=None),
        said_fits_but_oom=wrong_verdicts(oom=True),
        said_oom_but_ran=wrong_verdicts(oom=False),
        regret_of_sources=_mean([fmean(own) for own in regrets_by_source if own]),
        interval_holds=_mean([100 * fmean(map(_within_interval, own)) for own in by_source(timed).values()]),
        interval_width=median(widths) if widths else None,
    )


def by_source(predictions: Iterable[Prediction]) -> dict[str, list[Prediction]]:
    sources = defaultdict(list)
    for prediction in predictions:
        sources[prediction.run.source].append(prediction)
    return dict(sorted(sources.items()))


def worst_misses(predictions: Iterable[Prediction], count: int) -> list[tuple[Prediction, Quantity, float]]:
    misses = [
        (each, quantity, error)
        for each in predictions
        for quantity in QUANTITIES
        if each.refusal is None and (error := each.error(quantity)) is not None
    ]
    return sorted(misses, key=lambda miss: -abs(miss[2]))[:count]


def _mean(values: list[float]) -> float | None:
    return fmean(values) if values else None


def _mean_of_sources(predictions: Iterable[Prediction], quantity: Quantity) -> float | None:
    sources = [
        [abs(error) for each in own if (error := each.error(quantity)) is not None]
        for own in by_source(predictions).values()
    ]
    return _mean([fmean(errors) for errors in sources if errors])


def _within_interval(each: Prediction) -> bool:
    low_s, high_s = each.step_time_interval_s or (0.0, 0.0)
    return low_s <= (each.run.measured.step_time_s or -1.0) <= high_s


def _first_pick_regrets(predictions: Iterable[Prediction]) -> list[float]:
    sweeps = defaultdict(list)
    for each in predictions:
        if each.run.group and each.run.measured.step_time_s:
            predicted_s = each.expected_step_time_s or each.step_time_s or float("inf")
            sweeps[each.run.group].append((predicted_s, each.run.measured.step_time_s))
    regrets = []
    for times_s in sweeps.values():
        if len(times_s) >= SMALLEST_SWEEP:
            least_predicted_s = min(predicted_s for predicted_s, _ in times_s)
            # A tie is no advice, so the slowest of the tied counts.
            picked_s = max(measured_s for predicted_s, measured_s in times_s if predicted_s == least_predicted_s)
            regrets.append(100 * (picked_s / min(measured_s for _, measured_s in times_s) - 1))
    return regrets
