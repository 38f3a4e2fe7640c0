"""Hands each file to the reader of its kind."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import chain
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from ...models.base.errors import InputError
from ...models.base.limits import MAX_CONFIG_BYTES, MAX_JOB_BYTES, check_limit
from ...models.base.messages import located, printable, shown
from ...models.base.scalars import key_name, with_key_names
from ...models.files.documents import parse_document
from ...models.files.text import PathLike, opened, plain_text, read_text, text_blocks
from .findings import Basis, Findings, NoSettingsError
from .imported import ImportedRun, dotted, merge
from .kinds import START_BYTES, Kind, kind_of, top_keys
from .sources import Files, Source, on_disk

MAX_FILES = 1000
VARIABLE_PREFIX = "env."  # of an override that gives a script's variable
_ENTRY_OF_A_FOLDER = "launch.sh"


class _Text(NamedTuple):
    source: Source  # of a log, only its start
    kind: Kind
    blocks: Iterable[str] = ()  # of a log, all of it


def read_files(paths: list[PathLike], overrides: Mapping[str, Any] | None, required: Iterable[str]) -> ImportedRun:
    check_limit(len(paths), MAX_FILES, "files of one run")
    with ExitStack() as stack:
        texts = [_file(os.fspath(path), stack) for path in dict.fromkeys(paths)]
        return _read(texts, overrides, True, required)


def read_texts(
    pairs: list[tuple[str, str]], overrides: Mapping[str, Any] | None, required: Iterable[str]
) -> ImportedRun:
    check_limit(len(pairs), MAX_FILES, "files of one run")
    sources = [
        Source(name, plain_text(text.encode(errors="replace").decode().replace("\0", ""))) for name, text in pairs
    ]
    return _read(
        [_Text(each, _kind(each, len(each.text) > START_BYTES), [each.text]) for each in sources],
        overrides,
        False,
        required,
    )


def _file(path: str, stack: ExitStack) -> _Text:
    if os.path.isfile(entry := os.path.join(path, _ENTRY_OF_A_FOLDER)):  # noqa: PTH113, PTH118 (for odd names)
        path = entry
    blocks = _blocks(path)
    stack.callback(blocks.close)  # type: ignore[attr-defined]
    start = Source(path, plain_text(next(blocks, "")), Path(os.path.expanduser(path)).parent)  # noqa: PTH111
    rest = next(blocks, "")
    if (kind := _kind(start, is_long=bool(rest))) == "log":
        return _Text(start, kind, chain([start.text, rest], blocks))
    if os.path.isfile(path):  # noqa: PTH113 (a pipe can be read only once)
        return _Text(start._replace(text=read_text(path, MAX_CONFIG_BYTES)), kind)
    with located(file=path):
        check_limit(len(start.text) + len(rest), START_BYTES, "bytes of a config through a pipe")
    return _Text(start, kind)


def _blocks(path: str) -> Iterator[str]:
    with opened(path) as file:
        yield from text_blocks(file, START_BYTES)


def _kind(source: Source, is_long: bool) -> Kind:
    """Only a log is long and shows nothing of itself at first."""
    kind = kind_of(source.text[:START_BYTES], source.name)
    if is_long and kind in (None, "script") and not source.name.endswith(".sh"):
        return "log"
    if kind:
        return kind
    first = next((line.strip() for line in source.text[:START_BYTES].split("\n") if line.strip()), None)
    problem = f"this is no launch script, config or training log: it starts {shown(first)}" if first else "it is empty"
    raise InputError(problem, file=printable(source.name), fix="docs/checking.md lists what can be imported.")


def _read(
    texts: list[_Text], overrides: Mapping[str, Any] | None, allow_files: bool, required: Iterable[str]
) -> ImportedRun:
    given = {str(key): value for key, value in (overrides or {}).items()}
    variables = {
        key.removeprefix(VARIABLE_PREFIX): str(given.pop(key)) for key in [*given] if key.startswith(VARIABLE_PREFIX)
    }
    launch = [text for text in texts if text.kind != "log"]
    for source, _, _ in launch:
        with located(file=source.name):
            check_limit(len(source.text), MAX_CONFIG_BYTES, "bytes in a script or a config")
    files = Files([text.source for text in launch])
    found = _launch_files(launch, files, variables, any(text.kind != "script" for text in texts))
    if logs := [text for text in texts if text.kind == "log"]:
        from .logs import read_logs

        found += read_logs([(text.source, text.blocks) for text in logs], files)
    return merge(found, {_job_key(key): value for key, value in given.items()}, allow_files, required)


def _job_key(key: str) -> str:
    return ".".join(map(key_name, key.split(".")))


def _launch_files(texts: list[_Text], files: Files, variables: Mapping[str, str], is_mixed: bool) -> list[Findings]:
    """A file that another one names is read through that one, and not again by itself."""
    found: list[Findings] = []
    if scripts := [text.source for text in texts if text.kind == "script"]:
        from .scripts import read_scripts

        found = read_scripts(scripts, files, variables, has_company=is_mixed)
    results: dict[str, list[Findings] | InputError] = {}
    named = set(files.fetched)
    for source, kind, _ in texts:
        if kind != "script" and source.name not in named:
            files.fetched.clear()
            try:
                with located(file=source.name):
                    results[source.name] = _document(source, kind, files)
            except InputError as error:
                results[source.name] = error
            named |= files.fetched - {source.name}
    unnamed = {name: result for name, result in results.items() if name not in named}
    found += [each for result in unnamed.values() if not isinstance(result, InputError) for each in result]
    for name, result in unnamed.items():
        if isinstance(result, NoSettingsError) and found:
            found[0].notes.append(f"{printable(name)} was left out: {result.problem}")
        elif isinstance(result, InputError):
            raise result
    return found


def _document(source: Source, kind: Kind, files: Files) -> list[Findings]:
    suffix = PurePath(source.name).suffix
    if kind == "job":
        return [_job(source, parse_document(source.text[: MAX_JOB_BYTES + 1], suffix))]
    keys = top_keys(source.text, suffix) if "model_type" in source.text and kind == "config" else None
    if keys and "model_type" in keys and keys.keys() & {"architectures", "hidden_size", "text_config", "n_embd"}:
        found = Findings(source.name, "Hugging Face model config")
        found.state("model", keys, "model_type", Basis.PLANNED)
        return [found]
    from .configs import read_config

    return read_config(source, files)


def _job(source: Source, content: dict[str, Any]) -> Findings:
    found = Findings(source.name, "meshplan job")
    for key, value in dotted(with_key_names(content)).items():
        if key == "model" and isinstance(value, str) and (beside := on_disk(value, source.folder)):
            value = str(beside)
        found.state(_job_key(key), value, key, Basis.PLANNED)
    return found
