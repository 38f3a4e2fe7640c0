"""One pass over a log, which keeps a bounded account of it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from operator import itemgetter
from typing import Literal

from ....models.base.values import GIB
from ....models.files.text import without_colours
from .dumps import megatron_dump
from .lines import DUMPS, FACT_LINES, SHARD_LINE, STAGE_LINE, STEP_LINES, Tool
from .steps import Steps

# Seconds a step, tokens a second on each GPU, or sequences a second in all. The first that a log has is used.
Series = Literal["iteration", "seconds", "tokens", "progress", "sequences", "running_mean"]

MAX_DUMP_CHARACTERS = 2**20
_MOST_DUMPS_A_BLOCK = 20  # each is read far beyond its start
_MOST_RANKS = 4096
_RANK = re.compile(r"\[(?:rank|default)(\d{1,6})\]|\A *+(\d{1,6}): ")
_DATE = re.compile(r"\b(20[1-9]\d)-[01]\d-[0-3]\d[ T]\d\d:")
_DEFINING = re.compile(r"parallel_size|batch_size$|^seq_length|^num_layers$|^hidden_size|^recompute|^fp8$|^world")
_BAR = re.compile(r"\d%\|[^|\n]*+$")
_NAMED_BAR = re.compile(r"[a-z)]: +\d++%\|[^|\n]*+$")


def number(text: str) -> int:
    return int(text.replace(",", ""))


class Scan:
    def __init__(self, blocks: Iterable[str]):
        self.tools: Counter[Tool] = Counter()
        self.facts: dict[str, tuple[str, ...]] = {}
        self.stages: dict[int, str] = {}  # each chunk's modules
        self.shards: dict[tuple[int, int], int] = {}  # parameters, by tp and pp rank
        self.dumps: dict[str, str] = {}  # from the start of the line on which each begins
        self.arguments: dict[str, str] = {}  # Megatron's
        self.series: defaultdict[Series, Steps] = defaultdict(Steps)
        self.allocated_gib = self.reserved_gib = 0.0
        self.reserved_by_rank: dict[int, float] = {}
        self.memory_steps: set[int] = set()  # the first few after which Megatron reported memory
        self.memory_ranks: set[int] = set()
        self.batch: int | None = None  # of the latest iteration
        self.out_of_memory: str | None = None
        self.year: int | None = None
        self.notes: dict[str, None] = {}
        self._has_started = self._has_stepped = self._has_loss = False
        self._lines = 0  # of steps that have no number
        self._bar_total: int | None = None
        self._open: set[str] = set()  # dumps that go on in the next block
        self._block, self._dumps_left = "", 0
        for block in blocks:
            self._read(without_colours(block).replace("\xa0", " "))
        self._close_arguments()

    def _read(self, block: str) -> None:
        self._block, self._dumps_left = block, _MOST_DUMPS_A_BLOCK
        for name in [*self._open]:
            self._extend(name, block)
        if self.year is None and (date := _DATE.search(block[:20_000]) or _DATE.search(block[-20_000:])):
            self.year = int(date[1])
        events = [
            (match.start(), "dump", name, match) for name, start in DUMPS.items() for match in start.finditer(block)
        ]
        for kind, lines in (("step", STEP_LINES), ("fact", FACT_LINES)):
            for name, line in lines.items():
                if found := [(match.start(), kind, name, match) for match in line.pattern.finditer(block)]:
                    self.tools[line.tool] += len(found)
                    events += found
        for _, kind, name, match in sorted(events, key=itemgetter(0)):
            if kind == "step":
                getattr(self, f"_{name}")(match)
            else:
                (self._fact if kind == "fact" else self._dump)(name, match)
        self.stages |= {int(match[1]): match[2] for match in STAGE_LINE.finditer(block)}
        self.shards |= {(int(match[1]), int(match[2])): int(match[3]) for match in SHARD_LINE.finditer(block)}

    def _fact(self, name: str, match: re.Match[str]) -> None:
        if FACT_LINES[name].defines_run and self.facts.get(name, match.groups("")) != match.groups(""):
            self._another_run()
        if name in ("mesh", "degrees") and self._has_stepped:  # a set-up begins, and logs only what is on
            self.facts = {other: it for other, it in self.facts.items() if FACT_LINES[other].defines_run}
            self.stages.clear()
            self._start(match)
        self.facts[name] = match.groups("")

    def _dump(self, name: str, match: re.Match[str]) -> None:
        """Every rank may print it. It is taken again only after a step, as a resumed run's."""
        if name in self.dumps and not (self._has_stepped and self._dumps_left):
            return
        self._dumps_left = max(self._dumps_left - 1, 0)
        if name == "arguments":
            self._close_arguments()
        self._start(match)
        self.dumps[name] = ""
        self._open.add(name)
        self._extend(name, self._block[self._block.rfind("\n", 0, match.start()) + 1 :])

    def _extend(self, name: str, text: str) -> None:
        self.dumps[name] += text[: MAX_DUMP_CHARACTERS - len(self.dumps[name])]
        if name == "arguments" and (end := self.dumps[name].find("- end of arguments -")) >= 0:
            self.dumps[name] = self.dumps[name][:end]
            self._close_arguments()
        elif len(self.dumps[name]) == MAX_DUMP_CHARACTERS:
            self._open.discard(name)

    def _close_arguments(self) -> None:
        if not self.dumps.get("arguments"):
            return
        before, self.arguments = self.arguments, megatron_dump(self.dumps["arguments"])
        self.dumps["arguments"] = ""
        self._open.discard("arguments")
        if any(_DEFINING.search(name) and before.get(name, value) != value for name, value in self.arguments.items()):
            self._another_run()

    def _another_run(self) -> None:
        if self.series or self.out_of_memory is not None:
            self.notes["it holds runs with different settings, and the last was read"] = None
        self.series.clear()
        self.reserved_by_rank.clear()
        self.allocated_gib = self.reserved_gib = 0.0
        self.out_of_memory = None

    def _start(self, _: re.Match[str]) -> None:
        self._has_started, self._has_stepped, self._has_loss = True, False, False
        for steps in self.series.values():
            steps.start()

    def _step(self, series: Series, step: int | None, value: float) -> None:
        if self.out_of_memory is not None and not self._has_stepped:
            self.notes["an earlier start ran out of memory, and a later one did not"] = None
            self.out_of_memory = None
        if series not in self.series and self._has_started:
            self.series[series].start()
        self._has_stepped, self._lines = True, self._lines + 1
        self.series[series].add(self._lines if step is None else step, value)

    def _peak(self, allocated_gib: float = 0.0, reserved_gib: float = 0.0) -> None:
        self.allocated_gib = max(self.allocated_gib, allocated_gib)
        self.reserved_gib = max(self.reserved_gib, reserved_gib)

    def _line_before(self, match: re.Match[str]) -> str:
        start = max(match.start() - 400, 0)
        return self._block[max(self._block.rfind("\n", start, match.start()) + 1, start) : match.start()]

    def _iteration(self, match: re.Match[str]) -> None:
        if match[4] and (batch := number(match[4])) != self.batch:
            if self.batch and (steps := self.series.get("iteration")) and steps.counts:
                self.notes["the batch changes during the run, and the steps of its last size were timed"] = None
                steps.forget()
            self.batch = batch
        self._step("iteration", number(match[1]), float(match[3]) / (1000 if match[2] == "ms" else 1))

    def _memory(self, match: re.Match[str]) -> None:
        """Megatron reports it after a start's first steps."""
        if not self.memory_steps and "iteration" not in self.series:
            self._has_started = True
        if len(self.memory_steps) < 4:
            self.memory_steps.add(number(match[1]))
        if (rank := re.search(r"\[Rank (\d{1,3})\] $", self._line_before(match))) is not None:
            self.memory_ranks.add(int(rank[1]))
        self._peak(float(match[2]) / 1024, float(match[3]) / 1024)

    def _bridge_memory(self, match: re.Match[str]) -> None:
        self._peak(float(match[1]) * 1e9 / GIB, float(match[2]) * 1e9 / GIB)

    def _titan_step(self, match: re.Match[str]) -> None:
        self._step("tokens", number(match[1]), number(match[3]))
        self._peak(reserved_gib=(gib := float(match[2])))
        rank = _RANK.search(self._line_before(match))
        if rank and (at := int(rank[1] or rank[2])) < _MOST_RANKS:
            self.reserved_by_rank[at] = max(self.reserved_by_rank.get(at, 0), gib)

    def _nemo_step(self, match: re.Match[str]) -> None:
        step = re.search(r"global_step[:=] ?(\d{1,12})", before := self._line_before(match))
        if batch := re.search(r"global_batch_size: ([1-9]\d{0,8}) ", before):
            self.batch = int(batch[1])
        self._step("seconds", int(step[1]) + 1 if step else None, float(match[1]))

    def _mlperf_step(self, match: re.Match[str]) -> None:
        self._step("seconds", int(match[2]), float(match[1]))

    def _bridge_step(self, match: re.Match[str]) -> None:
        self._step("seconds", None, float(match[1]))

    def _nanotron_step(self, match: re.Match[str]) -> None:
        self._step("iteration", number(match[1]), float(match[2]) * {"": 1e-3, "K": 1, "M": 1e3}[match[3]])

    def _nanotron_memory(self, match: re.Match[str]) -> None:
        self._peak(float(match[1]) / 1024, float(match[2]) / 1024)

    def _automodel_step(self, match: re.Match[str]) -> None:
        self._step("tokens", number(match[1]), float(match[3]))
        self._peak(float(match[2]))

    def _exported_step(self, match: re.Match[str]) -> None:
        self._step("seconds", number(match[1]), float(match[2]))
        self._peak(float(match[3]), float(match[4]))

    def _engine_memory(self, match: re.Match[str]) -> None:
        self._peak(float(match[1]))  # its GB are GiB

    def _engine_step(self, match: re.Match[str]) -> None:
        self._step("sequences", number(match[1]), float(match[2]))

    def _progress(self, match: re.Match[str]) -> None:
        """Loading, tokenizing and evaluating have bars too: the first two have names, and the last follows a loss."""
        before, total = self._line_before(match), number(match[2])
        if not _BAR.search(before) or (_NAMED_BAR.search(before) and "Train" not in before):
            return
        if total != self._bar_total and not self._has_loss:
            self._bar_total = total
            self.series.pop("progress", None)
        if total == self._bar_total and (rate := float(match[3])):
            self.tools["Trainer"] += 1
            self._step("progress", number(match[1]), rate if match[4] == "s/it" else 1 / rate)

    def _loss(self, _: re.Match[str]) -> None:
        self._has_loss = self._bar_total is not None

    def _swift_step(self, match: re.Match[str]) -> None:
        """Its figure is the mean since the start, so the latest is the best."""
        if rate := float(match[2]):
            self.series.pop("running_mean", None)
            self.series["running_mean"].counts[rate if match[1] == "s/it" else 1 / rate] = 1

    def _swift_memory(self, match: re.Match[str]) -> None:
        self._peak(reserved_gib=float(match[1]))

    def _axolotl_memory(self, match: re.Match[str]) -> None:
        self._peak(float(match[1]), float(match[2]))

    def _out_of_memory(self, match: re.Match[str]) -> None:
        self.out_of_memory = self.out_of_memory or match[1]
        self._has_stepped = True  # so that other ranks' last steps do not pass for a new start's
