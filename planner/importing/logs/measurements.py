"""What the logs of one run measured."""

import re
from collections import Counter
from collections.abc import Callable
from typing import get_args

from ..findings import RESERVED_BY_RANK, TIMED_STEPS, TOKENS_PER_GPU_S, Basis, Findings, Known
from .scan import Scan, Series
from .steps import WARM_UP_STEPS, median

_DIGITS = 6
_WHOLE_RUN = "the step time is the mean of the whole run, with its warm-up, evaluation and checkpoints"


def read_measurements(scans: list[Scan], found: Findings) -> None:
    def state(key: str, value: object, source: str) -> None:
        found.state(key, value, source, Basis.LOGGED)

    _read_time(scans, found)
    for name in ("allocated", "reserved"):
        gib = max(getattr(scan, f"{name}_gib") for scan in scans)
        state(f"measured.peak_{name}_gib", round(gib, 2) or None, f"the most {name} memory")
    by_rank = {rank: gib for scan in scans for rank, gib in scan.reserved_by_rank.items()}
    if len(by_rank) > 1:
        state(RESERVED_BY_RANK, [by_rank[rank] for rank in sorted(by_rank)], "memory")
    if set().union(*(scan.memory_steps for scan in scans)) == {1}:
        found.note("memory is of the first step, whose passes ran without the optimizer's state: later ones need more")
    if failures := [scan.out_of_memory for scan in scans if scan.out_of_memory is not None]:
        state("measured.oom", True, "out of memory")
        found.note(f"the run ran out of memory{_shortfall(failures[0])}")
    if any("host_killed" in scan.facts for scan in scans):
        found.note("a process was killed for lack of the host's memory, which is not the GPU's")


def _shortfall(message: str) -> str:
    size = r"([\d.]{1,12} [KMG]iB)"
    figures = {
        "it asked for {}": re.search(f"Tried to allocate {size}", message),
        "PyTorch had allocated {}": re.search(f"{size} (?:is allocated by PyTorch|already allocated)", message),
        "and reserved {} more": re.search(f"{size} is reserved by PyTorch but unallocated", message),
        "the GPU has {}": re.search(f"total capa\\w+ of {size}|{size} total capacity", message),
    }
    told = [text.format(match[1] or match[2]) for text, match in figures.items() if match]
    return f": {', '.join(told)}" if told else ""


def _read_time(scans: list[Scan], found: Findings) -> None:
    for series in get_args(Series):
        logged = [scan.series[series] for scan in scans if series in scan.series]
        counts = sum((steps.counts for steps in logged), Counter[float]())
        if not counts and (late := [steps.latest_warm_up for steps in logged if steps.latest_warm_up]):
            found.note(f"the log ends within the {WARM_UP_STEPS} warm-up steps, so its last one was timed")
            counts = Counter(late)
        if counts:
            figure = median(counts)
            if series == "running_mean":
                found.note(_WHOLE_RUN)
            found.state(TIMED_STEPS, counts.total(), "the steps", Basis.LOGGED)
            found.state(TOKENS_PER_GPU_S, figure if series == "tokens" else None, "tps", Basis.LOGGED)
            found.later("measured.step_time_s", _seconds(series, figure), "the median step", Basis.LOGGED)
            return
    if rates := [float(scan.facts["trained"][0]) for scan in scans if "trained" in scan.facts]:
        if rates[-1]:
            found.note(_WHOLE_RUN)
            found.state("measured.step_time_s", _rounded(1 / rates[-1]), "train_steps_per_second", Basis.LOGGED)
    elif any(scan.series for scan in scans):
        found.note("only a first step is logged, which says nothing of the speed")


def _seconds(series: Series, figure: float) -> Callable[[Known], float]:
    def work_out(known: Known) -> float:
        if series not in ("tokens", "sequences"):
            return _rounded(figure)
        batch = known.count("train.global_batch_size")
        each = known.count("train.seq_len") / known.count("cluster.num_gpus") if series == "tokens" else 1
        return _rounded(batch * each / figure)

    return work_out


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.{_DIGITS}g}")
