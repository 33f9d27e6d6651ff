"""Fused attention gives what the plain form gives with NumPy, in each of its three kinds of kernel."""

import contextlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support import toolkit
from support.lang import on_host
from support.lang_ptx import assert_near, compare, compiling_for, indices, kinds_of, normal, plan_of, separate_buffers

import ricci
import ricci.lang
from ricci.lang.frontend.source import File, Span
from ricci.lang.gpu.attention import bounds, tiling
from ricci.lang.ir import attention_terms as terms
from ricci.lang.ir.attention_terms import COLUMN, ROW

BODY = """
    let (q, k, v) = x;
    let (i, j, s) = (iota(T)[:, None], iota(S)[None], f32(q @ transpose(k)) / sqrt(K));
"""
CAUSAL = "softmax(where(j <= i, s, -inf))"
WEIGHTS = {
    "none": "softmax(s)",
    "causal": CAUSAL,
    "from the end": "softmax(s + where(j > i + S - T, -inf, 0.0))",
    "window": "softmax(where(j <= i & i - j < n[0] / 2 | j < 2, s, -inf))",
    "lengths": "softmax(where(j[None] < n[:, None, None] & j <= i, s, -inf))",
    "left padding": "softmax(where(j[None] >= n[:, None, None] & j <= i, s, -inf))",
    "finite": "softmax(where(j[None] >= n[:, None, None] & j <= i, s, -1e9))",
    "documents": "softmax(where(ids[:, :T, None] == ids[:, None, :S], s, -inf))",
    "given": "softmax(where(bias > 0.5 & j < 40, s, -inf))",
    "alibi": "softmax(where(j <= i, s - pow(0.5, f32(iota(2) + 3))[:, None, None] * f32(i - j), -inf))",
    "bias": "softmax((s + bias) / f32(n[0]) * 20)",
    "cap": "softmax(where(j <= i, 2 * tanh(s / 2), -inf))",
    "dropout": f"dropout({CAUSAL}, 0.3, i64(n[0]))",
    "dropped by where": f"where(uniform(i64(n[0]), [2, T, S]) > 0.3, {CAUSAL} / 0.7, 0)",
}


def source_of(weights, queries, keys, width, value_width, dtype, used=""):
    types = ", ".join(f"{dtype}[2, {sizes}]" for sizes in ("T, K", "S, K", "S, V"))
    parameters = f"x: ({types}), n: i32[2], ids: i32[2, {max(queries, keys)}], bias: f32[T, S]"
    return f"""const T = {queries}; const S = {keys}; const K = {width}; const V = {value_width};
    fn attend({parameters}) -> {dtype}[2, T, V] {{ {BODY} {dtype}({weights}) @ v }}
    fn loss({parameters}) -> f32 {{ sum(sin(f32(attend(x, n, ids, bias)) + 1){used}) }}
    fn f({parameters}) -> ({dtype}[2, T, V], ({types})) {{ (attend(x, n, ids, bias), grad(loss)(x, n, ids, bias)) }}"""


