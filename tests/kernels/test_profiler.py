import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from meshplan.kernels.profiler import collectives, run, streams, suite  # noqa: E402
from meshplan.kernels.profiler.attention import attention_case  # noqa: E402
from meshplan.kernels.profiler.cases import Call, Case, Inputs, WrongResult  # noqa: E402
from meshplan.kernels.profiler.matmuls import PASSES, gemm_case, grouped_gemm_case  # noqa: E402
from meshplan.kernels.profiler.records import Timed, record  # noqa: E402
from meshplan.models.hardware.measurements import kernel_of  # noqa: E402

pytestmark = pytest.mark.slow

SOURCE = Path(__file__).parents[2] / "src"
CASES = [
    *[gemm_case("bf16", 72, 40, 64, which) for which in PASSES],
    *[grouped_gemm_case("bf16", 3, 16, 32, 48, which) for which in PASSES],
    *[attention_case("flash2", backward, 2, 4, 2, 96, 32, 16) for backward in (False, True)],
    *[streams.op_case(name, "eager", False, 32, 64) for name in streams.OPS],
    *[streams.op_case(name, "eager", True, 32, 64) for name, op in streams.OPS.items() if op.backward_traffic],
    streams.copy_case(4096),
]


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def spoilt(result):
    return (result * 1.1).to(result.dtype) if isinstance(result, torch.Tensor) else (spoilt(result[0]), *result[1:])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_check_passes_the_right_result_and_no_other(case):
    torch.manual_seed(0)
    call = case.prepare(Inputs(torch.device("cpu"), 2**18))
    result = call.run()
    call.check(result)
    with pytest.raises(WrongResult):
        call.check(spoilt(result))


def test_the_optimizer_is_checked_by_its_step():
    call = streams.adamw_case(28 * 4096).prepare(Inputs(torch.device("cpu"), 2**18))
    with pytest.raises(WrongResult):
        call.check(None)
    call.check(call.run())


def test_a_failing_shape_costs_only_itself(tmp_path, monkeypatch):
    def raising(error, after=0):
        calls = iter(range(100))

        def prepare(inputs):
            if next(calls) >= after:
                raise error
            return Call(lambda: inputs.take("bf16", 8), lambda result: None)

        inputs_taken = lambda inputs: (inputs.take("bf16", 8), prepare(inputs))[1]  # noqa: E731
        return Case("copy", "bf16", {"bytes": after}, inputs_taken)

    def sleeping(inputs):
        inputs.take("bf16", 8)
        return Call(lambda: time.sleep(0.004), lambda result: None)

    failing = [raising(torch.OutOfMemoryError()), raising(torch.OutOfMemoryError(), 4), raising(WrongResult("off"))]
    monkeypatch.setitem(suite.SECTIONS, "gemm", lambda on_gpu: [*failing, Case("sleep", "bf16", {}, sleeping)])
    summary = run.run_profile(tmp_path / "out.jsonl", "cpu", only=["gemm"])
    (line,) = lines_of(tmp_path / "out.jsonl")
    assert line["op"] == "sleep" and line["time_us"] >= 4000
    assert sorted(it["reason"] for it in summary.skipped) == ["out of memory", "out of memory", "wrong result: off"]


def test_a_run_that_measures_nothing_keeps_the_old_file(tmp_path):
    out = tmp_path / "out.jsonl"
    out.write_text("earlier\n")
    assert run.run_profile(out, "cpu", only=["collectives"]).measurements == 0
    assert out.read_text() == "earlier\n"


def test_a_record_holds_the_median_and_the_interquartile_range():
    line = record(Timed("copy", "bf16", {}, [3e-6, 1e-6, 900e-6, 2e-6, 4e-6]), {})
    assert (line["time_us"], line["spread_us"], line["samples"]) == (3, 2, 5)


def test_the_gpu_suite_spans_training_shapes():
    cases = [case for section in suite.SECTIONS.values() for case in section(True)]
    kernels = {kernel_of(case.op, case.dtype, case.shape) for case in cases} - {None}
    for axis in "mnk":
        sizes = {getattr(kernel, axis) for kernel in kernels if type(kernel).__name__ == "Gemm"}
        assert min(sizes) == 128 and max(sizes) >= 131072
    variants = {(case.shape["function"], case.shape["variant"]) for case in cases if "function" in case.shape}
    assert variants == {(name, variant) for name in streams.OPS for variant in ("fused", "eager", "compiled")}


def test_it_runs_from_a_bare_copy(tmp_path):
    barred = ["pydantic", "sqlalchemy", "typer", "rich", "scipy", "ortools", "optuna", "numba", "platformdirs"]
    program = f"import runpy, sys; sys.modules.update(dict.fromkeys({barred})); "
    program += "runpy.run_module('meshplan.kernels', run_name='__main__')"
    command = [sys.executable, "-c", program, "--device", "cpu"]
    ran = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(SOURCE)}, capture_output=True, text=True)
    assert ran.returncode == 0 and "skipped" not in ran.stderr, ran.stderr
    lines = [json.loads(line) for line in ran.stdout.splitlines()]
    assert {"gemm", "grouped_gemm", "attention", "adamw", "copy", "launch", "router"} <= {line["op"] for line in lines}
    for line in lines:
        assert line["device_type"] == "cpu" and line["time_us"] > 0 <= line["spread_us"]
        assert line["software"]["torch"] == torch.__version__


def test_two_gloo_ranks_time_every_collective(tmp_path):
    out = tmp_path / "out.jsonl"
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    profile = ["-m", "meshplan.kernels", "--device=cpu", "--only=collectives", f"--out={out}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ran = subprocess.run([*launch, *profile], env=os.environ | loopback, capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0, ran.stderr
    timed = sorted((line["op"], *line["shape"].values()) for line in lines_of(out))
    assert timed == sorted((op, size, 2, 1) for op in collectives.OPS for size in collectives.HOST_SIZES_BYTES)


def test_several_nodes_are_timed_whole_alone_and_by_rail():
    whole, alone, rails = collectives._groupings(world=6, per_node=2)
    assert whole == ([[0, 1, 2, 3, 4, 5]], 3)
    assert alone == ([[0, 1], [2, 3], [4, 5]], 1)
    assert rails == ([[0, 2, 4], [1, 3, 5]], 3)
