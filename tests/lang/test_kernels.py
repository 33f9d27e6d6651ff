"""The language's PTX against its NumPy back end: everything but products."""

import itertools
import random

import numpy as np
import pytest
from support import toolkit
from support.lang import each
from support.lang_ptx import DTYPES, compare, compiling_for, indices, kinds_of, normal, plan_of
from support.random_programs import RandomProgram

import ricci.lang
from ricci.lang.gpu.kernels.positions import Positions
from ricci.ptx.builder import Address, Builder

SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    2.0,
    3.0,
    -3.0,
    0.5,
    -2.5,
    49.0,
    1e-4,
    1.0001,
    0.999,
    1e-30,
    1e30,
    np.inf,
    -np.inf,
    np.nan,
]
INTEGERS = [0, 1, -1, 2, -7, 7, 100, 2**31 - 1, -(2**31), 2**24 + 1]


def both(expression, dtype, result, *arrays):
    parameters = ", ".join(f"{name}: {dtype}[N]" for name in "xy"[: len(arrays)])
    source = f"fn f<N>({parameters}) -> {result}[N] {{ {expression} }}"
    return [ricci.lang.loads(source, backend=backend).f(*arrays).numpy() for backend in ("ptx", "numpy")]


def pairs(values, dtype):
    return [np.array(column).astype(DTYPES[dtype]) for column in zip(*itertools.product(values, repeat=2), strict=True)]


@pytest.mark.parametrize("dtype", ["f32", "bf16", "i32"])
@pytest.mark.parametrize(
    "expression",
    [
        "x + y",
        "x - y",
        "x * y",
        "x % y",
        "-x",
        "abs(y)",
        "maximum(x, y)",
        "minimum(x, y)",
        "where(x < y, x, y)",
        "x / 4",
    ],
)
def test_arithmetic_is_exact(device, expression, dtype):
    got, want = both(expression, dtype, dtype, *pairs(INTEGERS if dtype == "i32" else SPECIAL, dtype))
    np.testing.assert_array_equal(got.astype("f8"), want.astype("f8"))


@pytest.mark.parametrize("dtype", DTYPES)
def test_comparisons_and_casts_are_exact(device, dtype):
    with np.errstate(over="ignore"):
        x, y = pairs([False, True] if dtype == "bool" else INTEGERS if dtype[0] in "iu" else SPECIAL, dtype)
    tests = ["x == y", "x != y", "where(x == y, x != y, bool(x))"]
    tests += ["x & y", "x | !y"] if dtype == "bool" else ["x < y", "x <= y", "x > y", "x >= y"]
    for expression, result in [*((test, "bool") for test in tests), *((f"{name}(x)", name) for name in DTYPES)]:
        got, want = both(expression, dtype, result, x, y)
        np.testing.assert_array_equal(got.astype("f8"), want.astype("f8"), expression)


def test_exact_quotients_are_exact(device):
    a, b = pairs(range(1, 60), "f32")
    assert (both("x / y", "f32", "f32", a * b, b)[0] == a).all()
    assert np.signbit(both("-x * 0 / y", "f32", "f32", a, b)[0]).all()
    np.testing.assert_array_equal(*both("x / y", "i32", "i32", *pairs(INTEGERS, "i32")))


@pytest.mark.parametrize("expression", ["x / y", "sqrt(x)", "exp(x)", "log(x)", "tanh(x)", "pow(x, y)"])
def test_functions_are_close_at_every_size(device, expression):
    rng = np.random.default_rng(0)
    wide = rng.choice([-1, 1], 2000) * 10 ** rng.uniform(-6, 1.2, 2000), rng.uniform(-4, 4, 2000)
    x, y = (np.concatenate(parts, dtype="f4") for parts in zip(pairs(SPECIAL, "f32"), wide, strict=True))
    got, want = both(expression, "f32", "f32", x, y)
    np.testing.assert_allclose(got, want, 4e-6, 1e-38)


@pytest.mark.parametrize("expression", ["sin(x)", "cos(x)"])
def test_waves_are_close_far_from_zero(device, expression):
    x = np.concatenate([normal(500) * scale for scale in (1e-3, 1, 1e3, 1e6)] + [[np.inf, np.nan]], dtype="f4")
    np.testing.assert_allclose(*both(expression, "f32", "f32", x), 1e-6, 1e-9)
    assert np.array_equal(*both(expression, "f32", "f32", np.array([0, 1e-20], "f4")))


@pytest.mark.parametrize("dtype", ["f32", "bf16", "i32"])
@pytest.mark.parametrize("size", [1, 7, 256, 257, 4100, 70_000])
def test_elements_of_any_count(device, size, dtype):
    source = f"fn f<N>(x: {dtype}[N], a: {dtype}) -> ({dtype}[N], bool[N]) {{ (a * x + {dtype}(iota(N) % 5), x > a) }}"
    with compiling_for(sm_count=1):
        assert kinds_of(compare(source, normal(size, dtype=dtype), 3, tolerance=0)) == ["map"]


