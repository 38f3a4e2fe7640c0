"""Which of a table's measurements outlive an import, and where the old and the new conflict."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from math import log
from typing import Any, NamedTuple

import numpy as np

from ...models.catalogue.cost_tables import builtin_table
from ...models.catalogue.fitted import VALIDATED
from ...models.hardware.gpu import Gpu
from ...models.hardware.interpolation import families
from ...models.hardware.kernels import Collective
from ...models.hardware.measurements import COLLECTIVE_OPS
from ...models.hardware.table import CostTable
from ...models.workload.site_spread import FACTOR_WORDS, rails_share
from ...storage.measurements import Measurement
from .comparison import FAR_FROM_MEASURED
from .reports import MEMORY_OP, RUN_OPS, TIME_FIELDS, Report
from .screening import measured_kernel
from .site_prior import factors_of_links

FAR_FROM_OTHER_TEST = 2.0  # two collectives, or two sizes of job, can differ by less than this on a sound link
FAR_FROM_RUNS = 1.5  # training uses a link somewhat worse than a benchmark does
LARGE_BYTES = 2**22  # smaller messages tell of latency and of NCCL's tuning, more than of the link's health


class Series(NamedTuple):
    """One test of nccl-tests, over its sizes."""

    op: str
    ranks: int
    nodes: int

    def __str__(self) -> str:
        return f"{self.op} over {self.ranks} ranks on {self.nodes} node{'s' * (self.nodes > 1)}"


class Test(NamedTuple):
    """A series' large messages."""

    link: str
    timed: list[tuple[Collective, float]]

    def over(self, table: CostTable, card: Gpu) -> float:
        """Its time over the table's."""
        return sum(s for _, s in self.timed) / sum(table.timing(card, kernel).time_s for kernel, _ in self.timed)

    def site_factor(self, factors: Mapping[str, float]) -> float:
        return factors.get(self.link, 1.0) * factors.get("rails", 1.0) ** rails_share(self.timed[0][0].rails)


@dataclass
class Succession:
    kept: dict[int, Measurement]
    conflicts: list[str] = field(default_factory=list)
    changed_links: set[str] = field(default_factory=set)  # of which the earlier runs can no longer tell


def succeed(
    card: Gpu | None, before: CostTable, old: Mapping[int, Measurement], new: Collection[Measurement]
) -> Succession:
    """`before` is the table of the old measurements."""
    succession = Succession(_survivors(old, new))
    if card:
        _weigh_links(succession, card, before, _tests(card, old.values()), _tests(card, new))
        succession.conflicts += _among_new_logs(card, new)
        _weigh_runs(succession, old, new)
    return succession


def logged_links(card: Gpu, measurements: Iterable[Measurement]) -> set[str]:
    return {test.link for test in _tests(card, measurements).values()}


def _survivors(old: Mapping[int, Measurement], new: Collection[Measurement]) -> dict[int, Measurement]:
    """The old measurements that were not taken again."""
    subjects = set(map(_subject, new))
    stacks = {(measurement.op, _stack(measurement)) for measurement in new if measurement.source == "profile"}
    profiled = {op for op, _ in stacks}
    sizes: dict[Series, list[int]] = defaultdict(list)
    for measurement in new:
        if measurement.op in COLLECTIVE_OPS:
            sizes[_series(measurement)].append(measurement.shape["size_bytes"])

    def replaced(measurement: Measurement) -> bool:
        if measurement.op in COLLECTIVE_OPS:  # two logs seldom have the very same sizes
            span = sizes.get(_series(measurement))
            return bool(span and min(span) / 1.5 <= measurement.shape["size_bytes"] <= max(span) * 1.5)
        outdated = measurement.op in profiled and (measurement.op, _stack(measurement)) not in stacks
        return outdated or _subject(measurement) in subjects

    return {key: measurement for key, measurement in old.items() if not replaced(measurement)}


def _subject(measurement: Measurement) -> str:
    if measurement.op == MEMORY_OP:  # its figures are in its shape
        measurement = measurement._replace(shape={key: measurement.shape.get(key) for key in ("job", "oom")})
    return measurement.subject


def _series(collective: Measurement) -> Series:
    return Series(collective.op, collective.shape["ranks"], collective.shape["nodes"])


def _stack(measurement: Measurement) -> tuple[str | None, ...]:
    libraries = ("fla-core", "mamba-ssm") if measurement.op in ("scan", "convolution") else ()
    names = ("torch", "triton", "cuda", "rocm", "cudnn", *libraries)
    return tuple((measurement.software or {}).get(name) for name in names)


def _tests(card: Gpu, measurements: Iterable[Measurement]) -> dict[Series, Test]:
    tests: dict[Series, Test] = {}
    for measurement in measurements:
        kernel = measured_kernel(card, measurement)
        if isinstance(kernel, Collective) and kernel.size_bytes >= LARGE_BYTES:
            test = tests.setdefault(_series(measurement), Test(families(kernel)[-1][0], []))
            test.timed.append((kernel, measurement.time_us * 1e-6))
    return tests


