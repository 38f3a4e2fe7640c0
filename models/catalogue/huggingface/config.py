"""Typed access to a config's keys, with its family's defaults behind them."""

import math
import re
from collections.abc import Mapping
from typing import Any

from ...base import limits
from ...base.errors import InputError
from ...base.fields import Reading, as_name, check_range
from ...base.messages import located, nearest, shown
from ...base.scalars import folded, parse_bool, parse_count, parse_real, with_key_names

# Each whole-number key with its limit. A default taken for one of these changes the model's size, and is noted.
SIZE_KEYS = {
    "hidden_size": limits.MAX_WIDTH,
    "num_hidden_layers": limits.MAX_LAYERS,
    "num_attention_heads": limits.MAX_HEADS,
    "num_key_value_heads": limits.MAX_HEADS,
    "head_dim": limits.MAX_HEAD_DIM,
    "vocab_size": limits.MAX_WIDTH,
    "intermediate_size": limits.MAX_WIDTH,
    "intermediate_size_mlp": limits.MAX_WIDTH,
    "n_inner": limits.MAX_WIDTH,
    "n_positions": limits.MAX_POSITIONS,
    "num_experts": limits.MAX_EXPERTS,
    "num_experts_per_tok": limits.MAX_EXPERTS,
    "n_shared_experts": limits.MAX_EXPERTS,
    "moe_intermediate_size": limits.MAX_WIDTH,
    "shared_expert_intermediate_size": limits.MAX_WIDTH,
    "first_k_dense_replace": limits.MAX_LAYERS,
    "num_nextn_predict_layers": limits.MAX_MTP_LAYERS,
    "q_lora_rank": limits.MAX_WIDTH,
    "kv_lora_rank": limits.MAX_WIDTH,
    "qk_nope_head_dim": limits.MAX_HEAD_DIM,
    "qk_rope_head_dim": limits.MAX_HEAD_DIM,
    "v_head_dim": limits.MAX_HEAD_DIM,
    "sliding_window": limits.MAX_POSITIONS,
}
_SPELLINGS = {
    "hidden_size": ("hidden_size", "n_embd", "d_model"),
    "num_hidden_layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("num_key_value_heads", "num_kv_heads", "n_kv_heads"),
    "n_positions": ("n_positions", "max_position_embeddings"),
    "num_experts": ("num_experts", "num_local_experts", "n_routed_experts"),
    "num_experts_per_tok": ("num_experts_per_tok", "experts_per_token"),
    "num_nextn_predict_layers": ("num_nextn_predict_layers", "num_mtp_layers"),
}
_KNOWN_KEYS = frozenset(SIZE_KEYS).union(*_SPELLINGS.values())
_MISSPELLING_CUTOFF = 0.88
_MOST_LEFT = 20  # of the keys that are reported as not carried