@pytest.mark.parametrize("reduction", ["sum", "max", "min"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        *(((3, columns), [1]) for columns in (2, 10, 33, 128, 1028, 4099)),
        *(((rows, 6), [0]) for rows in (2, 17, 32, 33, 1031)),
        ((2, 40_001), [1]),
        ((65_536,), [0]),
        ((5, 37, 8), [1]),
        ((5, 3, 8), [0, 2]),
        ((40, 3, 1), [0, 1]),
    ],
    ids=str,
)
def test_reductions(device, reduction, shape, axes):
    kept = [extent for axis, extent in enumerate(shape) if axis not in axes]
    for dtype, tolerance in (("f32", 1e-5), ("i32", 0), ("bf16", 1e-2)):
        source = f"fn f(x: {dtype}{list(shape)}) -> {dtype}{kept} {{ {reduction}(x - 100, axis = {axes}) }}"
        compare(source, normal(*shape, dtype=dtype), tolerance=tolerance)


def test_nan_survives_reductions_and_argmax_takes_the_first(device):
    x = np.round(normal(6, 70))
    x[1, 69] = x[2, 3] = np.nan
    source = """fn f<R, C>(x: f32[R, C]) -> (f32[R], f32[C], i32[R], i32[C]) {
        let y = x * 0.1 + 0.3;
        (max(y, axis = 1), min(y, axis = 0), argmax(y, axis = 1), argmax(y, axis = 0))
    }"""
    compare(source, x, tolerance=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 2e-6), ("bf16", 2e-2)])
@pytest.mark.parametrize("columns", [1, 10, 128, 1001, 8192])
def test_softmax_and_layernorm_are_one_kernel_each(device, columns, dtype, tolerance):
    x, gain = normal(9, columns, dtype=dtype), normal(columns, dtype=dtype)
    for body in ("softmax(x)", "layernorm(x, g, -g)"):
        source = f"fn f<E, R, C>(x: E[R, C], g: E[C]) -> E[R, C] {{ {body} }}"
        assert len(kinds_of(compare(source, x, gain, tolerance=tolerance))) == 1


def test_views_cost_no_kernel(device):
    source = """fn f<A, B>(x: f32[A, 2*B, 4], y: f32[B]) -> f32[4, A*B] {
        let turned = transpose(x[:, B:2*B], [2, 0, 1]) * y;
        reshape(turned, [4, A*B]) + reshape(transpose(x[:, 0:B, 1:2], [2, 0, 1]), [A*B])
    }"""
    assert kinds_of(compare(source, normal(5, 6, 4), normal(3), tolerance=0)) == ["map"]


def test_joined_parts_are_written_in_place_and_can_be_read_there(device):
    source = """fn f<N>(x: f32[N, 4]) -> (f32[N, 12], f32[N, 4], f32[2, N, 12], f32[N], f32[N, 256]) {
        let y = x * x + 1;
        let wide = concat([y, x, y], axis = 1);
        let deep = for i in 0..6 with h = x[:, 0:1] {
            h + sum(concat([concat([h, y], 1), h], 1), axis = 1, keepdims = true)
        };
        (wide, y, stack([wide, -wide]), deep[:, 0], reshape(stack(for i in 0..64 { y * i }, axis = 1), [N, 256]))
    }"""
    compare(source, normal(5, 4))


def test_long_chains_of_views_and_of_joins(device):
    source = """fn f(x: f32[6, 6]) -> (f32[6, 6], f32[6, 6]) {
        let mixed = for i in 0..40 with h = x {
            0.5 * (h + transpose(reshape(transpose(reshape(h, [6, 2, 3])), [6, 6])))
        };
        (mixed, for i in 0..40 with h = x { concat([h[1:], h[0:1] * 2]) })
    }"""
    compare(source, normal(6, 6))


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 2e-6), ("bf16", 2e-2)])
@pytest.mark.parametrize("width", [1, 2, 5, 64])
def test_lookups_and_their_gradients(device, width, dtype, tolerance):
    source = """
    fn loss<E, V, D, N>(t: E[V, D], i: i32[N], j: i32[N]) -> f32 {
        let rows = gather(t, i);
        sum(f32(rows * rows)) + sum(f32(pick(rows, j))) + sum(f32(gather(t, j, axis = 1)))
    }
    fn f<E, V, D, N>(t: E[V, D], i: i32[N], j: i32[N]) -> (E[N, D], i32[N], (f32, E[V, D])) {
        (gather(t, i), gather(j, gather(i, j)), value_and_grad(loss)(t, i, j))
    }"""
    with compiling_for(sm_count=1):
        compare(source, normal(11, width, dtype=dtype), indices(11, 600), indices(width, 600), tolerance=tolerance * 5)


def test_results_that_need_no_work_are_still_arrays_of_their_own(device):
    source = """fn f(x: f32[3], b: bool) -> (f32[3], f32[3], i32[2, 2], bool, f32[2], ()) {
        (x, x, zeros(i32[2, 2]), !b, x[:2], ())
    }"""
    function = compare(source, normal(3), True)
    x = ricci.array(normal(3))
    assert len({x.ptr, *(result.ptr for result in function(x, False)[:5])}) == 6
    assert ricci.lang.loads("fn f(x: f32) -> () { () }", backend="ptx").f(1.0) == ()


