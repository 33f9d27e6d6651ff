"""Reductions over rows that join a kernel which goes through those rows."""

import contextlib
import re

import numpy as np
import pytest
from support.lang_ptx import compare, compiling_for, kinds_of, normal, plan_of

import ricci
import ricci.lang


@pytest.fixture(autouse=True)
def one_sm(device):
    with compiling_for(sm_count=1), ricci.sanitize() if device.is_reference else contextlib.nullcontext():
        yield


@pytest.mark.parametrize(
    ("rows", "columns", "dtype"), [(128, 256, "f32"), (120, 300, "bf16"), (90, 1030, "f32"), (54, 257, "f16")]
)
def test_a_norms_gradient_reads_its_rows_once(rows, columns, dtype):
    types = f"({dtype}[{rows}, {columns}], f32[{columns}], f32[{columns}])"
    source = f"""fn loss(p: {types}) -> f32 {{ sum(sin(layernorm(f32(p.0), p.1, p.2))) }}
    fn f(p: {types}) -> {types} {{ grad(loss)(p) }}"""
    arrays = normal(rows, columns, dtype=dtype), normal(columns), normal(columns, seed=1)
    function = compare(source, arrays, tolerance=1e-5 if dtype == "f32" else 1e-2)
    assert kinds_of(function) == ["rows", "map"] and plan_of(function).launches[1].bytes_read < arrays[0].nbytes


@pytest.mark.parametrize("reduction", ["sum", "max", "min"])
@pytest.mark.parametrize("columns", [256, 2048])
def test_a_result_with_one_reduction_of_the_rows(reduction, columns):
    source = f"""fn f<N>(x: bf16[11, 3, N]) -> bf16[3, N] {{
        {reduction}(x - max(x, axis = -1, keepdims = true), axis = 0)
    }}"""
    assert kinds_of(compare(source, normal(11, 3, columns, dtype="bf16"), tolerance=1e-2)) == ["rows"]


@pytest.mark.parametrize(
    "body",
    [
        "softmax(x - sum(x, axis = 0, keepdims = true))",  # the rows wait for the sums
        "sum(softmax(x), axis = 1, keepdims = true) + zeros(f32[1, 4, 1])",
        "let y = normalize(x); let d = y - mean(y, axis = 0); d / sqrt(mean(d * d, axis = 0) + 1)",
        "let y = normalize(x); sum(y * exp(y - max(y, axis = 0)), axis = 0) + zeros(f32[8, 1, 1])",
    ],
    ids=["before", "in another order", "a stored one in another", "one in another"],
)
def test_sums_that_cannot_join_stay_right(body):
    function = compare(f"fn f(x: f32[8, 4, 256]) -> f32[8, 4, 256] {{ {body} }}", normal(8, 4, 256), tolerance=1e-5)
    assert len(kinds_of(function)) > 1


def test_rows_that_are_overwritten_are_summed_first():
    source = "fn f(x: f32[9, 2, 256]) -> (f32[9, 2, 256], f32[2, 256]) { (softmax(x), sum(x, axis = 0)) }"
    x, function = normal(9, 2, 256), ricci.lang.loads(source, backend="ptx").f
    weights, totals = function(ricci.array(x), donate="x")
    np.testing.assert_allclose(totals.numpy(), x.sum(0), atol=1e-5)
    np.testing.assert_allclose(weights.numpy(), np.exp(x) / np.exp(x).sum(-1, keepdims=True), 1e-5)
    assert kinds_of(function) == ["rows"]


@pytest.mark.parametrize(("rows", "columns"), [(16384, 768), (8192, 768), (4096, 4096), (2048, 2048)])
def test_usual_batches_fold_on_an_h100(reference, rows, columns):
    source = """fn loss<R, N>(p: (f32[R, N], f32[N])) -> f32 { sum(sin(rms_norm(p.0, p.1))) }
    fn f<R, N>(p: (f32[R, N], f32[N])) -> (f32[R, N], f32[N]) { grad(loss)(p) }"""
    x = np.empty((rows, columns), "f4")
    text = ricci.lang.loads(source).f.explain((x, x[0]))
    assert sum(int(each.replace(",", "")) for each in re.findall(r"reads ([\d,]+)", text)) < 1.2 * x.nbytes


def test_the_sums_leave_shared_memory_for_the_rows():
    source = """fn f(x: f32[2, 2, 8192]) -> (f32[2, 8192], f32[2, 8192], f32[2, 8192]) {
        let y = for i in 0..26 with h = x { x - max(h, axis = -1, keepdims = true) * 0.5 };
        (sum(y, axis = 0), max(y, axis = 0), min(y, axis = 0))
    }"""
    with compiling_for(shared_bytes=99 << 10):
        assert max(each.shared_bytes for each in plan_of(compare(source, normal(2, 2, 8192))).kernels) <= 99 << 10
