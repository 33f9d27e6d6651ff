"""What is masked or not chosen reaches neither results nor gradients, and what is used reaches both."""

import numpy as np
import pytest
from support.lang import on_host
from support.lang_ptx import assert_near, compiling_for, kinds_of, normal, plan_of

import ricci.lang

POISONS = [np.nan, np.inf, -np.inf, 3e38]
WAYS = {"numpy": {"backend": "numpy"}, "tf32": {"backend": "ptx"}, "exact": {"backend": "ptx", "tf32": False}}


@pytest.fixture(params=WAYS.values(), ids=WAYS)
def loads(request, device):
    return lambda source: ricci.lang.loads(source, **request.param)


def with_gradient(types, body):
    return f"""fn loss(x: ({types},)) -> f32 {{ {body} }}
    fn f(x: ({types},)) -> (f32, ({types},)) {{ value_and_grad(loss)(x) }}"""


def by_torch(torch, loss, *arrays):
    tensors = [torch.tensor(x.astype("f8"), requires_grad=True) for x in arrays]
    (value := loss(*tensors)).backward()
    return value.detach().float().numpy(), tuple(x.grad.float().numpy() for x in tensors)


@pytest.mark.parametrize(
    ("body", "slope"),
    [
        ("sum(where(x > 0, sqrt(x), 0))", 0.25),
        ("sum(where(x > 0, x * log(x), 1))", np.log(4) + 1),
        ("sum(where(!(x > 0), 2, pow(x, 1.5) / x))", 0.25),
        ("sum(where(x[None] > 0, transpose(sqrt(x)[:, None] * x[:, None]), 0))", 3),
        ("sum(where(x > 0, sum(sqrt(x)[:, None] * stack([1.0, 3.0]), axis = 1), 0))", 1),
        ("sum(where(concat([x, x]) > 0, concat([sqrt(x), log(x)]), 0))", 0.5),
        ("sum(where(stack([x, x]) > 0, sqrt(x), 0))", 0.5),
        ("sqrt(x)[0]", 0.25),
        ("sum(gather(sqrt(x), zeros(i32[2])))", 0.5),
        ("sum(maximum(log(where(x > 0, x, 0)), -5))", 0.25),
        ("max(log(where(x > 0, x, 0)))", 0.25),
    ],
)
def test_the_side_that_is_not_chosen_has_no_gradient(loads, body, slope):
    x = np.array([4, 0, -1, -np.inf, np.nan], "f4")
    value, (gradient,) = on_host(loads(with_gradient("f32[5]", f"let x = x.0; {body}")).f((x,)))
    assert np.isfinite(value) and gradient == pytest.approx([slope, 0, 0, 0, 0], rel=1e-5)


@pytest.mark.parametrize(
    "body",
    ["0 * sqrt(x)", "where(x < 0, 0, 0 * x * x)", "abs(x)", "maximum(x, 0)", "minimum(1, x)", "max(x)", "gelu(x)"],
)
def test_a_nan_that_is_used_reaches_the_gradient(loads, body):
    function = loads(with_gradient("f32[2]", f"let x = x.0; sum({body})")).f
    value, (gradient,) = on_host(function((np.array([2, np.nan], "f4"),)))
    assert np.isnan(value) and np.isnan(gradient).tolist() == [False, True]


def test_a_nan_in_a_slice_is_used_even_if_its_factor_is_zero(loads):
    function = loads(with_gradient("f32[4]", "sum(0 * sqrt(x.0)[1:3])")).f
    value, (gradient,) = on_host(function((np.array([-1, 4, -1, -1], "f4"),)))
    assert np.isnan(value) and np.isnan(gradient).tolist() == [False, False, True, False]


