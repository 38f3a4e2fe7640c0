"""Which of the feasible layouts a search lists."""

from collections.abc import Callable
from functools import partial

import numpy as np

from .best_first import ALWAYS_FILLED, Best, Progress, best_first
from .candidates import Candidates


def prove(candidates: Candidates, top: int, distinct: bool, out_of_time: Callable[[], bool], report: Progress) -> Best:
    """With `distinct`, each mesh's best layout. Only where the meshes run out do their other layouts fill places."""
    search = partial(best_first, simulate=candidates.rank, out_of_time=out_of_time, report=report)
    if not distinct:
        return search(candidates.bounds, top=top, simulated=candidates.simulated)
    meshes = candidates.meshes
    listed, gap = search(candidates.bounds, top=top, groups=meshes, simulated=candidates.simulated)
    # A layout that is slower than a listed one of its mesh, and no smaller, comes last of all.
    least_bytes = np.zeros(meshes.max() + 1)
    least_bytes[meshes[listed]] = candidates.peak_bytes[listed]
    while len(listed) < min(top, len(meshes)) and not (len(listed) >= ALWAYS_FILLED and out_of_time()):
        open_to = candidates.peak_bytes < least_bytes[meshes]
        places = 1 if open_to.any() else top - len(listed)
        open_to |= not open_to.any()
        open_to[listed] = False
        seconds, missed = search(np.where(open_to, candidates.bounds, np.inf), top=places)
        least_bytes[meshes[seconds]] = candidates.peak_bytes[seconds]
        listed, gap = listed + seconds, gap if missed is None else max(gap or 0.0, missed)
    if len(listed) < min(top, len(meshes)):
        gap = gap or 0.0
    return Best(sorted(listed, key=candidates.rank), gap)


def best_of_each_gpu(candidates: Candidates, out_of_time: Callable[[], bool]) -> list[int]:
    types = candidates.gpu_types
    top = len(set(types.tolist()))
    return best_first(
        candidates.bounds, candidates.rank, top, groups=types, simulated=candidates.simulated, out_of_time=out_of_time
    ).numbers
