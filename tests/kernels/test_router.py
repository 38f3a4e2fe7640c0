import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

from meshplan.kernels.moe import sigmoid_gate_topk_renorm, topk_gate  # noqa: E402

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("in_bounds"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy on inf and NaN, in the interpreter
]
NAN, INF = math.nan, math.inf
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(params=["triton", "triton, many tokens", "portable", "torch"])
def backend(request, monkeypatch):
    """Rows are laid out differently for few tokens and for many: small inputs go through both."""
    if request.param != "torch":
        pytest.importorskip("triton")
    if "tokens" in request.param:
        tier = 8192 if "many" in request.param else 4096
        monkeypatch.setattr("meshplan.kernels.jit.layout.token_tier", lambda _: tier)
    monkeypatch.setattr("meshplan.kernels.repeats.remembered", {})
    return request.param.split(",")[0]


def sorted_topk(scores, k):
    rows = [[-INF if math.isnan(score) else score for score in row] for row in scores.double().tolist()]
    return [sorted(range(len(row)), key=lambda expert: -row[expert])[:k] for row in rows]


def kinds_of_scores(n):
    """Three rows of each kind. The first kinds fit the quick selection's window; the rest leave it."""
    shape = (3, n)
    normal = torch.randn(shape)
    steps = torch.randint(0, 3, shape, dtype=torch.int32)
    specials = torch.tensor([NAN, -NAN, INF, -INF, 0.0, -0.0, 1e-45, -1e-45, 3.4e38, -3.4e38, 1.0, -1.0])
    within = [
        normal + 9,
        -normal.abs() - 1,
        (normal + 9).bfloat16().float(),
        torch.full(shape, -2.5),
        (steps + 0x40000000).view(torch.float32),
        torch.where(torch.rand(shape) < 0.3, 2.0, 1.0),
    ]
    beyond = [
        normal,
        (8 * normal).log_softmax(1),
        normal.relu(),
        torch.where(steps == 0, 0.0, -0.0),
        torch.randint(-(2**31), 2**31, shape).int().view(torch.float32),
        2.0 ** (120.0 - 17 * torch.rand(shape).argsort(1)),
        torch.where(torch.rand(shape) < 3 / n, normal, -INF),
        torch.where(torch.rand(shape) < 3 / n, -normal.abs(), NAN),
        torch.where(torch.rand(shape) < 3 / n, -3.4e38, -NAN),
        torch.where(torch.rand(shape) < 1 / n, INF, -INF),
        specials[torch.randint(0, len(specials), shape)],
    ]
    return within, beyond


@pytest.mark.parametrize(
    ("n", "k"), [(1, 1), (8, 2), (35, 9), (20, 20), (72, 6), (256, 8), (255, 8), (384, 8), (515, 18)]
)
def test_topk_is_a_stable_sort(device, backend, n, k):
    within, beyond = kinds_of_scores(n)
    for scores in (torch.cat(within), torch.cat(beyond + within)):
        indices = topk_gate(scores.to(device), k, backend=backend)
        assert indices.dtype == torch.int64
        assert indices.tolist() == sorted_topk(scores, k)


@pytest.mark.parametrize("backend", ["triton", "portable"], indirect=True)
@pytest.mark.parametrize(("n", "k"), [(1025, 32), (4096, 64)])
def test_topk_of_long_rows(device, backend, n, k):
    test_topk_is_a_stable_sort(device, backend, n, k)


@pytest.mark.parametrize(("n", "k"), [(256, 8), (320, 10), (319, 10)])
def test_one_lane_may_hold_all_of_the_best(device, backend, n, k):
    """Columns 32 apart share a lane in every layout, whose queue then runs out."""
    scores = torch.rand(k, n) + 1
    for count in range(1, k + 1):
        scores[count - 1, 3 : 32 * count : 32] += 1
    assert topk_gate(scores.to(device), k, backend=backend).tolist() == sorted_topk(scores, k)


