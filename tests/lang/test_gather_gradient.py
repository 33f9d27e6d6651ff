"""The two ways to add rows into a table: a segment sum for small tables, and atomics for large ones."""

import numpy as np
import pytest
from support.lang_ptx import compare, compiling_for, indices, kinds_of, normal, plan_of

import ricci
import ricci.lang
from ricci.lang.gpu import lowering

SOURCE = """
fn loss<R, W, N>(t: {0}[R, W], i: i32[N], g: {0}[N, W]) -> f32 {{ sum(f32(gather(t, i) * g)) }}
fn f<R, W, N>(t: {0}[R, W], i: i32[N], g: {0}[N, W]) -> {0}[R, W] {{ grad(loss)(t, i, g) }}
fn step<R, W, N>(t: {0}[R, W], i: i32[N], g: {0}[N, W]) -> {0}[R, W] {{ t - f(t, i, g) }}
"""


def module_for(dtype="f32"):
    return ricci.lang.loads(SOURCE.format(dtype), backend="ptx")


def added(table, at, rows):
    want = np.zeros(table.shape)
    np.add.at(want, at, rows.astype("f8"))
    return want.astype("f4").astype(table.dtype)


@pytest.mark.parametrize("share", [0, 0.17, 1])
@pytest.mark.parametrize(
    ("rows", "width", "count", "dtype"),
    [
        (1, 1, 2, "f32"),
        (3, 1, 4100, "f32"),
        (5, 3, 257, "bf16"),
        (9, 128, 2048, "f32"),
        (2, 33, 31, "f32"),
        (4, 70, 2049, "bf16"),
        (3, 260, 700, "f32"),
        (6, 24, 300, "bf16"),
    ],
)
def test_a_small_table_takes_one_kernel_and_no_scratch(device, rows, width, count, dtype, share):
    table, g, at = normal(rows, width, dtype=dtype), normal(count, width, dtype=dtype), indices(rows, count)
    at[indices(100, count) < 100 * share] = rows - 1
    f = module_for(dtype).f
    got = f(table, at, g).numpy()
    np.testing.assert_allclose(got.astype("f8"), added(table, at, g).astype("f8"), 2e-7)
    assert f(table, at, g).numpy().tobytes() == got.tobytes()
    assert kinds_of(f) == ["segment_sum"]
    assert not plan_of(f).scratch


@pytest.mark.parametrize(("rows", "count"), [(33, 40), (2, 33_000)])
def test_a_long_search_is_left_to_atomics(device, rows, count):
    table, g, at, f = normal(rows, 3), normal(count, 3), indices(rows, count), module_for().f
    with compiling_for(sm_count=1 if rows > 2 else 100):
        np.testing.assert_allclose(f(table, at, g).numpy(), added(table, at, g), 2e-7)
    assert "segment_sum" not in kinds_of(f)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_table_far_longer_than_the_indices_is_summed_in_slots(device, monkeypatch, dtype):
    monkeypatch.setattr(lowering, "_LARGE_TABLE", 0)
    table, g, at = normal(900, 12, dtype=dtype), normal(40, 12, dtype=dtype), indices(9, 40) * 100
    g[3, 5], at[-1], module = np.inf, 899, module_for(dtype)
    with compiling_for(sm_count=1):
        np.testing.assert_allclose(module.f(table, at, g).numpy().astype("f8"), added(table, at, g).astype("f8"), 2e-7)
        assert plan_of(module.f).arena_bytes < table.size * 2
        at[7], kept = 900, ricci.array(table)
        with pytest.raises(IndexError, match="900"):
            module.step(kept, ricci.array(at), g, donate="t")
    assert kept.numpy().tobytes() == table.tobytes()


def test_slots_for_each_of_several_tables(device, monkeypatch):
    monkeypatch.setattr(lowering, "_LARGE_TABLE", 0)
    source = """fn loss(x: f32[3, 200]) -> f32 { sum(sin(top_k(x, 7).0)) }
    fn f(x: f32[3, 200]) -> f32[3, 200] { grad(loss)(x) }"""
    with compiling_for(sm_count=1):
        assert "segment_sum" not in kinds_of(compare(source, normal(3, 200)))


@pytest.mark.parametrize("sm_count", [1, 100], ids=["atomics", "segment_sum"])
def test_an_inner_axis_with_computed_rows_and_indices(device, sm_count):
    source = """
    fn loss(t: f32[3, 37, 6], i: i32[2, 150], g: f32[6, 300]) -> f32 {
        sum(reshape(gather(t, transpose(i) % 37, axis = 1), [3, 300, 6]) * sin(transpose(g)))
    }
    fn f(t: f32[3, 37, 6], i: i32[2, 150], g: f32[6, 300]) -> (f32[3, 37, 6], f32[3, 37], f32[6, 37, 6]) {
        let d = grad(loss)(t, i, g);
        (t - d / 2, sum(d, axis = 2), concat([d, t]))
    }"""
    with compiling_for(sm_count=sm_count):
        f = compare(source, normal(3, 37, 6), indices(99, 2, 150), normal(6, 300))
    assert ("segment_sum" in kinds_of(f)) == (sm_count > 1)


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (5, 132)])
def test_a_donated_table_is_updated_in_place(device, rows, width):
    table, g, at = normal(rows, width), normal(300, width), indices(rows, 300)
    got = module_for().step(ricci.array(table), at, g, donate="t")
    np.testing.assert_allclose(got.numpy(), table - added(table, at, g), 2e-7, 2e-6)


@pytest.mark.parametrize("rows", [5, 9000], ids=["segment_sum", "atomics"])
@pytest.mark.parametrize(("wrong", "place"), [(-1, 0), (9000, 2099)])
def test_a_wrong_index_is_reported_and_changes_nothing(device, rows, wrong, place):
    table, g, at = normal(rows, 4), normal(2100, 4), indices(rows, 2100)
    at[place], donated = wrong, ricci.array(table)
    with pytest.raises(IndexError, match=rf"The index {wrong}, at \[{place}\]"):
        module_for().f(table, ricci.array(at), g)
    with pytest.raises(IndexError, match=rf"The index {wrong}, at \[{place}\]"):
        module_for().step(donated, ricci.array(at), g, donate="t")
    np.testing.assert_array_equal(donated.numpy(), table)
