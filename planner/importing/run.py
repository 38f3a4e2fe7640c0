"""The way in: files or pasted texts to an imported run."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from ...models.base.errors import InputError
from ...models.files.text import PathLike
from .imported import REQUIRED, ImportedRun


def import_run(
    files: PathLike | Iterable[PathLike], overrides: Mapping[str, Any] | None = None, required: Iterable[str] = REQUIRED
) -> ImportedRun:
    """Reads the launch scripts, configs and logs of one run. `overrides`, by dotted job key, fill gaps and win."""
    from .reading import read_files

    paths = [files] if isinstance(files, str | os.PathLike) else list(files)
    if not paths:
        raise InputError("there is nothing to import", fix="Give a launch script, a config or a log.")
    return read_files(paths, overrides, required)


def import_texts(
    texts: Iterable[tuple[str, str]], overrides: Mapping[str, Any] | None = None, required: Iterable[str] = REQUIRED
) -> ImportedRun:
    """The same for pairs of a name and a text. Neither the disk nor the Hub is read."""
    from .reading import read_texts

    if not (pairs := list(texts)):
        raise InputError("there is nothing to import", fix="Give a launch script, a config or a log.")
    return read_texts(pairs, overrides, required)
