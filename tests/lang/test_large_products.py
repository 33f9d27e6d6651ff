"""Products on `wgmma`. With few SMs and low thresholds, small sizes take the ways of large ones."""

import contextlib
import itertools
import re
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.lang_ptx import compare, compiling_for, kinds_of, normal, plan_of, product

import ricci
import ricci.lang
from ricci.lang.gpu import products, tiling, tma
from ricci.lang.gpu.indices import ZERO, through, views
from ricci.lang.gpu.kernels import transposes


@pytest.fixture
def hopper(device, monkeypatch):
    """On the reference device, every launch is checked for hazards too."""
    if device.target != "sm_90":
        pytest.skip("needs Hopper")
    monkeypatch.setattr(tiling, "_LARGE_PRODUCT", 0)
    monkeypatch.setattr(products, "_USES_WORTH_A_COPY", 64)
    with compiling_for(sm_count=2), ricci.sanitize() if device.is_reference else contextlib.nullcontext():
        yield


def wgmma_kinds(function):
    plan = plan_of(function)
    assert all("wgmma" in each.ptx for each in plan.kernels if each.name.startswith("matmul"))
    return kinds_of(function)


@pytest.mark.parametrize("turned", ["", "a", "b", "ab"])
@pytest.mark.parametrize("tile", tiling._WGMMA_TILES, ids=lambda tile: str(tile.columns))
def test_each_tile_and_layout_one_past_its_size(hopper, tile, turned):
    with mock.patch.object(tiling, "_WGMMA_TILES", [tile]):
        function = product(136, tile.columns + 8, 72, "bf16", turned, after="relu(a @ b + c)")
    assert wgmma_kinds(function) == ["matmul"] and f"m64n{tile.columns}k16" in plan_of(function).kernels[0].ptx


@pytest.mark.parametrize("sm_count", [2, 3, 4])
@pytest.mark.parametrize("way", ["bf16", "tf32"])
def test_blocks_with_one_tile_or_two_and_more_steps_than_stages(hopper, sm_count, way):
    widest_and_unsplit = mock.patch.multiple(tiling, _WGMMA_TILES=tiling._WGMMA_TILES[:1], _MAX_WGMMA_SPLITS=1)
    with compiling_for(sm_count=sm_count), widest_and_unsplit:
        function = product(130, 264, 328, way, "b", after="a @ b + c")
    assert wgmma_kinds(function) == ["matmul"] and plan_of(function).kernels[0].blocks == sm_count


@pytest.mark.parametrize("way", ["bf16", "f16", "tf32"])
@pytest.mark.parametrize(("sizes", "batch"), [((64, 67, 200), (4,)), ((130, 70, 64), ())], ids=str)
def test_batches_and_odd_results(hopper, sizes, batch, way):
    assert wgmma_kinds(product(*sizes, way, "b", batch, "a @ b + c")) == ["matmul"]


def test_a_long_inner_axis_is_split_between_blocks(hopper):
    function = product(64, 64, 1000, "bf16", "a", after="a @ b + c")
    assert wgmma_kinds(function) == ["matmul", "map"] and plan_of(function).kernels[0].blocks == 2


@pytest.mark.parametrize(
    ("sizes", "way", "turned", "reason"),
    [
        ((64, 72, 67), "bf16", "", "left operand, which has rows that are not aligned"),
        ((64, 67, 72), "bf16", "", "right operand, which has rows that are not aligned"),
        ((67, 64, 72), "bf16", "a", "left operand, which has rows that are not aligned"),
        ((64, 72, 72), "tf32", "", "right operand, which is f32"),
        ((68, 72, 70), "tf32", "a", "left operand, which is f32"),
    ],
)
def test_an_operand_that_tma_cannot_read_is_copied(hopper, sizes, way, turned, reason):
    function = product(*sizes, way, turned, (2,))
    assert wgmma_kinds(function)[-1] == "matmul" and any(reason in note for note in plan_of(function).notes)


def test_products_share_the_copy_of_an_operand(hopper):
    source = "fn f(x: f32[64, 64], y: f32[64, 64]) -> f32[64, 64] { let h = tanh(x); y @ h + x @ h }"
    plan = plan_of(compare(source, normal(64, 64), normal(64, 64, seed=1), tolerance=2e-3))
    assert [each.bytes_written for each in plan.launches] == [64 * 64 * 4] * 3


@pytest.mark.parametrize("depth", [67, 70])
def test_a_copy_that_is_padded_too_is_still_a_transpose(hopper, monkeypatch, depth):
    monkeypatch.setattr(transposes, "_SMALLEST", 0)
    copy = plan_of(product(64, 72, depth, "tf32", "a", (2,))).kernels[0]
    assert set(re.findall(r"(?:ld|st)\.global\S*", copy.ptx)) == {"ld.global.nc.v4.f32", "st.global.v4.f32"}


@pytest.mark.parametrize("rows", [2, 64])
def test_a_later_concat_does_not_move_an_operand(hopper, monkeypatch, rows):
    monkeypatch.setattr(tiling, "_SMALLEST_MATVEC", 0)
    source = """
    fn f<M>(x: bf16[M, 64], w: bf16[64, 64], e: bf16[128, 3]) -> (bf16[128, 64], bf16[M, 64], bf16[128, 67]) {
        let a = tanh(w);
        let both = concat([a, w]);
        (2 * both, x @ transpose(a), concat([both, e], axis = 1))
    }"""
    compare(source, *(normal(*shape, dtype="bf16") for shape in ((rows, 64), (64, 64), (128, 3))), tolerance=1e-2)


