"""A check on one screen."""

from collections.abc import Iterator
from itertools import pairwise
from textwrap import wrap

from ...models.jobs.results import Estimate
from ...models.workload.site_spread import FACTOR_WORDS
from ..checking.fixes import LEAST_GAIN
from ..checking.results import Check
from ..checking.speed import expected_s
from .common import counted, number, print_facts, print_heading, print_text
from .plan_table import cluster_text, layout_text, plan_row

LEAST_HOLDER_SHARE = 0.03
SUSPICIOUSLY_FAST = 0.7  # of the expected time
_WIDTH, _LABEL, _TEXT = 80, 7, 49  # columns
_LONGEST_REPEATED_SECTION = 15  # characters
_HEADLINES = {
    "fits": "It launches and fits.",
    "tight": "TIGHT: it launches, but may run out of memory.",
    "does_not_fit": "DOES NOT FIT.",
    "will_not_launch": "WILL NOT LAUNCH.",
}


def print_check(check: Check) -> None:
    print_heading(_HEADLINES[check.verdict])
    print_facts([*_run_facts(check), *_memory_facts(check), *_speed_facts(check), *_listed("Doubt", check.doubts)])
    _print_layouts(check)
    for line in _closing(check):
        print_text(line)


def _listed(name: str, texts: tuple[str, ...] | list[str]) -> list[tuple[str, str]]:
    return [("" if index else name, text) for index, text in enumerate(texts)]


def _run_facts(check: Check) -> Iterator[tuple[str, str]]:
    if run := check.estimate or check.best:
        batch = f"{run.global_batch_size:,} x {run.seq_len:,} tokens a step"
        yield "Run", f"{run.model} on {cluster_text(plan_row(run))}, {check.tool}, {run.precision}, {batch}"
    yield from _listed("Refused", check.refusals)


def _memory_facts(check: Check) -> Iterator[tuple[str, str]]:
    estimate, fullest, measured = check.estimate, check.fullest, check.measured
    if not (estimate and fullest):
        return
    peak_gib, capacity_gib = estimate.peak_memory_gib, estimate.capacity_gib
    where = f"stage {fullest.stage} of 0-{estimate.layout.pp - 1}" if estimate.layout.pp > 1 else "each GPU"
    text = f"{where} needs {peak_gib:,.1f} of {capacity_gib:,.1f} GiB"
    if peak_gib > capacity_gib:
        text += f", {peak_gib - capacity_gib:,.1f} too many"
    elif peak_gib > fullest.limit_gib:
        text += f"; safe is {fullest.limit_gib:,.1f} or less"
    yield "Memory", text
    large = (each for each in fullest.holders if each.gib >= LEAST_HOLDER_SHARE * peak_gib)
    yield "", ", ".join(f"{each.gib:,.1f} {each.name}" for each in large)
    if not estimate.fits and peak_gib <= capacity_gib:
        yield "", estimate.warnings[-1]
    if measured and measured.oom:
        yield "", "the log ran out of memory"
    elif measured and measured.peak_allocated_gib:
        ours = f"the estimate has {estimate.peak_allocated_gib:,.1f}"
        yield "", f"the log has {measured.peak_allocated_gib:,.1f} GiB allocated, where {ours}"
    elif measured and measured.peak_reserved_gib:
        yield "", f"the log has {measured.peak_reserved_gib:,.1f} GiB reserved"


def _speed_facts(check: Check) -> Iterator[tuple[str, str]]:
    if not (estimate := check.estimate):
        return
    low, high = map(number, estimate.step_time_interval_s)
    if not (check.speed and check.measured):
        yield from [("Speed", f"a step is likely to take {low} to {high} s")] * check.passes
        return
    speed, taken = check.speed, f"{number(check.measured.step_time_s)} s a step"
    word = speed.verdict.upper() if speed.verdict == "slow" else speed.verdict
    yield "Speed", f"{word}: {taken}, where {low} to {high} s is likely for this layout"
    if speed.verdict == "fast" and speed.times_expected < SUSPICIOUSLY_FAST:
        yield "", "see that the GPU, model, batch and length above are the run's, and that its sequences are full"
    elif speed.verdict == "slow" and not speed.causes:
        yield "", "no one slow part explains it: look for stalls in loading data, saving or evaluating"
    for index, cause in enumerate(speed.causes):
        slower = f"{FACTOR_WORDS[cause.factor]} taking {cause.times:.1f}x as long"
        yield "" if index else "Could be", f"{'or ' * bool(index)}{slower}: {cause.advice}"
    if speed.verdict == "slow" and check.unmodelled:
        yield "", f"or {counted(len(check.unmodelled), 'setting')} that the notes list as not modelled"


