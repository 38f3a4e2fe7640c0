"""Times meshplan's kernels and their rivals side by side on one NVIDIA GPU, and prints Markdown tables.

    python scripts/bench_kernels [--only gate topk_gate ...] [--jobs 16] [--json results.json]

TileKernels and Liger-Kernel take part where they are installed. Results are compared before they are timed.
"""

import argparse
import importlib.metadata
import json
import os
import sys
from pathlib import Path
from typing import Any

from meshplan.kernels.device import DeviceError, describe_device

Row = dict[str, Any]


def print_table(title: str, rows: list[Row]) -> None:
    if not rows:
        return
    columns = list(dict.fromkeys(name for row in rows for name in row))
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for row in rows:
        cells = [row.get(name, "") for name in columns]
        print("|", " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells), "|")


def print_results(results: list[Row]) -> None:
    for table in ("gate", "topk_gate", "no graph"):
        rows = [row for row in results if row["table"] == table]
        times = [{"shape": row["shape"]} | {k: v for k, v in row.items() if isinstance(v, float)} for row in rows]
        print_table(f"{table}, microseconds", times)
        print_table(f"{table}, inputs", [{"shape": row["shape"]} | row["inputs"] for row in rows if "inputs" in row])
    ratios = [{"shape": row["shape"]} | row["ratios"] for row in results if "ratios" in row]
    print_table("The worst input's time over the plain loop's / TileKernels', by token count", ratios)
    for part in ("forward", "with backward"):
        rows = [
            {"op": row["table"], "shape": row["shape"], **row[part]}
            | {"share of copy bandwidth": f"{row[part]['copy'] / row[part]['meshplan']:.0%}"}
            for row in results
            if "forward" in row
        ]
        print_table(f"Other ops, {part}, microseconds", rows)


def versions() -> str:
    found = []
    for package in ("torch", "triton", "tile-kernels", "liger-kernel"):
        try:
            found.append(f"{package} {importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            found.append(f"no {package}")
    return ", ".join(found)


def main() -> None:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the cases already compile in parallel
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # asking for a GPU must not start CUDA before the fork
    import op_cases
    import router_cases
    import timing
    import torch

    torch._inductor.config.autotune_local_cache = False  # a choice made while the GPU was shared must not be kept
    groups = router_cases.cases() | op_cases.cases()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(groups), default=list(groups))
    parser.add_argument("--jobs", type=int, default=4, help="processes that compile; each takes several GiB of the GPU")
    parser.add_argument("--json", type=Path, help="also write the results here")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise DeviceError("this benchmark needs an NVIDIA GPU")

    results = timing.run_cases([case for name in options.only for case in groups[name]], max(1, options.jobs))
    errors = [row["error"] for row in results if "error" in row]
    setup = f"{describe_device('cuda')}; {versions()}"
    print(*errors, sep="\n", file=sys.stderr)
    print(setup)
    print_results([row for row in results if "error" not in row])
    if options.json:
        options.json.write_text(json.dumps({"setup": setup, "results": results}, indent=1))
    sys.exit(1 if errors else 0)


if __name__ == "__main__":
    try:
        main()
    except DeviceError as error:
        sys.exit(str(error))
