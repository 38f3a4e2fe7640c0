"""The mixers' cases, with transformers' chunked PyTorch code standing where the GPU libraries would."""

import pytest

torch = pytest.importorskip("torch")

from meshplan.kernels.profiler import mixers, run, suite, tuning  # noqa: E402
from meshplan.kernels.profiler.cases import Inputs, WrongResult  # noqa: E402
from meshplan.models.hardware.measurements import describe_kernel, kernel_of  # noqa: E402


def chunked(rule):
    family, name = {
        "gated_delta": ("qwen3_next", "torch_chunk_gated_delta_rule"),
        "kimi_delta": ("kimi_linear", "chunk_kimi_delta_attention"),
        "mamba2": ("mamba2", "mamba2_chunk_scan"),
    }[rule]
    return getattr(pytest.importorskip(f"transformers.models.{family}.modeling_{family}"), name)


def scan_case(rule, backward):
    shape = {"rule": rule, "backward": backward, "batch": 2, "heads": 4, "key_heads": 2 if rule == "mamba2" else 4}
    return mixers.mixer_case("scan", shape | {"seq_len": 640, "key_dim": 32, "value_dim": 16, "chunk": 64})


def run_and_check(case):
    torch.manual_seed(0)
    call = case.prepare(Inputs(torch.device("cpu"), 2**21))
    call.check(call.run())


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("rule", ["gated_delta", "kimi_delta", "mamba2"])
def test_a_scan_passes_only_if_it_carries_its_state_between_chunks(rule, backward, monkeypatch):
    right = chunked(rule)

    def forgetful(*args, **kwargs):
        cut = [it.unflatten(1, (-1, 64)).flatten(0, 1) if getattr(it, "ndim", 0) > 1 else it for it in args]
        result = right(*cut, **kwargs)
        whole = (result if rule == "mamba2" else result[0]).reshape(2, 640, 4, 16)
        return whole if rule == "mamba2" else (whole, None)

    monkeypatch.setattr(mixers, "library_kernel", lambda name: right)
    run_and_check(scan_case(rule, backward))
    monkeypatch.setattr(mixers, "library_kernel", lambda name: forgetful)
    with pytest.raises(WrongResult):
        run_and_check(scan_case(rule, backward))


@pytest.mark.parametrize("backward", [False, True])
def test_a_convolution_passes_only_with_its_taps_in_order(backward, monkeypatch):
    shape = {"kernel": "eager", "backward": backward, "batch": 2, "seq_len": 640, "channels": 8, "taps": 4}
    run_and_check(mixers.mixer_case("convolution", shape))
    monkeypatch.setattr(mixers, "conv1d", lambda x, weight, **rest: torch.conv1d(x, weight.flip(-1), **rest))
    with pytest.raises(WrongResult):
        run_and_check(mixers.mixer_case("convolution", shape))


def test_a_missing_library_is_named_once(monkeypatch):
    absent = {name: (package, "no_such_library.ops", "f") for name, (package, _, _) in mixers.LIBRARIES.items()}
    monkeypatch.setattr(mixers, "LIBRARIES", absent)
    monkeypatch.setattr(mixers, "library_kernel", mixers.library_kernel.__wrapped__)
    summary = run.ProfileSummary("", "cuda", "")
    left = run._Run(torch.device("cpu"), {}, None, summary, None).installed(list(suite.SECTIONS["mixers"](True)))
    assert {case.shape["kernel"] for case in left} == {"eager"}
    assert [it["reason"] for it in summary.skipped] == [
        f"it needs {package}, which is not installed" for package in ("fla-core", "mamba-ssm")
    ]


def test_each_case_names_the_kernel_that_a_job_would_ask_for(monkeypatch):
    monkeypatch.setattr(mixers, "library_kernel", lambda name: print)
    for case in suite.SECTIONS["mixers"](True):
        asked = describe_kernel(kernel_of(case.op, case.dtype, case.shape))
        assert suite.exact_case(*asked, on_gpu=True).shape == case.shape


def test_finalists_differ_in_their_tiles():
    config = pytest.importorskip("triton").Config
    times = {config({"B": tile}, num_warps=warps): tile + warps for tile in (16, 32, 64, 128) for warps in (4, 2)}
    times |= {config({"B": 8}): float("inf")}
    assert tuning.best_by_tiles(times) == {str(config({"B": tile}, num_warps=2)) for tile in (16, 32, 64)}
