"""What a file is, by its content."""

import os
import re
from pathlib import PurePath
from typing import Literal

from ...models.base.errors import InputError
from ...models.base.limits import MAX_JOB_BYTES
from ...models.base.scalars import key_name
from ...models.files.documents import parse_document
from ...models.files.text import PathLike, plain_text, read_start, without_colours

Kind = Literal["job", "log", "script", "python", "config"]

START_BYTES = MAX_JOB_BYTES
_JOB_SECTIONS = frozenset({"name", "model", "cluster", "train", "software", "layout", "search", "reliability"})
# Each needs a figure or a whole banner, since scripts and configs quote the words of logs.
LOG_LINE = re.compile(
    r"iteration[ =:]++\d++ ?/ *+\d++ \||-{4} arguments -{4}|  [a-z]\w++ \.{8,200}+ \w|memory \(MB\) \| allocated: \d"
    r"|:::MLLOG \{|\[titan\] \d|step: ++\d++ .{0,80}loss: |train_step_timing in s[:=] ?\d|\[NeMo [IWE] \d"
    r"|out of memory\. Tried to allocate \d|\*{5} Running training|['\"]train_runtime['\"]: '?\d|\{'loss': '?\d"
    r"|using world size: \d|Step Time ?: \d|per.iteration.\(?ms\)?[:=] *+\d|\d\] \[INFO\] \[|\[INFO\|\w++\.py:\d"
    r"|\d (?:s/it|it/s)\]|\d(?:s/it|it/s)[],]|step \d++ \| (?:epoch|loss) |Building \d-D device mesh"
    r"|CUDA error: out of memory|device mesh with parallelism: \w"
)
_SHELL_LINE = re.compile(
    r"^[ \t]*+(?:#!.*\b(?:ba|z|da)?sh\b|#SBATCH\b|(?:\$ )?(?:[A-Za-z_]\w*+=\S*+ ++)*+(?:export|srun|sbatch|torchrun"
    r"|deepspeed|accelerate|mpirun|python[\d.]*+|swift|megatron|llamafactory-cli|axolotl|automodel|source|bash|sh|uv"
    r"|\./\S++) ++[^\s=:]|--[a-z][\w.-]++(?:[ =]|$)|[A-Z_][A-Z0-9_]*+\+?=\S|\S{1,200}\.py ++--)",
    re.MULTILINE,
)
_SCRIPT_START = re.compile(r"\s*+#!.*sh\b|(?:[ \t]*+(?:#.*+)?\n)*?#SBATCH")
_PYTHON_LINE = re.compile(r"^(?:from [\w.]++ import |import [\w.]++(?: as \w++)?$|def \w++\()", re.MULTILINE)
_REMARK = re.compile(r"^[ \t]*+(?:#|echo |printf |grep ).*", re.MULTILINE)
_BY_SUFFIX: dict[str, Kind] = {
    **dict.fromkeys((".sh", ".bash", ".sbatch", ".slurm", ".sub", ".pbs", ".args"), "script"),
    **dict.fromkeys((".yaml", ".yml", ".json", ".toml"), "config"),
    ".py": "python",
}
_LOG_SUFFIXES = (".log", ".out", ".err")
_MEASURED_RUN = re.compile(r'[\s\[]*+\{[^\n]*?"(?:measured|step_time_s)"')
_COLLECTIVE_TEST = re.compile(r"algbw +busbw")


def kind_of(start: str, name: str = "") -> Kind | None:
    """From a text's start. The name's suffix only settles what the content leaves open."""
    suffixes = [suffix.lower() for suffix in PurePath(name).suffixes if suffix != ".gz"]
    named = _BY_SUFFIX.get(suffix := "".join(suffixes[-1:]))
    start = without_colours(start).replace("\xa0", " ")
    if not start.strip() or _MEASURED_RUN.match(start):  # whose notes may quote a log
        return None
    if named != "python" and LOG_LINE.search(_REMARK.sub("", start)):
        return "log"
    if _SCRIPT_START.match(start) and named != "python":
        return "script"
    if suffix in _LOG_SUFFIXES and not _COLLECTIVE_TEST.search(start):
        return "log"  # its first steps may come after much else
    if keys := top_keys(start, suffix if named == "config" else ""):
        if _is_job(keys):
            return "job"
        if named == "config" or not any(key.startswith("_") or "=" in key for key in keys):
            return "script" if _is_assignments(start) and named != "config" else "config"
    if named in ("config", "python"):
        return named
    if _PYTHON_LINE.search(start) and named != "script":
        return "python"
    return "script" if _SHELL_LINE.search(start) else named


def is_foreign(path: PathLike) -> bool:
    """Whether to import this file. A job, and what cannot be read at all, are left to the job's own reader."""
    expanded = os.path.expanduser(path)  # noqa: PTH111
    if not os.path.isfile(expanded):  # noqa: PTH113 (a pipe can be read only once)
        return os.path.isfile(os.path.join(expanded, "launch.sh"))  # noqa: PTH113, PTH118
    try:
        return is_foreign_text(read_start(path, START_BYTES), os.fspath(path))
    except InputError:
        return False


def is_foreign_text(text: str, name: str = "") -> bool:
    start = plain_text(text[:START_BYTES])
    kind = kind_of(start, name)
    if kind == "config":
        keys = top_keys(start, PurePath(name).suffix)
        if keys is None:  # a job with a slip in it must get the job's own error
            return not re.search(r"""^[\s\["{]*+(cluster|train|layout)\b["\]]?\s*+([:.]|$)""", start, re.I | re.M)
        return bool(keys) and "model_type" not in keys and not keys.keys() <= _JOB_SECTIONS
    return kind not in ("job", None)


def top_keys(text: str, suffix: str) -> dict[str, object] | None:
    try:
        return {key_name(key): value for key, value in parse_document(text, suffix).items()}
    except InputError:
        return None


def _is_job(keys: dict[str, object]) -> bool:
    """Other tools have `model` and `train` too, but none has `cluster` or `layout` beside them."""
    sections = {key.partition(".")[0] for key in keys}
    if sections & {"cluster", "layout", "software", "search"}:
        return len(sections & _JOB_SECTIONS) >= len(sections) / 2
    plain_model = isinstance(keys.get("model"), str) and sections <= _JOB_SECTIONS | {"gpu", "num_gpus", "seq_len"}
    return plain_model or sections == {"train"}


def _is_assignments(text: str) -> bool:
    """`A=1` is TOML too, but TOML is written with tables and spaces."""
    return bool(_SHELL_LINE.search(text)) and not re.search(r"^\[|^\w++: |^\s*+\{", text, re.MULTILINE)
