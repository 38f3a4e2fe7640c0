"""Where a job and the database's cost tables do not meet as a user might expect."""

from collections.abc import Iterator, Mapping, Sequence

from ...models.hardware.gpu import Gpu
from ...models.hardware.kernels import Collective
from ...models.hardware.table import CostTable

NOTABLE_MARGIN = 0.03


def table_caveats(gpus: Sequence[Gpu], tables: Mapping[str, CostTable], framework: str | None = None) -> Iterator[str]:
    """`tables` holds the active tables of the GPUs and of their bases."""
    for gpu in gpus:
        table = tables.get(gpu.name)
        if table and framework and abs(margin := table.site_memory(framework).margin) >= NOTABLE_MARGIN:
            yield f"memory on {gpu.name} includes a margin of {margin:+.0%}, from this site's reported runs"
        if table is None and gpu.base in tables:
            yield (
                f"the cost table of {gpu.base} does not apply to {gpu.name}, which has built-in costs: "
                "give this job to `meshplan calibrate` with --job"
            )
        elif table and table.card and table.card.scaleout_gbps != gpu.scaleout_gbps and _crosses_nodes(table):
            yield (
                f"the network that cost table {table.cost_table_id} measured overrides scaleout_gbps = "
                f"{gpu.scaleout_gbps:g}, short of beating it: try other networks with another --db"
            )


def _crosses_nodes(table: CostTable) -> bool:
    return any(isinstance(kernel, Collective) and kernel.nodes > 1 for kernel in table.times_s)
