"""Typed access to a config's keys, with its family's defaults behind them."""

import math
import re
from collections.abc import Mapping
from copy import copy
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
    **dict.fromkeys(("moe_shared_expert_intermediate_size", "shared_intermediate_size"), limits.MAX_WIDTH),
    **dict.fromkeys(("moe_latent_size", "o_lora_rank", "hc_lowrank", "ple_embed_dim"), limits.MAX_WIDTH),
    **dict.fromkeys(("hidden_size_per_layer_input", "vocab_size_per_layer_input"), limits.MAX_WIDTH),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "linear_num_heads"), limits.MAX_HEADS),
    **dict.fromkeys(("mamba_num_heads", "n_groups", "index_n_heads", "indexer_n_heads", "o_groups"), limits.MAX_HEADS),
    **dict.fromkeys(("hc_mult", "hc_count", "heads_per_ngram", "num_global_key_value_heads"), limits.MAX_HEADS),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "linear_head_dim"), limits.MAX_HEAD_DIM),
    **dict.fromkeys(("mamba_head_dim", "ssm_state_size", "global_head_dim"), limits.MAX_HEAD_DIM),
    **dict.fromkeys(
        ("index_head_dim", "indexer_head_dim", "linear_conv_kernel_dim", "conv_kernel"), limits.MAX_HEAD_DIM
    ),
    **dict.fromkeys(("index_topk", "indexer_budget", "ngram_vocab_size_base"), limits.MAX_POSITIONS),
}
_SPELLINGS = {
    "hidden_size": ("hidden_size", "n_embd", "d_model"),
    "num_hidden_layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("num_key_value_heads", "num_kv_heads", "n_kv_heads"),
    "n_positions": ("n_positions", "max_position_embeddings"),
    "num_experts": ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": (
        "num_experts_per_tok",
        "experts_per_token",
        "num_experts_per_token",
        "moe_k",
        "top_k_experts",
    ),
    "n_shared_experts": ("n_shared_experts", "num_shared_experts", "moe_num_shared_experts"),
    "n_group": ("n_group", "num_expert_group"),
    "norm_topk_prob": ("norm_topk_prob", "moe_renormalize"),
    "rope_local_base_freq": ("rope_local_base_freq", "swa_rope_theta"),
    "layer_types": ("layer_types", "layers_block_type"),
    "mamba_num_heads": ("mamba_num_heads", "mamba_n_heads"),
    "mamba_head_dim": ("mamba_head_dim", "mamba_d_head"),
    "ssm_state_size": ("ssm_state_size", "mamba_d_state"),
    "n_groups": ("n_groups", "mamba_n_groups"),
    "conv_kernel": ("conv_kernel", "mamba_d_conv"),
    "use_conv_bias": ("use_conv_bias", "mamba_conv_bias"),
    "chunk_size": ("chunk_size", "mamba_chunk_size"),
    "time_step_min": ("time_step_min", "mamba_dt_min"),
    "time_step_max": ("time_step_max", "mamba_dt_max"),
    "time_step_floor": ("time_step_floor", "mamba_dt_init_floor"),
    "time_step_limit": ("time_step_limit", "mamba_dt_limit"),
    "num_nextn_predict_layers": ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"),
}
_KNOWN_KEYS = frozenset(SIZE_KEYS).union(*_SPELLINGS.values())
_MISSPELLING_CUTOFF = 0.88
_OFF_AS_TEXT = ("0", "0.0", "false", "False")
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
        self._read.update(_SPELLINGS.get(key, (key,)))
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
        return self._defaults.get(key) if value is None else self.checked_real(key, value, zero, most)

    def reals(self, key: str) -> list[float] | None:
        items = self.items(key)
        return items and [self.checked_real(key, item, False, math.inf) for item in items]

    def checked_real(self, key: str, value: object, zero: bool = False, most: float = math.inf) -> float:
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

    def like_default(self, key: str) -> bool | int | float:
        default = self._defaults[key]
        if isinstance(default, bool):
            return self.flag(key)
        if self.get(key) is None:
            return default
        return self.count(key, least=0) if isinstance(default, int) else self.real(key, zero=True) or 0.0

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

    def section(self, key: str, over: "Config | None" = None, defaults: Mapping[str, Any] | None = None) -> "Config":
        """With `over`, the section's keys are laid over that one's."""
        value = self.get(key) or {}
        if not isinstance(value, Mapping):
            raise InputError(f"expected keys with values, got {shown(value)}", field=key)
        with located(within=key):
            section = Config({**(over._keys if over else {}), **with_key_names(value)}, defaults or {}, self._reading)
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
        if key not in self._keys or key in self._read or (value := self.get(key)) in (None, *built):
            return
        if not isinstance(value, str) or folded(value) not in (folded(str(each)) for each in built):
            self.leave(key)

    def leave_unread(self, names: re.Pattern[str] | None = None) -> None:
        """Leaves the keys that nothing has read, or those of them with such names, unless they are off."""
        unread = [key for key in self._keys if key not in self._read and (not names or names.match(key[:200]))]
        self.leave(*(key for key in unread if (value := self.get(key)) and value not in _OFF_AS_TEXT))

    def names(self) -> list[str]:
        return list(self._keys)

    def with_defaults(self, **defaults: Any) -> "Config":
        """What either reads or leaves counts for both."""
        other = copy(self)
        other._defaults = {**self._defaults, **defaults}
        return other

    def without(self, key: str) -> "Config":
        other = copy(self)
        other._keys = {name: value for name, value in self._keys.items() if name != key}
        return other

    def was_read(self, key: str) -> bool:
        return key in self._read

    def overruled(self, key: str, built: object) -> None:
        """For a size in the makers' own code, which transformers does not read: says so where the two differ."""
        if self.spelling(key) and (stated := self.get(key)) is not None and stated != built:
            self.note(f"{key} {shown(stated)} was not followed: transformers ignores it, and builds {shown(built)}")

    def note(self, text: str) -> None:
        self._reading.note(f"model: {text}")

    def _refuse_misspelling(self, key: str) -> None:
        """A config may hold any key, but one that is a letter away from a missing size is a mistake."""
        alike = [name for name in self._keys if name not in _KNOWN_KEYS and abs(len(name) - len(key)) <= 2]
        if alike and (match := nearest(key, alike, _MISSPELLING_CUTOFF)):
            raise InputError(f"unknown key {shown(match)}", fix=f"Did you mean {key}?")
