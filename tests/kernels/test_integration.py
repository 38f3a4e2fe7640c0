"""The kernels with torch.compile, CUDA graphs, the compiler for sm90, and missing packages."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from meshplan.kernels import moe, repeats  # noqa: E402
from meshplan.kernels.activation import swiglu  # noqa: E402
from meshplan.kernels.device import PeakMemory  # noqa: E402
from meshplan.kernels.graphs import GraphRunner  # noqa: E402
from meshplan.kernels.loss import cross_entropy  # noqa: E402
from meshplan.kernels.norm import rms_norm  # noqa: E402

pytestmark = pytest.mark.slow


def python(*args):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.run([sys.executable, *args], env=environment, capture_output=True, text=True, check=False)


def moe_step(x, weight, scale, bias, backend="triton"):
    """A toy layer that uses every op."""
    x = rms_norm(x, weight, backend=backend)
    routed, indices, shared = moe.sigmoid_gate_topk_renorm(x[:, :9], 2, 1, 2.5, scale, bias, backend=backend)
    slots, _ = moe.expert_slots(indices, 8)
    rows = moe.permute(x, slots, backend=backend)
    y = moe.unpermute(swiglu(rows, rows + 1, backend=backend), slots, routed, backend=backend) + shared * x
    return cross_entropy(y, moe.topk_gate(x, 3, backend=backend)[:, 2], reduction="none", backend=backend)


def step_inputs(tokens, device):
    leaves = [torch.randn(shape, device=device, requires_grad=True) for shape in ((tokens, 16), (16,), (1,))]
    return *leaves, 0.1 * torch.randn(8, device=device)


def losses_and_gradients(step, inputs):
    losses = step(*inputs)
    return losses.detach(), *torch.autograd.grad(losses.sum(), inputs[:3])


def expected_of(inputs):
    return losses_and_gradients(lambda *args: moe_step(*args, backend="torch"), inputs)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy on integers that wrap, in the interpreter
def test_a_step_compiles_as_one_graph_for_any_token_count(device):
    compiled = torch.compile(
        moe_step, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager"
    )
    for tokens in (5, 7):
        inputs = step_inputs(tokens, device)
        torch.testing.assert_close(losses_and_gradients(compiled, inputs), expected_of(inputs), rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(compiled(*inputs), moe_step(*inputs))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy on integers that wrap, in the interpreter
def test_tracers_see_the_kernels(device):
    def choose(scores):
        return moe.topk_gate(scores, 2, backend="triton")

    scores, other = torch.randn(2, 3, 8, device=device)
    for _ in range(3):  # on a GPU, the call is now remembered
        choose(scores)
    expected = moe.topk_gate_reference(other, 2)
    assert torch.equal(make_fx(choose)(scores)(other), expected)
    assert torch.equal(torch.func.functionalize(choose)(other), expected)
    assert torch.equal(torch.vmap(lambda x: moe.topk_gate(x, 2, backend="torch"))(other[None])[0], expected)


def test_a_tangent_is_refused_and_not_dropped(device):
    logits, scale, bias = torch.randn(3, 8, device=device), torch.ones(1, device=device), torch.zeros(8, device=device)
    for _ in range(3):
        moe.sigmoid_gate_topk_renorm(logits, 2, 0, 1.0, scale, bias, backend="portable")
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        dual = forward_ad.make_dual(logits, torch.ones_like(logits))
        moe.sigmoid_gate_topk_renorm(dual, 2, 0, 1.0, scale, bias, backend="portable")


def test_a_step_and_its_backward_replay_as_a_cuda_graph(gpu):
    graphed = torch.cuda.make_graphed_callables(moe_step, step_inputs(5, gpu))
    for _ in range(2):
        inputs = step_inputs(5, gpu)
        torch.testing.assert_close(losses_and_gradients(graphed, inputs), expected_of(inputs), rtol=1e-4, atol=1e-4)


def test_the_router_in_the_graph_runner(gpu):
    scale, bias = torch.ones(1, device=gpu), torch.randn(8, device=gpu)

    def route(logits):
        return *moe.sigmoid_gate_topk_renorm(logits, 2, 1, 2.5, scale, bias), moe.topk_gate(logits, 2)

    runner = GraphRunner(route, [4, 64])
    for tokens in (3, 50, 4, 64):
        logits = torch.randn(tokens, 9, device=gpu)
        with torch.inference_mode(tokens == 3):
            torch.testing.assert_close(runner(logits), route(logits), rtol=0, atol=0)


def test_launches_are_cached_for_each_alignment_and_stride(gpu):
    memory = torch.randn(4096, device=gpu)
    for start, stride in [(0, 32), (1, 32), (0, 33), (4, 36), (0, 1), (0, 0), (0, 32)]:
        x = memory.as_strided((5, 32), (stride, 1), start)
        assert torch.equal(moe.topk_gate(x, 2), moe.topk_gate_reference(x, 2))
        torch.testing.assert_close(rms_norm(x, memory[:32]), rms_norm(x, memory[:32], backend="torch"))


def test_repeated_calls_follow_every_change_in_their_arguments(gpu, monkeypatch):
    monkeypatch.setattr(repeats, "remembered", {})
    memory, one, bias = torch.randn(4096, device=gpu), torch.ones(1, device=gpu), torch.randn(64, device=gpu)
    logits = memory[:165].view(5, 33)
    calls = [
        (logits, 2, 1, 2.5, one, bias[:32]),
        (memory[:132].view(4, 33), 2, 1, 2.5, one, bias[:32]),
        (memory[1:166].view(5, 33), 2, 1, 2.5, one, bias[:32]),
        (memory.as_strided((5, 33), (36, 1)), 2, 1, 2.5, one, bias[:32]),
        (logits, 3, 1, 2.5, one, bias[:32]),
        (logits, 2, 0, 2.5, one, bias[:33]),
        (logits, 2, 1, 1.5, one, bias[:32]),
        (logits, 2, 1, 2.5, one.half(), bias[:32]),
    ]
    copied_first = [(logits, 2, 1, 2.5, one, bias[::2]), (logits, 2, 1, 2.5, one, bias[1:33])]
    for _ in range(4):
        for values in (memory, one, bias):
            values.normal_()
        for arguments in calls + copied_first:
            expected = moe.sigmoid_gate_topk_renorm_reference(*arguments)
            torch.testing.assert_close(moe.sigmoid_gate_topk_renorm(*arguments), expected)
    assert len(repeats.remembered) == len(calls)
    with pytest.raises(ValueError, match="k must be an integer"):
        moe.sigmoid_gate_topk_renorm(logits, 2.0, 1, 2.5, one, bias[:32])
    assert moe.sigmoid_gate_topk_renorm(logits, 2, 1, 2.5, one.requires_grad_(), bias[:32])[0].requires_grad


def test_a_repeated_call_runs_on_the_current_stream(gpu):
    scores = torch.zeros(4, 8, device=gpu)
    for _ in range(3):
        moe.topk_gate(scores, num_topk=1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10_000_000)
        scores[:, 5].fill_(1)
        assert moe.topk_gate(scores, num_topk=1).tolist() == [[5]] * 4


@pytest.mark.parametrize(
    "op", ["topk", "tournament", "portable", "gate", "rms_norm", "swiglu", "cross_entropy", "permutation"]
)
def test_more_than_2_to_the_31_elements(gpu, op):
    """The last rows must come out as they do alone."""
    tokens = 2**31 // 1024 + 64
    x = torch.randn(tokens, 1024, device=gpu, dtype=torch.bfloat16, requires_grad=True)
    one, bias, weight = torch.ones(1, device=gpu), torch.randn(1023, device=gpu), x[0].detach()
    slots = torch.arange(tokens, device=gpu, dtype=torch.int32)[:, None]
    function = {
        "topk": lambda x: moe.topk_gate(x, 2),
        "tournament": lambda x: moe.topk_gate(x[:, :256], 8),
        "portable": lambda x: moe.topk_gate(x, 2, backend="portable"),
        "gate": lambda x: moe.sigmoid_gate_topk_renorm(x, 2, 1, 1.0, one, bias)[0],
        "rms_norm": lambda x: rms_norm(x, weight),
        "swiglu": lambda x: swiglu(x, x.detach()),
        "cross_entropy": lambda x: cross_entropy(x, slots[: len(x), 0] % 64, reduction="none"),
        "permutation": lambda x: moe.unpermute(moe.permute(x, slots[: len(x)]), slots[: len(x)], x.detach()[:, :1]),
    }[op]
    last = x[-64:].detach().requires_grad_()
    whole, alone = function(x), function(last)
    torch.testing.assert_close(whole[-64:], alone)
    if whole.requires_grad:
        whole.backward(whole.detach())
        alone.backward(alone.detach())
        torch.testing.assert_close(x.grad[-64:], last.grad)
    del x, whole
    torch.cuda.empty_cache()


def test_cross_entropy_allocates_only_the_gradient(gpu):
    logits = torch.randn(256, 32000, device=gpu, dtype=torch.bfloat16, requires_grad=True)
    with PeakMemory(gpu) as memory:
        cross_entropy(logits, torch.zeros(256, dtype=torch.int64, device=gpu)).backward()
    assert memory.peak_bytes - memory.start_bytes < 1.1 * logits.nbytes


def test_every_kernel_compiles_for_sm90():
    result = python(Path(__file__).with_name("compile_sm90.py"))
    assert result.returncode == 0, result.stderr
    compiled = {tuple(line.split()[:2]) for line in result.stdout.splitlines()}
    sources = (Path(moe.__file__).parents[1] / "jit").glob("*.py")
    written = {
        (f"meshplan.kernels.jit.{path.stem}", name)
        for path in sources
        for name in re.findall(r"^def (\w+_kernel)\(", path.read_text(), re.MULTILINE)
    }
    assert compiled == written


def test_triton_on_the_cpu_is_refused_without_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RuntimeError, match="cannot run on cpu"):
        moe.topk_gate(torch.zeros(2, 4), 1, backend="triton")
    assert moe.topk_gate(torch.zeros(2, 4), 1).tolist() == [[0], [0]]


def test_without_torch_the_error_says_what_to_install():
    result = python(
        "-c",
        "import sys; sys.modules['torch'] = None\n"
        "from meshplan.kernels.graphs import first_profitable; print(first_profitable(600, 12, 10))\n"
        "import meshplan.kernels.moe",
    )
    assert result.stdout == "301\n"
    assert result.stderr.endswith("pip install 'meshplan[gpu]'\n")


def test_without_triton_the_references_still_run():
    result = python(
        "-c",
        "import os, sys, torch; sys.modules['triton'] = None; os.environ['TRITON_INTERPRET'] = '1'\n"
        "from meshplan.kernels.moe import topk_gate; print(topk_gate(torch.eye(2), 1).tolist())\n"
        "topk_gate(torch.eye(2), 1, backend='triton')",
    )
    assert result.stdout == "[[0], [1]]\n"
    assert result.stderr.endswith("pip install 'meshplan[gpu]'\n")
