"""The language is as exact on each back end, and at the ends of each range."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.lang import on_host
from support.lang_ptx import compiling_for, indices, kinds_of, normal

import ricci.lang

LARGEST = np.finfo("f4").max


@pytest.fixture(params=["numpy", "ptx"])
def loads(request, device):
    return lambda source: ricci.lang.loads(source, backend=request.param)


def any_floats(count, seed):
    x = np.random.default_rng(seed).integers(2**32, size=count, dtype="u4").view("f4")
    return np.concatenate([x[np.isfinite(x)][: count * 9 // 10], [LARGEST, -LARGEST, 1e-45, 0]], dtype="f4")


@pytest.mark.parametrize(
    ("name", "tolerance"), [("sin", 4e-7), ("cos", 4e-7), ("exp", 5e-6), ("log", 1e-6), ("sqrt", 4e-7), ("tanh", 2e-6)]
)
def test_functions_over_their_whole_range(loads, name, tolerance):
    near_zeros = [*(np.pi / 2 * np.arange(1, 999)), 16367173 * 2.0**72, 2.0**40, np.inf, np.nan]
    x = np.concatenate([any_floats(20_000, 0), np.linspace(-104, 89, 2000), [88.72283], near_zeros], dtype="f4")
    with np.errstate(all="ignore"):
        want = getattr(np, name)(x.astype("f8")).astype("f4")
    got = loads(f"fn f<N>(x: f32[N]) -> f32[N] {{ {name}(x) }}").f(x).numpy()
    np.testing.assert_allclose(got, want, tolerance, 3e-45)


@pytest.mark.parametrize(
    ("expression", "function", "tolerance"),
    [("x / y", np.divide, 2e-7), ("x % y", np.fmod, 0), ("pow(x, y)", np.power, 5e-7)],
)
def test_pairs_over_their_whole_range(loads, expression, function, tolerance):
    x, y = any_floats(20_000, 1), any_floats(20_000, 2)[::-1].copy()
    with np.errstate(all="ignore"):
        if function is np.power:  # so that many results are neither 0 nor infinite
            x[:4000] = np.linspace(0.3, 3, 4000)
            y[:9000] = np.linspace(-149, 128, 9000)[np.argsort(normal(9000))] / np.log2(abs(x[:9000]))
        want = function(x.astype("f8"), y.astype("f8")).astype("f4")
    got = loads(f"fn f<N>(x: f32[N], y: f32[N]) -> f32[N] {{ {expression} }}").f(x, y).numpy()
    np.testing.assert_allclose(got, want, tolerance, 3e-45)


def test_activations_and_their_slopes_far_from_zero(loads):
    module = loads("""fn total(x: f32[6]) -> f32 { sum(gelu(x)) + sum(sigmoid(x)) }
    fn f(x: f32[6]) -> (f32[6], f32[6], f32[6]) { (gelu(x), sigmoid(x), grad(total)(x)) }""")
    x = np.array([-LARGEST, -1e20, -200, 200, 1e20, LARGEST], "f4")
    assert [each.tolist() for each in on_host(module.f(x))] == [np.maximum(x, 0).tolist(), *[[0, 0, 0, 1, 1, 1]] * 2]


def test_gelu_and_its_first_two_derivatives(loads):
    module = loads("""fn total<N>(x: f32[N]) -> f32 { sum(gelu(x)) }
    fn slopes<N>(x: f32[N]) -> f32 { sum(grad(total)(x)) }
    fn f<N>(x: f32[N]) -> (f32[N], f32[N], f32[N]) { (gelu(x), grad(total)(x), grad(slopes)(x)) }""")
    x, step = np.linspace(-14, 14, 999, dtype="f4"), 1e-4
    near = x.astype("f8") + np.array([[-step], [0], [step]])
    below, at, above = near / (1 + np.exp(-2 * np.sqrt(2 / np.pi) * (near + 0.044715 * near**3)))
    value, slope, curvature = on_host(module.f(x))
    np.testing.assert_allclose(value, at, 3e-5, 1e-36)
    np.testing.assert_allclose(slope, (above - below) / (2 * step), 0, 5e-6)
    np.testing.assert_allclose(curvature, (above - 2 * at + below) / step**2, 0, 5e-6)


def test_gelus_curvature_near_its_root_is_rounded_once(loads):
    source = """fn total(x: bf16[9]) -> f32 { sum(f32(gelu(x))) }
    fn slopes(x: bf16[9]) -> f32 { sum(f32(grad(total)(x))) }
    fn f(x: bf16[9]) -> bf16[9] { grad(slopes)(x) }"""
    x = np.linspace(1.3, 1.5, 9).astype(bfloat16)
    want = loads(source.replace("bf16", "f32")).f(x.astype("f4")).numpy()
    np.testing.assert_allclose(loads(source).f(x).numpy().astype("f4"), want, 2**-8)


@pytest.mark.parametrize(("dtype", "reach", "tolerance"), [("f32", 100, 5e-6), ("bf16", 80, 2e-2), ("f16", 9.5, 3e-3)])
def test_the_tails_of_sigmoid_and_of_its_slope(loads, dtype, reach, tolerance):
    module = loads(f"""fn total<N>(x: {dtype}[N]) -> f32 {{ sum(f32(sigmoid(x))) }}
    fn f<N>(x: {dtype}[N]) -> ({dtype}[N], {dtype}[N]) {{ (sigmoid(x), grad(total)(x)) }}""")
    x = np.linspace(-reach, reach, 999).astype({"f32": "f4", "bf16": bfloat16, "f16": "f2"}[dtype])
    power = np.exp(x.astype("f8"))
    for got, want in zip(on_host(module.f(x)), [power / (1 + power), power / (1 + power) ** 2], strict=True):
        np.testing.assert_allclose(got.astype("f8"), want, tolerance, 3e-45)


@pytest.mark.parametrize(
    "body", ["sum(x, axis = 0)", "sum(transpose(x), axis = 1)", "(x[:, 0] * 0 + 1) @ x", "grad(rows)(x[:1], x)[0]"]
)
def test_long_sums(loads, body):
    module = loads(f"""fn rows<N>(t: f32[1, 2], x: f32[N, 2]) -> f32 {{ sum(gather(t, zeros(i32[N])) * x) }}
    fn f<N>(x: f32[N, 2]) -> f32[2] {{ {body} }}""")
    np.testing.assert_allclose(module.f(np.full((100_000, 2), 0.1, "f4")).numpy(), 10_000, 3e-6)


@pytest.mark.parametrize("columns", [3, 1000, 40_001])
def test_a_constant_row_normalizes_to_zero(loads, columns):
    x = np.repeat(np.array([[0.1], [-3000.7], [1e20], [1e38]], "f4"), columns, 1)
    assert not loads("fn f<N>(x: f32[4, N]) -> f32[4, N] { normalize(x) }").f(x).numpy().any()


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_the_largest_floats_stay_finite_in_products(device, target):
    x, small = np.full((20, 8), LARGEST, "f4"), np.eye(20, 8, dtype="f4") / 2**126
    x[:, ::2] *= -1
    source = """fn f(x: f32[20, 8], s: f32[20, 8]) -> (f32[20, 20], f32[20, 8], f32[20, 8]) {
        (x @ transpose(s), causal_attention(s, s, x), causal_attention(s, x, s))
    }"""
    with compiling_for(target=target):
        product, values, means = on_host(ricci.lang.loads(source, backend="ptx").f(x, small))
    np.testing.assert_allclose(product, x.astype("f8") @ small.T, 1e-3)
    np.testing.assert_allclose(values, x, 1e-3)
    np.testing.assert_allclose(means, small.cumsum(0) / np.arange(1, 21)[:, None], 0, 2e-38)


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [("f32", 1, 30), ("f32", 1, 1000), ("f32", 30, 0), ("f32", 1e3, 0), ("f32", 1e9, 0), ("bf16", 1, 30)],
)
def test_fused_attention_has_gradients_as_exact_as_the_plain_ones(device, torch, dtype, scale, offset):
    source = """fn loss<E>(x: [E[70, 16]; 3], c: E[70, 16]) -> f32 { sum(f32(ATTEND * c)) }
    fn f<E>(x: [E[70, 16]; 3], c: E[70, 16]) -> [E[70, 16]; 3] { grad(loss)(x, c) }"""
    plain = "abs(softmax(where(iota(70)[:, None] < iota(70)[None], -1e38, x[0] @ transpose(x[1]) / 4))) @ x[2]"
    q, k, v, c = (normal(70, 16, seed=seed) for seed in range(4))
    k[1] = k[0]  # a tie, which has a slope however large the scores are
    *arrays, c = (
        x.astype(bfloat16 if dtype == "bf16" else "f4") for x in (q * scale, k * scale + offset, v + offset, c)
    )
    q, k, v = tensors = [torch.tensor(x.astype("f8"), requires_grad=True) for x in arrays]
    scores = (q @ k.T / 4).masked_fill(torch.ones(70, 70).triu(1) > 0, -np.inf)
    (scores.softmax(1) @ v).backward(torch.tensor(c.astype("f8")))
    errors = []
    for body in ("causal_attention(x[0], x[1], x[2])", plain):
        function = ricci.lang.loads(source.replace("ATTEND", f"({body})"), backend="ptx").f
        pairs = zip(on_host(function(arrays, c)), tensors, strict=True)
        errors.append(np.array([np.linalg.norm(got.astype("f8") - x.grad.numpy()) for got, x in pairs]))
        assert any(kind.endswith("attention") for kind in kinds_of(function)) == (body is not plain)
    assert (errors[0] <= 3 * errors[1]).all(), errors


@pytest.mark.parametrize("rows", [7, 9000], ids=["segment_sum", "atomics"])
def test_the_gradient_of_gather_is_the_same_in_any_order(loads, rows):
    module = loads("""fn loss<R, N>(t: f32[R, 6], i: i32[N], g: f32[N, 6]) -> f32 { sum(gather(t, i) * g) }
    fn f<R, N>(t: f32[R, 6], i: i32[N], g: f32[N, 6]) -> f32[R, 6] { grad(loss)(t, i, g) }""")
    at, g, want = indices(6, 3000), normal(3000, 6) * np.array([1, 1e-42, 1e-20, 1e35, 1, 1], "f4"), np.zeros((rows, 6))
    at[:6], g[:6, 4] = [0, 1, 2, 2, 3, 3], [np.inf, -np.inf, np.inf, -np.inf, np.nan, -np.inf]
    with np.errstate(invalid="ignore"):
        np.add.at(want, at, g.astype("f8"))
    for order in (np.arange(3000), np.argsort(normal(3000))):
        np.testing.assert_array_equal(module.f(normal(rows, 6), at[order], g[order]).numpy(), want.astype("f4"))
