"""The language's matrix products and attention in PTX, against its NumPy back end."""

import itertools
from unittest import mock

import numpy as np
import pytest
from support.lang_ptx import WAYS, compare, compiling_for, kinds_of, normal, plan_of, product

import ricci.lang
from ricci.lang.gpu import machine, tiling
from ricci.lang.gpu.operations import Matmul


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("turned", ["", "a", "b", "ab"])
@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1), (1, 7, 40), (5, 1, 33), (3, 5, 1), (2, 3, 2), (17, 33, 65), (66, 10, 130), (48, 72, 264)],
    ids=str,
)
def test_any_shape_and_layout(device, sizes, turned, way):
    product(*sizes, way, turned)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("tile", tiling._TILES, ids=lambda tile: f"{tile.rows}x{tile.columns}")
def test_each_tile_one_past_its_size(device, tile, way):
    with mock.patch.object(tiling, "_best", lambda product, *_: (product.splits, tile)):
        product(tile.rows + 1, tile.columns + 1, tile.step("bf16") + 1, way, "b")
        product(tile.rows + 8, tile.columns + 8, 5 * tile.step(WAYS[way][0]), way, "a", after="a @ b + c")


@pytest.mark.parametrize("kind", ["f32", "bf16", "bool"])
@pytest.mark.parametrize(("rows", "columns"), [(128, 128), (131, 136), (70, 129)])
@pytest.mark.parametrize("tile", tiling._TILES[:3], ids=lambda tile: f"{tile.rows}x{tile.columns}")
def test_an_epilogue_that_loops_reads_each_turns_operands(device, tile, rows, columns, kind):
    source = "fn f<M, N>(a: f32[M, 16], b: f32[16, N], c: KIND[M, N]) -> f32[M, N] { a @ b * f32(c) }"
    a = normal(rows, 16)
    a[-1, 0] = np.inf  # so that the last blocks take the path for sums that are not finite
    with mock.patch.object(tiling, "_best", lambda product, *_: (product.splits, tile)):
        arrays = a, normal(16, columns), normal(rows, columns, dtype=kind)
        assert kinds_of(compare(source.replace("KIND", kind), *arrays, tolerance=1e-3)) == ["matmul"]


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_tf32_is_rounded_and_not_cut(device, target):
    rng = np.random.default_rng(0)
    a, b = (rng.uniform(1, 2, shape).astype("f4") for shape in ((16, 512), (512, 16)))
    with compiling_for(target=target):
        got = ricci.lang.loads("fn f(a: f32[16, 512], b: f32[512, 16]) -> f32[16, 16] { a @ b }", backend="ptx").f(a, b)
    assert 0 < abs(np.mean(got.numpy() / (a.astype("f8") @ b) - 1)) < 5e-5  # cutting gives 7e-4


@pytest.mark.parametrize("way", WAYS)
def test_batches_and_their_broadcasts(device, way):
    product(19, 24, 40, way, "b", batch=(2, 3))
    dtype, tf32, tolerance = WAYS[way]
    source = """fn f<E>(a: E[9, 3, 4, 8], b: E[2, 1, 24, 12]) -> E[2, 4, 9, 12] {
        reshape(transpose(a, [2, 0, 1, 3]), [4, 9, 24]) @ b
    }"""
    arrays = normal(9, 3, 4, 8, dtype=dtype), normal(2, 1, 24, 12, dtype=dtype)
    assert kinds_of(compare(source, *arrays, tolerance=tolerance, tf32=tf32)) == ["matmul"]


@pytest.mark.parametrize("way", WAYS)
def test_a_long_depth_is_split_between_blocks(device, way):
    function = product(24, 20, 9001, way, "a", after="tanh(0.01 * (a @ b)) + c")
    assert kinds_of(function)[:2] == ["matmul", "map"] and plan_of(function).kernels[0].blocks >= 16


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_no_step_runs_from_one_split_into_the_next(dtype):
    hopper = machine.of_target("sm_90a", True)
    for rows, depth in itertools.product((2, 16, 64, 256), range(1000, 60_000, 1111)):
        sizes, tile, *_ = tiling.choose(Matmul(1, rows, 16, depth), dtype, hopper)
        assert sizes.splits == 1 or sizes.k_per_split % tile.step(dtype) == 0


