"""Gradients against finite differences, and whole programs against PyTorch."""

import random
import runpy

import numpy as np
import pytest
from support.lang import assert_close, each, on_host
from support.models import gpt_loss
from support.primitives import has_gradient, primitives
from support.random_programs import RandomProgram
from support.standin import ROOT

import ricci.lang
from ricci.lang.ir import differentiate

pytestmark = pytest.mark.usefixtures("reference")

# Of x: f32[3, 4], whose elements are distinct and from 0.5 to 2.
EXPRESSIONS = [
    *(f"{name}(x - 1.25)" for name in ("exp", "tanh", "sin", "cos", "abs", "relu", "gelu", "sigmoid", "-")),
    *(f"{name}(x)" for name in ("log", "sqrt", "softmax", "log_softmax", "normalize", "transpose", "f32")),
    *(f"x[0] {operator} x[:, 1:2]" for operator in "+-*/%"),
    *(f"x[1, 1] {operator} x" for operator in "+-*/"),
    *(f"{name}(x[0], x[1:3])" for name in ("maximum", "minimum", "pow")),
    *(f"pow(x, {power})" for power in (0, 1, 2, 3, -1.5)),
    *(
        f"{name}(x{axis})"
        for name in ("sum", "mean", "max", "min")
        for axis in ("", ", axis = 0", ", axis = -1, keepdims = true")
    ),
    "where(x > 1, x[0], x * x)",
    "x[1] + zeros([2, 4])",
    "reshape(x, [3, 2, 2])",
    "transpose(reshape(x, [3, 2, 2]), [1, 2, 0])",
    "x[:, 0:3] * x[:, 1:4] + x[:, 3:]",
    "stack([x[0], x[2], x[0]], axis = 1)",
    "concat([x, x[:, 1:2]], axis = 1)",
    "x @ transpose(x)",
    "x @ x[0]",
    "x[:, 0] @ x",
    "reshape(x, [3, 1, 2, 2]) @ reshape(x, [1, 3, 2, 2])",
    "gather(x, iota(5) % 2)",
    "gather(x, reshape(iota(6) % 4, [2, 3]), axis = 1)",
    "pick(x, 3 - iota(3))",
    "cross_entropy(x, iota(3))",
    "layernorm(x, x[0], x[1])",
    "causal_attention(x, x * x, x[:, 0:2])",
    "for i in 0..3 with h = x[0] { tanh(h * x[i]) }",
    *(f"{name}(x - 1.25) * x" for name in ("erf", "floor", "round", "silu", "cumsum", "sort", "rotary", "cube")),
    "cumsum(x, axis = 0)[:2]",
    "top_k(x, 2, axis = 0).0",
    "slice(x, argmax(iota(2)), 2, axis = 1)",
    "update(x * x, x[:1], argmax(iota(2)))",
    "dropout(x, 0.5, key(1)) * x",
    "rms_norm(x, x[0])",
    "masked_cross_entropy(x, iota(3), ignored = 1)",
    "scan(cell)(x[0], x, transpose(x) @ x / 9).1",
    "scan(cell, reverse = true)(x[0], [x[1], x[2]], transpose(x) @ x / 9).0",
    "scan(rows)(x[0], stack([x, x * x]), transpose(x) @ x / 9).1",
    "checkpoint(cell)(x[0], x[1], checkpoint(softmax)(transpose(x) @ x)).1",
    "map(cube)((x, [x[0]])).0",
    "conv2d(x[None, :, :, None], reshape(x, [3, 2, 2])[.., None], padding = 1)",
    "conv2d(reshape(x, [3, 2, 2])[None], reshape(x[1:], [2, 2, 2])[.., None], 2, [2, 1], [2, 1], groups = 2)",
    "max_pool(x[None, :, :, None], 2, stride = 1, padding = 1)",
    "avg_pool(x[None, :, :, None], 2)",
    "batch_norm(x[None, None], x[0], x[1], zeros(Moments<C = 4>)).0",
    "grouped_attention(stack([x, x * x]), x[None], x[None], iota(3)[:, None] != iota(3)[None])",
]


