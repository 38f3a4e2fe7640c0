"""The measurements in a profile: the JSON lines that the profiler writes."""

import json
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, get_type_hints

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictBool, create_model

from ....models.base.errors import InputError
from ....models.base.fields import Name, Reading, as_name, validate
from ....models.base.messages import located
from ....models.base.values import Precision
from ....models.catalogue.gpus import known_gpu
from ....models.files.documents import json_lines, parse_json
from ....models.files.text import read_text
from ....models.hardware.gpu import Gpu
from ....models.hardware.kernels import Collective, Gemm, GroupedGemm, Stream
from ....models.hardware.measurements import COLLECTIVE_OPS, MIXER_OPS, STREAM_OPS
from ....models.hardware.table import same_die
from ....storage.measurements import Measurement
from .imports import Import

FORMAT = 1
MAX_SHAPE_CHARACTERS = 2000
Size = Annotated[int, Field(strict=True, ge=1, le=2**50)]


def _in_utc(moment: datetime) -> datetime:
    if not 2000 <= moment.year < 3000:
        raise InputError(f"the year {moment.year} cannot be right")
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


class _Line(BaseModel):
    """Keys that a later profiler adds are passed over."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    op: Name
    dtype: Precision
    shape: dict[str, Any]
    time_us: float
    spread_us: Annotated[float, Field(ge=0)] | None = None
    measured_at: Annotated[datetime, AfterValidator(_in_utc)] | None = None
    device: Name
    device_type: Literal["cuda", "mps", "cpu"]
    software: dict[str, Name] | None = None


def _shape_schema(kernel: type) -> type[BaseModel]:
    kinds = {name: kind for name, kind in get_type_hints(kernel).items() if name not in ("op", "dtype")}
    fields: dict[str, Any] = {
        name: ({int: Size, bool: StrictBool}.get(kind, kind), ...) for name, kind in kinds.items()
    }
    return create_model(kernel.__name__, **fields, variant=(Name, "fused"))


_SHAPES = {"gemm": Gemm, "grouped_gemm": GroupedGemm, **MIXER_OPS}
_SHAPES |= dict.fromkeys(STREAM_OPS, Stream) | dict.fromkeys(COLLECTIVE_OPS, Collective)


def read_profile(path: Path, gpu: Gpu | None = None) -> list[Import]:
    """One import for each kind of device in the file. `gpu` names a card that the catalogue cannot tell by itself."""
    schemas = {kernel: _shape_schema(kernel) for kernel in set(_SHAPES.values())}
    by_device: dict[tuple[str, str], list[_Line]] = defaultdict(list)
    text, notes = read_text(path), []
    lines = list(json_lines(text))
    for number, line in lines:
        with located(file=f"{path}, line {number}"):
            if by_device and number == lines[-1][0] and not line.rstrip().endswith("}") and not text.endswith("\n"):
                notes.append(f"{path}: its last line is cut short, and was left out")
                continue
            read = _read_line(parse_json(line) if line.lstrip().startswith("{") else None, schemas)
        by_device[read.device_type, read.device].append(read)
    with located(file=str(path)):
        if not by_device:
            raise InputError("there are no measurements in it", fix="Give a file that `meshplan profile` wrote.")
        imports = [_import(own, f"profile {as_name(path.name)}", gpu) for own in by_device.values()]
    imports[0].notes += notes
    return imports


def _read_line(content: object, schemas: dict[Any, type[BaseModel]]) -> _Line:
    if not isinstance(content, dict) or "time_us" not in content:
        fix = "--from takes what `meshplan profile` wrote; for training runs use --runs, for nccl-tests --nccl."
        raise InputError("this is not a profile's measurement", fix=fix)
    if content.get("format", FORMAT) != FORMAT:
        raise InputError("a newer profiler wrote it", field="format", fix="Upgrade meshplan.")
    line = validate(_Line, content, Reading())
    with located(within="shape"):
        if line.op in _SHAPES:
            validate(schemas[_SHAPES[line.op]], line.shape, Reading())
        flat = all(isinstance(value, str | int) for value in line.shape.values())
        if not flat or len(json.dumps(line.shape)) > MAX_SHAPE_CHARACTERS:
            raise InputError("a shape holds a few words and whole numbers")
    return line


def _import(lines: list[_Line], source: str, asked: Gpu | None) -> Import:
    card = card_of(lines[0].device_type, lines[0].device, asked)
    result = Import(source, card.name if card else lines[0].device_type, card)
    if card is None:
        result.notes.append(f"these times are of {lines[0].device}: they are kept, but no plan will use them")
    for line in lines:
        fields = line.model_dump(exclude={"device_type"})
        result.measurements.append(Measurement(gpu=result.gpu, source="profile", **fields))
    return result


def card_of(device_type: str, device: str, asked: Gpu | None) -> Gpu | None:
    """The GPU whose table a device's measurements go to. None for a CPU or MPS."""
    if device_type != "cuda":
        if asked:
            problem = f"times taken on {device} cannot stand for {asked.name}"
            raise InputError(problem, fix="Profile on the GPU itself, or leave out the --gpu or --job that names it.")
        return None
    found = known_gpu(device)
    if asked and found and found.name not in (asked.name, asked.base) and not same_die(asked, found):
        raise InputError(
            f"times taken on {device} cannot stand for {asked.name}", fix="Leave out the --gpu or --job that names it."
        )
    if not (asked or found):
        fix = "Name its entry with --gpu, or describe it under cluster.gpu in a job and give that with --job."
        raise InputError(f"{device} is not in the catalogue", fix=fix)
    return asked or found
