"""Whether anything was ever measured on a GPU."""

from ..hardware.gpu import Gpu
from ..hardware.table import ANALYTIC_TABLE
from .cost_tables import builtin_table
from .fitted import VALIDATED

DATASHEET_MARK = "~"
DATASHEET_NOTE = f"{DATASHEET_MARK} known only from its datasheet: no kernel and no run was measured on this GPU."


def datasheet_only(gpu: Gpu, cost_table_id: int | None) -> bool:
    """No measured run has the GPU, no table ships for its die, and no table of the user's prices it."""
    has_runs = (gpu.base or gpu.name) in VALIDATED.seen["GPU"]
    return cost_table_id is None and not has_runs and builtin_table(gpu) is ANALYTIC_TABLE


def marked(name: str, is_datasheet_only: bool | None) -> str:
    return name + DATASHEET_MARK * bool(is_datasheet_only)