def test_second_gradients_are_masked_and_right_where_the_first_is_zero(loads):
    module = loads("""
    fn root(x: f32) -> f32 { where(x > 0, x * sqrt(x), 0) }
    fn bend(x: f32) -> f32 { grad(grad(root))(x) }
    fn loss(w: f32[2, 2], x: f32[3, 2]) -> f32 { let y = (x @ sin(w))[:2]; sum(y * y) }
    fn corner(w: f32[2, 2], x: f32[3, 2]) -> f32 { grad(loss)(w, x)[0, 0] }
    fn curve(w: f32[2, 2], x: f32[3, 2]) -> f32[2, 2] { grad(corner)(w, x) }""")
    assert [module.bend(x).numpy() for x in (4, 0, -1)] == pytest.approx([0.375, 0, 0], rel=1e-5)
    x = np.array([[1, 2], [3, 4], [np.nan, np.inf]], "f4")
    assert module.curve(np.zeros((2, 2), "f4"), x).numpy().tolist() == [[20, 0], [28, 0]]


@pytest.mark.parametrize("rows", [9, 700])
@pytest.mark.parametrize("columns", [1, 5])
def test_padded_rows_and_missing_targets_leave_a_network_alone(loads, torch, rows, columns):
    types = f"f32[{rows}, 6], f32[6, 8], f32[8], f32[8, {columns}], f32[{rows}, {columns}]"
    body = "let (x, a, b, c, y) = x; let e = relu(layernorm(x @ a, b, b)) @ c - y; sum(where(y == y, e * e, 0))"
    function = loads(with_gradient(types, body)).f
    x, a, b, c, y = normal(rows, 6), normal(6, 8), normal(8) + 3, normal(8, columns), normal(rows, columns)
    y[2::3], y[0, 0] = np.nan, np.nan

    def loss(x, a, b, c, y):
        known = ~y.isnan()
        return (((torch.layer_norm(x @ a, [8], b, b).relu() @ c)[known] - y[known]) ** 2).sum()

    want = by_torch(torch, loss, x, a, b, c, y)
    for poison in POISONS:
        x[2::3] = poison
        assert_near(on_host(function((x, a, b, c, y))), want, 2e-2)
    x[1, 1] = np.nan
    value, gradients = on_host(function((x, a, b, c, y)))
    assert np.isnan(value) and np.isnan(gradients[1]).all()


def test_a_large_bf16_product_is_masked(device):
    source = """fn loss(w: bf16[128, 256], x: bf16[128, 128]) -> f32 {
        sum(f32(where(iota(128)[:, None] < 99, x @ w, 0)) * f32(iota(256) + 1))
    }
    fn f(w: bf16[128, 256], x: bf16[128, 128]) -> bf16[128, 256] { grad(loss)(w, x) }"""
    w, x = normal(128, 256, dtype="bf16"), normal(128, 128, dtype="bf16")
    x[99:, ::9], x[3, 5], x[4, 6] = np.nan, np.inf, np.nan
    with compiling_for(sm_count=2):
        got = (function := ricci.lang.loads(source, backend="ptx").f)(w, x).numpy()
    assert any("wgmma" in kernel.ptx for kernel in plan_of(function).kernels) == (device.target == "sm_90")
    assert_near(got, np.outer(x[:99].astype("f8").sum(0), np.arange(1, 257)).astype(got.dtype), 1e-2)


FUTURE, SCORES = "iota(T)[:, None] < iota(T)[None]", "q @ transpose(k) / sqrt(12)"
ATTENTIONS = {
    "prelude": "causal_attention(q, k, v)",
    "chosen": f"softmax(where({FUTURE}, -inf, {SCORES})) @ v",
    "low": f"softmax(where({FUTURE}, -1e9, {SCORES})) @ v",
    "added": f"softmax({SCORES} + where({FUTURE} & true, -inf, 0)) @ v",
    "joined": f"softmax(concat([where({FUTURE}, -inf, {SCORES}), q[:, :1] * 0 - 99], 1))[:, :T] @ v",
    "pooled": f"sum(softmax(where({FUTURE}, -inf, {SCORES}))[.., None] * v[None], axis = 1)",
}


def causal(torch, q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]


