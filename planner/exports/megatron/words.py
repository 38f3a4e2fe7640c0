"""Flags, as words on a command line."""

import shlex
from collections.abc import Iterable

Flag = tuple[object, ...]  # a name, then its values


def command_line(flags: Iterable[Flag]) -> str:
    """One line, so that it can be pasted after a command as well as read by xargs."""
    return shlex.join(str(word) for flag in dict.fromkeys(flags) for word in flag)


def layer_pattern(per_layer: Iterable[bool]) -> str:
    return f"[{','.join(str(int(flag)) for flag in per_layer)}]"