@pytest.mark.parametrize("backend", ["triton, some tokens"], indirect=True)
def test_short_rows_between_few_tokens_and_many(device, backend, assert_near):
    test_topk_is_a_stable_sort(device, backend, 35, 9)
    test_gate_and_its_gradients(device, backend, assert_near, 72, 2, 6, torch.bfloat16)


@pytest.mark.parametrize("tokens", [2047, 2049, 4097, 8193])
@pytest.mark.parametrize(("n", "k"), [(72, 6), (256, 8)])
def test_each_tier_at_its_own_size(gpu, assert_near, tokens, n, k):
    logits = torch.randn(tokens, n + 1, device=gpu).bfloat16()
    logits[::97, 2:] = -INF
    assert topk_gate(logits, k).tolist() == sorted_topk(logits, k)
    check_gate(assert_near, "triton", logits, k, 1, 0.1 * torch.randn(n, device=gpu))


def test_a_signalling_nan_hides_no_neighbour(device, backend):
    scores = torch.linspace(2, 1, 128)[None]
    scores[0, 101] = scores[0, 110] = 3
    scores.view(torch.int32)[0, [100, 111]] = 0x7F800001
    assert topk_gate(scores.to(device), 8, backend=backend).tolist() == [[101, 110, *range(6)]]


@pytest.mark.parametrize(("n", "k"), [(35, 4), (255, 8)])
def test_each_kind_of_row_is_right_on_its_own(device, backend, n, k):
    """One row that leaves the window sends its neighbours down the same path, which could hide a missed exit."""
    for scores in kinds_of_scores(n)[1]:
        assert topk_gate(scores[:1].to(device), k, backend=backend).tolist() == sorted_topk(scores[:1], k)


@pytest.mark.parametrize("backend", ["triton, many tokens"], indirect=True)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("n", "stretch"), [(256, 2**26), (384, 2**25)])
def test_scores_at_the_edges_of_the_first_round(device, backend, sign, n, stretch):
    """The tournament's first round tells apart a stretch of distances that ends at the worst lane's best."""
    floor = stretch + 1000
    for contested, last_lane in [
        (990, floor),
        (1002, floor),
        (1010, floor),
        (stretch - 8, 2**28),
        (stretch + 8, 2**28),
    ]:
        distances = torch.where(torch.arange(n) % 32 < 28, floor, last_lane).int()[None]
        distances[0, 0] = 0
        for place in range(12):  # each in a group of its own, on two lanes, and the later the better
            distances[0, 32 * (place // 2) + 4 * (1 + place % 2)] = contested - place
        scores = sign * (0x40000000 - sign * distances).view(torch.float32)
        assert topk_gate(scores.to(device), 8, backend=backend).tolist() == sorted_topk(scores, 8)


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_on_both_sides_of_the_window_edge(device, backend, sign):
    # The windows of eight registers, of four or fewer, and of the tournament's final.
    for bits, n, k in [(29, 24, 3), (30, 24, 3), (30, 16, 3), (27, 256, 8)]:
        for steps in (2**bits - 3, 2**bits - 2, 2**bits):
            offsets = torch.tensor([steps + 1] * (n - k - 1) + [steps] * k + [0], dtype=torch.int32)
            scores = sign * (0x40000000 + sign * (2**29 + 9 - offsets)).view(torch.float32)[None, :]
            assert topk_gate(scores.to(device), k, backend=backend).tolist() == sorted_topk(scores, k)


@pytest.mark.parametrize("how", ["rows", "offset", "columns"])
@pytest.mark.parametrize(("n", "k", "dtype"), [(70, 3, dtype) for dtype in DTYPES] + [(134, 5, torch.bfloat16)])
def test_topk_of_strided_and_16_bit_scores(device, backend, strided, n, k, dtype, how):
    scores = torch.randn(67, n, device=device).to(dtype)
    assert topk_gate(strided(scores, how), k, backend=backend).tolist() == sorted_topk(scores, k)


@settings(max_examples=8, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), database=None)
@given(data=st.data(), n=st.integers(1, 45), tokens=st.integers(0, 5))
def test_topk_property(device, backend, data, n, tokens):
    k = data.draw(st.integers(1, min(n, 7)))
    pool = torch.tensor(data.draw(st.lists(st.floats(width=32), min_size=1, max_size=12)))
    scores = pool[torch.randint(0, len(pool), (tokens, n), generator=torch.Generator().manual_seed(n))]
    assert topk_gate(scores.to(device), k, backend=backend).tolist() == sorted_topk(scores, k)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ([NAN] * 8, [0, 1]),
        ([NAN, 1, 2, 3], [3, 2]),
        ([0.0] * 384, list(range(8))),
        ([i / 100 - 4 for i in range(384)], list(range(383, 375, -1))),
    ],
    ids=["all NaN", "one NaN", "ties", "experts past 255"],
)
def test_faults_reported_in_other_routers(device, backend, row, expected):
    scores = torch.tensor([row], device=device)
    assert topk_gate(scores, len(expected), backend=backend).tolist() == [expected]
    one, bias = torch.ones(1, device=device), torch.zeros(len(row), device=device)
    weights, indices, _ = sigmoid_gate_topk_renorm(scores, len(expected), 0, 1.0, one, bias, backend=backend)
    assert indices.tolist() == [expected]
    assert weights.sum().item() == pytest.approx(0 if all(map(math.isnan, row)) else 1)