@pytest.mark.parametrize("attention", ATTENTIONS.values(), ids=ATTENTIONS)
def test_the_future_reaches_nothing_in_the_past(loads, torch, attention):
    body = f"let (q, k, v) = x; sum(where(iota(T)[:, None] < 37, sin({attention}), 0))"
    function = loads("const T = 70;" + with_gradient("f32[T, 12], f32[T, 12], f32[T, 5]", body)).f
    arrays = normal(70, 12), normal(70, 12, seed=1), normal(70, 5)
    want = by_torch(torch, lambda *x: causal(torch, *x)[:37].sin().sum(), *arrays)
    for poison, spoilt in zip(POISONS * 2, ([0, 1, 2], [0], [1], [2], [2], [1, 2], [2], [0, 1, 2]), strict=True):
        given = tuple(x.copy() for x in arrays)
        for position in spoilt:
            given[position][37::3] = poison
        assert_near(on_host(function(given)), want, 5e-3)


@pytest.mark.parametrize("position", range(4), ids=["query", "key", "value", "gradient"])
def test_a_nan_in_attention_reaches_just_what_depends_on_it(loads, position):
    module = loads("""
    fn loss<T>(x: (f32[T, 4], f32[T, 4], f32[T, 4]), g: f32[T, 4]) -> f32 { sum(causal_attention(x.0, x.1, x.2) * g) }
    fn f<T>(x: (f32[T, 4], f32[T, 4], f32[T, 4]), g: f32[T, 4]) -> (f32[T, 4], (f32[T, 4], f32[T, 4], f32[T, 4])) {
        (causal_attention(x.0, x.1, x.2), grad(loss)(x, g))
    }""")
    arrays = [normal(70, 4, seed=seed) * 30 for seed in range(4)]  # so that most weights underflow
    arrays[position][20, 1] = np.nan
    result, gradients = on_host(module.f(tuple(arrays[:3]), arrays[3]))
    rows = [np.flatnonzero(np.isnan(x).any(1)).tolist() for x in (result, *gradients)]
    early, late, every = list(range(21)), list(range(20, 70)), list(range(70))
    expected = [[20], [20], early, early], [late, late, every, every], [late, late, every, []], [[], [20], early, early]
    assert rows == expected[position]


def test_an_infinite_value_reaches_only_later_rows(loads):
    function = loads("fn f(x: f32[70, 4], v: f32[70, 4]) -> f32[70, 4] { causal_attention(x, x, v) }").f
    v, want = np.ones((70, 4), "f4"), np.ones((70, 4), "f4")
    v[10, :2], v[66, 1:3] = np.inf, -np.inf
    want[10:, :2], want[66:, 1:3] = np.inf, (np.nan, -np.inf)
    assert_near(function(normal(70, 4), v).numpy(), want, 1e-3)


def test_a_mask_over_keys_may_be_an_argument_and_a_temperature_may_follow(loads, torch):
    body = "let (q, k, v, t) = x; sum(sin(softmax(where(v[None, :, 0] < 9, q @ transpose(k), -inf) / t) @ v))"
    function = loads(with_gradient("f32[3, 4], f32[9, 4], f32[9, 5], f32", body)).f
    q, k, v, t = normal(3, 4), normal(9, 4), normal(9, 5), np.array(2, "f4")
    want = by_torch(torch, lambda q, k, v, t: ((q @ k[:6].T / t).softmax(1) @ v[:6]).sin().sum(), q, k, v, t)
    k[6:], v[6:] = np.nan, np.inf
    assert_near(on_host(function((q, k, v, t))), want, 5e-3)


def test_unused_queries_need_no_causal_mask(device, torch):
    body = "let (q, k, v) = x; sum(sin(softmax(q @ transpose(k)) @ v)[:5, :3])"
    function = ricci.lang.loads(with_gradient("f32[9, 4], f32[7, 4], f32[7, 4]", body), backend="ptx").f
    q, k, v = normal(9, 4), normal(7, 4), normal(7, 4, seed=1)
    want = by_torch(torch, lambda q, k, v: ((q @ k.T).softmax(1) @ v)[:5, :3].sin().sum(), q, k, v)
    q[5:], v[2, 3] = np.nan, np.inf
    assert_near(on_host(function((q, k, v))), want, 5e-3)
    assert "attention" in kinds_of(function)


