"""Reads the text that nccl-tests prints, in its old and new columns and with the noise that real logs hold."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ....models.base.errors import InputError

# What mpirun --tag-output, srun --label, pdsh and kubectl --timestamps put before each line.
_PREFIX = re.compile(
    r"^(?:\[\d+,\d+\]<std\w+>:|\d{4}-\d\d-\d\dT[\d:.]+Z | {0,5}\[?[\w./-]{1,80}\]?: (?=[ #\d]))", re.MULTILINE
)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_NOISE = re.compile(r"\S{0,255}:\d+:\d+ \[\d+\] (?:\S+ )?NCCL (?:INFO|WARN|TRACE)")
_NAME = re.compile(r"(?<![a-z_])([a-z_]{1,30})_perf(?:_mpi)?\b")
_RANK = re.compile(
    r"Rank +(?P<rank>\d{1,9})(?: +Group +(?P<group>\d+))? +Pid +\d+(?: +on +(?P<host>\S+))?"
    r" +device +(?P<index>\d+)(?: +\[[^\]]*\])? *(?P<device>.*)"
)
_HEADER = re.compile(r"\btime +algbw +busbw\b.*")
_ROW = re.compile(r"\s*(\d{1,18})\s+\d+\s+([a-z]\w*)\s")
_NUMBER = re.compile(r"\d{1,15}(?:\.\d+)?(?:e[+-]\d\d?)?")
_ROOT = re.compile(r"-1|\d{1,4}")  # a time under 10,000 always has decimals
_FROM_ROOT = re.compile(r"\snone\s+\d{1,4}\s")
_TIMESTAMP = re.compile(r"\d[:-]\d")
_VERSION = re.compile(r"NCCL version (\S+)|nccl-library=(\d+)")


class Row(NamedTuple):
    size_bytes: int
    element: str
    time_us: float  # out of place
    algorithm_gb_per_s: float
    bus_gb_per_s: float
    in_place_us: float | None
    wrong: bool


class Member(NamedTuple):
    group: str | None
    host: str | None
    ordinal: str
    device: str


@dataclass
class NcclTest:
    name: str | None = None  # as in its program's name: all_reduce, alltoall, sendrecv
    version: str | None = None
    members: dict[int, Member] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    cut_rows: int = 0
    ended: bool = False
    from_root: bool = False  # its rows name a root, and no reduction

    @property
    def group(self) -> list[Member]:
        """Under NCCL_TESTS_SPLIT, several equal groups run side by side."""
        members = list(self.members.values())
        return [member for member in members if member.group == members[0].group]

    @property
    def hosts(self) -> int:
        group = self.group
        if any(member.host is None for member in group):
            return max(Counter(member.ordinal for member in group).values())
        return len({member.host for member in group})


def parse_nccl_log(text: str) -> list[NcclTest]:
    """The tests that have data rows, in order."""
    tests, name = [NcclTest()], None
    columns: list[str] = []  # the latest header's names, from the first time on
    running = 0  # programs that have printed their banner, and not yet their last line
    for line in _lines(text):
        test = tests[-1]
        if _ROW.match(line):
            if test.ended and running > 0:
                raise _interleaved()
            if test.ended:
                tests.append(test := NcclTest(name, members=test.members))
            if not test.rows and test.name is None:
                test.name, name = name, None
            row = _row(line, columns)
            test.rows += [row] if row else []
            test.cut_rows += row is None
            test.from_root = bool(_FROM_ROOT.search(line))
        elif re.match(r"\W*nThread", line):
            running += 1
            tests.append(NcclTest(name, version=None if test.rows else test.version))
            name = None
        elif member := _RANK.search(line):
            rank = int(member["rank"])
            if not test.ended and (running > 1 if test.rows else rank in test.members):
                raise _interleaved()
            if test.rows and (test.ended or rank in test.members):
                tests.append(test := NcclTest())
            test.members[rank] = Member(member["group"], member["host"], member["index"], member["device"].strip())
        elif "Avg bus bandwidth" in line:
            if test.ended and running > 0:
                raise _interleaved()
            test.ended, running = True, max(running - 1, 0)
        elif re.search(r"\bcputime\b", line):
            raise host_timed()
        elif header := _HEADER.search(line):
            columns = header[0].split()
        elif named := program_name(line):
            if "concluded" not in line:
                name = named
            elif test.rows:
                test.name = test.name or named
        elif version := _VERSION.search(line):
            if test.ended:
                tests.append(test := NcclTest())
            test.version = version[1] or version[2]
    return [test for test in tests if test.rows]


def program_name(text: str) -> str | None:
    """all_reduce, for a line that names all_reduce_perf."""
    return named[1] if (named := _NAME.search(text)) else None


def host_timed() -> InputError:
    return InputError("it reports the host's time, not the GPUs'", fix="Run the test again without -C 1.")


def _lines(text: str) -> list[str]:
    """A row's first half is printed before its test runs, so NCCL's own messages can land in the middle of it."""
    lines, unfinished = [], ""
    for line in _PREFIX.sub("", _COLOUR.sub("", text)).splitlines():
        if "NCCL" in line and (noise := _NOISE.search(line)):
            unfinished += line[: noise.start()] + " "
        elif unfinished.strip() and _NUMBER.match(line.lstrip()) and not _ROW.match(line):
            lines.append(unfinished + line)
            unfinished = ""
        elif line.strip():
            lines += [unfinished, line]
            unfinished = ""
    return [*lines, unfinished]


def _row(line: str, columns: list[str]) -> Row | None:
    """size, count, type, [redop], [root], then twice, out of place and in place: time, algbw, busbw, [errors], and
    with -I 1 some figures of single iterations."""
    size, _, element, *cells = line.split()
    if cells and cells[0].isalpha():
        del cells[0]
    if cells and _ROOT.fullmatch(cells[0]):
        del cells[0]
    if len(cells) < 3 or not all(_NUMBER.fullmatch(cell) for cell in cells[:3]):
        return None
    time_us, algorithm, bus = map(float, cells[:3])
    width = columns.index("time", 1) if "time" in columns[1:] else _first_half_width(cells)
    in_place = cells[width] if len(cells) >= width + 3 and _NUMBER.fullmatch(cells[width]) else None
    wrong = width > 3 and any(map(_counts_errors, cells[3 : 2 * width : width]))
    return Row(int(size), element, time_us, algorithm, bus, float(in_place) if in_place else None, wrong)


def _first_half_width(cells: list[str]) -> int:
    """Where the header is lost. A timestamp may follow the two halves, and a short row may lack the second."""
    figures = sum(not _TIMESTAMP.search(cell) for cell in cells)
    return figures // 2 if figures >= 6 and figures % 2 == 0 else 4


def _counts_errors(cell: str) -> bool:
    """A count is printed as 17 or 2.09715e+06. Old releases print the largest rounding error there, as 2e-07."""
    return bool(_NUMBER.fullmatch(cell)) and float(cell) >= 1


def _interleaved() -> InputError:
    return InputError(
        "two separate jobs are interleaved in it: each prints its own rank 0. This happens when nccl-tests is built "
        "without MPI, so that mpirun or srun starts an independent job on each node and none measures the network",
        fix="Build it with `make MPI=1` and run it again, or keep each job's output in a file of its own.",
    )
