"""Pydantic fields that take loose values, and validation whose errors name the field and the fix."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ValidationError, ValidationInfo, model_validator

from .errors import InputError
from .limits import MAX_CHUNKS, MAX_LIST_LENGTH, MAX_NAME_LENGTH, check_limit
from .messages import nearest, printable, shown
from .scalars import DecimalMark, Note, is_blank, parse_bool, parse_choice, parse_count, parse_real, with_key_names
from .values import Frozen

Model = TypeVar("Model", bound=BaseModel)

_GROUPED_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}(,[0-9]{3})+")
_CLOSE = 0.8
_OTHER_TOOLS_KEYS = {  # too unlike ours for spelling to find; a final _size or _degree is dropped first
    **{axis: axis for axis in ("dp", "tp", "pp", "cp", "ep", "etp", "vpp")},
    "data_parallel": "dp",
    "tensor_parallel": "tp",
    "tensor_model_parallel": "tp",
    "pipeline_parallel": "pp",
    "pipeline_model_parallel": "pp",
    "context_parallel": "cp",
    "expert_parallel": "ep",
    "expert_model_parallel": "ep",
    "zero_stage": "zero",
    "mbs": "micro_batch_size",
    "gbs": "global_batch_size",
    "batch": "global_batch_size",
    "context_length": "seq_len",
    "dtype": "precision",
    "world": "num_gpus",
}


@dataclass
class Reading:
    """The state of reading one input: what loose values were taken as, and how the input writes decimals."""

    notes: list[str] = field(default_factory=list)
    decimal_mark: DecimalMark = None

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def about(self, name: str | None) -> Note:
        return lambda text: self.note(f"{name}: {text}")


class Section(Frozen):
    """Keys in any case, and a key without a value is as good as absent."""

    @model_validator(mode="before")
    @classmethod
    def _name_keys(cls, data: Any) -> Any:
        if isinstance(data, cls):
            return data
        known = field_names(cls)
        return {key: value for key, value in with_key_names(data).items() if not is_blank(value) or key not in known}


def check_range(number: float, least: float, most: float, fix: str | None = None) -> None:
    if number < least:
        raise InputError(f"must be at least {least:,}, got {shown(number)}")
    if number > most:
        raise InputError(f"{shown(number)} is past the limit of {most:,}", fix=fix)


def count(least: int, most: int, *, binary: bool = True, fix: str | None = None) -> BeforeValidator:
    def read(value: object, info: ValidationInfo) -> int:
        if type(value) is not int:
            reading = _reading(info)
            value = parse_count(value, reading.about(info.field_name), binary=binary, decimal_mark=reading.decimal_mark)
        check_range(value, least, most, fix)
        return value

    return BeforeValidator(read)


def real(least: float, most: float, *, thousands: bool = False, fix: str | None = None) -> BeforeValidator:
    def read(value: object, info: ValidationInfo) -> float:
        reading = _reading(info)
        note = reading.about(info.field_name)
        number = parse_real(value, note, thousands=thousands, decimal_mark=reading.decimal_mark)
        check_range(number, least, most, fix)
        return number

    return BeforeValidator(read)


def choice(literal: Any, synonyms: Mapping[str, str] | None = None) -> BeforeValidator:
    choices = get_args(literal)
    return BeforeValidator(lambda value: parse_choice(value, choices, synonyms))


def listed(value: object, note: Note | None = None) -> list[Any]:
    """One value or a list, as a list. With `note`, text such as "8, 16" is a list too."""
    if isinstance(value, str) and note and "," in value:
        if not _GROUPED_THOUSANDS.fullmatch(value.strip()):
            value = _comma_separated(value.strip(" []"))
        elif ",0" not in value:
            note(f"{shown(value)} was taken as one number; for a list, put a space after each comma")
    values = value if isinstance(value, list | tuple | range) else [value]
    check_limit(len(values), MAX_LIST_LENGTH, "values in a list")
    return list(values)


def _comma_separated(text: str) -> list[str]:
    """Where spaces follow the commas that separate, as in "8,192, 16,384", the other commas may group thousands."""
    spaced, parts = re.split(r",\s", text), list[str]()
    for part in spaced:
        parts += [part] if len(spaced) > 1 and _GROUPED_THOUSANDS.fullmatch(part.strip()) else part.split(",")
    return [part for part in parts if part.strip()]


def _choices(value: object, info: ValidationInfo) -> list[Any]:
    return listed(value, _reading(info).about(info.field_name))


def _sequence(value: object) -> object:
    if isinstance(value, str):
        value = re.findall(r"[^\s,;/|\[\]]+", value)
    values = value if isinstance(value, list | tuple) else [value]
    check_limit(len(values), MAX_CHUNKS, "values in a list")
    return values


def _name(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InputError(f"expected a name, got {shown(value)}", fix="Put it in quotes.")
    name = " ".join((unicodedata.normalize("NFC", value) if isinstance(value, str) else shown(value)).split())
    check_limit(len(name), MAX_NAME_LENGTH, "characters in a name")
    if not name:
        raise InputError("a name cannot be empty")
    return printable(name)


def as_name(text: str) -> str:
    """A valid name made from text that nobody meant as one, such as a file's."""
    return _name(unicodedata.normalize("NFC", text).strip()[:MAX_NAME_LENGTH] or "unnamed")