WEIGHTS = {
    "dropped": ("where(iota(9) % 2 == 0, 2 * w, 0)", lambda w, torch: 2 * w * (torch.arange(6) % 2 == 0)),
    "mixed": ("0.5 * w - -(w * w)", lambda w, torch: 0.5 * w + w * w),
    "averaged": ("mean(stack([w, 3 * w]), axis = 0)", lambda w, torch: 2 * w),
    "picked": ("gather(w, 2 - iota(3))", lambda w, torch: w.flip(0)),
    "scanned": ("scan(scaled)(2.0, w).1", lambda w, torch: 2 * w),
    "shared": ("scan(row)(0, iota(3), w).1", lambda w, torch: w),
    "twice": ("exp(where(iota(9) < 8, 0.0, -inf)) * w", lambda w, torch: w),
}


@pytest.mark.parametrize(("weights", "expected"), WEIGHTS.values(), ids=WEIGHTS)
def test_weights_stay_masked_through_what_keeps_them_zero(loads, torch, weights, expected):
    body = f"let (s, v) = x; let w = softmax(where(iota(9) < 6, s, -inf)); sum(sin(({weights}) @ v))"
    s, v = normal(3, 9), normal(9, 5)
    want = by_torch(torch, lambda s, v: (expected(s[:, :6].softmax(1), torch) @ v[:6]).sin().sum(), s, v)
    s[:, 6:], v[6:] = np.nan, np.nan
    turns = """fn scaled(by: f32, w: f32[9]) -> (f32, f32[9]) { (by, by * w) }
    fn row(n: i32, at: i32, w: f32[3, 9]) -> (i32, f32[9]) { (n, gather(w, at)) }"""
    assert_near(on_host(loads(with_gradient("f32[3, 9], f32[9, 5]", body) + turns).f((s, v))), want, 5e-3)


@pytest.mark.parametrize(
    ("outside", "inside"),
    [("x", "softmax(x) @ v"), ("softmax(x)", "x @ v"), ("softmax(x)", "sum(x[.., None] * v, axis = 1)")],
)
def test_a_mask_is_followed_into_the_argument_of_a_gradient(loads, torch, outside, inside):
    function = loads(f"""fn loss(x: f32[3, 9], v: f32[9, 5]) -> f32 {{ sum(sin({inside})) }}
    fn f(s: f32[3, 9], v: f32[9, 5]) -> (f32, f32[3, 9]) {{
        let x = where(iota(9) < 6, s, -inf);
        value_and_grad(loss)({outside}, v)
    }}""").f
    s, v, is_score = normal(3, 9), normal(9, 5), outside == "x"
    x = torch.tensor(s).masked_fill(torch.arange(9) >= 6, -np.inf)
    x = (x if is_score else x.softmax(1)).numpy()
    value, (gradient, _) = by_torch(torch, lambda x, v: ((x.softmax(1) if is_score else x) @ v).sin().sum(), x, v)
    v[7:], gradient[:, 7:] = np.nan, 0  # a masked weight keeps its own gradient where that is finite
    assert_near(on_host(function(s, v)), (value, gradient), 5e-3)


def test_a_row_that_is_all_masked_attends_to_nothing(loads, torch):
    body = "let s = x.0 @ transpose(x.1); sum(sin(softmax(where(iota(5)[:, None] > iota(5)[None], s, -inf)) @ x.2 + 1))"
    arrays = tuple(normal(5, 4, seed=seed) for seed in range(3))
    value, gradients = by_torch(torch, lambda q, k, v: (causal(torch, 2 * q[1:], k, v) + 1).sin().sum(), *arrays)
    arrays[0][0], arrays[1][4], arrays[2][4] = np.nan, np.nan, np.nan
    got = loads(with_gradient("f32[5, 4], f32[5, 4], f32[5, 4]", body)).f(arrays)
    assert_near(on_host(got), (np.asarray(value + 4 * np.sin(1), "f4"), gradients), 5e-3)