def gate_in_float64(logits, indices, n_shared, scale, bias):
    """Every expert's score, and the weights of `indices` followed by the shared experts'."""
    n = logits.shape[1] - n_shared
    masked = logits.isnan() | logits.isneginf()
    masked[:, :n] |= bias.isnan() | bias.isneginf()
    sigmoids = logits.masked_fill(masked, 0).sigmoid() * ~masked
    active = torch.cat([sigmoids.gather(1, indices.long()), sigmoids[:, n:]], 1)
    weights = active / active.sum(1, keepdim=True).clamp_min(1e-100) * scale
    return (sigmoids[:, :n] + bias).masked_fill(masked[:, :n], -INF), weights


def check_gate(assert_near, backend, logits, k, n_shared, bias):
    logits = logits.detach().requires_grad_()
    global_scale = torch.tensor([1.25], device=logits.device, requires_grad=True)
    routed, indices, shared = sigmoid_gate_topk_renorm(logits, k, n_shared, 2.5, global_scale, bias, backend=backend)
    assert (routed.dtype, indices.dtype, shared.dtype) == (logits.dtype, torch.int32, logits.dtype)
    assert (routed.shape, indices.shape, shared.shape) == ((len(logits), k), (len(logits), k), (len(logits), n_shared))

    exact_logits, exact_scale = (x.detach().double().requires_grad_() for x in (logits, global_scale))
    scores, weights = gate_in_float64(exact_logits, indices, n_shared, 2.5 * exact_scale, bias.double())
    # Float32 may order two scores either way if they differ by its rounding, but must order equal ones by index.
    best = torch.tensor(sorted_topk(scores, k), device=logits.device, dtype=torch.int64).view(indices.shape)
    chosen_scores = scores.gather(1, indices.long())
    torch.testing.assert_close(chosen_scores, scores.gather(1, best), rtol=1e-6, atol=2e-7 * bool(bias.any()))
    same_scores = (chosen_scores == scores.gather(1, best)).all(1)
    assert torch.equal(indices[same_scores].long(), best[same_scores])
    assert all(len(set(row)) == k for row in indices.tolist())

    actual = torch.cat([routed, shared], 1)
    assert_near(actual, weights)
    grad = torch.randn_like(actual)
    actual.backward(grad)
    weights.backward(grad.double())
    assert_near(logits.grad, exact_logits.grad)
    torch.testing.assert_close(global_scale.grad.double(), exact_scale.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("n", "n_shared", "k", "dtype"),
    [
        (256, 1, 8, torch.bfloat16),
        (72, 2, 6, torch.float16),
        (64, 0, 8, torch.bfloat16),
        (35, 3, 9, torch.float32),
        (3, 11, 3, torch.float32),
        (1, 0, 1, torch.float32),
        (2050, 1, 4, torch.float32),
    ],
)
def test_gate_and_its_gradients(device, backend, assert_near, n, n_shared, k, dtype):
    logits = 2 * torch.randn(37, n + n_shared, device=device)
    check_gate(assert_near, backend, logits.to(dtype), k, n_shared, 0.1 * torch.randn(n, device=device))


