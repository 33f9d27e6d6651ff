"""What large programs read, write and keep: the order of launches, long and odd rows, transposes and huge tensors."""

import contextlib
import re

import numpy as np
import pytest
from support import toolkit
from support.lang_ptx import compare, compiling_for, indices, kinds_of, normal, plan_of

import ricci
import ricci.lang
from ricci.lang.calls import calling
from ricci.lang.gpu import compiler, lowering, machine, storage, tiling
from ricci.lang.gpu.kernels import transposes


def planned(source):
    """For an H100, with sizes that nothing is allocated for."""
    program = calling.compiled(ricci.lang.loads(source).f._item, {}, tf32=True)
    return compiler.cached_plan(program, machine.of_target("sm_90a", True), (), {}, lambda kernel: None)


@pytest.fixture
def small(device, monkeypatch):
    """Small sizes take the ways of large ones. On the reference device, every launch is checked for hazards too."""
    for module, name in (tiling, "_LARGE_PRODUCT"), (lowering, "_LARGE_TABLE"), (transposes, "_SMALLEST"):
        monkeypatch.setattr(module, name, 0)
    monkeypatch.setattr(storage, "_LARGE", 1000)
    with compiling_for(sm_count=2), ricci.sanitize() if device.is_reference else contextlib.nullcontext():
        yield


@pytest.mark.parametrize(
    ("width", "rows", "layer"),
    [(64, "64, 1024", "let q = h @ l; causal_attention(q, q, q)"), (2048, "1024", "tanh(h @ l)")],
    ids=["large activations", "large weights"],
)
def test_accumulating_gradients_takes_the_memory_of_one_batch(width, rows, layer):
    source = f"""
    type W = [f32[{width}, {width}]; 8];
    fn loss(w: W, x: f32[{rows}, {width}]) -> f32 {{ mean(for l in w with h = x {{ {layer} }}) }}
    fn f(w: W, x: [f32[{rows}, {width}]; A]) -> W {{ for one in x with g = 0 * w {{ g + grad(loss)(w, one) }} }}"""
    one, six = (planned(f"const A = {count}; {source}").arena_bytes for count in (1, 6))
    assert six <= 1.01 * one


def test_running_sums_stay_in_the_result(device):
    source = """
    fn loss(w: [f32[64, 64]; 12], x: f32[8, 64]) -> f32 { mean(for l in w with h = x { tanh(h @ l) }) }
    fn f(w: [f32[64, 64]; 12], x: [f32[8, 64]; 4]) -> [f32[64, 64]; 12] {
        for one in x with g = 0 * w { g + grad(loss)(w, one) }
    }"""
    weights, batches = [normal(64, 64, seed=n) / 8 for n in range(12)], [normal(8, 64, seed=n) for n in range(4)]
    plan = plan_of(compare(source, weights, batches, tf32=False, tolerance=1e-4))
    assert sum(("result", 0) in launch.operands for launch in plan.launches) > 1


def test_a_new_value_lasts_until_it_is_copied_to_its_donated_array(small):
    source = """fn f(w: f32[40, 40]) -> (f32[40, 40], f32[40, 40]) {
        let new = transpose(w) + 1;
        let other = sin(new * mean(new, axis = 0));
        (new, other @ other)
    }"""
    w = normal(40, 40)
    new, _ = ricci.lang.loads(source, backend="ptx").f(ricci.array(w), donate="w")
    np.testing.assert_array_equal(new.numpy(), w.T + 1)


LOSS = """
fn loss<E>(p: (E[M, K], E[V, K], E[V]), y: i32[M]) -> f32 { LOSS(p.0 @ transpose(p.1) + p.2, y) }
fn f(p: (E[M, K], E[V, K], E[V]), y: i32[M]) -> (f32, (E[M, K], E[V, K], E[V])) { value_and_grad(loss)(p, y) }
"""


def loss_source(rows, width, classes, dtype="bf16", loss="cross_entropy"):
    body = LOSS.replace("<E>", "").replace("E[", f"{dtype}[").replace("LOSS", loss)
    return f"const M = {rows}; const K = {width}; const V = {classes}; {body}"


