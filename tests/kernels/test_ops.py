"""RMSNorm, SwiGLU, cross-entropy and permutation against PyTorch's own ops in float64."""

import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402

from meshplan.kernels.activation import swiglu  # noqa: E402
from meshplan.kernels.loss import cross_entropy  # noqa: E402
from meshplan.kernels.moe import expert_slots, permute, unpermute  # noqa: E402
from meshplan.kernels.norm import rms_norm  # noqa: E402

pytestmark = [
    pytest.mark.usefixtures("in_bounds"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy on inf and NaN, in the interpreter
]

CASES = pytest.mark.parametrize(
    ("rows", "width", "dtype", "how"),
    [
        (0, 8, torch.float32, "contiguous"),
        (1, 1, torch.float32, "contiguous"),
        (131, 128, torch.bfloat16, "contiguous"),
        (9, 77, torch.float16, "offset"),
        (5, 768, torch.bfloat16, "rows"),
        (3, 40, torch.float32, "columns"),
        (9, 5121, torch.bfloat16, "contiguous"),
        (3, 16384, torch.float32, "contiguous"),
    ],
)


@pytest.fixture
def compare(assert_near, strided):
    """Checks an op's result and gradients, and that it leaves its inputs alone."""

    def check(op, exact_op, *inputs, how="contiguous"):
        leaves = [(strided(x.clone(), how) if x.dim() == 2 else x.clone()).requires_grad_() for x in inputs]
        exact_leaves = [x.double().requires_grad_() for x in inputs]
        actual, expected = op(*leaves), exact_op(*exact_leaves)
        assert_near(actual, expected)
        grad = torch.randn_like(actual)
        actual.backward(strided(grad, how) if grad.dim() == 2 else grad)
        expected.backward(grad.double())
        for leaf, exact_leaf, original in zip(leaves, exact_leaves, inputs, strict=True):
            assert_near(leaf.grad, exact_leaf.grad)
            torch.testing.assert_close(leaf.detach(), original, rtol=0, atol=0, equal_nan=True)
        return actual

    return check


def check_rms_norm(compare, backend, x, weight, how="contiguous"):
    eps = 0.5 if x.shape[-1] < 3 else 1e-5  # the gradient of a tiny row would be all rounding error
    y = compare(
        lambda x, weight: rms_norm(x, weight, eps, backend=backend),
        lambda x, weight: functional.rms_norm(x, weight.shape, weight, eps),
        *(x, weight),
        how=how,
    )
    assert y.dtype == x.dtype


def check_swiglu(compare, backend, gate, up, how="contiguous"):
    compare(lambda a, b: swiglu(a, b, backend=backend), lambda a, b: functional.silu(a) * b, gate, up, how=how)


def check_cross_entropy(compare, backend, logits, how="contiguous", reduction="none", target=None):
    rows, vocabulary = logits.shape
    if target is None:
        target = torch.randint(0, vocabulary, (rows,), device=logits.device)
        target[1::4], target[2::4], target[3::4] = vocabulary - 1, -100, 0
    loss = compare(
        lambda x: cross_entropy(x, target, reduction=reduction, backend=backend),
        lambda x: functional.cross_entropy(x, target, reduction=reduction),
        logits,
        how=how,
    )
    assert loss.dtype == torch.float32


def check_permutation(compare, backend, tokens, k, how="contiguous"):
    n_tokens, hidden = tokens.shape
    indices = torch.rand(n_tokens, 11, device=tokens.device).argsort(1)[:, :k]
    slots, counts = expert_slots(indices, 11)
    pairs = sorted((e, t, c) for t, row in enumerate(indices.tolist()) for c, e in enumerate(row))
    assert counts.tolist() == [sum(e == expert for e, _, _ in pairs) for expert in range(11)]
    token, choice = torch.tensor(pairs, device=tokens.device, dtype=torch.int64).view(-1, 3).T[1:]
    rows = compare(lambda x: permute(x, slots, backend=backend), lambda x: x[token], tokens, how=how)

    def summed(rows):
        return rows.new_zeros(n_tokens, hidden).index_add(0, token, rows)

    rows, weights = torch.randn_like(rows), torch.rand(n_tokens, k, device=tokens.device)
    compare(lambda x: unpermute(x, slots.int(), backend=backend), summed, rows, how=how)
    compare(
        lambda x, w: unpermute(x, slots, w, backend=backend),
        lambda x, w: summed(x * w[token, choice, None]),
        *(rows, weights),
        how=how,
    )


@CASES
def test_rms_norm(device, backend, compare, rows, width, dtype, how):
    x, weight = torch.randn(rows, width, device=device), torch.randn(width, device=device)
    check_rms_norm(compare, backend, x.to(dtype), weight.to(dtype), how)


@CASES
def test_swiglu(device, backend, compare, rows, width, dtype, how):
    check_swiglu(compare, backend, *(3 * torch.randn(2, rows, width, device=device)).to(dtype), how)


@CASES
def test_cross_entropy(device, backend, compare, rows, width, dtype, how):
    check_cross_entropy(compare, backend, (3 * torch.randn(min(rows, 9), width, device=device)).to(dtype), how)


@CASES
def test_permutation(device, backend, compare, rows, width, dtype, how):
    check_permutation(
        compare,
        backend,
        torch.randn(min(rows, 5 if width < 1000 else 2), min(width, 5121), device=device).to(dtype),
        3,
        how,
    )


@pytest.mark.parametrize("op", ["rms_norm", "swiglu", "cross_entropy", "permutation"])
@settings(max_examples=4, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), database=None)
@given(rows=st.integers(0, 6), width=st.integers(1, 300), how=st.sampled_from(["contiguous", "rows", "offset"]))
def test_any_size_and_stride(device, backend, compare, op, rows, width, how):
    x, other = torch.randn(2, rows, width, device=device)
    if op == "rms_norm":
        check_rms_norm(compare, backend, x, torch.randn(width, device=device), how)
    elif op == "swiglu":
        check_swiglu(compare, backend, x, other, how)
    elif op == "cross_entropy":
        check_cross_entropy(compare, backend, x, how)
    else:
        check_permutation(compare, backend, x, 1 + width % 6, how)


