"""The smallest changes that make a run launch and fit or, where it does already, make it quicker."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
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
    editor: Editor | None  # None: nor is there one to compare with yet

    @property
    def levers(self) -> frozenset[str]:
        return frozenset(move.lever for move in self.moves)

    @property
    def made(self) -> Attempt:
        assert self.attempt
        return self.attempt

    def as_fix(self) -> Fix:
        assert self.editor
        return Fix(
            change=self.change,
            summary=", ".join(move.summary for move in self.moves),
            edits=self.editor.all_edits(self.made),
            changes_numerics=changes_numerics(self.change),
            estimate=self.made.estimate,
        )


@dataclass(frozen=True)
class Fixer:
    job: Job
    workload: Workload
    theirs: Attempt | None  # None where their layout cannot be worked out
    editor_for: Callable[[Attempt, Change], Editor]
    limit_gib: float  # that a fix may use
    tolerated: frozenset[str]  # launch rules that the run is known, or taken, to get past
    healthy: bool  # it launches and has room, so a fix must be quicker
    lacks_split: bool  # its files give no split of the layers that the framework takes
    out_of_time: Callable[[], bool]

    def fixes(self) -> list[Tried]:
        """The best first, and last those that change the numerics."""
        start = Tried((), {}, self.theirs, self.editor_for(self.theirs, {}) if self.theirs else None)
        ordinary = list(ordinary_moves(self.job, self.workload))
        numeric = list(numeric_moves(self.job, self.workload))
        if self.lacks_split and self.theirs and self._works(start):
            split = Move("split", "an uneven split", {"layout.stage_layers": list(self.theirs.layout.stage_layers)})
            ordinary, numeric = [split, *(move for move in ordinary if move.lever in ("pp", "schedule"))], []
        singles = self._extended(start, ordinary + numeric)
        plain = [each for each in singles if not changes_numerics(each.change)]
        found = self._combined(plain) + [each for each in singles if each not in plain and self._is_fix(each)]
        if not (found or self.healthy):
            resorts = self._extended(start, last_resorts(self.job))
            found = self._combined(singles) or self._combined(plain + resorts)
        return _chosen(found)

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
        longer = (self._tried((*start.moves, move), start.editor) for move in moves if move.lever not in start.levers)
        return [each for each in longer if each]

    def _tried(self, moves: tuple[Move, ...], editor: Editor | None) -> Tried | None:
        """None for what runs already, and for what the user's tool has no word for unless it mends a refusal."""
        change = completed(self.job, self.workload, {key: it for move in moves for key, it in move.keys.items()})
        try:
            made = attempt(load_job(changed_job(self.job, change)), self.workload)
        except InputError:
            return Tried(moves, change, None, editor)
        editor = editor or self.editor_for(made, change)
        lines, unspelt = editor.edits(made)
        mends = self.theirs is not None and self._broken(made) < self._broken(self.theirs)
        return Tried(moves, change, made, editor) if (mends if unspelt else lines) else None

    def _broken(self, made: Attempt) -> int:
        return len(made.refusals.keys() - self.tolerated)

    def _works(self, tried: Tried) -> bool:
        made = tried.attempt
        return made is not None and not self._broken(made) and made.peak_gib <= self.limit_gib

    def _is_fix(self, tried: Tried) -> bool:
        return self._works(tried) and (not self.healthy or self._is_quicker(tried.made))

    def _is_quicker(self, made: Attempt) -> bool:
        return self.theirs is None or made.sequence_s <= self.theirs.sequence_s * (1 - LEAST_GAIN)

    def _relieves(self, tried: Tried) -> bool:
        """Whether it breaks fewer rules or needs less memory. A rule that it breaks anew, another move may mend."""
        theirs, made = self.theirs, tried.attempt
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


def _chosen(found: list[Tried]) -> list[Tried]:
    """The nominal time picks the finalists, and the expected time ranks them."""
    found = [each for each in found if not any(_makes_needless(other, each) for other in found)]
    plain = _finalists([each for each in found if not changes_numerics(each.change)], MOST_FIXES)
    numeric = [each for each in found if changes_numerics(each.change)]
    chosen = plain + _finalists(numeric, MOST_NUMERIC_FIXES if plain else MOST_FIXES)
    least_s = min(map(_expected_sequence_s, plain or chosen), default=0)
    return [each for each in chosen if _expected_sequence_s(each) <= OUTCLASSED * least_s]


def _makes_needless(smaller: Tried, larger: Tried) -> bool:
    is_part = len(smaller.change) < len(larger.change) and all(
        larger.change.get(key) == value for key, value in smaller.change.items()
    )
    return is_part and smaller.made.sequence_s * (1 - LEAST_GAIN) <= larger.made.sequence_s


def _finalists(found: list[Tried], most: int) -> list[Tried]:
    """The smallest fix keeps a place, even where longer ones are quicker."""
    ranked = _each_lever_once(_by_time(found), len(found))
    kept = list(islice((each for each in ranked if each.made.estimate.fits), most))
    smallest = min(ranked, key=lambda each: len(each.moves), default=None)
    if len(kept) > 1 and smallest and smallest not in kept and smallest.made.estimate.fits:
        kept[-1] = smallest
    return sorted(kept, key=lambda each: (each.made.layout.num_gpus, _expected_sequence_s(each)))


def _expected_sequence_s(tried: Tried) -> float:
    return expected_s(tried.made.estimate) / tried.made.job.train.global_batch_size


def _by_time(tried: Iterable[Tried]) -> list[Tried]:
    """More GPUs are quicker, but are no smaller a change."""
    return sorted(tried, key=lambda each: (each.made.layout.num_gpus, each.made.sequence_s, each.made.peak_gib))


def _each_lever_once(ranked: Iterable[Tried], most: int) -> list[Tried]:
    firsts: dict[frozenset[str], Tried] = {}
    for each in ranked:
        firsts.setdefault(each.levers, each)
    return list(firsts.values())[:most]
