import json

import pytest

from meshplan.models.catalogue import find_gpu
from meshplan.models.catalogue.cost_tables import builtin_table
from meshplan.models.hardware.kernels import Gemm

SHAPES = [(m, n, k) for m in (2048, 8192, 32768) for n in (1024, 4096, 16384) for k in (1024, 4096, 16384)]


@pytest.fixture
def job():
    return {
        "model": "llama-3.1-8b",
        "cluster": {"gpu": "H100", "num_gpus": 16},
        "train": {"seq_len": 4096, "global_batch_size": 32},
        "layout": {"tp": 2, "pp": 1, "cp": 1, "zero": 1, "micro_batch_size": 1, "recompute": "none"},
        "search": {"top": 1, "refine": False},
    }


@pytest.fixture
def profile(tmp_path):
    """Writes a profile whose GEMMs take `scale` times what the H100's built-in table says."""

    def write(scale=1.1, name=None, shapes=SHAPES, edit=lambda lines: None, **fields):
        h100 = find_gpu("H100")
        lines = [
            {
                "op": "gemm",
                "dtype": "bf16",
                "shape": dict(zip("mnk", shape, strict=True)),
                "time_us": scale * builtin_table(h100).timing(h100, Gemm("bf16", *shape)).time_s * 1e6,
                "spread_us": 0.1,
                "measured_at": "2026-03-01T10:00:00+00:00",
                "device": "NVIDIA H100 80GB HBM3",
                "device_type": "cuda",
                "software": {"torch": "2.11.0"},
                **fields,
            }
            for shape in shapes
        ]
        edit(lines)
        path = tmp_path / (name or f"profile-{scale}.jsonl")
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
        return path

    return write


@pytest.fixture
def nccl_text():
    """What nccl-tests would print for a link of this latency and bus bandwidth."""

    def write(op="all_reduce", ranks=8, nodes=1, bus_gb_per_s=300, style="named", sizes=None, latency_us=30):
        factor = {"all_reduce": 2 - 2 / ranks, "broadcast": 1, "sendrecv": 1}.get(op, 1 - 1 / ranks)
        lines = [f"# Collective test starting: {op}_perf"] if style == "named" else []
        lines += ["# nThread 1 nGpus 1 minBytes 1024 maxBytes 4294967296 step: 4(factor)", "#", "# Using devices"]
        for rank in range(ranks):
            node, index = divmod(rank, ranks // nodes)
            group = "" if style == "old" else "Group  0 "
            lines.append(
                f"#  Rank {rank:2} {group}Pid {100 + rank} on gpu{node} device {index} [0x1b] NVIDIA H100 80GB HBM3"
            )
        lines.append("#  size  count  type  time  algbw  busbw")
        for size in sizes or [4**power for power in range(5, 17)]:
            time_us = latency_us + size * factor / bus_gb_per_s / 1e3
            shown = f"{time_us:.0f}" if time_us >= 1e4 else f"{time_us:.2f}"
            rates = f"{size / time_us / 1e3:7.2f} {size * factor / time_us / 1e3:7.2f}"
            middle, errors = ("", "2e-07") if style == "old" else ("sum      -1", "0")
            lines.append(f"{size:12} {size // 4:12}   float  {middle} {shown:>8} {rates} {errors}")
            lines[-1] += f" {time_us * 0.9:.2f} {rates} {errors}"
        lines.append("# Avg bus bandwidth    : 100.0")
        return "\n".join([*lines, f"# Collective test concluded: {op}_perf" if style == "named" else "#", ""])

    return write


@pytest.fixture
def sql(cli):
    return lambda query: [tuple(row.values()) for row in cli("sql", query, "--json").json]
