"""From a reference to a model, of any kind, to its architecture."""

import json
import os
import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from ..architecture.model import Architecture
from ..base.errors import InputError
from ..base.fields import Reading, as_name
from ..base.limits import MAX_CONFIG_BYTES
from ..base.messages import located, nearest, shown
from ..base.scalars import folded, with_key_names
from ..files.documents import read_document
from .huggingface.defaults import numerics_of
from .huggingface.hub import CONFIG_FILE, download_config
from .huggingface.reader import read_config
from .stored import is_stored_model, model_from_dict

_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}(@[\w./-]{1,100})?", re.ASCII)
_CONFIG_SUFFIXES = (".json", ".yaml", ".yml", ".toml")


def builtin_models() -> tuple[Architecture, ...]:
    return tuple(map(_builtin, _entries()))


def model_credit(name: str) -> str | None:
    """Who made a built-in model, and where its shapes and numerics were read."""
    return _entries()[name]["credit"] if name in _entries() else None


def load_model(
    reference: object,
    *,
    folder: Path | None = None,
    allow_files: bool = True,
    infer_family: bool = False,
    notes: list[str] | None = None,
) -> Architecture:
    """Reads a built-in name, a config.json or its folder (relative to `folder`), a Hub id, or a config itself.

    Without `allow_files`, only built-in names and inline configs are read, and transformers is never asked to build
    a family that is not known. With `infer_family`, a config that does not name its family is judged by its keys.
    Whatever was assumed is appended to `notes`.
    """
    reading = Reading([] if notes is None else notes)
    if isinstance(reference, Architecture):
        return reference
    if isinstance(reference, Mapping):
        return _from_content(reference, None, infer_family, reading, may_build=allow_files)
    if not isinstance(reference, str | os.PathLike):
        raise InputError(f"expected a model's name, path or config, got {shown(reference)}")
    text = os.fspath(reference).strip()
    builtin = _by_spelling().get(folded(text)) if isinstance(reference, str) else None
    path = _config_path(text, folder) if allow_files else None
    if builtin:
        if path:
            reading.note(f"model: {shown(text)} was taken as the built-in model; for the local one, write ./{text}")
        return _builtin(builtin)
    if path:
        name = path.absolute().parent.name if path.name.lower() == CONFIG_FILE else path.stem
        return _from_file(path, str(path), name, infer_family, reading)
    if allow_files and _is_hub_id(text, folder):
        return _from_file(download_config(text), text, text, infer_family, reading)
    raise _unknown_model(text, folder, allow_files)


def _from_file(path: Path, label: str, name: str, infer_family: bool, reading: Reading) -> Architecture:
    content = read_document(path, MAX_CONFIG_BYTES)
    with located(file=label):
        return _from_content(content, as_name(name), infer_family, reading, may_build=True)


def _from_content(
    content: Mapping[str, Any], name: str | None, infer_family: bool, reading: Reading, may_build: bool
) -> Architecture:
    keys = with_key_names(content)
    return model_from_dict(keys) if is_stored_model(keys) else read_config(keys, name, reading, infer_family, may_build)


def _config_path(text: str, folder: Path | None) -> Path | None:
    # os.path, since it answers False where Path raises: for names too long, or with NUL in them.
    for spelling in (text, text.replace("\\", "/")):  # a job written on Windows
        path = Path(folder or "", os.path.expanduser(spelling))  # noqa: PTH111
        if os.path.isdir(path):  # noqa: PTH112
            path /= CONFIG_FILE
        if text and os.path.exists(path):  # noqa: PTH110
            return path
    return None


def _is_hub_id(text: str, folder: Path | None) -> bool:
    """A mistyped path is not sent to the Hub."""
    if not _HUB_ID.fullmatch(text) or text.lower().endswith(_CONFIG_SUFFIXES):
        return False
    return not os.path.isdir(Path(folder or "", text))  # noqa: PTH112


def _unknown_model(text: str, folder: Path | None, allow_files: bool) -> InputError:
    match = nearest(text.rpartition("/")[2], _entries())
    fix = f"{f'Did you mean {match}? ' if match else ''}`meshplan models` lists the built-in ones."
    if not allow_files:
        problem = f"no built-in model is called {shown(text)}, and neither files nor the Hub are read here"
        return InputError(problem, fix=f"{fix} Or give the config inline.")
    if "/" in text or "\\" in text or text.lower().endswith(_CONFIG_SUFFIXES):
        fix = f"Name a {CONFIG_FILE} or its folder, relative to {shown(str((folder or Path()).absolute()))}."
        return InputError(f"there is no model config at {shown(text)}", fix=fix)
    return InputError(f"{shown(text)} is no built-in model, config file or Hub id (owner/name)", fix=fix)


@cache
def _entries() -> dict[str, Any]:
    return json.loads(files(__package__).joinpath("data/models.json").read_bytes())["models"]


@cache
def _by_spelling() -> dict[str, str]:
    return {folded(name): name for name in _entries()}


@cache
def _builtin(name: str) -> Architecture:
    entry = _entries()[name]
    model = read_config(entry["config"], name, Reading())
    numerics = numerics_of(model).model_copy(update={"assumed": entry.get("assumed")})
    return model.model_copy(update={"numerics": numerics})
