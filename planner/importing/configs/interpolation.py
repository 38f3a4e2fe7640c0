"""`${...}` in a YAML file, as OmegaConf and Primus expand it. What cannot be expanded is a value from outside."""

import math
import re
from collections.abc import Mapping
from typing import Any

from ..sources import is_unknown, unknown
from .options import Entries

_INNERMOST = re.compile(r"\$\{([^${}]*+)\}")
_MOST_HOPS = 8
_LONGEST_VALUE = 1000  # a longer one is no setting, and references to references could grow without bound
_ARITHMETIC = {
    "multiply": math.prod,
    "sum": sum,
    "add": sum,
    "min": min,
    "max": max,
    "divide_floor": lambda numbers: numbers[0] // numbers[1],
    "floor_div": lambda numbers: numbers[0] // numbers[1],
    "divide_ceil": lambda numbers: -(-numbers[0] // numbers[1]),
    "ceil_div": lambda numbers: -(-numbers[0] // numbers[1]),
}


def expanded(entries: Entries, environment: Mapping[str, str]) -> tuple[Entries, dict[str, str]]:
    """Also gives, for each key that took a variable's default, that variable."""
    done: dict[str, Any] = {}
    defaulted: dict[str, str] = {}

    def value_of(key: str, hops: int) -> Any:
        if key not in done:
            value = entries[key].value
            while isinstance(value, str) and (match := _INNERMOST.search(value)):
                if hops > _MOST_HOPS or len(value) > _LONGEST_VALUE:
                    value = unknown(key)
                    break
                part = evaluate(match[1].strip(), key, hops + 1)
                value = part if match[0] == value.strip() else value.replace(match[0], str(part))
                hops += "${" in str(part)
            done[key] = value
        return done[key]

    def variable(name: str, default: str | None, key: str) -> Any:
        if name in environment:
            return environment[name]
        if default is None:
            return unknown(name)
        defaulted[key] = name
        return None if (default := default.strip(" '\"")).lower() in ("null", "none", "") else default

    def evaluate(text: str, key: str, hops: int) -> Any:
        head, colon, rest = text.partition(":")
        if head in ("oc.env", "env") and colon:
            name, comma, default = rest.partition(",")
            return variable(name.strip(), default if comma else None, key)
        if head == "oc.decode":
            return None if rest.strip() == "None" else rest.strip()
        if head in _ARITHMETIC and colon:
            try:
                return _ARITHMETIC[head]([int(number) for number in rest.split(",")])  # type: ignore[operator]
            except (ValueError, ZeroDivisionError, IndexError):
                return rest if is_unknown(rest) else unknown(text)
        if head.isupper():
            return variable(head, rest.removeprefix("-") if colon else None, key)
        dots = len(text) - len(text.lstrip("."))
        path = ".".join([*key.split(".")[:-dots], text[dots:]]) if dots else text
        # A launcher mounts this file under a name of its own, which its references then start with.
        target = next((each for each in (path.lower(), path.lower().partition(".")[2]) if each in entries), None)
        return unknown(text) if target is None else value_of(target, hops)

    return {key: entry._replace(value=value_of(key, 0)) for key, entry in entries.items()}, defaulted