def arguments_of(queries, keys, width, value_width, dtype):
    shapes = (queries, width), (keys, width), (keys, value_width)
    x = tuple(normal(2, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes))
    return x, np.array([37, keys * 2 // 3], "i4"), np.sort(indices(3, 2, max(queries, keys))), normal(queries, keys)


def check(weights, *sizes, name="f", arguments=None, used=""):
    """Gives the kinds of the launches."""
    tolerance = {"f32": 5e-3, "f16": 5e-3, "bf16": 3e-2}[sizes[-1]]
    function = ricci.lang.loads(source := source_of(weights, *sizes, used), backend="ptx")[name]
    arguments = arguments or arguments_of(*sizes)
    with separate_buffers():
        got = on_host(function(*arguments))
    assert_near(got, on_host(ricci.lang.loads(source, backend="numpy")[name](*arguments)), tolerance)
    assert not [note for note in plan_of(function).notes if "stores" in note or "copies" in note]
    return kinds_of(function)


@contextlib.contextmanager
def with_tiles(rows=64, step=32, stages=2, is_pingpong=True):
    """Small tiles, so that short sequences have many. A plan on disk would not know of the change."""
    limits = dict.fromkeys(tiling.WGMMA_LIMITS, tiling.TileLimit(rows, step, stages, is_pingpong))
    with mock.patch.dict(tiling.WGMMA_LIMITS, limits), mock.patch("ricci.lang.gpu.compiler.cache") as cache:
        cache.read.return_value = None
        yield


@pytest.fixture
def hopper(device):
    if device.target != "sm_90":
        pytest.skip("needs Hopper")
    with compiling_for(sm_count=2):
        yield


@pytest.mark.parametrize("weights", WEIGHTS.values(), ids=WEIGHTS)
def test_formulas_on_wgmma(hopper, weights):
    with with_tiles():
        kinds = check(weights, 70, 100, 16, 24, "bf16")
    assert {"wgmma_attention", "wgmma_query_gradient", "wgmma_key_gradient"} <= set(kinds) and "matmul" not in kinds


@pytest.mark.parametrize("name", ["finite", "documents", "cap", "dropout"])
def test_formulas_on_mma(device, name):
    kinds = check(WEIGHTS[name], 70, 75, 3, 5, "f32")
    assert "attention" in kinds and "matmul" not in kinds


@pytest.mark.parametrize("name", ["none", "left padding", "finite", "documents", "alibi", "dropout"])
def test_formulas_for_few_queries(device, name):
    assert check(WEIGHTS[name], 3, 100, 8, 16, "f16", name="attend")[-1] == "split_attention"


@pytest.mark.parametrize(
    "sizes", [(136, 200, 64, 64, "bf16"), (130, 70, 128, 96, "f16"), (20, 65, 256, 256, "bf16")], ids=str
)
def test_wgmma_with_its_own_tiles(hopper, sizes):
    assert "wgmma_key_gradient" in check(CAUSAL, *sizes)


def test_wgmma_kernels_assemble_without_spills(reference):
    sizes = 65, 65, 128, 128, "f16"
    function = ricci.lang.loads(source_of(CAUSAL, *sizes), backend="ptx").attend
    with compiling_for(sm_count=2):
        function(*arguments_of(*sizes))
    for kernel in plan_of(function).kernels:
        assert toolkit.ptxas(kernel.ptx, "sm_90a", "--warn-on-spills", "--warning-as-error")


def test_a_bias_from_a_table_is_read_along_its_rows(reference):
    source = """fn f(x: bf16[8, 64, 8], table: f32[64, 8]) -> bf16[8, 64, 8] {
        let bias = transpose(gather(table, abs(iota(64)[:, None] - iota(64)[None])), [2, 0, 1]);
        bf16(softmax(f32(x @ transpose(x)) + bias)) @ x
    }"""
    function = compare(source, normal(8, 64, 8, dtype="bf16"), normal(64, 8), tolerance=3e-2)
    assert "ld.global.nc.v2.f32" in plan_of(function).kernels[-1].ptx


def test_wide_heads_before_hopper(reference):
    with compiling_for(target="sm_80", shared_bytes=99 << 10):
        assert check(CAUSAL, 20, 20, 8, 136, "bf16").count("wide_key_gradient") == 2


@pytest.mark.parametrize(("rows", "sm_count"), [(64, 3), (64, 5), (128, 1), (192, 2)])
def test_every_tile_is_done_in_each_order_and_with_no_hazard(reference, rows, sm_count):
    with compiling_for(sm_count=sm_count), with_tiles(rows, 64), ricci.sanitize():
        check(WEIGHTS["window"], 300, 70, 8, 8, "bf16")


@pytest.mark.parametrize(("queries", "dtype"), [(64, "bf16"), (64, "f32"), (1, "bf16")])
def test_tiles_that_are_wholly_masked_are_not_read(reference, queries, dtype):
    sizes = queries, 320, 64, 64, dtype
    source = source_of("softmax(where(j[None] < n[:, None, None] | j >= S - 64, s, -inf))", *sizes)
    function, (x, _, *others), read = ricci.lang.loads(source, backend="ptx").attend, arguments_of(*sizes), []
    for length in (64, 192):
        with with_tiles(step=64), ricci.profile(counters=True) as profile:
            function(x, np.array([length, 64], "i4"), *others)
        read.append(profile.counters().global_bytes)
    assert read[1] - read[0] == pytest.approx(128 * (x[1][0, 0].nbytes + x[2][0, 0].nbytes), rel=0.05)


@pytest.mark.parametrize("seed", range(4))
def test_the_bounds_of_a_mask_hold_for_each_element_of_a_tile(seed):
    rng, span = np.random.default_rng(seed), Span(File("test.ri", "", Path()), 0, 0)

    def number(depth):
        if not depth:
            return rng.choice([ROW, COLUMN, terms.constant(rng.choice([-3, 0, 5, 2**30]), "i32")])
        function = rng.choice(["add", "subtract", "multiply", "minimum", "abs", "divide", "remainder", "where", "cast"])
        a, b = number(depth - 1), number(depth - 1)
        if function == "cast":
            return terms.cast(terms.cast(a, rng.choice(["i64", "u8", "bool"])), "i32")
        operands = {"abs": [a], "divide": [a, 4], "remainder": [a, 7], "where": [mask(0), a, b]}
        return terms.apply(str(function), *operands.get(function, [a, b]))

    def mask(depth):
        return terms.apply(str(rng.choice(["less", "greater_equal", "equal", "not_equal"])), number(depth), number(0))

    decided = 0
    for _ in range(100):
        is_seen, (top, left) = mask(2), rng.integers(20, size=2)
        lines = {ROW: np.arange(top, top + 3, dtype="i4"), COLUMN: np.arange(left, left + 3, dtype="i4")}
        seen = terms.as_array(is_seen, span, lines[ROW][:, None], lines[COLUMN])
        ends = {(leaf, how): getattr(x, how)() for leaf, x in lines.items() for how in ("min", "max")}
        leaves = {bounds.extreme(*key): terms.constant(value, "i32") for key, value in ends.items()}
        always, ever = (terms.as_array(terms.replaced(x, leaves), span, 0, 0) for x in bounds.of_mask(is_seen))
        assert always <= seen.all() and seen.any() <= ever, is_seen
        decided += always == ever
    assert decided > 50


def test_a_cache_is_prefetched_between_dependent_launches(reference, monkeypatch):
    monkeypatch.setattr("ricci.lang.gpu.compiler._suits_dependent_launches", lambda fusion: True)
    source = """fn f(q: bf16[2, 8], cache: bf16[70, 8], at: i32) -> (bf16[2, 8], bf16[70, 8]) {
        let cache = update(cache, q[:1], at, axis = 0);
        (softmax(where(iota(70) <= at, q @ transpose(cache), -inf)) @ cache, cache)
    }"""
    with ricci.sanitize():
        function = compare(source, normal(2, 8, dtype="bf16"), normal(70, 8, dtype="bf16"), 40, tolerance=3e-2)
    (ptx,) = (kernel.ptx for kernel in plan_of(function).kernels if "attention" in kernel.name)
    assert ptx.index("prefetch") < ptx.index("griddepcontrol.wait") < ptx.index("ld.global")


def test_more_tiles_than_a_warp_has_lanes(hopper):
    with with_tiles(step=16):
        check("softmax(where(j < 5 | j > 1050 - i, s, -inf))", 20, 1100, 8, 8, "bf16")


@pytest.mark.parametrize("sizes", [(1, 1500, 8, 8, "f32"), (12, 1500, 40, 72, "bf16")], ids=str)
def test_a_long_cache_is_split_among_blocks_and_its_unfilled_part_is_not_used(reference, sizes):
    (q, k, v), _, ids, bias = arguments_of(*sizes)
    k[0, 900:], v[0, 900:], k[1, 40:], v[1, 40:] = np.nan, np.inf, np.nan, np.nan
    v[0, 899, 1] = np.nan  # which only the last query sees
    arguments = (q, k, v), np.array([900, 40], "i4"), ids, bias
    weights = "softmax(where(j[None] <= n[:, None, None] - T + i, s, -inf))"
    with ricci.sanitize():
        assert check(weights, *sizes, name="attend", arguments=arguments)[-2:] == [
            "split_attention",
            "combine_attention",
        ]


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
@pytest.mark.parametrize("weights", ["lengths", "left padding"])
def test_padding_may_hold_anything(reference, dtype, weights):
    sizes = 70, 70, 8, 8, dtype
    (q, k, v), n, ids, bias = arguments_of(*sizes)
    for head, length in enumerate(n):
        rows = slice(length, None) if weights == "lengths" else slice(length)
        q[head, rows], k[head, rows], v[head, rows] = np.nan, np.inf, np.nan
    used = " * 1" if weights != "lengths" else "[:, :37, 1:]"
    arguments = (q, k, v), n, ids, bias
    with ricci.sanitize():
        check(WEIGHTS[weights], *sizes, arguments=arguments, used=used)


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_a_row_that_a_finite_constant_masks_takes_nothing_from_its_query_or_keys(device, dtype):
    (q, k, _), *_ = arguments = arguments_of(*(sizes := (64, 64, 8, 8, dtype)))
    q[:, :37], k[:, :37] = np.nan, np.nan
    check(WEIGHTS["finite"], *sizes, arguments=arguments)


@pytest.mark.parametrize("options", [{"backend": "numpy"}, {"backend": "ptx"}, {"backend": "ptx", "tf32": False}])
@pytest.mark.parametrize("scores", ["where(j <= i, s - 2e4, -1e4)", "s + where(j <= i, 0.0, -1e4)"])
def test_a_finite_mask_is_as_strong_as_an_infinite_one_on_every_back_end(device, scores, options):
    (_, k, _), *_ = arguments = arguments_of(*(sizes := (20, 30, 8, 8, "f32")))
    k[:, 20:] = np.nan
    got = ricci.lang.loads(source_of(f"softmax({scores})", *sizes), **options).f(*arguments)
    assert_near(on_host(got), on_host(ricci.lang.loads(source_of(CAUSAL, *sizes), backend="numpy").f(*arguments)), 1e-2)


def test_a_row_that_an_added_constant_masks_wholly_keeps_its_scores(device):
    (q, _, _), *_ = arguments = arguments_of(*(sizes := (20, 30, 8, 8, "f32")))
    q[:, 3] = np.nan
    check("softmax(s + where(j < i - 5, 0.0, -1e4))", *sizes, arguments=arguments)


@pytest.mark.parametrize(("dtype", "scale"), [("bf16", 1e4), ("f32", 1e4), ("f16", 1e3)])
def test_a_query_with_all_its_weight_on_one_key_has_no_gradient(device, dtype, scale):
    (q, k, v), *others = arguments_of(*(sizes := (64, 64, 16, 16, dtype)))
    x = *((each.astype("f4") * scale).astype(each.dtype) for each in (q, k)), v
    source = source_of(CAUSAL, *sizes).replace("f32(q @ transpose(k))", "f32(q) @ transpose(f32(k))")
    _, (of_queries, of_keys, of_values) = on_host(ricci.lang.loads(source, backend="ptx").f(x, *others))
    assert not of_queries.any() and not of_keys.any() and of_values.any()


@pytest.mark.parametrize("position", range(3), ids=["query", "key", "value"])
def test_a_nan_that_is_seen_spreads_as_in_the_plain_form(hopper, position):
    arguments = arguments_of(*(sizes := (70, 70, 8, 8, "bf16")))
    arguments[0][position][0, 20, 1] = np.nan
    check(CAUSAL, *sizes, arguments=arguments)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("position", range(3), ids=["query", "key", "value"])
@pytest.mark.parametrize("sizes", [(30, 30, 8, 8, "f32"), (70, 70, 8, 8, "bf16")], ids=["mma", "wgmma"])
@pytest.mark.parametrize(
    "weights",
    [
        f"where(i < 15, {CAUSAL}, 0)",
        "where(i * j >= 30 | i >= 12, 0, softmax(s))",
        "softmax(maximum(s, bias))",
        "softmax(where(j <= i, relu(s), -inf))",
    ],
    ids=["dropped rows", "dropped weights", "maximum", "relu"],
)
def test_what_a_formula_does_not_choose_has_no_effect(hopper, weights, sizes, position, bad):
    arguments = arguments_of(*sizes)
    arguments[0][position][0, 20, 1] = bad
    source = source_of(weights, *sizes)
    fused, plain = (ricci.lang.loads(source, backend=backend).f for backend in ("ptx", "numpy"))
    (result, gradients), (wanted, wanted_gradients) = on_host(fused(*arguments)), on_host(plain(*arguments))
    for got, want in zip((result, *gradients), (wanted, *wanted_gradients), strict=True):
        np.testing.assert_array_equal(np.isfinite(got), np.isfinite(want))
    assert any("attention" in kind for kind in kinds_of(fused))


GROUPED = """
fn heads<T>(x: bf16[B, T, 6 * 16]) -> bf16[B, 6, T, 16] { transpose(reshape(x, [B, T, 6, 16]), 1, 2) }
fn attend(x: bf16[B, 70, 6 * 16]) -> bf16[B, 4, 70, 16] {
    let h = heads(x);
    grouped_causal_attention(h[:, :4], h[:, 4:4 + G], h[:, 6 - G:])
}
fn loss(x: bf16[B, 70, 6 * 16]) -> f32 { sum(sin(f32(attend(x)))) }
fn f(x: bf16[B, 70, 6 * 16]) -> bf16[B, 70, 6 * 16] { grad(loss)(x) }
fn next(q: bf16[B, 4, 1, 16], x: bf16[B, 70, 6 * 16], at: i32) -> bf16[B, 4, 1, 16] {
    let h = heads(x);
    grouped_attention(q, h[:, :G], h[:, 3:3 + G], (iota(70) <= at) | zeros(bool[B, 1, 70]))
}"""


@pytest.mark.parametrize(("batch", "groups"), [(2, 2), (1, 1)])
def test_grouped_heads_are_read_in_place_from_a_merged_array(hopper, batch, groups):
    source, x = f"const B = {batch}; const G = {groups};" + GROUPED, normal(batch, 70, 96, dtype="bf16")
    assert kinds_of(compare(source, x, name="attend", tolerance=3e-2)) == ["wgmma_attention"]
    assert "matmul" not in kinds_of(compare(source, x, tolerance=3e-2))
    function = compare(source, q := normal(batch, 4, 1, 16, dtype="bf16"), x, 50, name="next", tolerance=3e-2)
    plan = plan_of(function)
    assert kinds_of(function) == ["split_attention"] and plan.kernels[0].blocks == batch * groups
    function(q, x, 3)
    assert plan_of(function) is plan


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_learnt_bias_temperature_and_gate_have_gradients(device, dtype):
    types = f"{dtype}[2, 64, 8], f32[64], f32[2], f32[64, 64]"
    source = f"""fn loss(p: ({types})) -> f32 {{
        let (x, table, heat, gate) = p;
        let distance = iota(64)[:, None] - iota(64)[None];
        let s = f32(x @ transpose(x)) * pow(0.3, heat)[:, None, None] + gather(table, abs(distance));
        sum(sin(f32({dtype}(softmax(where(distance >= 0, s, -inf)) * gate) @ x))[:, :50])
    }}
    fn f(p: ({types})) -> ({types}) {{ grad(loss)(p) }}"""
    x = normal(2, 64, 8, dtype=dtype)
    x[:, 50:] = np.nan
    p = x, normal(64), np.array([1, 2], "f4"), normal(64, 64)
    function = compare(source, p, tolerance=5e-3 if dtype == "f32" else 3e-2)
    assert any(kind.endswith("gradient") for kind in kinds_of(function))


def test_a_mask_that_enters_a_scan_is_still_a_mask(device):
    source = """
    fn turn(q: f32[20, 8], n: i32, kv: f32[30, 8], mask: f32[30]) -> (f32[20, 8], i32) {
        (softmax(q @ transpose(kv) + mask) @ kv, n)
    }
    fn f(q: f32[20, 8], kv: f32[30, 8]) -> f32[20, 8] {
        scan(turn)(q, iota(2), kv, where(iota(30) < 9, 0.0, -inf)).0
    }"""
    kv = normal(30, 8)
    kv[9:] = np.nan
    function = compare(source, normal(20, 8), kv, tolerance=2e-2)
    assert any(kernel.name.startswith("attention") for kernel in plan_of(function).kernels)


@pytest.mark.parametrize(
    ("weights", "dtype", "width", "words"),
    [
        ("softmax(s - mean(s, axis = -1, keepdims = true))", "bf16", 8, "stores its scores, since its scores pass"),
        ("softmax(s + f32(q[0, 0, 0]))", "bf16", 8, "the gradient of its bias"),
        ("softmax(where(s > -1, s, -inf))", "bf16", 8, "mask depends on its scores"),
        ("sqrt(softmax(s))", "bf16", 8, "weights pass through `sqrt`"),
        ("exp(log_softmax(s))", "bf16", 8, "not written as"),
        ("exp(s) / sum(exp(s), axis = -1, keepdims = true)", "bf16", 8, "not written as"),
        ("softmax(concat([s, zeros([2, T, 1])], axis = -1))[.., :S]", "bf16", 8, "not written as"),
        ("softmax(s)", "f32", 136, "wider than 128"),
        ("softmax(s)", "f32", 8, "misses wgmma, since its queries, keys and weights are f32"),
        ("softmax(s)", "bf16", 12, "misses wgmma, since the width"),
    ],
)
def test_what_misses_the_fast_path_says_why(reference, weights, dtype, width, words):
    sizes = 20, 64, width, 8, dtype
    text = ricci.lang.loads(source_of(weights, *sizes)).f.explain(*arguments_of(*sizes))
    assert [line for line in text.splitlines() if "<source>:5: Attention" in line and words in line]


def test_a_second_gradient_and_exact_products_say_that_scores_are_stored(reference):
    source = """fn loss(x: f32[9, 8]) -> f32 { sum(sin(causal_attention(x, x, x))) }
    fn steepness(x: f32[9, 8]) -> f32 { sum(abs(grad(loss)(x))) }
    fn f(x: f32[9, 8]) -> f32[9, 8] { grad(steepness)(x) }"""
    assert "since a second gradient needs them" in ricci.lang.loads(source).f.explain(normal(9, 8))
    assert "loaded with `tf32=False`" in ricci.lang.loads(source, tf32=False).loss.explain(normal(9, 8))


@pytest.mark.parametrize("tf32", [True, False])
def test_the_gradient_of_a_classifier_is_not_taken_for_attention(reference, tf32):
    source = """fn loss(w: f32[8, 5], x: f32[9, 8]) -> f32 { cross_entropy(x @ w, iota(9) % 5) }
    fn f(w: f32[8, 5], x: f32[9, 8]) -> f32[8, 5] { grad(loss)(w, x) }"""
    assert "Attention" not in ricci.lang.loads(source, tf32=tf32).f.explain(normal(8, 5), normal(9, 8))
