"""The base of validated values, and the vocabulary and units that they share."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

GIB = 2**30
MIB = 2**20
SECONDS_PER_HOUR = 3600
SECONDS_PER_DAY = 86400
CURRENT_YEAR = 2026

Precision = Literal["bf16", "fp16", "fp8", "fp32"]
FrameworkName = Literal["megatron", "torchtitan", "deepspeed", "transformers", "generic"]
Recompute = Literal["none", "selective", "full"]
ScheduleName = Literal["1f1b", "interleaved", "gpipe", "zb1p", "zb2p", "zbv", "dualpipe", "dualpipev"]
Routing = Literal["balanced", "capacity", "dropless"]
Objective = Literal["time", "gpu_hours", "cost", "balanced"]


class Frozen(BaseModel):
    """Immutable, strict about unknown keys, and built on first use so that imports stay quick."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)
