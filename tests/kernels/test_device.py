import time

import pytest

torch = pytest.importorskip("torch")

from meshplan.kernels import device as devices  # noqa: E402
from meshplan.kernels.device import DeviceError, PeakMemory, resolve_amp, resolve_device  # noqa: E402


@pytest.fixture
def machine(monkeypatch):
    """Pretends that the machine has the given accelerators."""

    def pretend(gpus=0, mps=False):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.mps, "is_available", lambda: mps)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)

    return pretend


@pytest.mark.parametrize(
    ("gpus", "mps", "backends"), [(2, True, ["cuda", "mps", "cpu"]), (0, True, ["mps", "cpu"]), (0, False, ["cpu"])]
)
def test_auto_takes_the_best_backend(machine, gpus, mps, backends):
    machine(gpus, mps)
    assert devices.available_backends() == backends
    assert resolve_device("auto") == resolve_device() == torch.device(backends[0])


@pytest.mark.parametrize("name", ["cuda:7", "cuda:2", "cuda:256", "cuda:-1", "mps", "tpu", "cpu:3", ""])
def test_a_missing_device_lists_what_there_is(machine, name):
    machine(gpus=2)
    with pytest.raises(DeviceError, match=f"'{name}' is not available.*cuda:0, cuda:1, cpu$"):
        resolve_device(name)


def test_devices_that_are_there(machine):
    machine(gpus=2)
    assert resolve_device(" CUDA:1 ") == resolve_device(torch.device("cuda", 1)) == torch.device("cuda:1")
    assert resolve_device("cpu") == torch.device("cpu")


@pytest.mark.parametrize("kind", ["cuda", "mps", "cpu"])
def test_autocast_and_pinned_memory(kind):
    assert resolve_amp("auto", torch.device(kind)) is devices.pin_memory_helps(kind) is (kind == "cuda")
    assert all(resolve_amp(setting, kind) is True for setting in (True, "true", "True", "1"))
    assert all(resolve_amp(setting, kind) is False for setting in (False, "false", " FALSE ", "off"))
    with pytest.raises(ValueError, match="auto, true or false"):
        resolve_amp("maybe", kind)


def test_autocast_where_there_is_none():
    with pytest.warns(UserWarning, match="no autocast"):
        assert resolve_amp(True, "meta") is False


def test_this_device(device):
    devices.synchronize(device)
    assert devices.describe_device(device).startswith(device)
    assert (devices.memory_stats(device).total_bytes is None) == (device == "cpu")


def test_the_cpu_has_no_peak():
    with PeakMemory("cpu") as memory:
        pass
    assert (memory.exact, memory.peak_bytes) == (False, None)
    assert "not measured" in str(memory)


def test_the_peak_on_mps_is_sampled(machine, monkeypatch):
    machine(mps=True)
    allocated = [100]
    for name in ("current_allocated_memory", "driver_allocated_memory", "recommended_max_memory"):
        monkeypatch.setattr(torch.mps, name, lambda: allocated[0])
    with PeakMemory("mps") as memory:
        allocated[0] = 900
        deadline = time.monotonic() + 10
        while memory.peak_bytes != 900 and time.monotonic() < deadline:
            time.sleep(0.001)
        allocated[0] = 200
    assert (memory.exact, memory.start_bytes, memory.peak_bytes) == (False, 100, 900)
    assert "lower bound" in str(memory)


def test_the_peak_on_cuda_is_exact_and_trackers_nest(gpu):
    with PeakMemory(gpu) as outer:
        torch.empty(2**26, dtype=torch.uint8, device=gpu)
        with PeakMemory(gpu) as inner:
            torch.empty(2**16, dtype=torch.uint8, device=gpu)
    assert outer.exact
    assert outer.peak_bytes - outer.start_bytes == pytest.approx(2**26, abs=2**20)
    assert inner.peak_bytes - inner.start_bytes == 2**16
