"""The measurements in an nccl-tests log."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from math import isclose
from operator import attrgetter
from pathlib import Path

from ....models.base.errors import InputError
from ....models.base.fields import as_name
from ....models.base.messages import located
from ....models.catalogue.gpus import known_gpu
from ....models.files.text import read_text
from ....models.hardware.gpu import Gpu
from ....models.hardware.measurements import COLLECTIVE_OPS
from ....storage.measurements import Measurement
from .imports import Import
from .nccl_json import parse_nccl_json
from .nccl_log import NcclTest, Row, parse_nccl_log

DTYPES = {"float": "fp32", "double": "fp64", "half": "fp16", "bfloat16": "bf16"}
SPIKE = 3  # a row this many times slower than its in-place twin, or than a larger message, met a disturbance
_JSON = re.compile(r'\s*\{\s*"')
_SIZE = attrgetter("size_bytes")


def read_nccl_logs(
    paths: Sequence[Path],
    gpu: Gpu | None,
    collectives: Sequence[str] = (),
    ranks: int | None = None,
    nodes: int | None = None,
) -> list[Import]:
    """`collectives` names the tests that the logs do not: one for all of them, or one each. `ranks` and `nodes`
    stand in for a device list that was cut away."""
    logs = [_tests_in(path) for path in paths]
    given = iter(_ops_of_unnamed([test for tests in logs for test in tests], collectives))
    imports = []
    for path, tests in zip(paths, logs, strict=True):
        with located(file=str(path)):
            ops = [_op(test.name) if test.name else next(given, None) or _only_op(test, ranks) for test in tests]
            imports.append(_read(tests, ops, path, gpu, ranks, nodes))
        if not collectives and (found := [op for op, test in zip(ops, tests, strict=True) if op and not test.name]):
            imports[-1].notes.append(f"{path} names no collective; its figures fit only {', '.join(found)}")
    return imports


def _tests_in(path: Path) -> list[NcclTest]:
    text = read_text(path)
    with located(file=str(path)):
        if tests := parse_nccl_json(text) if _JSON.match(text) else parse_nccl_log(text):
            return tests
        raise InputError("it holds no rows of nccl-tests results", fix="Give what all_reduce_perf or its like printed.")


def _read(
    tests: list[NcclTest], ops: list[str | None], path: Path, gpu: Gpu | None, ranks: int | None, nodes: int | None
) -> Import:
    devices = sorted({member.device for test in tests for member in test.group if member.device})
    logged = known_gpu(devices[0]) if len(devices) == 1 else None
    card = gpu or logged
    if card is None:
        raise InputError(f"cannot tell its GPU from the device names {devices}", fix="Name it with --gpu.")
    result = Import(f"nccl {as_name(path.name)}", card.name, card)
    if logged and logged.name not in (card.name, card.base):
        result.notes.append(f"{path} was measured on {devices[0]}; it is stored for {card.name}, as asked")
    for test, op in zip(tests, ops, strict=True):
        if op is None:
            result.notes.append(f"{path}: left out {test.name}_perf, as no plan uses that collective")
            continue
        size, hosts = _group_size(test, ranks, nodes)
        _check_bus_factor(test, op, size)
        if test.cut_rows:
            result.notes.append(f"{path}: left out {test.cut_rows} row(s) of {op} that were cut short")
        by_size = sorted(test.rows, key=_SIZE)
        result.measurements += [
            Measurement(
                gpu=card.name,
                op=op,
                dtype=DTYPES.get(row.element, row.element),
                shape={"size_bytes": row.size_bytes, "ranks": size, "nodes": hosts},
                time_us=row.time_us,
                source="nccl",
                device=", ".join(devices) or None,
                software={"nccl": test.version} if test.version else None,
                set_aside=_fault(row, by_size),
            )
            for row in test.rows
            if row.size_bytes  # a message smaller than one element a rank is rounded down to nothing
        ]
    if not result.measurements:
        raise InputError(f"it has no message above 0 bytes for any of {', '.join(COLLECTIVE_OPS)}")
    return result


def _op(name: str) -> str | None:
    plain = "".join(filter(str.isalnum, name.lower())).removesuffix("perf")
    return next((op for op in COLLECTIVE_OPS if op.replace("_", "") == plain), None)


def _asked_for(name: str) -> str:
    if op := _op(name):
        return op
    raise InputError(f"{name!r} is unknown", field="--collective", fix=f"Use one of {', '.join(COLLECTIVE_OPS)}.")


def _ops_of_unnamed(tests: list[NcclTest], collectives: Sequence[str]) -> list[str]:
    asked = [_asked_for(name) for name in collectives]
    unnamed = sum(test.name is None for test in tests)
    if asked and not unnamed and not set(asked) & {_op(test.name) for test in tests if test.name}:
        problem = f"the log says that it holds {', '.join(test.name or '' for test in tests)}"
        raise InputError(problem, field="--collective", fix="Leave the option out.")
    if unnamed and len(asked) not in (0, 1, unnamed):
        problem = f"{len(asked)} were given for {unnamed} unnamed test(s)"
        raise InputError(problem, field="--collective", fix="Give it once, or once for each unnamed test in order.")
    return asked * unnamed if len(asked) == 1 else asked


def _only_op(test: NcclTest, ranks: int | None) -> str:
    """The one collective that an unnamed test's figures allow."""
    fitting = _fitting_ops(test, ranks or len(test.group))
    if test.from_root and "broadcast" in fitting:
        return "broadcast"
    if len(fitting) == 1 and (ranks or len(test.members) > max(test.members, default=0)):
        return fitting[0]
    hint = f" Its bus bandwidth fits {' or '.join(fitting)}." if fitting else ""
    raise InputError("the log does not name its collective", fix=f"Say which it is with --collective.{hint}")