def _reading(info: ValidationInfo) -> Reading:
    return info.context or Reading()


ONE_OR_SEVERAL = BeforeValidator(_choices)
SEQUENCE = BeforeValidator(_sequence)
Flag = Annotated[bool, BeforeValidator(parse_bool)]
Name = Annotated[str, BeforeValidator(_name)]


@cache
def field_names(schema: type[BaseModel]) -> frozenset[str]:
    return frozenset(schema.model_fields)


def validate(schema: type[Model], data: object, reading: Reading) -> Model:
    try:
        return schema.model_validate(data, context=reading)
    except ValidationError as error:
        # A misspelt key also leaves a required one missing; the misspelling is the cause.
        first = min(error.errors(include_url=False), key=lambda found: found["type"] != "extra_forbidden")
        raise _explained(first, schema) from None


def _explained(error: Any, schema: type[BaseModel]) -> InputError:
    path = [printable(part[:MAX_NAME_LENGTH]) for part in error["loc"] if isinstance(part, str)]
    where = ".".join(path) or None
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, InputError):
        inner = ".".join([*path, cause.field] if cause.field else path)
        return InputError(cause.problem, field=inner or None, fix=cause.fix)
    if error["type"] == "extra_forbidden":
        return InputError("unknown key", field=where, fix=_suggestion(path, schema))
    if error["type"] == "missing":
        return InputError("missing", field=where, fix="Add it: it has no default.")
    return InputError(f"{error['msg'][0].lower()}{error['msg'][1:]}, got {shown(error['input'])}", field=where)


def _suggestion(path: list[str], schema: type[BaseModel]) -> str:
    *section, key = path
    paths = list(key_paths(schema))
    here = [known[-1] for known in paths if list(known[:-1]) == section]
    anywhere = {known[-1]: ".".join(known) for known in paths}
    guess = (
        anywhere.get(key)
        or anywhere.get(our_name_for(key) or "")
        or nearest(key, here, _CLOSE)
        or anywhere.get(nearest(key, anywhere, _CLOSE) or "")
        or nearest(key, here)
    )
    return f"Did you mean {guess}?" if guess else f"The keys here are {', '.join(here)}."


def our_name_for(key: str) -> str | None:
    return _OTHER_TOOLS_KEYS.get(key.removesuffix("_size").removesuffix("_degree"))


def key_paths(schema: type[BaseModel]) -> Iterator[tuple[str, ...]]:
    """Every key of the schema and of the schemas within it."""
    for name, info in schema.model_fields.items():
        yield (name,)
        for inner in (info.annotation, *get_args(info.annotation)):
            if isinstance(inner, type) and issubclass(inner, BaseModel):
                yield from ((name, *path) for path in key_paths(inner))
