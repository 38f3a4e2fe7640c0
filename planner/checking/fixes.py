"""The smallest changes that make a run launch and fit or, where it does already, make it quicker."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...models.base.errors import InputError
from ...models.inputs.jobs import load_job
from ...models.jobs.changes import Change, changed_job, changes_numerics
from ...models.jobs.job import Job
from ...models.workload.workload import Workload
from .attempt import Attempt, attempt
from .edits import Editor
from .moves import Move, completed, last_resorts, numeric_moves, ordinary_moves
from .results import Fix
from .speed import expected_s

LEAST_GAIN = 0.03  # for which a change, or one more step in it, is worth the reader's time
MOST_STEPS = 5
BEAM = 3  # of the nearest misses, and again of the quickest, are taken a step further
MOST_FIXES = 3
MOST_NUMERIC_FIXES = 1
OUTCLASSED = 1.5  # times the best fix's step time


class Tried(NamedTuple):
    moves: tuple[Move, ...]
    change: Change
    attempt: Attempt | None  # None: there is no such layout
    edits: list[str]

    @property
    def levers(self) -> frozenset[str]:
        return frozenset(move.lever for move in self.moves)

    @property
    def made(self) -> Attempt:
        assert self.attempt
        return self.attempt


@dataclass(frozen=True)
class Fixer:
    job: Job
    workload: Workload
    editor: Editor
    limit_gib: float  # that a fix may use
    tolerated: frozenset[str]  # launch rules that the run is known, or taken, to get past
    healthy: bool  # it launches and has room, so a fix must be quicker
    out_of_time: Callable[[], bool]

    def fixes(self) -> list[Fix]:
        ordinary = list(ordinary_moves(self.job, self.workload))
        numeric = list(numeric_moves(self.job, self.workload))
        singles = self._extended(Tried((), {}, self.editor.theirs, []), ordinary + numeric)
        plain = [each for each in singles if not changes_numerics(each.change)]
        found = self._combined(plain) + [each for each in singles if each not in plain and self._is_fix(each)]
        if not (found or self.healthy):
            resorts = self._extended(Tried((), {}, self.editor.theirs, []), last_resorts(self.job))
            found = self._combined(singles) or self._combined(plain + resorts)
        return self._chosen(found)

    def _combined(self, singles: list[Tried]) -> list[Tried]:
        """A beam search. Only what falls short is taken further, and only by moves that help and fall short too."""
        found = [each for each in singles if self._is_fix(each)]
        short = [each for each in singles if not self._works(each)]
        steps = [each.moves[0] for each in (singles if self.healthy else short) if self._relieves(each)]
        for size in range(2, MOST_STEPS + 1):
            if (found or self.healthy) and (size > 2 or self.out_of_time()):
                break
            longer = {
                frozenset(move.summary for move in each.moves): each
                for start in self._promising(short)
                for each in self._extended(start, steps)
            }
            to_beat_s = min((each.made.sequence_s for each in found if not self.healthy), default=float("inf"))
            for each in filter(self._works, longer.values()):
                if found and self.out_of_time():
                    break
                if self._is_fix(each) and each.made.sequence_s <= to_beat_s * (1 - LEAST_GAIN):
                    found.append(each)
            short = [each for each in longer.values() if not self._works(each)]
        return found

    def _extended(self, start: Tried, moves: Iterable[Move]) -> list[Tried]:
        longer = (self._tried((*start.moves, move)) for move in moves if move.lever not in start.levers)
        return [each for each in longer if each]

    def _tried(self, moves: tuple[Move, ...]) -> Tried | None:
        """None for what the user's tool cannot be told, or runs already."""
        change = completed(self.job, self.workload, {key: it for move in moves for key, it in move.keys.items()})
        try:
            made = attempt(load_job(changed_job(self.job, change)), self.workload)
        except InputError:
            return Tried(moves, change, None, [])
        if self._broken(made):  # an export takes only what launches
            return Tried(moves, change, made, [])
        lines, unspelt = self.editor.edits(made, change)
        return Tried(moves, change, made, lines) if lines and not unspelt else None

    def _broken(self, made: Attempt) -> int:
        return len(made.refusals.keys() - self.tolerated)

    def _works(self, tried: Tried) -> bool:
        made = tried.attempt
        return made is not None and not self._broken(made) and made.peak_gib <= self.limit_gib

    def _is_fix(self, tried: Tried) -> bool:
        return self._works(tried) and (not self.healthy or self._is_quicker(tried.made))

    def _is_quicker(self, made: Attempt) -> bool:
        return self.editor.theirs is None or made.sequence_s <= self.editor.theirs.sequence_s * (1 - LEAST_GAIN)

    def _relieves(self, tried: Tried) -> bool:
        """Whether it breaks fewer rules or needs less memory. A rule that it breaks anew, another move may mend."""
        theirs, made = self.editor.theirs, tried.attempt
        if theirs is None or made is None:
            return theirs is None
        return self._broken(made) < self._broken(theirs) or made.peak_gib < 0.99 * theirs.peak_gib

    def _promising(self, short: list[Tried]) -> list[Tried]:
        if not any(each.attempt for each in short):
            return short[: 2 * BEAM]
        built = [each for each in short if each.attempt]
        launching = [each for each in built if not self._broken(each.made)]
        if self.healthy:
            return _each_lever_once(_by_time(each for each in launching if self._is_quicker(each.made)), BEAM)
        nearest = sorted(built, key=lambda each: (self._broken(each.made), each.made.peak_gib))
        timed = [] if self.out_of_time() else [each for each in launching if len(each.moves) == 1]
        both = _each_lever_once(nearest, BEAM) + _each_lever_once(_by_time(filter(self._relieves, timed)), BEAM)
        return list({id(each): each for each in both}.values())

    def _chosen(self, found: list[Tried]) -> list[Fix]:
        """The nominal time picks the finalists, and the expected time ranks them."""
        plain, numeric = (
            list(self._finalists([each for each in found if changes_numerics(each.change) == kind], most))
            for kind, most in ((False, MOST_FIXES), (True, MOST_NUMERIC_FIXES))
        )
        if not plain:
            numeric = list(self._finalists(found, MOST_FIXES))
        fixes = sorted(plain + numeric, key=lambda fix: (fix.changes_numerics, _sequence_s(fix)))
        return [fix for fix in fixes if _sequence_s(fix) <= OUTCLASSED * _sequence_s(fixes[0])]

    def _finalists(self, found: list[Tried], most: int) -> Iterator[Fix]:
        """The smallest fix keeps a place, even where longer ones are quicker."""
        ranked = _each_lever_once(_by_time(found), len(found))
        ranked = [each for each in ranked[: 2 * most] if each.made.estimate.fits] if found else []
        smallest = min(ranked, key=lambda each: len(each.moves), default=None)
        kept = ranked[:most]
        if smallest and most > 1 and not any(each is smallest for each in kept):
            kept[-1] = smallest
        for each in kept:
            yield Fix(
                change=each.change,
                summary=", ".join(move.summary for move in each.moves),
                edits=(*each.edits, *self.editor.variables(each.made)),
                changes_numerics=changes_numerics(each.change),
                estimate=each.made.estimate,
            )


def _sequence_s(fix: Fix) -> float:
    return expected_s(fix.estimate) / fix.estimate.global_batch_size


def _by_time(tried: Iterable[Tried]) -> list[Tried]:
    """More GPUs are quicker, but are no smaller a change."""
    return sorted(tried, key=lambda each: (each.made.layout.num_gpus, each.made.sequence_s, each.made.peak_gib))


def _each_lever_once(ranked: Iterable[Tried], most: int) -> list[Tried]:
    firsts: dict[frozenset[str], Tried] = {}
    for each in ranked:
        firsts.setdefault(each.levers, each)
    return list(firsts.values())[:most]