def program(expression):
    return f"""
    fn cube<..S>(x: f32[..S]) -> f32[..S] with grad cube_grad {{ x * x * x }}
    fn cube_grad<..S>(g: f32[..S], y: f32[..S], x: f32[..S]) -> f32[..S] {{ 3 * y / x * g }}
    fn cell(h: f32[4], x: f32[4], w: f32[4, 4]) -> (f32[4], f32[4]) {{ (sin(h @ w + x), h * x) }}
    fn rows(h: f32[4], xs: f32[3, 4], w: f32[4, 4]) -> (f32[4], f32[3, 4]) {{ scan(cell)(h, xs, w) }}
    fn value(x: f32[3, 4]) -> f32 {{ sum(sin({expression})) }}
    fn first(x: f32[3, 4]) -> f32[3, 4] {{ grad(value)(x) }}
    fn along(x: f32[3, 4], v: f32[3, 4]) -> f32 {{ sum(first(x) * v) }}
    fn second(x: f32[3, 4], v: f32[3, 4]) -> f32[3, 4] {{ grad(along)(x, v) }}"""


def finite_differences(function, x, step=1e-6):
    steps = step * np.eye(x.size).reshape(x.size, *x.shape)
    return np.reshape([(function(x + h).numpy() - function(x - h).numpy()) / (2 * step) for h in steps], x.shape)


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_first_and_second_derivatives_match_finite_differences(expression):
    module, rng = ricci.lang.loads(program(expression), float64=True), np.random.default_rng(0)
    x, v = rng.uniform(0.5, 2, (2, 3, 4))
    assert_close(module.first(x), finite_differences(module.value, x), 1e-7)
    assert_close(module.second(x, v), finite_differences(lambda x: module.along(x, v), x), 1e-6)


def test_those_expressions_reach_every_rule(monkeypatch):
    reached, add = set(), differentiate.Sweep.add
    monkeypatch.setattr(differentiate.Sweep, "add", lambda *args: reached.add(type(args[1].primitive)) or add(*args))
    for expression in EXPRESSIONS:
        ricci.lang.loads(program(expression), float64=True).second(np.ones((3, 4)), np.ones((3, 4)))
    # Other tests have those that need two dtypes, a GPU's program or several processes.
    missed = {each.name for each in filter(has_gradient, primitives()) if each not in reached}
    assert not missed - {"cast", "attention", "unfused", "all_sum"}, "add an expression that uses each to EXPRESSIONS"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("grad(grad(grad(cube)))(x)", 6),
        ("grad(times)(x, x)", 3),  # only the first argument varies
        ("grad(slope_times)(x)", 6),  # an inner gradient does not see the outer one's variable
        ("grad(stopped)(x)", 3),
        ("grad(grad(stopped))(x)", 0),
        ("grad(through_integers)(x)", 3),
        ("grad(through_bf16)(x)", 6),
        ("grad(relu)(0)", 0),
        ("grad(maximum)(x, x)", 0.5),
        ("grad(max)(stack([x, x, x - 1]))[0]", 0.5),
        ("grad(pow)(0, 0) + grad(pow)(0, 2)", 0),
        ("grad(slope_of_power)(0)", 0.5),
        ("grad(grad(grad(grad(square))))(1e-30) + grad(grad(grad(square)))(0)", 0),
        ("grad(sigmoid)(-200) + grad(sigmoid)(200) + grad(sigmoid)(0)", 0.25),
        ("sum(grad(first_of)((x, [x, x])))", 1),
    ],
)
def test_fine_points(text, expected):
    module = ricci.lang.loads(f"""
    fn cube(x: f32) -> f32 {{ x * x * x }}
    fn square(x: f32) -> f32 {{ pow(x, 2) }}
    fn slope_of_power(b: f32) -> f32 {{ grad(pow)(2, b) }}
    fn times(x: f32, y: f32) -> f32 {{ x * y }}
    fn slope_times(x: f32) -> f32 {{ x * grad(times)(x, x) }}
    fn stopped(x: f32) -> f32 {{ x * stop_grad(x) }}
    fn through_integers(x: f32) -> f32 {{ x * f32(i32(x)) }}
    fn through_bf16(x: f32) -> bf16 {{ bf16(x) * bf16(x) }}
    fn first_of(t: (f32, [f32; 2])) -> f32 {{ t.0 }}
    fn f(x: f32) -> f32 {{ {text} }}""")
    assert module.f(3.0).numpy() == expected