def _print_layouts(check: Check) -> None:
    """Not a table, as the edits run on under its figures."""
    theirs = check.estimate
    rows: list[tuple[str, str, Estimate, tuple[str, ...]]] = (
        [("yours", _layout_text(theirs), theirs, ())] if theirs else []
    )
    for index, fix in enumerate(check.fixes, start=1):
        rows.append(
            (f"fix {index}", fix.summary + " (CHANGES NUMERICS)" * fix.changes_numerics, fix.estimate, fix.edits)
        )
    if check.best and check.best_edits:
        same = [f"as {label}" for label, _, _, edits in rows if edits == check.best_edits]
        edits = () if _is_near_best(check) else tuple(same) or check.best_edits
        rows.append(("best", _layout_text(check.best), check.best, edits))
    if rows:
        print_heading(f"{'GiB':>{_LABEL + _TEXT + 8}}{'step s':>9}")
    for label, text, estimate, edits in rows:
        first, *rest = wrap(text, _TEXT)
        change = f"{expected_s(estimate) / expected_s(theirs) - 1:+z.0%}" if theirs and estimate is not theirs else ""
        figures = f"{estimate.peak_memory_gib:>8,.1f}{number(expected_s(estimate)):>9}{change:>7}"
        print_heading(f"{label:{_LABEL}}{first:{_TEXT}}{figures}")
        for line in (*rest, *_packed(edits)):
            print_text(" " * _LABEL + line)


def _is_near_best(check: Check) -> bool:
    if not (check.verdict == "fits" and check.best and check.estimate):
        return False
    return expected_s(check.best) > (1 - LEAST_GAIN) * expected_s(check.estimate)


def _layout_text(estimate: Estimate) -> str:
    return layout_text(plan_row(estimate))


def _packed(edits: tuple[str, ...]) -> list[str]:
    """A flag stays on one line with its value, and a run of flags can be pasted."""
    sections = [edit.split()[0].rpartition(".")[0] for edit in edits if not edit.startswith(("export ", "drop "))]
    if len(sections) > 1 and len({*sections}) == 1 and len(section := sections[0]) > _LONGEST_REPEATED_SECTION:
        return [f"under {section}:", *_packed(tuple(edit.replace(f"{section}.", "") for edit in edits))]
    pieces = [
        edit + ";" * (bool(following) and not (edit.startswith("--") and following.startswith("--")))
        for edit, following in pairwise((*edits, ""))
    ]
    room = _WIDTH - _LABEL
    text = " ".join(piece.replace(" ", "\0") if len(piece) <= room else piece for piece in pieces)
    return [line.replace("\0", " ") for line in wrap(text, room, break_long_words=False, break_on_hyphens=False)]


def _closing(check: Check) -> Iterator[str]:
    if check.best is None:
        found = "fits" if check.best_is_proven else "was found in the time for"
        yield f"No layout {found} these GPUs and this batch. `meshplan size` finds the fewest GPUs that would do."
    elif not check.best_edits:
        yield "No better layout was found for these GPUs and this batch."
    elif _is_near_best(check):
        yield f"Yours is within {LEAST_GAIN:.0%} of the best layout, which is not worth a change."
    elif not check.fixes:
        yield "No small change gains 3% or more." if check.verdict == "fits" else "No small change is enough."
    beyond = [
        f"fix {index}"
        for index, fix in enumerate(check.fixes, start=1)
        if check.best and not fix.changes_numerics and expected_s(fix.estimate) < expected_s(check.best)
    ]
    if beyond and check.best_edits and not _is_near_best(check):
        yield f"The best plan changes only the layout, so try it together with the software of {beyond[0]}."
    if check.best and not check.best_is_proven:
        yield "The search for the best plan was cut short. `meshplan search` takes the same files."