@pytest.mark.parametrize(("bias_kind", "how"), [("zero", "offset"), ("negative", "columns"), ("masking", "rows")])
def test_gate_with_ties_masks_and_strides(device, backend, assert_near, strided, bias_kind, how):
    normal, uniform = torch.randn(4, 22), torch.rand(4, 22)
    kinds = [normal.round(), normal * 0, 10 * normal - 45, torch.full_like(normal, NAN), torch.full_like(normal, -INF)]
    kinds += [torch.where(uniform < 0.85, special, normal) for special in (-INF, NAN, INF)]
    bias = {"zero": torch.zeros(20), "negative": torch.randn(20) - 3, "masking": 9 * torch.rand(20)}[bias_kind]
    if bias_kind == "masking":
        bias[::3], bias[1] = -INF, NAN
    check_gate(assert_near, backend, strided(torch.cat(kinds).to(device), how), 5, 2, bias.to(device))


LONG_ROWS = pytest.mark.parametrize(
    ("n", "n_shared", "k", "dtype"),
    [
        (97, 0, 5, torch.float32),
        (160, 2, 6, torch.float16),
        (256, 1, 8, torch.bfloat16),
        (258, 0, 7, torch.bfloat16),
        (384, 0, 8, torch.bfloat16),
        (512, 4, 8, torch.float32),
    ],
)