def in_torch(torch, tree):
    return each(lambda array: torch.tensor(array, requires_grad=True), tree)


def with_gradient(name):
    """An example's program, with a function for the gradient of its loss."""
    signature = {
        "mlp": "<B, D, H, C>(p: Params<D, H, C>, x: f32[B, D], y: i32[B]) -> (f32, Params<D, H, C>)",
        "gpt": "<B, V, T, L, H, K>(p: Gpt<V, T, L, H, K>, x: i32[B, T], y: i32[B, T]) -> (f32, Gpt<V, T, L, H, K>)",
    }[name]
    source = f'import "{ROOT}/examples/{name}.ri"; fn both{signature} {{ value_and_grad(loss)(p, x, y) }}'
    return ricci.lang.loads(source), runpy.run_path(str(ROOT / f"examples/{name}.py"))["initial"]


def assert_same_gradients(got, loss, tensors):
    def compare(ours, theirs):
        assert np.abs(ours - theirs.grad.numpy()).max() <= 1e-4 * theirs.grad.abs().max().item()

    loss.backward()
    assert got[0].numpy() == pytest.approx(loss.item(), 1e-5)
    each(compare, on_host(got[1]), tensors)


def test_the_mlp_matches_pytorch(torch):
    (module, initial), rng = with_gradient("mlp"), np.random.default_rng(0)
    p, x, y = initial(rng, 64, 256, 10), rng.random((33, 64), "f4"), rng.integers(0, 10, 33, "i4")
    t = in_torch(torch, p)
    logits = torch.relu(torch.tensor(x) @ t["w1"] + t["b1"]) @ t["w2"] + t["b2"]
    assert_same_gradients(module.both(p, x, y), torch.nn.functional.cross_entropy(logits, torch.tensor(y).long()), t)


def test_many_slices_that_overlap():
    module = ricci.lang.loads("""fn f(x: f32[6]) -> f32 {
            for i in 0..3 with s = 0 { for j in 0..500 with s = s { s + sum(x[i:i + 2]) + x[1] } }
        }
        fn g(x: f32[6]) -> f32[6] { grad(f)(x) }""")
    assert_close(module.g(np.zeros(6, "f4")), [500, 2500, 1000, 500, 0, 0])


def test_the_gpt_and_adam_match_pytorch(torch):
    (module, initial), rng = with_gradient("gpt"), np.random.default_rng(0)
    p = each(lambda array: array + rng.normal(0, 0.2, array.shape).astype("f4"), initial(rng, 29, 11, 3, 24))
    (x, y), t, tensors = rng.integers(0, 29, (2, 5, 11), "i4"), in_torch(torch, p), []
    assert_same_gradients(module.both(p, x, y, dims={"H": 4}), gpt_loss(torch, t, x, y), t)
    each(tensors.append, t)
    optimizer, state = torch.optim.Adam(tensors, 3e-3), module.adam_init(p)
    for _ in range(20):
        p, state, ours = module.step(p, state, x, y, 3e-3, dims={"H": 4})
        optimizer.zero_grad()
        (theirs := gpt_loss(torch, t, x, y)).backward()
        optimizer.step()
        assert ours.numpy() == pytest.approx(theirs.item(), 1e-4)


@pytest.mark.parametrize("seed", range(130))
def test_random_programs_match_pytorch(torch, seed):
    made = RandomProgram(random.Random(seed), torch, models=seed >= 100)
    module = ricci.lang.loads(made.source, float64=True)
    value, gradients = module.both([each.detach() for each in made.inputs])
    assert_close(value, made.loss.item(), 1e-9)
    wanted = torch.autograd.grad(made.loss, made.inputs, materialize_grads=True)
    assert_close(gradients, [each.numpy() for each in wanted], 1e-8)
    if made.models and "stop_grad" not in made.source:
        steps = [1e-7 * each.detach().cos() for each in made.inputs]
        above, below = (
            module.loss([x.detach() + sign * h for x, h in zip(made.inputs, steps, strict=True)]) for sign in (1, -1)
        )
        slope = sum((g.numpy() * h.numpy()).sum() for g, h in zip(gradients, steps, strict=True))
        assert (above.item() - below.item()) / 2 == pytest.approx(slope, 1e-4, 1e-13)
