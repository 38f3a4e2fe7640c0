"""Once all is settled: whether the job is still the run that the files tell of."""

from ...models.architecture.counts import parameter_counts
from ...models.base.errors import InputError
from .findings import PARAMETERS, Basis, Findings, Known, Lacking, Later, Setting, described, differ

# A log's figures hold only for its own values of these.
_OF_THE_RUN = (
    *("cluster.num_gpus", "train.seq_len", "train.global_batch_size", "train.precision"),
    *(f"layout.{axis}" for axis in ("tp", "pp", "cp", "ep", "zero", "micro_batch_size", "recompute")),
)
_SAME_SIZE = 0.03  # padding, and frameworks' own formulas, move a count by less


def second_look(known: Known, found: list[Findings], settings: dict[str, Setting]) -> None:
    """Notes go to the last of `found`. The measurements leave `settings` if they are another run's."""
    for key in filter(settings.__contains__, _OF_THE_RUN):
        chosen = settings[key]
        for other in (each.settings[key] for each in found if key in each.settings):
            if isinstance(other.value, Later) or not _differs(known, key, other):
                continue
            if other.basis is Basis.LOGGED and (measured := [key for key in settings if key.startswith("measured.")]):
                found[-1].note(f"{key}: {described(other)}, so what it measured is of another run, and was left out")
                for name in measured:
                    del settings[name]
            elif chosen.basis is Basis.LOGGED and other.basis >= Basis.STATED:
                found[-1].note(f"{key}: {described(other)}, but {described(chosen)}, which is what ran")
    if "layout.micro_batch_size" not in settings:
        untold = [key[7:] for key in _OF_THE_RUN if key.startswith("layout.") and key not in settings]
        untold += ["sequence_parallel"] * (
            known.get("layout.tp", 1) != 1 and "layout.sequence_parallel" not in settings
        )
        found[-1].note(f"layout: the files do not tell {', '.join(untold)}. Give the run's own by their flags")
    if counted := settings.get(PARAMETERS):
        _compare_sizes(known, counted, found[-1])


def _differs(known: Known, key: str, other: Setting) -> bool:
    return differ(
        known.count(key) if isinstance(other.value, int) and key != "layout.zero" else known.get(key), other.value
    )


def _compare_sizes(known: Known, counted: Setting, found: Findings) -> None:
    reference = known.get("model")
    if isinstance(reference, str) and "/" in reference:  # the Hub is not asked for a note's sake
        return
    try:
        counts = parameter_counts(known.model())
    except (Lacking, InputError):
        return
    if all(abs(total / counted.value - 1) > _SAME_SIZE for total in (counts.total, counts.total + counts.mtp)):
        sizes = f"{counts.total / 1e9:.3g}B parameters, where the log counts {counted.value / 1e9:.3g}B"
        found.note(f"model: it has {sizes}. Check it, or give the right one with --model")
