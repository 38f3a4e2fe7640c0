"""A tool's settings by dotted key, from its file, its command line and its defaults, each with its own spelling."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ....models.base.errors import InputError
from ....models.base.messages import located, shown
from ....models.base.scalars import is_blank, key_name, parse_bool, parse_choice, parse_count, parse_real, tidy
from ....models.files.documents import parse_document
from ..findings import Basis, Findings, Later
from ..sources import is_unknown

T = TypeVar("T")

DTYPES = {
    **dict.fromkeys(("bfloat16", "torch.bfloat16", "bf16mixed", "bf16true"), "bf16"),
    **dict.fromkeys(("float16", "torch.float16", "16", "16mixed", "half"), "fp16"),
    **dict.fromkeys(("float32", "torch.float32", "32", "32true", "float"), "fp32"),
}
# A key that no reader took up is listed if its name has one of these words, and none of the second.
_COSTLY = re.compile(
    r"offload|(?<!dif)fus(ed|ion|e_)|parallel|overlap|checkpointing|recompute|remat|quant|fp[48]|[48]_?bit|graph|compile|bucket"
    r"|prefetch|kernel|shard|precision|dtype|zero|liger|turbo|deepep|flash|attn|attention|async|tiled|chunk|fsdp|moe_"
    r"|expert|freeze|frozen|determin|lora\+|dora|galore|badam|apollo|unsloth|empty_cache|rampup|capacity|symm|mem_"
    r"|gptq|awq|relora$|lisa_n|target_parameters|mixture_of_depths|llama_pro|moe$|flatten|padding_free|batching_strat"
)
_BESIDE_TRAINING = re.compile(
    r"(^|[._])(eval\w*|validat\w+|val|test|save|saving|load|loading|log\w*|wandb|profil\w+|export|checkpoint|ckpt|hub"
    r"|state_dict|tokenizer|dataloader|datasets?|generation|vllm|dropout|seed|hydra|exp_manager|ci|metrics)([._]|$)"
)
_OFF = frozenset(("", "false", "no", "none", "null", "off", "0", "0.0", "[]", "{}", "disabled"))
_FLAG = re.compile(r"--([A-Za-z_][\w.:-]*+)(?:=(.*))?", re.DOTALL)
_ASSIGNMENT = re.compile(r"\+{0,2}([A-Za-z_][\w.]*+)=(.*)", re.DOTALL)


class Entry(NamedTuple):
    value: Any
    source: str  # as its owner writes it
    basis: Basis = Basis.STATED


Entries = dict[str, Entry]


def entries_of(content: Mapping[str, Any], within: str = "", basis: Basis = Basis.STATED) -> Entries:
    entries: Entries = {}
    for name, value in content.items():
        key = f"{within}{key_name(name)}"
        if isinstance(value, Mapping):
            entries |= entries_of(value, f"{key}.", basis)
        else:
            entries[key] = Entry(value, key, basis)
    return entries


def entries_of_words(words: Sequence[str], basis: Basis = Basis.OVERRIDE) -> Entries:
    """`--key value`, `--key=value`, `--switch`, `--no-switch`, `--key a b`, and Hydra's `+key=value`."""
    groups: list[tuple[str, str, list[str]]] = []
    takes_values = False
    for word in words:
        if flag := _FLAG.fullmatch(word):
            groups.append((flag[1], f"--{flag[1]}", [] if flag[2] is None else [flag[2]]))
            takes_values = flag[2] is None
        elif (pair := _ASSIGNMENT.fullmatch(word)) and not (takes_values and not groups[-1][2]):
            groups.append((pair[1], pair[1], [pair[2]]))
            takes_values = False
        elif takes_values:
            groups[-1][2].append(word)
    entries: Entries = {}
    for name, source, values in groups:
        key, value = key_name(name), _typed(values[0]) if len(values) == 1 else values or True
        if not values and (negated := re.fullmatch(r"(.*\.)?no_(.+)", key)):
            key, value = f"{negated[1] or ''}{negated[2]}", False
        inner = entries_of(value, f"{key}.", basis) if isinstance(value, dict) else {key: Entry(value, key, basis)}
        entries |= {each: it._replace(source=f"{source} {each[len(key) + 1 :]}".strip()) for each, it in inner.items()}
    return entries


def _typed(word: str) -> Any:
    if word.lstrip().startswith("{"):
        try:
            return parse_document(word, ".yaml")
        except InputError:
            return word
    return None if word.lower() in ("null", "") or word == "None" else word


def is_on(value: object) -> bool:
    return value is not None and str(value).strip().lower() not in _OFF


