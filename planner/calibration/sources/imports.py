"""What one file, or one profiling run, says about one GPU."""

from dataclasses import dataclass, field

from ....models.hardware.gpu import Gpu
from ....storage.measurements import Measurement


@dataclass
class Import:
    source: str
    gpu: str
    card: Gpu | None  # None for a CPU or MPS, whose tables no plan can use
    measurements: list[Measurement] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