@pytest.mark.parametrize("loss", ["cross_entropy", "masked_cross_entropy"])
@pytest.mark.parametrize("classes", [32000, 50257, 128256])
def test_a_loss_reads_the_logits_once_and_overwrites_them_with_their_gradient(classes, loss):
    plan, logits = planned(loss_source(8192, 768, classes, loss=loss)), 8192 * classes * 2
    assert logits < plan.arena_bytes < 1.25 * logits and not plan.notes
    readers = [plan.kernels[each.kernel] for each in plan.launches if each.bytes_read >= logits]
    assert sorted(each.name.rpartition("_")[0] for each in readers) == ["map", "matmul", "matmul", "rows"]
    assert all(
        "ld.global.u16" not in each.ptx and "ld.global.nc.u16" not in each.ptx
        for each in readers
        if "rows" in each.name
    )


def test_odd_rows_stay_padded_when_the_last_position_is_dropped():
    plan = planned("""
    fn loss(w: bf16[50257, 768], x: bf16[8, 1024, 768], y: i32[8, 1023]) -> f32 {
        cross_entropy((x @ transpose(w))[:, :1023], y)
    }
    fn f(w: bf16[50257, 768], x: bf16[8, 1024, 768], y: i32[8, 1023]) -> bf16[50257, 768] { grad(loss)(w, x, y) }""")
    assert not plan.notes and not any("st.global.u16" in each.ptx for each in plan.kernels)


@pytest.mark.parametrize(
    ("depth", "columns", "note"), [(4095, 48, "left operand by single elements"), (768, 50257, "in small pieces")]
)
def test_explain_names_odd_rows_that_are_not_padded(depth, columns, note):
    source = (
        f"fn f(x: bf16[8192, {depth}], w: bf16[{columns}, {depth}]) -> bf16[8192, {columns}] {{ x @ transpose(w) }}"
    )
    assert [note in each for each in planned(source).notes] == [True]


@pytest.mark.parametrize(("dtype", "loss"), [("bf16", "cross_entropy"), ("f32", "masked_cross_entropy")])
def test_an_odd_number_of_classes(small, dtype, loss):
    shapes, labels = [(64, 64), (67, 64), (67,)], indices(67, 64)
    labels[:3] = 66, 0, -100 if "masked" in loss else 1
    p = tuple((normal(*shape) / 4).astype(normal(dtype=dtype).dtype) for shape in shapes)
    function = compare(loss_source(64, 64, 67, dtype, loss), p, labels, tolerance=2e-2 if dtype == "bf16" else 3e-3)
    assert not any("aligned" in note for note in plan_of(function).notes)
    labels[5] = 67  # which the padded rows have room for
    with pytest.raises(IndexError, match="67"):
        function(p, ricci.array(labels))[0].numpy()


@pytest.mark.parametrize(
    ("result", "body"),
    [
        ("i32[70]", "argmax(-abs(z) - 1, axis = -1)"),
        ("f32[70]", "min(abs(z) + 1 + f32(iota(67))[None], axis = -1)"),
        ("f32", "sum(1 / (z * z + 1))"),
        ("f32[67]", "mean(exp(0.1 * z), axis = 0)"),
        ("f32[67, 70]", "transpose(softmax(0.1 * z))"),
        ("f32[70, 67]", "softmax(0.1 * z)"),
        ("f32[74]", "min(abs(concat([z[1:], b[:5]])) + 1, axis = -1)"),
        ("f32[10, 7]", "mean(exp(0.1 * transpose(reshape(z, [7, 10, 67]), 0, 1)), axis = -1)"),
    ],
)
def test_padding_reaches_no_result(small, result, body):
    source = f"fn f(a: f32[70, 16], b: f32[16, 67]) -> {result} {{ let z = a @ b; {body} }}"
    compare(source, normal(70, 16), normal(16, 67), tf32=False, tolerance=1e-5)


