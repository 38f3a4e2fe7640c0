"""Numbers, truth values, choices and keys, as people type them. What could mean two things is noted or refused."""

import math
import numbers
import re
import unicodedata
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, Literal

from .errors import InputError
from .limits import MAX_KEYS, check_limit
from .messages import did_you_mean, printable, shown

Note = Callable[[str], None]
DecimalMark = Literal[".", ","] | None  # None: the input gives no evidence

_QUOTES = "\"'\u2018\u2019\u201c\u201d\u201e"
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200c\u200d\u2060\ufeff\u00ad\u200e\u200f"))
_LONGEST_NUMBER = 64
_NUMBER = re.compile(r"([+-]?)([0-9.,][0-9.,_' ]*?)(e[+-]?[0-9]{1,3})? ?([a-z%]*)")
_PLAIN = re.compile(r"[0-9]+\.?[0-9]*|\.[0-9]+")
_DECIMAL_COMMA = re.compile(r"[0-9]*,[0-9]+")
_GROUPED = re.compile(r"([1-9][0-9]{0,2}([.,' ])[0-9]{3}(?:\2[0-9]{3})*)(?:(?!\2)[.,]([0-9]+))?")
_ONE_SEPARATOR = re.compile(r"[1-9][0-9]{0,2}([.,])[0-9]{3}")  # thousands, or three decimals
_DECIMAL_SCALES = {
    **dict.fromkeys(("k", "thousand"), 10**3),
    **dict.fromkeys(("m", "million"), 10**6),
    **dict.fromkeys(("b", "g", "bn", "billion"), 10**9),
    **dict.fromkeys(("t", "trillion"), 10**12),
}
_BINARY_SCALES = {"k": 2**10, "ki": 2**10, "m": 2**20, "mi": 2**20}
_TRUTHS = {
    **dict.fromkeys(("true", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "no", "n", "off", "0"), False),
}


