"""Plans as the rows of a table. A row is a mapping with the names of the `plans` view."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...models.layout.seating import REPLICAS_OUTERMOST
from .common import MISSING, number, percent, print_table, print_text

PlanRow = Mapping[str, Any]
RECOMMENDED_MARK = ">"

_FIGURES = {
    "peak_memory_gib": "memory\nGiB",
    "step_time_s": "step\ns",
    "mfu": "MFU",
    "train_days": "days",
    "gpu_hours": "GPU-\nhours",
    "cost": "cost",
}


def plan_row(plan: Any) -> PlanRow:
    """An estimate or a plan, with its layout's fields beside its own."""
    return dict(plan) | plan.layout.columns()


def settings_text(row: PlanRow) -> str:
    batch = f"{row['global_batch_size']:,} sequences of {row['seq_len']:,} tokens a step"
    words = [row["framework"], row["precision"]]
    if row["optimizer"] != "adam":
        words.append(row["optimizer"])
    if row["optimizer_state_dtype"] != "fp32":
        words.append(f"{row['optimizer_state_dtype']} optimizer state")
    if row["lora_rank"]:
        words.append(f"{'Q' * (row['lora_base_dtype'] == 'nf4')}LoRA of rank {row['lora_rank']}")
    if row["mean_document_len"]:
        words.append(f"documents of {row['mean_document_len']:,} tokens")
    return ", ".join((*words, batch))


def cluster_text(row: PlanRow) -> str:
    return f"{row['num_gpus']:,} x {row['gpu']}"


def layout_text(row: PlanRow) -> str:
    """Short: degrees of 1 and the usual schedule go unsaid, as in `dp64 pp16 ep8 zero1 mb1 selective`."""
    degrees = (axis for axis in ("tp", "pp", "cp", "ep", "etp", "vpp") if row.get(axis, 1) > 1)
    words = [f"{axis}{row[axis]}" for axis in ("dp", *degrees, "zero")]
    if row.get("shard_size", row["dp"] * row["cp"]) != row["dp"] * row["cp"]:
        words.append(f"shard{row['shard_size']}")
    words.append(f"mb{row['micro_batch_size']}")
    if row["recompute"] != "none":
        words.append(row["recompute"])
    if offload_text(row):
        words.append("offload")
    if recomputed := sum(row.get("recompute_layers", ())):
        words.append(f"recompute{recomputed}")
    if row["schedule"] != ("interleaved" if row["vpp"] > 1 else "1f1b"):
        words.append(row["schedule"])
    if row.get("rank_order") == REPLICAS_OUTERMOST:
        words.append("pp-inside-dp")
    if row.get("idle_gpus"):
        words.append(f"idle{row['idle_gpus']}")
    return " ".join(words)


def offload_text(row: PlanRow) -> str:
    parts = (part for part in ("optimizer", "weights", "activations") if row[f"offload_{part}"])
    shares = [f"{row[f'offload_{part}']:.0%} of the {part}" for part in parts]
    modules = (row["offload_modules"] or "").replace(",", ", ")
    return ", ".join(shares + [f"the activations of {modules}"] * bool(modules))


def print_plan_table(rows: Sequence[PlanRow], stated_batch: int) -> None:
    """The cluster stands above the table where all rows share it. Columns without a value are left out."""
    from ...models.catalogue.evidence import DATASHEET_NOTE, marked

    rows = [{**row, "gpu": marked(row["gpu"], row.get("datasheet_only"))} for row in rows]
    one_cluster = len({cluster_text(row) for row in rows}) == 1
    one_gpu = len({row["gpu"] for row in rows}) == 1
    if one_gpu:
        print_text(f"on {cluster_text(rows[0]) if one_cluster else rows[0]['gpu']}")
    figures = {name: title for name, title in _FIGURES.items() if any(row[name] is not None for row in rows)}

    def cells(row: PlanRow) -> list[str]:
        cluster = [] if one_cluster else [f"{row['num_gpus']:,}" if one_gpu else cluster_text(row)]
        batch = "" if row["global_batch_size"] == stated_batch else f", batch {row['global_batch_size']:,}"
        plan_id = f"{'*' if row.get('stale') else ''}{row['plan_id'] or MISSING}"
        values = (percent(row[name]) if name == "mfu" else number(row[name], _digits(name)) for name in figures)
        rank = f"{RECOMMENDED_MARK * bool(row.get('recommended'))}{row['rank']}"
        return [rank, plan_id, *cluster, layout_text(row) + batch, *values]

    headers = ["#", "plan", *["GPUs"] * (not one_cluster), "layout", *figures.values()]
    place = headers.index("layout")
    print_table(headers, map(cells, rows), left=(place,), below=place)
    for row in rows:
        if row.get("recommended"):
            reason = row.get("recommended_because") or "the best on paper, and on average over plausible sites"
            print_text(f"{RECOMMENDED_MARK} recommended: {reason}.")
    if any(row.get("datasheet_only") for row in rows):
        print_text(DATASHEET_NOTE)


def _digits(figure: str) -> int:
    return 4 if figure == "step_time_s" else 3  # neighbouring ranks often differ only in the fourth
