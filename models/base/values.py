"""The base of validated values, and the vocabulary and units that they share."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

GIB = 2**30
MIB = 2**20
SECONDS_PER_HOUR = 3600
SECONDS_PER_DAY = 86400
CURRENT_YEAR = 2026

Precision = Literal["bf16", "fp16", "fp8", "fp4", "fp32"]
FrameworkName = Literal["megatron", "torchtitan", "deepspeed", "transformers", "generic"]
Recompute = Literal["none", "selective", "full"]
ScheduleName = Literal["1f1b", "interleaved", "gpipe", "zb1p", "zb2p", "zbv", "dualpipe", "dualpipev"]
Routing = Literal["balanced", "capacity", "dropless"]
OptimizerName = Literal["adam", "muon"]
StateDtype = Literal["fp32", "bf16", "int8"]
GradientDtype = Literal["fp32", "bf16"]
Fp8Recipe = Literal["tensorwise", "delayed", "rowwise", "blockwise", "mxfp8"]
Dispatcher = Literal["alltoall", "allgather", "deepep", "hybridep"]
CudaGraphs = Literal["none", "partial", "full"]  # partial: the parts of a layer whose shapes are fixed
CpKind = Literal["ring", "all_to_all", "all_gather"]
LossKernel = Literal["native", "te"]
Objective = Literal["time", "gpu_hours", "cost", "balanced"]


class Frozen(BaseModel):
    """Immutable, strict about unknown keys, and built on first use so that imports stay quick."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)
