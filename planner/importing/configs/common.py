"""What several readers state in the same way."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from ....models.base.errors import InputError
from ....models.base.limits import MAX_TOTAL_TOKENS
from ....models.base.messages import located
from ....models.files.documents import parse_document
from ..findings import Basis, Findings, Known, Lacking
from ..kinds import kind_of
from ..sources import Files, Source
from .options import Entries, Options

TRAINER = "run.trainer"  # the program whose arguments fill what an engine's config leaves open
ENGINE = "run.engine"  # DeepSpeed, FSDP1 or FSDP2, under such a program


class Config(NamedTuple):
    """One tool's settings, and where they were found."""

    entries: Entries
    file: str
    folder: Path | None
    files: Files
    absent_prefix: str = ""  # "--" for a command line without a file
    text: str = ""  # with its comments

    def options(self, kind: str) -> Options:
        return Options(self.entries, Findings(self.file, kind), self.absent_prefix)

    def has(self, *keys: str) -> bool:
        """Any of these keys or sections."""
        sections = tuple(f"{key}." for key in keys)
        return any(key in keys or key.startswith(sections) for key in self.entries)


def find_config(files: Files, path: str, folder: Path | None, sign: str) -> Source | None:
    """Where the path leads nowhere, the one given config with the key `sign` is meant, whatever it was saved as."""
    if named := files.find(path, folder):
        return named
    key = re.compile(rf"""^[\s{{,"']*+{sign}["']?\s*+:""", re.MULTILINE)
    given = [each for each in files.given if key.search(each.text) and kind_of(each.text, each.name) == "config"]
    return files.find(given[0].name, None) if len(given) == 1 else None


def content_of(source: Source) -> dict[str, Any]:
    with located(file=source.name):
        try:
            return parse_document(source.text, PurePath(source.name).suffix)
        except InputError:
            if "zero_optimization" in source.text and (content := _as_deepspeed_reads(source.text)):
                return content
            raise


def _as_deepspeed_reads(text: str) -> dict[str, Any] | None:
    """Its parser takes comments and stray commas."""
    import hjson

    with suppress(ValueError, RecursionError, IndexError, OverflowError):
        content = hjson.loads(text) if text.rstrip().endswith("}") else None
        return content if isinstance(content, dict) else None
    return None


def assume(options: Options, job_key: str, value: Any, key: str, why: str = "") -> None:
    """For what a trainer's arguments would settle, where there are none. With `why` it says so."""

    def alone(known: Known) -> Any:
        if known.get(TRAINER):
            return None
        if why:
            options.found.note(why)
        return value

    options.found.later(job_key, alone, options.source(key), Basis.DEFAULT)


def if_known(work_out: Callable[[Known], Any]) -> Callable[[Known], Any]:
    """For a value that is not worth asking for."""

    def or_none(known: Known) -> Any:
        try:
            return work_out(known)
        except Lacking:
            return None

    return or_none


def put_total_tokens(options: Options, *keys: str) -> None:
    def tokens(known: Known) -> int:
        return min(steps * known.count("train.global_batch_size") * known.count("train.seq_len"), MAX_TOTAL_TOKENS)

    if steps := options.size(*keys) or 0:
        options.put("train.total_tokens", if_known(tokens), *keys, at_most=Basis.INFERRED)


def put_data_parallel(options: Options, replicate_key: str, shard_key: str) -> None:
    """FSDP's two degrees. Without a shard degree, it takes the GPUs that are left."""
    replicate, shard = options.size(replicate_key) or 1, options.size(shard_key)

    def shard_size(known: Known) -> int | None:
        if not known.get("layout.zero"):
            return None
        if (dp := known.data_parallel()) % replicate:
            problem = f"{replicate} does not divide the {dp} data-parallel ranks"
            raise InputError(problem, field=options.source(replicate_key), file=options.found.file)
        return dp // replicate * known.count("layout.cp", 1)

    if shard:
        options.put("layout.dp", replicate * shard, shard_key, replicate_key)
    else:
        default_data_parallel(options, shard_key)
    if replicate > 1:
        options.put("layout.shard_size", shard_size, replicate_key)


def default_data_parallel(options: Options, key: str) -> None:
    options.found.later("layout.dp", if_known(Known.data_parallel), options.source(key), Basis.DEFAULT)


def put_routing(options: Options, key: str) -> None:
    """Real routers load experts unevenly, unless `key` forces a balance."""
    routing = "balanced" if options.flag(key) else "dropless"

    def with_experts(known: Known) -> str | None:
        elsewhere = isinstance(model := known.get("model"), str) and "/" in model  # the Hub is not asked for this
        return routing if elsewhere or known.model().experts else None

    options.put("software.routing", if_known(with_experts), key)


def put_offload(options: Options, offloads: bool, *keys: str) -> None:
    """FSDP takes weights, gradients and state to the host together."""
    for part in ("optimizer", "weights"):
        options.put(f"layout.offload.{part}", offloads or None, *keys)


def put_no_master_weights(options: Options, *keys: str) -> None:
    """PyTorch's Adam keeps its moments in the weights' dtype."""
    options.put("train.master_weights", False, *keys)
    options.put("train.optimizer_state_dtype", "bf16", *keys)


def put_optimizer(options: Options, *keys: str) -> None:
    name = options.word(*keys, otherwise="adam")
    options.put("train.optimizer", "muon" if "muon" in name else "adam", *keys)
    if "8bit" in name:
        options.put("train.optimizer_state_dtype", "int8", *keys)
    odd = any(
        word in name for word in ("paged", "4bit", "fp8", "galore", "apollo", "mini", "onebit", "zeroone", "free")
    )
    if odd or not ("adam" in name or "muon" in name):
        options.not_modelled(options.key(*keys) or "", why="priced as Adam")


def lora_targets(names: Sequence[str]) -> list[str]:
    """Without the wildcards and paths that lead to a matrix."""
    last = [part for name in names if (part := name.rpartition(".")[2].strip("*"))]
    return ["all"] if {"all", "all-linear", "_proj", "proj"} & set(last) else list(dict.fromkeys(last))


def inverse(table: Mapping[str, Any]) -> dict[Any, str]:
    return {value: key for key, value in table.items()}