@pytest.mark.parametrize(("columns", "dtype"), [(32776, "bf16"), (32771, "f32")])
@pytest.mark.parametrize("body", ["softmax(x)", "layernorm(x, x[0], x[1])"])
def test_a_long_row_is_one_kernel(device, columns, dtype, body):
    source = f"fn f<E, N>(x: E[2, N]) -> (E[2, N], E[2]) {{ ({body}, min(x, axis = -1)) }}"
    with compiling_for(sm_count=2):
        function = compare(source, normal(2, columns, dtype=dtype), tolerance=1e-2 if dtype == "bf16" else 1e-5)
    assert kinds_of(function) == ["rows"]


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("shape", [(1, 68, 72), (3, 17, 19), (2, 130, 20)], ids=str)
def test_transposes(small, shape, dtype):
    source = "fn f<E, B, M, N>(x: E[B, M, N], y: E[B, N, M], z: E[N]) -> E[B, N, M] { transpose(x * z) + y }"
    batch, rows, columns = shape
    arrays = (normal(*each, dtype=dtype) for each in (shape, (batch, columns, rows), [columns]))
    compare(source, *arrays, tolerance=1e-2 if dtype == "bf16" else 1e-6)


def test_a_large_transpose_moves_vectors_both_ways():
    plan = planned("fn f(x: f32[8192, 8192]) -> (f32[8192], f32[8192, 8192]) { (sum(x, axis = 1), transpose(x)) }")
    _, kernel = plan.kernels
    assert set(re.findall(r"(?:ld|st)\.global\S*", kernel.ptx)) == {"ld.global.nc.v4.f32", "st.global.v4.f32"}


@pytest.mark.parametrize(
    ("body", "count"), [("softmax(transpose(x))", 1), ("x + sum(transpose(x), axis = 0)", 1), ("transpose(x)", 0)]
)
def test_explain_names_a_transpose_that_is_not_coalesced(body, count):
    assert len(planned(f"fn f(x: f32[4096, 4096]) -> f32[4096, 4096] {{ {body} }}").notes) == count


HUGE = "fn f(x: u8[ROWS, 70001], y: u8[70001]) -> u8[ROWS, 70001] { x + y }".replace("ROWS", "61400")


def test_the_last_block_of_a_tensor_beyond_32_bits(reference):
    """It runs alone, so only the pages at the arrays' ends are touched."""
    (kernel,) = planned(HUGE).kernels
    x, out, y = np.zeros((61400, 70001), "u1"), np.zeros((61400, 70001), "u1"), normal(70001, dtype="u8")
    x[-1] = normal(70001, dtype="u8", seed=1)
    module = ricci.load(kernel.ptx.replace("%ctaid.x", str(kernel.blocks - 1)))
    module.kernel(kernel.name, kernel.signature)[1, kernel.threads](None, x, y, out)
    count = x.size % (x.size // (kernel.blocks - 1))
    assert x.size > 2**32 and count and out[-1, -count:].tolist() == (x[-1] + y)[-count:].tolist()


def test_a_loss_beyond_32_bits_assembles():
    for kernel in planned(loss_source(40000, 768, 128257)).kernels:
        toolkit.ptxas(kernel.ptx, "sm_90a")


@pytest.mark.gpu
def test_tensors_beyond_32_bits(torch):
    x, y = (torch.randint(100, shape, dtype=torch.uint8, device="cuda") for shape in ((61400, 70001), (70001,)))
    assert torch.equal(torch.from_dlpack(ricci.lang.loads(HUGE).f(x, y)), x + y)
    p = tuple(torch.randn(*shape, device="cuda").bfloat16() / 8 for shape in ((40000, 64), (128257, 64), (128257,)))
    labels = torch.randint(128257, (40000,), device="cuda")
    _, (got, *_) = ricci.lang.loads(loss_source(40000, 64, 128257)).f(p, labels.int())
    last = p[0][-100:].float().requires_grad_()
    torch.nn.functional.cross_entropy(last @ p[1].float().T + p[2], labels[-100:], reduction="sum").backward()
    torch.testing.assert_close(torch.from_dlpack(got)[-100:].float() * 40000, last.grad, atol=0.02, rtol=0.02)
