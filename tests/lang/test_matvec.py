"""Products of a few rows and a large matrix, and the dependent launches between them."""

import contextlib

import numpy as np
import pytest
from support.lang_ptx import compare, compiling_for, kinds_of, normal, plan_of, product

import ricci
import ricci.lang
from ricci.lang.gpu import products, tiling


@pytest.fixture
def small(device, monkeypatch):
    """Small sizes take the ways of large ones. On the reference device, every launch is checked for hazards too."""
    monkeypatch.setattr(tiling, "_SMALLEST_MATVEC", 0)
    monkeypatch.setattr(products, "_WORTH_A_NOTE", 0)
    with compiling_for(sm_count=2), ricci.sanitize() if device.is_reference else contextlib.nullcontext():
        yield


def matvecs(function):
    plan = plan_of(function)
    return ["no_allocate" in plan.kernels[launch.kernel].ptx for launch in plan.launches]


@pytest.mark.parametrize(
    ("rows", "columns", "depth", "way"),
    [
        (1, 16, 32, "bf16"),
        (1, 150, 2080, "bf16"),
        (2, 33, 64, "f16"),
        (7, 131, 576, "bf16"),
        (8, 64, 1024, "f16"),
        (9, 200, 96, "bf16"),
        (16, 130, 1056, "bf16"),
    ],
)
def test_any_number_of_rows_and_ragged_ends(small, rows, columns, depth, way):
    assert matvecs(product(rows, columns, depth, way, "b", after="relu(a @ b + c)")) == [True]


def test_more_tiles_than_blocks(small):
    function = product(2, 2500, 64, "bf16", "b")
    assert matvecs(function) == [True] and plan_of(function).kernels[0].blocks < 2500 / 64


def test_the_rows_may_have_any_layout(small):
    assert matvecs(product(3, 40, 64, "bf16", "ab")) == [True]


@pytest.mark.parametrize(("depth", "turned", "reason"), [(64, "", "no aligned rows"), (72, "b", "no multiple of 32")])
def test_another_matrix_takes_the_general_kernel_and_explain_says_why(small, depth, turned, reason):
    function = product(3, 40, depth, "bf16", turned)
    assert matvecs(function) == [False] and reason in plan_of(function).notes[0]


def test_the_rows_may_be_a_number(small):
    source = """
    fn loss(x: bf16[2, 64], w: bf16[64, 64], scale: bf16) -> bf16 { scale * sum(x @ w) }
    fn f(x: bf16[2, 64], w: bf16[64, 64], scale: bf16) -> bf16[2, 64] { grad(loss)(x, w, scale) }"""
    assert any(matvecs(compare(source, normal(2, 64, dtype="bf16"), normal(64, 64, dtype="bf16"), 0.5, tolerance=1e-2)))


@pytest.mark.parametrize("rows", [1, 2])
def test_one_row_does_not_store_a_matrix_that_is_computed(small, rows):
    source = "fn f<M>(x: bf16[M, 64], w: i8[48, 64]) -> bf16[M, 48] { x @ transpose(bf16(w) * 0.01) }"
    plan = plan_of(compare(source, normal(rows, 64, dtype="bf16"), normal(48, 64, dtype="i8"), tolerance=1e-2))
    assert bool(plan.scratch) == any("stored first" in note for note in plan.notes) == (rows > 1)


@pytest.mark.parametrize("steps", [6, 7, 8])
def test_a_scatter_among_dependent_launches(small, monkeypatch, steps):
    """Whatever is packed with it must not follow anything else in the pack."""
    monkeypatch.setattr(tiling, "_ROUNDS_OF_SM", 0)
    source = f"""
    fn net(e: bf16[9, 32], w: bf16[32, 32]) -> bf16[2, 32] {{ tanh(gather(e, iota(2)) @ transpose(w)) @ transpose(w) }}
    fn loss(e: bf16[9, 32], w: bf16[32, 32]) -> f32 {{ sum(f32(net(e, w))) }}
    fn f(e: bf16[9, 32], w: bf16[32, 32], m: f32[4, 4]) -> (bf16[9, 32], bf16[2, 32], f32[4]) {{
        let g = grad(loss)(e, w);
        (transpose(transpose(g) * max(g, axis = 1)) * max(g, axis = 0), net(e, w),
         for i in [0; {steps}] with y = m[0] {{ sum(y[:, None] * m, axis = 0) }})
    }}"""
    compare(source, normal(9, 32, dtype="bf16"), normal(32, 32, dtype="bf16"), normal(4, 4), tolerance=5e-2)