def test_an_optimizer_takes_few_kernels(device):
    source = "fn f<P>(p: P, g: P, s: Adam<P>) -> (P, Adam<P>) { adam(p, g, s, 0.01) }"
    p, g = ({f"w{n}": normal(n % 5 + 1, 7, seed=n + seed) for n in range(24)} for seed in (0, 100))
    function = compare(source, p, g, {"m": g, "v": each(np.square, p), "step": 3}, tolerance=2e-5)
    assert len(kinds_of(function)) <= 3


@pytest.mark.parametrize("seed", range(50))
def test_random_programs_with_awkward_sizes(device, torch, seed):
    program = RandomProgram(random.Random(seed), torch, sizes=(1, 2, 3, 7, 13, 17, 33, 65), models=seed >= 40)
    inputs = tuple(x.detach().float().numpy() for x in program.inputs)
    with compiling_for(sm_count=132 if seed % 2 else 2):
        compare(
            program.source,
            inputs,
            name="both",
            dims={name: program.sizes[name] for name in "ABC"},
            tolerance=2e-4,
            tf32=False,
        )


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_every_kind_of_instruction_assembles(reference, target):
    source = """fn f<E>(x: E[40, 24], y: E[24, 7], i: i32[40], b: bool)
        -> (E[40, 7], E[24], i32[40], E[40, 24], bool[40]) {
        let waves = sin(x) + cos(x) % pow(x, x) + log(sqrt(abs(x))) / tanh(exp(x));
        let picked = i32(pick(x, i)) / i % -abs(i);
        (waves @ y, min(gather(x, i), axis = 0), picked, causal_attention(x, x, x), where(b, i > 2, !bool(i)))
    }"""
    for dtype in ("f32", "bf16"):
        function = ricci.lang.loads(source, backend="ptx").f
        with compiling_for(target=target):
            function(normal(40, 24, dtype=dtype), normal(24, 7, dtype=dtype), indices(24, 40), True)
        assert all(toolkit.ptxas(kernel.ptx, target) for kernel in plan_of(function).kernels)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_masked_gradients_assemble(reference, target):
    source = """fn loss<E>(w: E[128, 128], i: i32[128]) -> f32 {
        let x = (gather(w, i) @ w)[:20, :8];
        sum(f32(relu(causal_attention(x, x, x))))
    }
    fn f<E>(w: E[128, 128], i: i32[128]) -> E[128, 128] { grad(loss)(w, i) }"""
    for dtype in ("f32", "bf16"):
        function = ricci.lang.loads(source, backend="ptx").f
        with compiling_for(target=target, sm_count=2):
            function(normal(128, 128, dtype=dtype), indices(128, 128), donate="w")
        assert all(toolkit.ptxas(kernel.ptx, target) for kernel in plan_of(function).kernels)


@pytest.mark.parametrize("scalar", [2.0, np.array(2, "f4")], ids=["number", "array"])
def test_a_stretched_scalar_can_be_reduced_and_multiplied(device, scalar):
    source = """
    fn loss(p: (f32[5, 6], f32[6]), x: f32[4, 5], s: f32) -> f32 { sum(x @ p.0 + p.1) * s }
    fn f(p: (f32[5, 6], f32[6]), x: f32[4, 5], s: f32) -> (f32[5, 6], f32[6]) { grad(loss)(p, x, s) }"""
    compare(source, (normal(5, 6), normal(6)), normal(4, 5), scalar, tolerance=1e-3)


def test_hundreds_of_parts_with_hundreds_of_readers(device):
    source = """fn f(x: f32[300, 3]) -> f32[300, 3] {
        let doubled = stack(for i in 0..300 { x[i] * 2 });
        stack(for i in 0..300 { doubled[299 - i] + i })
    }"""
    assert sum(len(launch.waits) for launch in plan_of(compare(source, normal(300, 3))).launches) < 40


@pytest.mark.parametrize("divisor", [3, 7, 96, 641, 50257, 2**30 + 1, 2**31 - 2])
def test_division_by_a_constant_is_exact_up_to_the_largest_index(device, divisor):
    code = Builder("divide")
    source, target = (code.compute("ld.param.u64", Address(code.parameter(name, "u64"))) for name in "ab")
    positions = Positions(code)
    thread = positions.variable(code.special("tid.x"), 256)
    x = positions.variable(code.compute("ld.global.u32", positions.address(source, thread, 4)), 2**31)
    pair = [positions.number(x // divisor), positions.number(x % divisor)]
    code.emit("st.global.v2.u32", positions.address(target, thread, 8), pair)
    top = (2**31 - 1) // divisor * divisor
    numbers = np.uint32([0, divisor - 1, divisor, top - 1, top, 2**31 - 1, *indices(2**31, 250)])
    got = ricci.empty((256, 2), "uint32")
    ricci.load(code.text())["divide"][1, 256](ricci.array(numbers), got)
    assert "div." not in code.text() and got.numpy().tolist() == [list(divmod(int(n), divisor)) for n in numbers]