MERGED = "reshape(transpose(h, 1, 2), [128, 2*K])"


@pytest.mark.parametrize("body", [f"{MERGED} @ w", f"transpose(transpose(w) @ transpose({MERGED})) @ w[:64]"])
def test_merged_heads_are_read_in_place(hopper, body):
    source = f"const K = 64; fn f(h: bf16[2, 2, 64, K], w: bf16[128, 64]) -> bf16[128, 64] {{ {body} }}"
    function = compare(source, normal(2, 2, 64, 64, dtype="bf16"), normal(128, 64, dtype="bf16"), tolerance=2e-2)
    assert set(wgmma_kinds(function)) == {"matmul"} and not plan_of(function).notes


@pytest.mark.parametrize(("width", "copies"), [(64, 0), (32, 1)])
def test_the_gradient_of_a_weight_after_merged_heads(hopper, width, copies):
    source = f"fn f<K>(h: bf16[2, 2, 64, K], g: bf16[128, 64]) -> bf16[2*K, 64] {{ transpose({MERGED}) @ g }}"
    function = compare(source, normal(2, 2, 64, width, dtype="bf16"), normal(128, 64, dtype="bf16"), tolerance=1e-2)
    assert wgmma_kinds(function) == ["map"] * copies + ["matmul"] and len(plan_of(function).notes) == copies


@pytest.mark.parametrize(("stride", "side"), [(1, 2), (2, 3)])
def test_a_convolution_of_64_images_and_its_gradients_read_windows_in_place(hopper, stride, side):
    types = f"(bf16[64, {side}, {side}, 64], bf16[64, 3, 3, 64])"
    source = f"""
    fn loss(p: {types}) -> f32 {{ sum(sin(0.05 * f32(conv2d(p.0, p.1, stride = {stride}, padding = 1)))) }}
    fn f(p: {types}) -> {types} {{ grad(loss)(p) }}"""
    arrays = normal(64, side, side, 64, dtype="bf16"), normal(64, 3, 3, 64, dtype="bf16")
    function = compare(source, arrays, tolerance=2e-2)
    assert wgmma_kinds(function).count("matmul") == 3
    assert not any("left operand" in note for note in plan_of(function).notes)


def test_windows_are_not_copied_and_explain_says_why(hopper):
    module = ricci.lang.loads("fn f(x: f32[1, 9, 9, 16], w: f32[64, 2, 2, 16]) -> f32[1, 8, 8, 64] {\n conv2d(x, w) }")
    text = module.f.explain(normal(1, 9, 9, 16), normal(64, 2, 2, 16))
    assert ":2: The product misses wgmma, since its left operand has a merged axis" in text
    assert "reads 21,568 bytes, and writes 16,384" in text


def test_tf32_is_rounded_and_stays_finite(hopper):
    a, b = (np.random.default_rng(seed).uniform(1, 2, (64, 128)).astype("f4") for seed in (0, 1))
    a[5], b[:, 3] = 0, b[:, 3] / 4
    a[5, 3] = np.finfo("f4").max
    function = ricci.lang.loads(
        "fn f<M>(a: f32[M, 128], b: f32[M, 128]) -> f32[M, M] { a @ transpose(b) }", backend="ptx"
    ).f
    ratios = function(a, b).numpy() / (a.astype("f8") @ b.T)
    assert wgmma_kinds(function) == ["matmul"] and abs(ratios - 1).max() < 1e-3
    assert 0 < abs(ratios.mean() - 1) < 5e-5  # cutting gives 7e-4


def test_a_donated_weight_is_updated_in_the_epilogue(hopper):
    source = "fn f(w: f32[130, 72], a: bf16[130, 64], b: bf16[64, 72]) -> f32[130, 72] { w - f32(a @ b) }"
    w, a, b = normal(130, 72), normal(130, 64, dtype="bf16"), normal(64, 72, dtype="bf16")
    function = ricci.lang.loads(source, backend="ptx").f
    got = function(ricci.array(w), a, b, donate="w").numpy()
    np.testing.assert_allclose(got, w - a.astype("f4") @ b.astype("f4"), atol=0.2)
    assert wgmma_kinds(function) == ["matmul"] and "prefetch" in plan_of(function).kernels[0].ptx


@settings(max_examples=40)
@given(st.lists(st.integers(1, 4), min_size=4, max_size=4), st.permutations(range(4)), st.integers(0, 4))
def test_factors_give_the_same_places_as_the_views(shape, order, cut):
    places = np.arange(np.prod(shape)).reshape(shape).transpose(order)
    chain = views(zip(places.shape, (stride // places.itemsize for stride in places.strides), strict=True), 8)
    extents = int(np.prod(places.shape[:cut])), int(np.prod(places.shape[cut:]))
    parts, offset = tma.factors(lambda row, column: through(chain, row * extents[1] + column), extents)
    for row, column in itertools.product(*map(range, extents)):
        place = ZERO + row, ZERO + column
        found = offset + sum(part.coordinate(place, extents).constant * part.stride for part in parts)
        assert found == 8 + places.reshape(extents)[row, column]