def test_one_row_times_a_wide_matrix_that_lies_the_other_way(device):
    function = product(1, 1024, 1030, "bf16")
    assert "mma.sync" in plan_of(function).kernels[0].ptx


@pytest.mark.parametrize("turned", ["", "b"])
def test_an_f32_vector_reads_the_matrix_along_its_rows(device, turned):
    assert kinds_of(product(1, 64, 32, "exact", turned)) == ["rows" if turned else "map"]


BLOCK = """
fn block<M>(x: bf16[M, 64], gain: bf16[64], w: [bf16[64, 64]; 4]) -> bf16[M, 64] {
    let h = rms_norm(x, gain);
    x + (silu(h @ transpose(w[0])) * (h @ transpose(w[1])) + h @ transpose(w[2])) @ transpose(w[3])
}
fn f<M>(x: bf16[M, 64], gain: bf16[64], w: [bf16[64, 64]; 4]) -> bf16[M, 64] { block(block(x, gain, w), gain, w) }
fn normed<M>(x: bf16[M, 64], gain: bf16[64], w: [bf16[64, 64]; 4]) -> (bf16[M, 64], bf16[M, 64]) {
    let h = rms_norm(x, gain);
    (h, h @ transpose(w[0]))
}
fn updated<M>(x: bf16[M, 64], gain: bf16[64], w: [bf16[64, 64]; 4]) -> (bf16[M, 64], [bf16[64, 64]; 4]) {
    (block(x, gain, w * 0.5), w * 0.5)
}
fn in_place<M>(x: bf16[M, 64], gain: bf16[64], w: [bf16[64, 64]; 4]) -> bf16[M, 64] {
    x + rms_norm(x, gain) @ transpose(w[0])
}
"""


def arguments(rows):
    weights = [(normal(64, 64, seed=seed) / 8).astype("bfloat16") for seed in range(4)]
    return normal(rows, 64, dtype="bf16"), normal(64, dtype="bf16"), weights


@pytest.mark.parametrize("rows", [1, 3, 16])
def test_norms_are_folded_in_and_launches_overlap(small, device, rows):
    function = compare(BLOCK, *arguments(rows), tolerance=3e-2)
    plan = plan_of(function)
    assert all(matvecs(function)) and len(plan.launches) <= 8
    overlaps = [plan.kernels[launch.kernel].pdl for launch in plan.launches]
    assert overlaps == [False] + [device.compute_capability >= (9, 0)] * (len(overlaps) - 1)


def test_a_norm_that_is_also_a_result_is_not_folded(small):
    assert kinds_of(compare(BLOCK, *arguments(2), tolerance=2e-2, name="normed")) == ["rows", "matmul"]


@pytest.mark.parametrize(("name", "donate"), [("updated", "w"), ("in_place", "x"), ("f", "x")])
def test_donated_arrays_are_neither_read_early_nor_overwritten_early(small, name, donate):
    x, gain, weights = arguments(2)
    want = ricci.lang.loads(BLOCK, backend="numpy")[name](x, gain, weights)
    function = ricci.lang.loads(BLOCK, backend="ptx")[name]
    got = function(ricci.array(x), gain, list(map(ricci.array, weights)), donate=donate)
    got, want = (each[0] if name == "updated" else each for each in (got, want))
    np.testing.assert_allclose(got.numpy().astype("f4"), want.numpy().astype("f4"), atol=0.25)