def _is_far(ratio: float, limit: float) -> bool:
    return abs(log(ratio)) > log(limit)


def _weigh_links(
    succession: Succession, card: Gpu, before: CostTable, old: Mapping[Series, Test], new: Mapping[Series, Test]
) -> None:
    """Where a new log shows that a link has changed, the older logs and runs that say otherwise lose their vote."""
    datasheet, outvoted = builtin_table(card), set()
    for series, test in new.items():
        ratio, slowness = test.over(before, card), test.over(datasheet, card)
        others = {key: other.over(datasheet, card) for key, other in old.items() if other.link == test.link}
        if others and _is_far(ratio, FAR_FROM_MEASURED if series in old else FAR_FROM_OTHER_TEST):
            # A collective may beat the datasheet's algorithm, but that makes no other one quicker.
            odd = {key for key, own in others.items() if (own < slowness if ratio > 1 else own > max(slowness, 1))}
            outvoted |= odd | {series}
            succession.changed_links.add(test.link)
            dropped = ", ".join(map(str, sorted(odd - new.keys())))
            succession.conflicts.append(
                f"{series} takes {ratio:.2f} times as long as the earlier logs of {FACTOR_WORDS[test.link]} said: "
                f"the newer log counts{f', and not those of {dropped}' if dropped else ''}"
            )
        for framework, factors in before.factors.items():
            if _is_far(beside_runs := ratio / test.site_factor(factors), FAR_FROM_RUNS):
                succession.changed_links.add(test.link)
                if not others and _runs_told_of(before, framework, test.link):
                    succession.conflicts.append(
                        f"{series} takes {beside_runs:.2f} times as long as the earlier {framework} runs suggested "
                        f"of {FACTOR_WORDS[test.link]}: the newer log counts"
                    )
    succession.kept = {
        key: it for key, it in succession.kept.items() if it.op not in COLLECTIVE_OPS or _series(it) not in outvoted
    }


def _runs_told_of(table: CostTable, framework: str, link: str) -> bool:
    """Whether they at least halved the variance of its factors' product."""
    covariance, own = table.site_covariance(framework), factors_of_links([link])
    return covariance is not None and own @ np.array(covariance) @ own < own @ VALIDATED.sites.covariance() @ own / 2


def _among_new_logs(card: Gpu, new: Collection[Measurement]) -> Iterator[str]:
    """Logs carry no date, so those of one import count alike."""
    tests, datasheet = _tests(card, new), builtin_table(card)
    advice = "They count alike; if the link has changed, import the newer log after the older"
    for series, test in tests.items():
        largest = max(kernel.size_bytes for kernel, _ in test.timed)
        paces = [time_s / kernel.size_bytes for kernel, time_s in test.timed if kernel.size_bytes == largest]
        if max(paces) > FAR_FROM_MEASURED * min(paces):
            yield f"the logs of {series} differ by {max(paces) / min(paces):.2f} times. {advice}"
    for link in sorted({test.link for test in tests.values()}):
        slowness = sorted((max(test.over(datasheet, card), 1), key) for key, test in tests.items() if test.link == link)
        (least, quickest), (most, slowest) = slowness[0], slowness[-1]
        if most > FAR_FROM_OTHER_TEST * least:
            yield f"{slowest} finds {FACTOR_WORDS[link]} {most / least:.1f} times slower than {quickest} does. {advice}"


def _weigh_runs(succession: Succession, old: Mapping[int, Measurement], new: Collection[Measurement]) -> None:
    earlier_us = {it.subject: it.time_us for it in old.values() if it.op in TIME_FIELDS}
    fresh = [Report(it) for it in new if it.op in RUN_OPS]
    for report in fresh:
        time_us = report.measurement.time_us
        if time_us and _is_far(
            ratio := time_us / earlier_us.get(report.measurement.subject, time_us), FAR_FROM_MEASURED
        ):
            succession.conflicts.append(f"{report} takes {ratio:.2f} times as long as before: the newer run counts")

    reports = [Report(it, key) for key, it in succession.kept.items() if it.op in RUN_OPS] + fresh
    if not (fresh and any(report.ran_out for report in reports)):
        return
    ran: dict[Any, Report] = {report.identity: report for report in reports if not report.ran_out}  # the last of each
    for failed in reports:
        if not failed.ran_out or not (success := ran.get(failed.identity)):
            continue
        if failed.measurement_id is None:
            succession.conflicts.append(f"{failed} has both run and run out of memory: it is not offered again")
        elif success.measurement_id is None:
            del succession.kept[failed.measurement_id]
            succession.conflicts.append(f"{failed} ran out of memory before and has now run: it is offered again")
