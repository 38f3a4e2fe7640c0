"""Megatron's arguments, from a command line, a log's dump or a config that is built on them."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, Literal

from ....models.base.errors import InputError
from ....models.base.limits import MAX_KEYS, check_limit
from ....models.base.messages import located, shown
from ....models.base.scalars import parse_bool, parse_count, parse_real
from ...exports.megatron.table import ARGUMENTS, Argument
from ..findings import Basis, Findings, Known, Lacking
from ..sources import is_all_unknown, is_unknown, possible_flags, unknown, unknown_names

Origin = Literal["flags", "dump", "config"]

# What forks and older releases have beside the table.
_OF_FORKS = (
    Argument("--deepspeed", False),
    Argument("--deepspeed-config", str),
    Argument("--zero-stage", int),
    Argument("--deepspeed-activation-checkpointing", False),
    Argument("--ds-sequence-parallel-size", 1),
    Argument("--num-key-value-heads", int),
    Argument("--expert-interval", 2),
    Argument("--topk", int),
    Argument("--train-tokens", int),
    Argument("--use-legacy-models", False),
    Argument("--use-alibi-position-embeddings", False),
    Argument("--moe-enable-deepep", False),
    Argument("--moe-extended-tp", False),
    Argument("--fp8-e4m3", False),
    Argument("--fp8-hybrid", False),
    Argument("--use-layer-wise-distributed-optimizer", False),
    Argument("--hybrid-attention-ratio", 0.0),
    Argument("--glu-activation", str),
    Argument("--pad-vocab-size-to", int),
    Argument("--optimizer-offload-policy", str),
    Argument("--world-size", int),
    Argument("--data-parallel-size", int),
)
_OTHER_NAMES = {"norm_epsilon": "layernorm_epsilon", "fp8_param": "fp8_param_gather"}
_NONE = frozenset({"None", "none", "null", ""})
_DTYPES = {"float32": "fp32", "float": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16", "uint8": "fp8"}
_FLAG = re.compile(r"--[A-Za-z]")


def name_of(flag: str) -> str:
    return flag.lstrip("-").replace("-", "_")


@cache
def by_name() -> dict[str, Argument]:
    return {argument.name: argument for argument in (*ARGUMENTS, *_OF_FORKS)}


@cache
def _by_spelling() -> dict[str, Argument]:
    flags = {name_of(flag): each for each in by_name().values() for flag in (each.flag, *each.also)}
    return flags | {other: by_name()[name] for other, name in _OTHER_NAMES.items()} | by_name()


def is_argument(name: str) -> bool:
    return name in _by_spelling()


class UnsettledError(Exception):
    """An argument's value is set outside the script."""


class Arguments:
    """Typed values by Megatron's names, with its defaults for those that are absent."""

    def __init__(self, values: Mapping[str, Any], found: Findings, sources: Mapping[str, str], origin: Origin):
        self.found, self.origin = found, origin
        self.others: dict[str, Any] = {}  # that the table lacks
        self._values: dict[str, Any] = {}
        self._sources = dict(sources)
        for spelling, value in values.items():
            if (argument := _by_spelling().get(spelling)) is None:
                self.others[spelling] = value
            elif not _is_none(argument, value) and not (
                spelling != argument.name and self._outranked(argument, values)
            ):
                self._take(argument, spelling, value)

    def _take(self, argument: Argument, spelling: str, value: Any) -> None:
        try:
            with located(file=self.found.file, within=self.source(spelling)):
                self._values[argument.name] = _typed(argument, spelling, value)
        except InputError:
            if self.origin != "dump":
                raise
            self.found.note(f"{spelling} is {shown(value)} in the log, which cannot be read and was left out")
        else:
            self._sources[argument.name] = self.source(spelling)

    def __getitem__(self, name: str) -> Any:
        value = self._values.get(name, by_name()[name].default)
        if is_unknown(value):
            variables = " and ".join(unknown(each) for each in dict.fromkeys(unknown_names(value)))
            raise UnsettledError(f"{self.source(name)} depends on {variables}, which the script does not settle")
        return value

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def get(self, name: str) -> Any:
        """None where it is unsettled."""
        return None if is_unknown(self._values.get(name)) else self[name]

    def text(self, name: str) -> str:
        """With any unknown parts, as a path may have."""
        return str(self._values.get(name, ""))

    def source(self, name: str) -> str:
        argument, flag = _by_spelling().get(name), f"--{name.replace('_', '-')}"
        return self._sources.get(name) or (argument.flag if argument and flag not in argument.also else flag)

    def tell(self, key: str, work_out: Callable[[], Any], *names: str) -> None:
        """States a key that follows from these arguments. The first that is present is its source."""
        try:
            self.found.state(key, work_out(), *self._origin(names))
        except UnsettledError as why:
            self.found.ask(key, str(why))

    def tell_later(self, key: str, work_out: Callable[[Known], Any], *names: str) -> None:
        def settled(known: Known) -> Any:
            try:
                with located(file=self.found.file):
                    return work_out(known)
            except UnsettledError as why:
                self.found.ask(key, str(why))
                raise Lacking(key) from None

        self.found.later(key, settled, *self._origin(names))

    def _origin(self, names: Sequence[str]) -> tuple[str, Basis]:
        present = [name for name in names if name in self]
        telling = [name for name in present if self._values[name] != by_name()[name].default]
        return self.source((*telling, *present, *names)[0]), Basis.STATED if present else Basis.DEFAULT

    @staticmethod
    def _outranked(argument: Argument, values: Mapping[str, Any]) -> bool:
        """A dump has old names beside today's."""
        value = values.get(argument.name)
        return not _is_none(argument, value) and value not in (False, "False")