def tidy(text: str) -> str:
    """Without stray spaces, quotes and invisible characters, and with look-alike characters made plain."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_INVISIBLE)
        text = re.sub("[\u2010-\u2015\u2212]", "-", text).replace("\u2019", "'")
    return text.strip().strip(_QUOTES).strip()


def folded(text: str) -> str:
    """What is left of a name when case, spaces, hyphens and underscores do not count."""
    return "".join(tidy(text).lower().replace("_", "").replace("-", "").split())


def key_name(key: object) -> str:
    """`Seq Len` and `seq-len` are both `seq_len`."""
    if not isinstance(key, str):
        return shown(key)
    if key.isascii() and key.isidentifier():
        return key.lower()
    return "_".join(tidy(key).lower().replace("-", " ").split())


def add_key(mapping: dict[str, Any], key: str, value: Any, where: str = "") -> None:
    if key in mapping and not _same(mapping[key], value):
        problem = f"given twice, as {shown(mapping[key])} and{where} as {shown(value)}"
        raise InputError(problem, field=printable(key[:80]), fix="Keep one.")
    mapping[key] = value


def _same(first: object, second: object) -> bool:
    return isinstance(first, str | int | float | None) and type(first) is type(second) and first == second


def with_key_names(mapping: object) -> dict[str, Any]:
    if not isinstance(mapping, Mapping):
        raise InputError(f"expected keys with values, got {shown(mapping)}")
    check_limit(len(mapping), MAX_KEYS, "keys")
    named: dict[str, Any] = {}
    for key, value in mapping.items():
        add_key(named, key_name(key), value)
    return named


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def parse_bool(value: object) -> bool:
    if isinstance(value, bool):
        return value
    truth = _TRUTHS.get(folded(value) if isinstance(value, str) else shown(value))
    if truth is None:
        raise InputError(f"expected true or false, got {shown(value)}", fix="yes and no work too.")
    return truth


def parse_choice(value: object, choices: tuple[str, ...], synonyms: Mapping[str, str] | None = None) -> str:
    """`synonyms` maps further spellings, folded, to choices."""
    if isinstance(value, str) and value in choices:
        return value
    word = folded(value if isinstance(value, str) else shown(value))
    choice = {**(synonyms or {}), **{folded(choice): choice for choice in choices}}.get(word)
    if choice is None:
        problem = f"{shown(value)} is not one of {', '.join(choices)}"
        raise InputError(problem, fix=did_you_mean(word, choices, "Choose one of them."))
    return choice


def parse_count(value: object, note: Note, *, binary: bool = True, decimal_mark: DecimalMark = None) -> int:
    """A whole number. With `binary`, 8k is 8,192, as it is for lengths and sizes; without, 15T is 15e12."""
    if type(value) is int:
        return value
    if not isinstance(value, str):
        return _whole(_finite(value), value)
    sign, digits, exponent, suffix = _split_number(value)
    scales = _BINARY_SCALES if binary else _DECIMAL_SCALES
    if suffix and suffix not in scales:
        raise InputError(f"expected a whole number, got {shown(value)}", fix="Write the number alone.")
    if re.fullmatch("0[0-9]+", digits):
        fix = "Remove the zero. In brackets a comma separates values, so write [1024], not [1,024]."
        raise InputError(f"{shown(value)} has a leading zero", fix=fix)
    scaled = bool(suffix or exponent)
    if (separator := _ONE_SEPARATOR.fullmatch(digits)) and separator[1] == "." and not scaled:
        if decimal_mark != ",":
            problem = f"{shown(value)} is ambiguous: the point may mark decimals or thousands"
            raise InputError(problem, fix="Write the whole number without it.")
        grouped = True
    else:
        grouped = separator is not None and separator[1] == "," and not (scaled and decimal_mark == ",")
    count = _whole(Decimal(sign + _plain_digits(digits, grouped, value) + exponent) * scales.get(suffix, 1), value)
    if (suffix and binary) or (grouped and scaled):
        note(f"{shown(value)} was taken as {count:,}")
    return count


def parse_real(value: object, note: Note, *, thousands: bool = False, decimal_mark: DecimalMark = None) -> float:
    """`thousands` says that values in the thousands are usual here, which settles what 2,400 means."""
    if not isinstance(value, str):
        return float(_finite(value))
    sign, digits, exponent, suffix = _split_number(tidy(value).strip("$\u20ac\u00a3\u00a5 "))
    if suffix not in ("", "%"):
        fix = "Write the number alone, in the unit that the field's name gives."
        raise InputError(f"expected a number, got {shown(value)}", fix=fix)
    separator = _ONE_SEPARATOR.fullmatch(digits)
    grouped = separator is not None and separator[1] != (decimal_mark or ".")
    if grouped and not thousands:
        problem = f"{shown(value)} is ambiguous: the separator may mark decimals or thousands"
        plain = re.sub("[.,]", "", digits)
        raise InputError(problem, fix=f"Write {plain[:-3]}{decimal_mark or '.'}{plain[-3:]}0 or {plain}.")
    number = float(_finite(float(sign + _plain_digits(digits, grouped, value) + exponent))) / (100 if suffix else 1)
    if grouped:
        note(f"{shown(value)} was taken as {number:g}")
    return number


def _split_number(text: str) -> tuple[str, str, str, str]:
    match = _NUMBER.fullmatch(tidy(text).lower()) if len(text) <= _LONGEST_NUMBER else None
    if not match:
        raise InputError(f"expected a number, got {shown(text)}")
    return match[1], match[2].replace("_", "").strip(), match[3] or "", match[4]


def _plain_digits(digits: str, grouped: bool, original: str) -> str:
    """Digits with a decimal point and no other separator. `grouped` settles a lone separator before three digits."""
    if not grouped and (_PLAIN.fullmatch(digits) or _DECIMAL_COMMA.fullmatch(digits)):
        return digits.replace(",", ".")
    if match := _GROUPED.fullmatch(digits):
        return f"{match[1].replace(match[2], '')}.{match[3] or 0}"
    raise InputError(f"expected a number, got {shown(original)}")


def _finite(value: object) -> Decimal:
    if isinstance(value, bool) or not isinstance(value, numbers.Real | Decimal):
        raise InputError(f"expected a number, got {shown(value)}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not math.isfinite(number):
        raise InputError(f"expected a finite number, got {shown(value)}")
    return Decimal(repr(number))


def _whole(number: Decimal, original: object) -> int:
    if number != int(number):
        raise InputError(f"expected a whole number, got {shown(original)}")
    return int(number)