@pytest.mark.parametrize("after", ["gelu(a @ b + c)", "layernorm(a @ b, c, c)", "softmax(0.1 * (a @ b))"])
@pytest.mark.parametrize("columns", [10, 128, 200])
def test_what_follows_a_product_joins_its_kernel(device, after, columns):
    assert kinds_of(product(50, columns, 32, "tf32", after=after)) == ["matmul"]


ATTENTIONS = {
    "causal_attention(q, k, v)": "attention",
    "softmax(q @ transpose(k) / sqrt(K)) @ v": "attention",
    "softmax(where(iota(S)[None, :] <= iota(T)[:, None], 0.3 * (q @ transpose(k)), -inf)) @ v": "attention",
    "softmax(where(iota(S)[None, :] >= iota(T)[:, None] % S, 0.3 * (q @ transpose(k)), -inf)) @ v": "attention",
    "abs(softmax(q @ transpose(k))) @ v": "matmul",
}


def attention(body, queries, keys, width, value_width, dtype="f32", **options):
    types = "E[H, T, K], E[H, S, K], E[H, S, V]"
    source = f"""
    fn attend<E, H, T, S, K, V>(x: ({types})) -> E[H, T, V] {{ let (q, k, v) = x; {body} }}
    fn loss<E, H, T, S, K, V>(x: ({types})) -> f32 {{ sum(sin(f32(attend(x)))) }}
    fn f<E, H, T, S, K, V>(x: ({types})) -> (E[H, T, V], ({types})) {{ (attend(x), grad(loss)(x)) }}"""
    source = (
        source.replace("S, K", "T, K").replace("S, V", "T, V").replace("T, T,", "T,") if "causal" in body else source
    )
    shapes = (queries, width), (keys, width), (keys, value_width)
    arrays = tuple(normal(2, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes))
    return kinds_of(compare(source, arrays, tolerance=5e-3 if dtype == "f32" else 6e-2, **options))


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(
    "sizes", [(2, 1, 1), (7, 3, 5), (65, 32, 32), (128, 32, 16), (131, 40, 64), (33, 128, 128)], ids=str
)
def test_causal_attention_and_its_gradients(device, sizes, dtype):
    kinds = attention("causal_attention(q, k, v)", sizes[0], *sizes, dtype)
    assert kinds[0].endswith("attention") and "matmul" not in kinds


@pytest.mark.parametrize("body", list(ATTENTIONS)[1:])
@pytest.mark.parametrize("lengths", [(2, 9), (70, 150), (150, 20)], ids=str)
def test_attention_is_known_by_what_it_computes(device, body, lengths):
    assert ("attention" in attention(body, *lengths, 8, 12)) == (ATTENTIONS[body] == "attention")


def test_attention_is_plain_where_it_must_be(device):
    assert "attention" not in attention("causal_attention(q, k, v)", 9, 9, 8, 8, tf32=False)
    assert "matmul" in attention("causal_attention(q, k, v)", 9, 9, 136, 8)
    source = """
    fn loss(x: f32[9, 8]) -> f32 { sum(sin(causal_attention(x, x, x))) }
    fn steepness(x: f32[9, 8]) -> f32 { let g = grad(loss)(x); sum(g * g) }
    fn f(x: f32[9, 8]) -> f32[9, 8] { grad(steepness)(x) }"""
    assert "attention" not in kinds_of(compare(source, normal(9, 8), tolerance=1e-2))


@pytest.mark.parametrize("shapes", [((40, 1, 9), (1, 9, 7)), ((7, 9), (5, 8, 9, 1)), ((9,), (40, 9, 1))], ids=str)
def test_vectors_that_share_a_matrix_make_one_product(device, shapes):
    a, b = (normal(*shape) for shape in shapes)
    source = f"fn f(a: f32{list(a.shape)}, b: f32{list(b.shape)}) -> f32{list((a @ b).shape)} {{ a @ b }}"
    function = compare(source, a, b, tf32=False)
    np.testing.assert_allclose(function(a, b).numpy(), a @ b, 0, 1e-5)
    assert kinds_of(function) == ["matmul" if a.ndim > 1 else "rows"]


def test_an_infinite_value_in_the_last_row_stays_infinite(device):
    v = normal(5, 8, seed=2)
    v[4, 0] = np.inf
    source = "fn f(q: f32[5, 8], k: f32[5, 8], v: f32[5, 8]) -> f32[5, 8] { softmax(q @ transpose(k)) @ v }"
    assert kinds_of(compare(source, normal(5, 8), normal(5, 8, seed=1), v, tolerance=3e-3)) == ["split_attention"]