class Options:
    """Getters take synonyms, and the surest one that is set counts. They give `otherwise` for a value from outside."""

    def __init__(self, entries: Mapping[str, Entry], found: Findings, absent_prefix: str = ""):
        self.entries, self.found = dict(entries), found
        self._absent_prefix = absent_prefix  # "--" where a new setting would be a flag
        self._read: set[str] = set()
        self._outside: dict[str, bool] = {}  # keys that were read and are set elsewhere: whether a flag is asked for

    def add_defaults(self, defaults: Mapping[str, Any]) -> None:
        for key, value in defaults.items():
            if key not in self.entries or is_blank(self.entries[key].value):
                self.entries[key] = Entry(value, self.source(key), Basis.DEFAULT)

    def key(self, *keys: str) -> str | None:
        self._read.update(keys)
        present = [key for key in keys if key in self.entries and not is_blank(self.entries[key].value)]
        return max(present, key=lambda key: self.entries[key].basis, default=None)

    def has(self, *keys: str) -> bool:
        """Whether the user set one."""
        return (key := self.key(*keys)) is not None and self.entries[key].basis > Basis.DEFAULT

    def under(self, section: str) -> list[str]:
        return [key for key in self.entries if key.startswith(f"{section}.")]

    def source(self, *keys: str) -> str:
        key = self.key(*keys) or keys[0]
        return self.entries[key].source if key in self.entries else f"{self._absent_prefix}{key}"

    def written(self, key: str) -> Any:
        """For a name or a path, of which a part may be set elsewhere."""
        return self.entries[key].value if self.key(key) else None

    def raw(self, *keys: str) -> Any:
        if (key := self.key(*keys)) is None:
            return None
        if is_unknown(value := self.entries[key].value):
            self._outside.setdefault(key, False)
        return value

    def parsed(self, keys: Sequence[str], parse: Callable[[Any], T], otherwise: T) -> T:
        if (value := self.raw(*keys)) is None or is_unknown(value):
            return otherwise
        with located(file=self.found.file, within=self.source(*keys)):
            return parse(value)

    def count(self, *keys: str, otherwise: int = 1, least: int = 1) -> int:
        def parse(value: object) -> int:
            if (number := parse_count(value, self.found.note)) < least:
                raise InputError(f"must be at least {least}, got {shown(value)}")
            return number

        return self.parsed(keys, parse, otherwise)

    def size(self, *keys: str) -> int | None:
        """None also for 0 and -1, by which tools say that it follows from the rest."""
        return max(self.count(*keys, otherwise=0, least=-1), 0) or None

    def real(self, *keys: str, otherwise: float) -> float:
        return self.parsed(keys, lambda value: parse_real(value, self.found.note), otherwise)

    def flag(self, *keys: str, otherwise: bool = False) -> bool:
        return self.parsed(keys, parse_bool, otherwise)

    def word(self, *keys: str, otherwise: str = "") -> str:
        return self.parsed(keys, lambda value: tidy(str(value)).lower(), otherwise)

    def names(self, *keys: str) -> list[str]:
        """A list, or names between commas or spaces."""
        return self.parsed(keys, lambda value: re.findall(r"[^\s,\[\]()'\"]++", str(value)), [])

    def choice(self, *keys: str, among: Mapping[str, T], otherwise: T) -> T:
        return self.parsed(keys, lambda value: among[parse_choice(value, tuple(among))], otherwise)

    def dtype(self, *keys: str, otherwise: str) -> str:
        if self.word(*keys) == "auto":
            return otherwise
        return self.parsed(keys, lambda value: parse_choice(value, ("bf16", "fp16", "fp32"), DTYPES), otherwise)

    def put(self, job_key: str, value: Any, *keys: str, at_most: Basis = Basis.OVERRIDE) -> None:
        """States what follows from these keys, as surely as they were set. A callable waits for the other files."""
        outside = [key for key in keys if is_unknown(self.raw(key))]
        for key in outside:
            self._outside[key] = True
            self.found.ask(job_key, f"{self.source(key)} is {self.raw(key)}, which is set elsewhere")
        if not outside:
            basis = min(self.entries[surest].basis, at_most) if (surest := self.key(*keys)) else Basis.DEFAULT
            self.found.state(job_key, Later(value) if callable(value) else value, self.source(*keys), basis)

    def put_count(self, job_key: str, *keys: str, otherwise: int = 1) -> int:
        self.put(job_key, count := self.count(*keys, otherwise=otherwise), *keys)
        return count

    def not_modelled(self, *keys: str, why: str = "") -> None:
        """Those of them that the user turned on."""
        for key in keys:
            if self.has(key) and is_on(self.raw(key)):
                self.list_key(key, why)

    def list_key(self, key: str, why: str = "") -> None:
        value = self.raw(key)
        text = str(value).lower() if isinstance(value, bool) else str(value)[:120]
        self.found.not_modelled(f"{self.source(key)}: {text}{f' ({why})' if why else ''}")

    def ignore(self, *keys: str) -> None:
        """They change nothing here. A section's name covers its keys."""
        self._read.update(keys, *map(self.under, keys))

    def unread(self) -> Iterator[str]:
        return (key for key in list(self.entries) if key not in self._read)

    def finish(self) -> Findings:
        """No setting that may cost memory or time is dropped, not even one that is newer than its reader."""
        for key in [key for key, asked in self._outside.items() if not asked]:
            self.found.note(f"{self.source(key)} is {self.raw(key)}, which is set elsewhere; it was taken as absent")
        self.not_modelled(*(key for key in self.unread() if _COSTLY.search(key) and not _BESIDE_TRAINING.search(key)))
        return self.found


def below(entries: Mapping[str, Entry], sections: Iterable[str]) -> Entries:
    """The keys under these sections, without them. They keep their spelling, and a later section wins."""
    return {
        key.removeprefix(f"{section}."): entry
        for section in sections
        for key, entry in entries.items()
        if key.startswith(f"{section}.")
    }