def _group_size(test: NcclTest, ranks: int | None, nodes: int | None) -> tuple[int, int]:
    if not (ranks and nodes) and (not test.members or len(test.members) <= max(test.members)):
        raise InputError("its list of devices is missing or cut short", fix="Give --ranks and --nodes.")
    ranks, nodes = ranks or len(test.group), nodes or test.hosts
    if ranks < 2:
        fix = "Run it with -g 8, or build it with `make MPI=1` and start several ranks."
        raise InputError("the test ran on one rank, so it measured no link", fix=fix)
    if nodes > ranks:
        raise InputError(f"{ranks} ranks cannot span {nodes} nodes", field="--nodes")
    return ranks, nodes


def _fitting_ops(test: NcclTest, ranks: int) -> list[str]:
    """Bus bandwidth is algorithm bandwidth times a factor of the collective and the ranks (nccl-tests, PERFORMANCE.md).

    That holds whichever algorithm ran, so it says nothing of what the links can carry.
    """
    row = max(test.rows, key=lambda row: row.algorithm_gb_per_s)
    share = 1 - 1 / max(ranks, 1)
    factors = {"all_reduce": 2 * share, "send_recv": 1.0, "broadcast": 1.0}
    expected = {op: row.algorithm_gb_per_s * factors.get(op, share) for op in COLLECTIVE_OPS}
    return [op for op, bus in expected.items() if isclose(bus, row.bus_gb_per_s, rel_tol=0.01, abs_tol=0.02)]


def _check_bus_factor(test: NcclTest, op: str, ranks: int) -> None:
    fitting = _fitting_ops(test, ranks)
    if op not in fitting:
        fix = f"It fits {' or '.join(fitting)}: check --collective." if fitting else "Check --ranks and --collective."
        raise InputError(f"its bus bandwidth is not that of {op} over {ranks} ranks", fix=fix)


def _fault(row: Row, by_size: list[Row]) -> str | None:
    if row.wrong:
        return "wrong: nccl-tests found errors in the result"
    if row.in_place_us and row.time_us > SPIKE * row.in_place_us:
        return f"noisy: the same message took {row.in_place_us:g} us in place"
    # The next two sizes up, so that one impossibly quick row does not condemn all those below it.
    first = bisect_right(by_size, row.size_bytes, key=_SIZE)
    larger_us = [larger.time_us for larger in by_size[first : first + 2]]
    if len(larger_us) == 2 and row.time_us > SPIKE * max(larger_us):
        return f"noisy: a larger message took {larger_us[0]:g} us"
    return None