class Config:
    def __init__(self, keys: Mapping[str, Any], defaults: Mapping[str, Any], reading: Reading):
        self._keys = keys
        self._defaults = defaults
        self._reading = reading
        self.defaulted: dict[str, Any] = {}  # sizes that were read and that the config does not give
        self.left: list[str] = []  # what the config or its sections state and what is not carried, as "key value"
        self._path = ""
        self._read: set[str] = set()

    def spelling(self, key: str) -> str | None:
        """How the config writes the key, if it has it."""
        found = [name for name in _SPELLINGS.get(key, (key,)) if name in self._keys]
        given = [name for name in found if self._keys[name] is not None] or found
        for other in given[1:]:
            if shown(self._keys[other]) != shown(self._keys[given[0]]):
                raise InputError(f"{given[0]} and {other} mean the same, and differ", fix="Keep one.")
        return given[0] if given else None

    def get(self, key: str) -> Any:
        """A key that is null stays null, as in transformers; only an absent one takes the default."""
        self._read.add(key)
        if spelling := self.spelling(key):
            value = self._keys[spelling]
            return None if isinstance(value, str) and folded(value) in ("", "none", "null") else value
        default = self._defaults.get(key)
        if key in SIZE_KEYS:
            self._refuse_misspelling(key)
            if default:
                self.defaulted[key] = default
        return default

    def optional_count(self, key: str, least: int = 0) -> int | None:
        value = self.get(key)
        most = SIZE_KEYS.get(key, limits.MAX_POSITIONS)
        if value is None or (type(value) is int and least <= value <= most):
            return value
        with located(within=self.spelling(key)):
            number = parse_count(value, self._reading.about(f"model.{key}"))
            check_range(number, least, most)
        return number

    def count(self, key: str, least: int = 1) -> int:
        number = self.optional_count(key, least)
        if number is None:
            raise InputError("missing", field=self.spelling(key) or key, fix="Add it: it has no default.")
        return number

    def number(self, key: str) -> float:
        """Zero where the key is null."""
        value = self.get(key)
        if value is None:
            return 0.0
        with located(within=key):
            return parse_real(value, self._reading.about(f"model.{key}"))

    def real(self, key: str, *, zero: bool = False, most: float = math.inf) -> float | None:
        """A positive number, or with `zero` that too. Here a null takes the default as well."""
        value = self.get(key)
        return self._defaults.get(key) if value is None else self._real(key, value, zero, most)

    def reals(self, key: str) -> list[float] | None:
        items = self.items(key)
        return items and [self._real(key, item, False, math.inf) for item in items]

    def _real(self, key: str, value: object, zero: bool, most: float) -> float:
        with located(within=key):
            number = parse_real(value, self._reading.about(f"model.{key}"))
            if number <= 0 and not zero:
                raise InputError(f"must be above 0, got {shown(value)}")
            check_range(number, 0, most)
        return number

    def flag(self, key: str) -> bool:
        value = self.get(key)
        if value is None or isinstance(value, bool):
            return bool(value)
        with located(within=key):
            return parse_bool(value)

    def items(self, key: str) -> list[Any] | None:
        value = self.get(key)
        if value is not None and not isinstance(value, list | tuple):
            raise InputError(f"expected a list, got {shown(value)}", field=key)
        limits.check_limit(len(value or ()), limits.MAX_LAYERS, "layers", field=key)
        return None if value is None else list(value)

    def counts(self, key: str) -> list[int] | None:
        items = self.items(key)
        with located(within=key):
            return items and [parse_count(item, self._reading.about(f"model.{key}")) for item in items]

    def section(self, key: str, over: "Config | None" = None) -> "Config":
        """With `over`, the section's keys are laid over that one's."""
        value = self.get(key) or {}
        if not isinstance(value, Mapping):
            raise InputError(f"expected keys with values, got {shown(value)}", field=key)
        with located(within=key):
            section = Config({**(over._keys if over else {}), **with_key_names(value)}, {}, self._reading)
        section.left, section._path = self.left, f"{self._path}{key}."
        return section

    def leave(self, *keys: str) -> None:
        """Records that these keys are not carried, if the config has them."""
        for key in keys:
            if key in self._keys and len(self.left) < _MOST_LEFT:
                self._read.add(key)
                self.left.append(as_name(f"{self._path}{key} {shown(self._keys[key])}"))

    def expect(self, key: str, *built: object) -> None:
        """For a key that the family's code fixes: any other value is not carried."""
        if key in self._keys and key not in self._read and self.get(key) not in (None, *built):
            self.leave(key)

    def leave_unread(self, names: re.Pattern[str] | None = None) -> None:
        """Leaves the keys that nothing has read, or those of them with such names, unless they are off."""
        unread = [key for key in self._keys if key not in self._read and (not names or names.match(key[:200]))]
        self.leave(*(key for key in unread if self.get(key)))

    def note(self, text: str) -> None:
        self._reading.note(f"model: {text}")

    def _refuse_misspelling(self, key: str) -> None:
        """A config may hold any key, but one that is a letter away from a missing size is a mistake."""
        alike = [name for name in self._keys if name not in _KNOWN_KEYS and abs(len(name) - len(key)) <= 2]
        if alike and (match := nearest(key, alike, _MISSPELLING_CUTOFF)):
            raise InputError(f"unknown key {shown(match)}", fix=f"Did you mean {key}?")