def test_leading_dims_and_a_float32_weight(device, backend, compare):
    x = torch.randn(2, 3, 48, device=device).bfloat16()
    check_rms_norm(compare, backend, x, torch.randn(48, device=device))
    compare(lambda x: swiglu(*x.chunk(2, -1), backend=backend), lambda x: functional.silu(x[..., :24]) * x[..., 24:], x)
    target = torch.randint(0, 48, (2, 3), device=device)
    compare(
        lambda x: cross_entropy(x[:, :-1], target[:, 1:].int(), reduction="none", backend=backend),
        lambda x: functional.cross_entropy(x[:, :-1].mT, target[:, 1:], reduction="none"),
        x,
    )


def test_extreme_values(device, backend, compare):
    x = torch.tensor([[0.0] * 4, [6e4, -6e4, 1, 0], [math.nan, 1, 2, 3], [-200, 200, -90, 90]], device=device)
    check_rms_norm(compare, backend, x[[0, 1, 3]].half(), torch.ones(4, device=device))
    check_rms_norm(compare, backend, x, torch.ones(4, device=device))
    check_swiglu(compare, backend, x, torch.ones_like(x))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_cross_entropy_with_masked_and_large_logits(device, backend, compare, reduction):
    logits = torch.randn(4, 4099, device=device)
    logits[0, :3000], logits[1], logits[2] = -math.inf, logits[1] + 1e5, logits[2] - 1e5
    check_cross_entropy(
        compare, backend, logits, reduction=reduction, target=logits.new_tensor([4098, 0, 7, -100]).long()
    )


def test_ignored_tokens_have_no_loss_and_bad_ones_are_nan(device, backend):
    logits = torch.randn(5, 19, device=device)
    logits[[0, 3], 11] = math.nan
    logits.requires_grad_()
    losses = cross_entropy(logits, torch.tensor([3, 19, -1, 0, 0], device=device), 3, "none", backend=backend)
    losses.sum().backward()
    assert losses[0] == 0 and not logits.grad[0].any()
    assert losses.isnan().tolist() == logits.grad.isnan().all(1).tolist() == [False, True, True, True, False]


def test_slots_out_of_range_touch_no_other_memory(device):
    pytest.importorskip("triton")
    rows = torch.ones(4, 8, device=device, requires_grad=True)
    slots = torch.tensor([[0, 2**40], [-(2**40), 3]], device=device)
    tokens = unpermute(rows, slots, torch.ones(2, 2, device=device), backend="triton")
    (rows_grad,) = torch.autograd.grad(tokens.sum(), rows)  # backward() would copy the rows that no slot wrote
    assert tokens.eq(1).all() and rows_grad[[0, 3]].eq(1).all()
    assert permute(tokens, slots, backend="triton")[[0, 3]].eq(1).all()


def test_the_bounds_check_sees_a_store_past_the_end(device):
    pytest.importorskip("triton")
    if device == "cuda":
        pytest.skip("the check is the interpreter's")
    from meshplan.kernels.jit.activation import swiglu_forward

    with pytest.raises(Exception, match="1 accesses out of bounds"):
        swiglu_forward(torch.ones(8), torch.ones(8), torch.empty(8)[:7])


X, SLOTS = torch.zeros(2, 4), torch.tensor([[0, 1], [2, 3]])


@pytest.mark.parametrize(
    ("op", "args"),
    [
        (rms_norm, (X, X[0, :3])),
        (rms_norm, (X, X[0], -1.0)),
        (rms_norm, (X.long(), X[0])),
        (rms_norm, (X, X[0].to("meta"))),
        (swiglu, (X, X[:1])),
        (swiglu, (X, X.half())),
        (cross_entropy, (X, SLOTS)),
        (cross_entropy, (X, X[:, 0])),
        (cross_entropy, (X, SLOTS[0], -100, "max")),
        (permute, (X, SLOTS[:1])),
        (permute, (X, SLOTS.float())),
        (unpermute, (X, SLOTS)),
        (unpermute, (X.T, SLOTS, X)),
        (expert_slots, (SLOTS, 0)),
    ],
)
def test_bad_arguments(op, args):
    with pytest.raises(ValueError, match=r"must|needs|has|is on"):
        op(*args)