def values_of_words(words: Iterable[str], found: Findings) -> tuple[dict[str, Any], dict[str, str]]:
    """Each flag's value and spelling. As in argparse, the last of a repeated flag stands."""
    lists: dict[str, list[str]] = {}
    sources: dict[str, str] = {}
    current: list[str] = []
    room = 0  # for values of the current flag
    for word in words:
        if _FLAG.match(word):
            flag, equals, value = word.partition("=")
            name = name_of(flag)
            if (argument := _by_spelling().get(name)) and argument.kind is not bool:
                lists = {other: it for other, it in lists.items() if _by_spelling().get(other) is not argument}
            current = lists[name] = [value] if equals else []
            sources[name] = flag
            check_limit(len(lists), MAX_KEYS, "flags")
            room = 0 if equals or (argument and argument.kind is bool) else 1
        elif possible_flags(word) and is_all_unknown(word):
            for flag in possible_flags(word):
                lists[name_of(flag)], sources[name_of(flag)] = [unknown(unknown_names(word)[0])], flag
            current, room = [], 0
        elif is_all_unknown(word) and not room:
            if unknown_names(word) != ["@"]:
                found.note(f"{word} is set outside the script, and was taken to add no flag")
        else:
            current.append(word)
            room = 0
    return {name: _value_of_words(name, given) for name, given in lists.items()}, sources


def _value_of_words(name: str, words: list[str]) -> Any:
    argument = _by_spelling().get(name)
    if not words:
        return True
    if argument and argument.kind is bool and not (is_unknown(words[0]) or words[0].lower() in ("true", "false")):
        return True
    return words[0] if len(words) == 1 or (argument and argument.kind is not list) else words


def _is_none(argument: Argument, value: Any) -> bool:
    is_a_choice = argument.name in ("position_embedding_type", "moe_router_load_balancing_type") and value == "none"
    return value is None or value == [] or (isinstance(value, str) and value in _NONE and not is_a_choice)


def _typed(argument: Argument, spelling: str, value: Any) -> Any:
    if unsettled := [each for each in (value if isinstance(value, list) else [value]) if is_unknown(each)]:
        return unsettled[0]
    if argument.kind is bool:
        negated = argument.default and spelling != argument.name
        return parse_bool(value) != bool(negated)
    if argument.kind is list:
        return re.findall(r"[\w+.]+", str(value))
    if argument.name in ("fp8", "fp4") and value in (False, "False"):
        return None
    if value is True and argument.name not in ("fp8", "fp4"):
        raise InputError("it has no value", fix="If that is a variable, see that the script sets it.")
    if argument.kind is str:
        text = str(value)
        word = re.sub(r"^(?:torch|AttnBackend)\.", "", text)
        return _DTYPES.get(word, word) if argument.name.endswith(("dtype", "backend")) else text
    if isinstance(value, list | tuple) or str(value).startswith("["):  # forks take a count of experts for each layer
        value = next(iter(re.findall(r"[\d.e-]+", str(value))), shown(value))
    if argument.kind is float:
        return _real(value)
    number = parse_count(value.removesuffix(".0") if isinstance(value, str) else value, lambda _: None)
    if argument.key.startswith(("layout.", "train.")) and number < 1:
        raise InputError(f"must be at least 1, got {number}")
    return number


def _real(value: Any) -> float:
    """As Python reads it, since Megatron does: 0.001 is not a thousand."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = value
    return parse_real(number, lambda _: None)