@LONG_ROWS
@pytest.mark.parametrize("backend", ["triton, many tokens"], indirect=True)
def test_the_tournament_on_crowded_and_tied_groups(device, backend, assert_near, n, n_shared, k, dtype):
    """All of these stay in the window, so the quick way answers."""
    normal = torch.randn(8, n + n_shared)
    crowded = torch.stack(
        [row.index_add(0, torch.arange(9) + n * at // 8, torch.full((9,), 3.0)) for at, row in enumerate(normal / 4)]
    )
    rising = torch.linspace(-2, 2, n + n_shared)[None]
    few_ties = (torch.rand(16, n + n_shared) < 12 / n).float()
    logits = torch.cat([normal, (2 * normal).round(), normal * 0, normal - 9, crowded, rising, -rising, few_ties])
    for bias in (torch.zeros(n), torch.full((n,), -4.0), 30 + torch.randn(n).round()):
        check_gate(assert_near, backend, logits.to(device, dtype), k, n_shared, bias.to(device))


@LONG_ROWS
@pytest.mark.parametrize("backend", ["triton, many tokens"], indirect=True)
def test_the_tournament_on_rows_that_need_the_general_way(device, backend, assert_near, n, n_shared, k, dtype):
    """Each kind has a call of its own, as one such row takes its neighbours along."""
    normal, places, zeros = torch.randn(2, n + n_shared), torch.rand(2, n + n_shared).argsort(1), torch.zeros(n)
    favoured = 5.0 * (torch.arange(n) % 3 == 0)
    for logits, bias in [
        (-2.0 * places, zeros),
        (torch.where(places < 2, normal, -INF), zeros),
        (torch.where(places < 2, normal, NAN), zeros - 2),
        (normal, torch.where(places[0, :n] < 2, 0.0, -INF)),
        (normal.index_fill(1, favoured.nonzero()[:, 0], -INF), favoured),
    ]:
        check_gate(assert_near, backend, logits.to(device, dtype), k, n_shared, bias.to(device))


def test_a_bias_that_is_not_aligned(device, backend, assert_near):
    logits = torch.randn(5, 257, device=device).bfloat16()
    check_gate(assert_near, backend, logits, 8, 1, torch.randn(257, device=device)[1:])


def test_a_low_logit_is_not_a_mask(device, backend):
    logits, bias = torch.tensor([[-INF, -1e30, 0.0]], device=device), torch.tensor([9.0, 5.0, 0.0], device=device)
    weights, indices, _ = sigmoid_gate_topk_renorm(logits, 3, 0, 1.0, bias.new_ones(()), bias, backend=backend)
    assert (indices.tolist(), weights.tolist()) == ([[1, 2, 0]], [[0, 1, 0]])


def test_numpy_integers_are_integers(device, backend):
    two = pytest.importorskip("numpy").int64(2)
    assert topk_gate(torch.arange(8.0, device=device)[None], two, backend=backend).tolist() == [[7, 6]]


def test_unused_lanes_add_nothing_to_the_sum(device, backend):
    logits = torch.zeros(1, 8 + 3, device=device)
    routed, _, shared = sigmoid_gate_topk_renorm(logits, 5, 3, 2.0, logits[0, :1] + 4, logits[0, :8], backend=backend)
    assert (routed.tolist(), shared.tolist()) == ([[1.0] * 5], [[1.0] * 3])


def test_the_bias_may_be_updated_before_the_backward(device, backend):
    logits = torch.randn(3, 8, device=device, requires_grad=True)
    bias = torch.nn.Parameter(torch.zeros(8, device=device))
    routed, indices, _ = sigmoid_gate_topk_renorm(logits, 2, 0, 1.0, bias.new_ones(1), bias, backend=backend)
    with torch.no_grad():
        bias += 0.1
    routed[:, 0].sum().backward()
    assert torch.equal(logits.grad.nonzero()[:, 1].view(3, 2), indices.sort().values.long())
    assert bias.grad is None


def test_no_tokens_launch_nothing(device, backend, assert_near, monkeypatch):
    if backend != "torch":
        monkeypatch.setattr("meshplan.kernels.jit.launch.Plan.launch", None)
    assert topk_gate(torch.empty(0, 8, device=device), 2, backend=backend).shape == (0, 2)
    check_gate(assert_near, backend, torch.empty(0, 9, device=device), 2, 1, torch.zeros(8, device=device))


@pytest.mark.parametrize(
    "change",
    [
        {"logits": torch.zeros(9)},
        {"logits": torch.zeros(2, 9, dtype=torch.int64)},
        {"logits": torch.zeros(2, 4098), "bias": torch.zeros(4097)},
        {"k": 0},
        {"k": 9},
        {"k": 2.0},
        {"k": 65, "logits": torch.zeros(2, 101), "bias": torch.zeros(100)},
        {"n_shared_experts": -1},
        {"n_shared_experts": 9},
        {"bias": torch.zeros(9)},
        {"bias": torch.zeros(8, device="meta")},
        {"global_scale": torch.ones(2)},
        {"global_scale": 1.0},
        {"backend": "cuda"},
    ],
)
def test_bad_gate_arguments(change):
    good = {"logits": torch.zeros(2, 9), "k": 2, "n_shared_experts": 1, "route_scale": 1.0}
    good |= {"global_scale": torch.ones(1), "bias": torch.zeros(8), "backend": "triton"}
    with pytest.raises(ValueError, match=r"must|takes|is on"):
        sigmoid_gate_topk_renorm(**good | change)


@pytest.mark.parametrize(("shape", "k"), [((8,), 2), ((2, 8), 9), ((2, 8), 0), ((2, 0), 1), ((2, 4097), 1)])
def test_bad_topk_arguments(shape, k):
    with pytest.raises(ValueError, match=r"must|takes"):
        topk_gate(torch.zeros(shape), k, backend="triton")