@pytest.mark.parametrize("is_causal", [True, False])
def test_a_spoilt_query_reaches_only_the_columns_that_are_used(loads, is_causal):
    attention = "causal_attention(q, k, v)" if is_causal else "softmax(q @ transpose(k)) @ v"
    body = f"let (q, k, v) = x; sum(where(iota(4) < 3, {attention}, 0))"
    q, k, v = (normal(9, 4, seed=seed) for seed in range(3))
    q[5] = np.nan
    _, (_, _, got) = on_host(loads(with_gradient("f32[9, 4], f32[9, 4], f32[9, 4]", body)).f((q, k, v)))
    assert np.isnan(got[:, :3]).tolist() == [[row <= 5 or not is_causal] * 3 for row in range(9)]
    assert not got[:, 3].any()


@pytest.mark.parametrize("is_causal", [True, False])
def test_an_infinite_key_is_used_even_where_its_weight_is_zero(loads, torch, is_causal):
    attention = "causal_attention(q, k, v)" if is_causal else "softmax(q @ transpose(k) / 2) @ v"
    body = f"let (q, k, v) = x; sum(sin({attention})[:, :3] + 1)"
    q, k, v = (normal(9, 4, seed=seed) for seed in range(3))
    q[:, 0], k[3, 0] = 1, -1e9
    attend = torch.nn.functional.scaled_dot_product_attention
    want = by_torch(
        torch, lambda *x: attend(*(each[None] for each in x), is_causal=is_causal)[0, :, :3].sin().add(1).sum(), q, k, v
    )
    k[3, 0], want[1][0][3 if is_causal else 0 :, 0] = -np.inf, np.nan
    assert_near(on_host(loads(with_gradient("f32[9, 4], f32[9, 4], f32[9, 4]", body)).f((q, k, v))), want, 5e-3)


# Of y: f32[4, 4]. Each uses all of y's second row, and nothing of its last.
CHOICES = {
    "product": "where(iota(4)[:, None] < 3 & iota(4)[None] != 2, y @ (zeros([4, 4]) + 1), 0)",
    "right of a product": "where(iota(4)[:, None] != 1 & iota(4)[None] < 3, (zeros([4, 4]) + 1) @ transpose(y), 0)",
    "masked product": "where(iota(4)[:, None] < 3 & iota(4)[None] <= iota(4)[:, None] + 2, "
    "softmax(where(iota(4)[None] <= iota(4)[:, None], zeros([4, 4]), -inf)) @ y, 0)",
    "broadcast": "where(iota(3)[:, None, None] == iota(4)[None, :, None], y, 0)",
    "lookup": "gather(y, iota(5) % 3)",
    "part of a lookup": "where(iota(8)[:, None] % 4 < 3 & iota(4) % 2 == iota(8)[:, None] / 4, "
    "gather(y, iota(8) % 4), 0)",
    "pick": "where(iota(4) < 3, stack(for i in 0..4 { pick(y, zeros(i32[4]) + i) }), 0)",
    "slices": "concat([y[:1], y[1:2], y[1:3]])",
    "slices with a gap": "y[1, :2] + y[1, 2:] + y[2, 1:3] + y[0, 3:]",
    "values of attention": "causal_attention(zeros([4, 4]), zeros([4, 4]), y)[:3]",
}


@pytest.mark.parametrize("choice", CHOICES.values(), ids=CHOICES)
def test_a_nan_that_is_chosen_reaches_the_gradient_through_a_factor_of_zero(loads, choice):
    function = loads(with_gradient("f32[4, 4]", f"let y = sqrt(x.0); sum(0 * ({choice}))")).f
    x = np.ones((4, 4), "f4")
    x[3] = -1
    value, (gradient,) = on_host(function((x,)))
    assert value == 0 and not gradient.any()
    x[1] = -1
    value, (gradient,) = on_host(function((x,)))
    assert np.isnan(value) and np.isnan(gradient).tolist() == [[row == 1] * 4 for row in range(4)]
