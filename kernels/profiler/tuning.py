"""Gets the libraries' Triton kernels compiled and tuned in minutes.

Left alone, they compile hundreds of configurations one after another, and do it again for each number of heads. Here
every core compiles, and only the first shape of each variant tries them all: the others choose among its finalists.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from math import inf
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from ..extra import torch
from .cases import Case, Inputs
from .mixers import mixer_case

FINALISTS = 3
MAX_WORKERS = 16
WORKER_BYTES = 4 * 2**30  # of the GPU's memory, for a context and one case's tensors
SIZES = ("backward", "batch", "heads", "key_heads", "seq_len", "channels")  # a shape's other fields make its variant

Finalists = dict[str, set[str]]  # by kernel, the configurations that it may choose from
Task = tuple[str, dict[str, Any], Finalists]  # op, shape


def tune(cases: Sequence[Case], inputs: Inputs) -> None:
    """A case that fails here fails again at its check, which reports it."""
    # The first of each variant leads, and backward runs forward's kernels too.
    variants: dict[str, list[Case]] = defaultdict(list)
    for case in sorted(cases, key=lambda case: not case.shape["backward"]):
        variants[str([item for item in case.shape.items() if item[0] not in SIZES])].append(case)
    workers = _workers(inputs.device)
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:

        def compile_all(tasks: list[Task]) -> None:
            with TemporaryDirectory() as claims:
                wait([pool.submit(_compile_share, tasks, inputs.device, Path(claims)) for _ in range(workers)])

        compile_all([(leader.op, leader.shape, {}) for leader, *_ in variants.values()])
        finalists = {variant: _run_tuning(leader, inputs, {}) for variant, (leader, *_) in variants.items()}
        others = [(case, finalists[variant]) for variant, (_, *rest) in variants.items() for case in rest]
        # Length changes no kernel, and two workers given the same one would both compile it.
        distinct = {str(case.shape | {"seq_len": 0}): (case.op, case.shape, own) for case, own in reversed(others)}
        compile_all([task for task in distinct.values() if task[1]["backward"]])
    for case, own in others:
        _run_tuning(case, inputs, own)


def _workers(device: torch.device) -> int:
    room = torch.cuda.mem_get_info(device)[0] // WORKER_BYTES
    return max(min(len(os.sched_getaffinity(0)), room, MAX_WORKERS), 1)


def _run_tuning(case: Case, inputs: Inputs, finalists: Finalists) -> Finalists:
    """Runs it once. Returns each kernel's quickest configurations, no two of them with the same tiles."""
    from triton.runtime import Autotuner
    from triton.testing import do_bench

    times: dict[str, dict[Any, float]] = defaultdict(dict)
    bench = Autotuner._bench

    def record(tuner: Any, /, *args: Any, config: Any, **kwargs: Any) -> Any:
        with patch.dict(tuner.__dict__, do_bench=partial(do_bench, warmup=1, rep=5)):
            quantiles = bench(tuner, *args, config=config, **kwargs)
        times[_name(tuner)][config] = quantiles[0]
        return quantiles

    with _choosing_among(finalists), patch.object(Autotuner, "_bench", record), suppress(Exception):
        case.prepare(inputs).run()
    return {kernel: best_by_tiles(own) for kernel, own in times.items()}


def best_by_tiles(times: dict[Any, float]) -> set[str]:
    """The best tiles vary with the number of heads; the best warps and stages for given tiles hardly do."""
    best: dict[str, str] = {}
    for config in sorted(times, key=times.__getitem__):
        if times[config] < inf:
            best.setdefault(str(config.kwargs), str(config))
    return set(list(best.values())[:FINALISTS])


def _compile_share(tasks: list[Task], device: torch.device, claims: Path) -> None:
    """Every worker walks all the launches and runs none. The first to reach one compiles it, into Triton's cache."""
    from triton.runtime import Autotuner, JITFunction

    torch.cuda.set_device(device)
    run, inputs = JITFunction.run, Inputs(device, 0)

    def every_configuration(tuner: Any, /, *args: Any, **kwargs: Any) -> None:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        for config in tuner.prune_configs(kwargs):
            tuner.best_config = config  # mamba-ssm sizes a buffer by it
            tuner.fn.run(*args, **kwargs, **config.all_kwargs())

    def compile_if_first(kernel: Any, /, *args: Any, **kwargs: Any) -> None:
        with suppress(Exception):  # claimed already, or a configuration that does not compile
            (claims / next(launches)).touch(exist_ok=False)
            run(kernel, *args, **kwargs | {"warmup": True})

    with patch.object(Autotuner, "run", every_configuration), patch.object(JITFunction, "run", compile_if_first):
        for index, (op, shape, finalists) in enumerate(tasks):
            launches = map(f"{index}-{{}}".format, count())
            with _choosing_among(finalists), suppress(Exception):
                mixer_case(op, shape).prepare(inputs).run()
            torch.cuda.empty_cache()


@contextmanager
def _choosing_among(finalists: Finalists) -> Iterator[None]:
    from triton.runtime import Autotuner

    prune = Autotuner.prune_configs

    def narrowed(tuner: Any, kwargs: dict[str, Any]) -> list[Any]:
        tuner.cache_results = False  # the user's training runs must not inherit these brief timings
        configs: list[Any] = prune(tuner, kwargs)
        return [config for config in configs if str(config) in finalists.get(_name(tuner), ())] or configs

    with patch.object(Autotuner, "prune_configs", narrowed):
        yield


def _name(tuner: Any) -> str:
    return f"{tuner.base_fn.__module__}.{tuner.base_fn.__name__}"
