"""A pipeline as torchtitan cuts it. NeMo Automodel has the same settings under other names."""

import re
from collections.abc import Sequence
from itertools import pairwise

from ....models.base.errors import InputError
from ....models.base.limits import MAX_CHUNKS, check_limit
from ....models.layout.schedules import SCHEDULES as SHAPES
from ...exports.torchtitan.words import SCHEDULES
from ..findings import Known
from .common import inverse
from .options import Options

# PyTorch's other schedules, each with the nearest that is priced.
_NEAREST = {
    "loopedbfs": "interleaved",
    "interleavedzerobubble": "interleaved",
    "flexibleinterleaved1f1b": "interleaved",
}
_LAYER = re.compile(r"(?<![\w])layers\.(\d{1,6})")
Keys = Sequence[str]


def put_pipeline(
    options: Options,
    pp: int,
    schedule: Keys,
    chunks: Keys,
    layers_per_chunk: Keys,
    lighter_ends: Keys = (),
    split_points: Keys = (),
    rounds: str = "",
) -> None:
    """The embedding and the loss weigh as many layers as the two `lighter_ends` say, or nothing without such keys."""
    name = options.choice(*schedule, among=inverse(SCHEDULES) | _NEAREST, otherwise="1f1b")
    options.put("layout.schedule", name, *schedule)
    if options.word(*schedule) in _NEAREST:
        options.not_modelled(*schedule, why=f"priced as {name}")
    first, last = [options.count(key, least=0) for key in lighter_ends] or (0, 0)
    listed, each = options.raw(*chunks), options.size(*layers_per_chunk)
    points = [int(layer) for layer in _LAYER.findall(str(options.raw(*split_points)))] if split_points else []

    def stage_layers(known: Known) -> list[int]:
        if listed and isinstance(listed, list):
            return [len(_LAYER.findall(str(names))) for names in listed]
        layers = known.model().num_layers
        if points:
            return [end - start for start, end in pairwise([0, *points, layers])]
        weight = layers + first + last
        count = -(-weight // each) if each else pp * (SHAPES[name].vpp or 2)  # type: ignore[index]
        if rounds:
            count = max(count // pp if rounds == "down" else -(-count // pp), 1) * pp
        check_limit(count, MAX_CHUNKS, "chunks in a pipeline", field=options.source(*layers_per_chunk))
        counts = [weight // count + (index < weight % count) for index in range(count)]
        counts[0] -= first
        counts[-1] -= last
        return counts

    def vpp(known: Known) -> int:
        if (count := len(stage_layers(known))) % pp:
            problem = f"it makes {count} chunks, which {pp} stages cannot share, so the run would not start"
            raise InputError(problem, field=options.source(*keys), file=options.found.file)
        return count // pp

    keys = (*chunks, *layers_per_chunk, *split_points)
    options.put("layout.stage_layers", stage_layers, *keys)
    options.put("layout.vpp", vpp, *layers_per_chunk, *keys)
