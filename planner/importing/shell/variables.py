"""A script's variables, and what is left of them after branches of which none is sure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

from ....models.base.limits import MAX_JOB_BYTES, check_limit
from ..sources import possible_flags, undecided, unknown

Value = str | dict[str, str]  # an array, by its indices


@dataclass
class Variables:
    values: dict[str, Value] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    arguments: list[str] | None = None  # None: whatever the user would type
    exports_all: bool = False

    @classmethod
    def given(cls, values: Mapping[str, Value]) -> "Variables":
        """Those with a number for a name are the script's arguments."""
        named = {name: value for name, value in values.items() if not name.isdecimal()}
        last = max((int(name) for name in values.keys() - named.keys() if len(name) < 4), default=0)
        arguments = [str(values.get(str(at), unknown(str(at)))) for at in range(1, last + 1)]
        return cls(named, set(named), arguments or None)

    def copy(self) -> "Variables":
        return replace(self, values=dict(self.values), exported=set(self.exported))

    def inherited(self, arguments: list[str] | None) -> "Variables":
        """By another script that this one starts."""
        values = {name: value for name, value in self.values.items() if name in self.exported}
        return Variables(values, set(values), arguments)

    def set(self, name: str, value: Value) -> None:
        check_limit(sum(len(item) + 1 for item in items(value)), MAX_JOB_BYTES, "characters in a variable", field=name)
        self.values[name] = value
        if self.exports_all:
            self.exported.add(name)

    def text(self, name: str) -> str:
        return next(iter(self.listed(name)), "")

    def listed(self, name: str) -> list[str]:
        if name in self.values:
            return items(self.values[name])
        if self.arguments is None or not (name in "@*#" or name.isdecimal()):
            return [undecided(name) if name in "#?$!" else unknown(name)]
        if name.isdecimal():
            return self.arguments[int(name[:6]) - 1 :][:1] or [unknown(name)]
        return [str(len(self.arguments))] if name == "#" else list(self.arguments)

    def texts(self) -> dict[str, str]:
        return {name: value for name, value in self.values.items() if isinstance(value, str)}


def items(value: Value) -> list[str]:
    return [value] if isinstance(value, str) else list(value.values())


def array(words: Sequence[str]) -> dict[str, str]:
    return {str(index): word for index, word in enumerate(words)}


def merged(outcomes: list[Variables], cause: str) -> Variables:
    """What all agree on stands. The rest is unknown, and is named after the variable that would settle it."""
    result = outcomes[0].copy()
    for name in dict.fromkeys(name for each in outcomes for name in each.values):
        values = [each.values.get(name, "") for each in outcomes]
        if any(value != values[0] for value in values):
            words = _common([value.split() if isinstance(value, str) else items(value) for value in values], cause)
            result.values[name] = " ".join(words) if all(isinstance(each, str) for each in values) else array(words)
        else:
            result.values[name] = values[0]
    result.exported = result.exported.union(*(each.exported for each in outcomes))
    return result


def _shared_start(lists: list[list[str]]) -> list[str]:
    return [words[0] for words in takewhile(lambda words: len(set(words)) == 1, zip(*lists, strict=False))]


def _common(lists: list[list[str]], cause: str) -> list[str]:
    start = _shared_start(lists)
    end = _shared_start([words[len(start) :][::-1] for words in lists])[::-1]
    while end and not end[0].startswith("--"):  # a value goes with its flag
        end.pop(0)
    middles = [words[len(start) : len(words) - len(end)] for words in lists]
    flags = [word.partition("=")[0] for words in middles for word in words if word.startswith("--")]
    flags += [flag for words in middles for word in words for flag in possible_flags(word)]
    is_a_value = any(words and not words[0].startswith("--") and not possible_flags(words[0]) for words in middles)
    middle = [undecided(cause)] * is_a_value + [unknown(cause, dict.fromkeys(flags))] * bool(flags)
    return [*start, *middle, *end]
