"""Reads the JSON that nccl-tests writes with -J."""

from pydantic import BaseModel, ConfigDict, Field

from ....models.base.errors import InputError
from ....models.base.fields import Reading, validate
from ....models.files.documents import parse_json
from .nccl_log import Member, NcclTest, Row, host_timed, program_name


class _Part(BaseModel):
    model_config = ConfigDict(defer_build=True, coerce_numbers_to_str=True)


class _Device(_Part):
    rank: int
    group: str | None = None
    hostname: str | None = None
    device: str = "0"
    device_info: str = ""


class _Config(_Part):
    devices: list[_Device] = []


class _Timing(_Part):
    time: float | None = Field(None, allow_inf_nan=False)
    cpu_time: float | None = None
    alg_bw: float
    bus_bw: float
    nwrong: float | None = None


class _Result(_Part):
    size: int = Field(ge=0, le=2**60)
    type: str
    out_of_place: _Timing | None = None
    in_place: _Timing | None = None


class _Report(_Part):
    args: list[str] = []
    nccl_version: str | None = None
    config: _Config | None = None
    results: list[_Result] = []


def parse_nccl_json(text: str) -> list[NcclTest]:
    """One test, or none if the file has no results."""
    try:
        content = parse_json(text)
    except InputError as error:
        error.fix = "A test that is killed leaves its JSON unfinished: give what it printed instead."
        raise
    report = validate(_Report, content, Reading())
    test = NcclTest(program_name(report.args[0]) if report.args else None, report.nccl_version)
    for device in report.config.devices if report.config else ():
        test.members[device.rank] = Member(device.group, device.hostname, device.device, device.device_info)
    for result in report.results:
        timings = [timing for timing in (result.out_of_place, result.in_place) if timing]
        if any(timing.cpu_time and not timing.time for timing in timings):
            raise host_timed()
        if not timings or not (first := timings[0]).time:
            test.cut_rows += 1
            continue
        in_place_us = result.in_place.time if result.in_place else None
        wrong = any(timing.nwrong for timing in timings)
        test.rows.append(Row(result.size, result.type, first.time, first.alg_bw, first.bus_bw, in_place_us, wrong))
    return [test] if test.rows else []
