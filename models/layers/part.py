"""What a part of a layer is, and what it is told of the model and the software around it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from ..base import limits
from ..base.arithmetic import Arithmetic, N
from ..graph.ops import Op, Region
from ..graph.style import Style
from ..layout.axes import Axes
from ..layout.rule import Rule
from .model_code import ModelCode

Width = Annotated[int, Field(ge=1, le=limits.MAX_WIDTH)]
Heads = Annotated[int, Field(ge=1, le=limits.MAX_HEADS)]
HeadDim = Annotated[int, Field(ge=1, le=limits.MAX_HEAD_DIM)]
NormKind = Literal["rms", "rms_fp32_scale", "layer"]  # rms_fp32_scale: the weight is applied before downcasting


class Build(NamedTuple):
    hidden_size: int
    norm: NormKind
    norm_bias: bool
    code: ModelCode
    style: Style
    seq_len: int


class Part(ABC):
    """A mixer, a feed-forward, or one of the model's ends. Each kind is a frozen dataclass."""

    @abstractmethod
    def ops(self, build: Build) -> list[Op]:
        """In forward order, with the same weights whatever the style."""

    def rules(self, math: Arithmetic[N], axes: Axes[N]) -> Iterable[Rule[N]]:
        """How it can be split, in any framework."""
        return ()

    @property
    def region(self) -> Region | None:
        """The name under which all its ops can be recomputed."""
        return None

    @property
    def holds_norm(self) -> bool:
        """Whether one fused matmul is all that reads the norm before it, so that a library can join the two."""
        return True

    @property
    def is_mixer(self) -> bool:
        return self.region not in ("mlp", "moe")

    @property
    def joins_stream_itself(self) -> bool:
        """Otherwise the residual stream gives it a norm, and adds its output."""
        return False

    def input_readers(self, code: ModelCode) -> int:
        """The matmuls that read its input, in Hugging Face's model code."""
        return 1
