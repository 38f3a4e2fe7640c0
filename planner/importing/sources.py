"""What readers are given: texts, the commands of scripts, and a way to the files that those name."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ...models.base.limits import MAX_CONFIG_BYTES
from ...models.files.text import read_text

# A value that a script takes from outside stays in its word, as the variable's name between these two marks.
UNKNOWN_OPENS, UNKNOWN_CLOSES = "\ue000", "\ue001"
_OR = "\ue002"  # before each flag that an unknown value may hold
_UNKNOWN = re.compile(f"{UNKNOWN_OPENS}([^{UNKNOWN_CLOSES}{_OR}]*+)([^{UNKNOWN_CLOSES}]*+){UNKNOWN_CLOSES}")
# Within the marks nothing may be special to the shell, since `eval` parses a word again.
_HIDDEN = {ord(sign): 0xE100 + ord(sign) for sign in " \t\n\"#$&'()*;<>?[\\]`{|}!"}
_SHOWN = {hidden: sign for sign, hidden in _HIDDEN.items()}


class Source(NamedTuple):
    name: str  # the path as it was given, or a label for pasted text
    text: str
    folder: Path | None = None  # where the files that it names are looked for; None: nothing is read from disk


class Command(NamedTuple):
    """A training program as a script would start it, less srun, torchrun and the like."""

    words: tuple[str, ...]  # ("train.py", "--bf16"), ("torchtitan.train", ...) for a module, ("swift", "sft", ...)
    environment: Mapping[str, str]  # every variable that the script has set by then
    file: str
    folder: Path | None = None
    launcher: tuple[str, ...] = ()  # the innermost, with its options: ("accelerate", "launch", "--config_file", "x")


def unknown(name: str, flags: Iterable[str] = ()) -> str:
    """`flags` are those that it has under some branches of its script."""
    return f"{UNKNOWN_OPENS}{_OR.join((name, *flags)).translate(_HIDDEN)}{UNKNOWN_CLOSES}"


def undecided(name: str) -> str:
    """A value that depends on this variable or command. Unlike a variable that is not set, it takes no default."""
    return unknown(name, [""])


def is_unset(word: str) -> bool:
    return is_all_unknown(word) and word.count(UNKNOWN_OPENS) == 1 and _OR not in word


def unknown_names(word: str) -> list[str]:
    return [name.translate(_SHOWN) for name, _ in _UNKNOWN.findall(word)]


def possible_flags(word: str) -> list[str]:
    return [flag for _, flags in _UNKNOWN.findall(word) for flag in flags.split(_OR) if flag]


def is_all_unknown(word: str) -> bool:
    return bool(word) and not _UNKNOWN.sub("", word)


def is_unknown(word: object) -> bool:
    return isinstance(word, str) and UNKNOWN_OPENS in word


def spelt(word: str) -> str:
    """For a message: an unknown value as `$NAME`."""
    return _UNKNOWN.sub(r"$\1", word).translate(_SHOWN)


@dataclass
class Files:
    """Finds a file that another names: among those given or written by a script, and else on disk."""

    given: list[Source] = field(default_factory=list)
    fetched: set[str] = field(default_factory=set)  # the names of those that were asked for

    def find(self, path: str, folder: Path | None) -> Source | None:
        """`path` may start with an unknown folder."""
        name = PurePosixPath(path).name
        for source in reversed(self.given):
            if PurePosixPath(source.name).name == name:
                self.fetched.add(source.name)
                return source
        found = on_disk(path, folder)
        return None if found is None else Source(str(found), read_text(found, MAX_CONFIG_BYTES), found.parent)


def on_disk(path: str, folder: Path | None) -> Path | None:
    """Launch files name others from the working folder, from their own, or from their repository's root."""
    if folder is None or not path:
        return None
    path = path.rpartition(UNKNOWN_CLOSES)[2].lstrip("/") if is_unknown(path) else path
    places = [base / path for base in (folder, Path(), *folder.absolute().parents)] + [folder / Path(path).name]
    return next((place for place in places if os.path.isfile(place)), None)  # noqa: PTH113 (Path's raises on odd names)
