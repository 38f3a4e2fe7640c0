"""What the small tools that scripts calculate with would print. None: it cannot be told."""

import re
import shlex
from collections.abc import Callable
from pathlib import PurePosixPath

from ..sources import is_unknown
from .arithmetic import calculate
from .variables import Variables

Tool = Callable[[list[str], str, Variables], str | None]  # of its arguments, its input and the variables

_LONGEST_SEQUENCE = 20_000
_FORMAT = re.compile(r"%[-\d.]*+[sdqf]")


def _echo(arguments: list[str], *_: object) -> str:
    options = arguments[0] if arguments and re.fullmatch(r"-[neE]+", arguments[0]) else ""
    text = " ".join(arguments[bool(options) :])
    return (text.replace("\\n", "\n") if "e" in options else text) + "\n" * ("n" not in options)


def _printf(arguments: list[str], *_: object) -> str:
    form, *values = arguments or [""]
    parts = _FORMAT.split(form.replace("\\n", "\n")[:1000])
    if not (places := len(parts) - 1):
        return parts[0]
    values = [shlex.quote(value) for value in values] if "%q" in form else values
    rows = ([*values[at : at + places], *[""] * places] for at in range(0, len(values) or 1, places))
    return "".join("".join(map("".join, zip(parts[:-1], row, strict=False))) + parts[-1] for row in rows)


def _xargs(arguments: list[str], text: str, variables: Variables) -> str | None:
    name, *first = arguments or ["echo"]
    try:
        return TOOLS[name]([*first, *shlex.split(text)], "", variables) if name in ("echo", "printf") else None
    except ValueError:
        return None


def _seq(arguments: list[str], *_: object) -> str | None:
    separator = "\n"
    if arguments and arguments[0].startswith("-s"):
        separator, arguments = arguments[0][2:] or "".join(arguments[1:2]), arguments[1 if arguments[0][2:] else 2 :]
    if not (0 < len(arguments) < 4 and all(re.fullmatch(r"-?\d{1,9}", word) for word in arguments)):
        return None
    first, *step, last = map(int, ["1", *arguments] if len(arguments) == 1 else arguments)
    numbers = range(first, last + 1, max(step[0], 1) if step else 1)
    return separator[:8].join(map(str, numbers)) + "\n" if len(numbers) <= _LONGEST_SEQUENCE else None


def _wc(arguments: list[str], text: str, _: Variables) -> str | None:
    return {"-l": str(text.count("\n")), "-w": str(len(text.split()))}.get(" ".join(arguments))


def _tr(arguments: list[str], text: str, _: Variables) -> str | None:
    match [word.replace("\\n", "\n") for word in arguments]:
        case ["[:upper:]" | "A-Z", "[:lower:]" | "a-z"]:
            return text.lower()
        case ["[:lower:]" | "a-z", "[:upper:]" | "A-Z"]:
            return text.upper()
        case ["-d", gone]:
            return "".join(letter for letter in text if letter not in gone)
        case [old, new] if len(old) == len(new):
            return text.translate(str.maketrans(old, new))
    return None


def _awk(arguments: list[str], text: str, _: Variables) -> str | None:
    """Counting the fields of a list, or a calculation."""
    program = re.sub(r"\s", "", " ".join(arguments))
    if counted := re.fullmatch(r"-F(.)\{printNF\}", program):
        return str(len(text.split(counted[1])))
    formula = re.fullmatch(r"BEGIN\{print(?:int)?([\d()*+-]*+)\}", program)
    return calculate(formula[1], str) if formula else None


def _hosts(arguments: list[str], _: str, variables: Variables) -> str | None:
    nodes = variables.text("SLURM_NNODES")
    if arguments[:1] != ["show"] or not re.fullmatch(r"\d{1,5}", nodes) or int(nodes) > _LONGEST_SEQUENCE:
        return None
    return "".join(f"host{number}\n" for number in range(int(nodes)))


def _gpus(arguments: list[str], _: str, variables: Variables) -> str | None:
    gpus = variables.text("SLURM_GPUS_ON_NODE")
    lists = {"-L", "--list-gpus"} & {*arguments} or "--query-gpu=name" in arguments
    return "GPU\n" * int(gpus) if lists and re.fullmatch(r"\d{1,3}", gpus) else None


def _path(part: Callable[[PurePosixPath], object]) -> Tool:
    return lambda arguments, *_: str(part(PurePosixPath(paths[0]))) if (paths := _operands(arguments)) else None


def _operands(arguments: list[str]) -> list[str]:
    return [word for word in arguments if not word.startswith("-")]


def _of_known_input(tool: Tool) -> Tool:
    return lambda arguments, text, variables: None if is_unknown(text) else tool(arguments, text, variables)


TOOLS: dict[str, Tool] = {
    "echo": _echo,
    "printf": _printf,
    "xargs": _xargs,
    "seq": _seq,
    "expr": lambda arguments, *_: calculate(" ".join(arguments), str),
    "bc": lambda arguments, text, _: None if arguments or "scale" in text else calculate(text, str),
    "wc": _of_known_input(_wc),
    "tr": _of_known_input(_tr),
    "awk": _of_known_input(_awk),
    **dict.fromkeys(("sort", "uniq"), lambda _, text, __: "".join(dict.fromkeys(text.splitlines(True))) or None),
    "scontrol": _hosts,
    "nvidia-smi": _gpus,
    "dirname": _path(lambda path: path.parent),
    "basename": _path(lambda path: path.name),
    **dict.fromkeys(("realpath", "readlink"), _path(lambda path: path)),
    "pwd": lambda *_: ".",
}
