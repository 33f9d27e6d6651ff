"""Other people's kernels inside a function, gradients that functions name, and calls inside `ricci.capture()`."""

import numpy as np
import pytest
from support.lang import on_host
from support.lang_ptx import assert_near, compiling_for, normal
from support.standin import ROOT

import ricci.lang
from ricci.lang.gpu import faults

SOURCE = """
extern fn blend<..S>(x: f32[..S], y: f32[..S]) -> (f32[..S], i32) with grad blend_grad;   // 3 x + y, and 7
fn blend_grad<..S>(g: (f32[..S], i32), r: (f32[..S], i32), x: f32[..S], y: f32[..S]) -> (f32[..S], f32[..S]) {
    (blend(g.0, zeros([..S])).0, g.0)
}
fn turn<N>(h: f32[N], x: f32[N]) -> (f32[N], i32) { blend(sin(h), x) }
fn loss<T, N>(x: f32[T, N]) -> f32 { sum(scan(turn)(x[0], blend(x, x * x).0).0) }
fn f<T, N>(x: f32[T, N]) -> (f32, f32[T, N]) { value_and_grad(loss)(x) }
"""


@pytest.fixture
def blend(device):
    saxpy = ricci.load(ROOT / "examples/saxpy.ptx").kernel("saxpy", "f32 a, const f32* x, f32* y, i32 n")

    def launch(x, y, out, count):
        scratch = ricci.empty(y.shape, y.dtype).copy_from(y)
        saxpy[1, 64](3.0, x, scratch, x.size)
        out.copy_from(scratch)
        count.fill(7)

    return launch


@pytest.mark.parametrize("backend", ["numpy", "ptx"])
def test_an_extern_runs_in_a_scan_and_in_a_gradient(device, torch, blend, backend):
    module = ricci.lang.loads(SOURCE, backend=backend, externs={"blend": blend})
    for seed in range(2):
        x = torch.tensor(normal(3, 5, seed=seed), requires_grad=True)
        h = x[0]
        for row in 3 * x + x * x:
            h = 3 * h.sin() + row
        h.sum().backward()
        given = x.detach().to("cpu" if device.is_reference else "cuda")
        assert_near(on_host(module.f(given)), (h.sum().detach().numpy(), x.grad.numpy()), 1e-5)
    y = ricci.array(normal(4))
    assert_near(on_host(module.blend(normal(4), y, donate="y")), (4 * normal(4), np.array(7, "i4")), 1e-6)


def test_an_operator_may_have_externs_and_scans(device, torch, blend):
    module = ricci.lang.loads(SOURCE, backend="ptx", externs={"blend": blend})
    operator = ricci.op(module.loss)
    for seed in range(3):
        x = torch.tensor(normal(3, 5, seed=seed), device="cpu" if device.is_reference else "cuda", requires_grad=True)
        (loss := operator(x)).backward()
        assert_near((loss.detach().cpu().numpy(), x.grad.cpu().numpy()), on_host(module.f(x.detach())), 1e-5)


def test_an_externs_launches_join_the_graph(blend):
    module, x = ricci.lang.loads(SOURCE, externs={"blend": blend}), ricci.array(normal(3, 5))
    with ricci.capture() as graph:
        results = module.f(x)
    x.copy_from(normal(3, 5, seed=1))
    graph.launch()
    assert_near(on_host(results), on_host(module.f(x)), 1e-5)


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        (lambda x, out: x.numpy(), "cannot be part of a graph"),
        (lambda x, out: np.from_dlpack(x, device="cpu"), "cannot be part of a graph"),
        (lambda x, out: np.ones(2), "Write the results into its last arguments"),
    ],
)
def test_a_launch_that_cannot_be_recorded_is_refused(device, launch, message):
    module = ricci.lang.loads("extern fn g(x: f32[2]) -> f32[2];", backend="ptx", externs={"g": launch})
    with pytest.raises(ricci.ArgumentError, match=message):
        module.g(normal(2))
    assert module.relu(-1.0).item() == 0


@pytest.mark.parametrize(
    ("externs", "message"),
    [
        (None, 'extern, at <source>:2:11, but has no launch. Pass externs={"blend"'),
        ({"blent": print}, "Did you mean 'blend'"),
        ({"blend": 1}, "Pass a function"),
        ([print], "externs is a dict"),
    ],
)
def test_wrong_externs(externs, message):
    with pytest.raises(ricci.ArgumentError, match=message):
        ricci.lang.loads(SOURCE, externs=externs)


def test_a_function_names_its_gradient(reference):
    module = ricci.lang.loads("""
    fn rounded(x: f32, n: i32, scale: f32) -> f32 with grad straight { round(x) * scale }
    fn straight(g: f32, y: f32, x: f32, n: i32, scale: f32) -> f32 { g * grad(exp)(x) * f32(n) }
    fn slope(x: f32) -> (f32, f32) { value_and_grad(rounded)(x, 3, 5) }
    fn twice(x: f32) -> f32 { rounded(x, 1, x) }
    fn missing(x: f32) -> f32 { grad(twice)(x) }
    fn circle(x: f32) -> f32 with grad back { x }
    fn back(g: f32, y: f32, x: f32) -> f32 { grad(circle)(x) }""")
    assert list(map(float, module.slope(1.25))) == pytest.approx([5, 3 * np.exp(1.25)])
    with pytest.raises(ricci.CompileError, match="(?s)`rounded` has no gradient for `scale`.*<source>:5"):
        module.missing(1.0)
    with pytest.raises(ricci.CompileError, match="the gradient of `circle` needs itself"):
        module.back(1.0, 1.0, 1.0)


STEP = """const RATE: f32 = 0.5;
fn step(w: f32[5], at: i32[2], by: f32 = RATE) -> (f32[5], f32) { (w + by, sum(gather(w, at))) }
fn product(a: bf16[128, 128], b: bf16[128, 128]) -> bf16[128, 128] { a @ b }"""


def test_a_captured_step_donates_and_reports_a_wrong_index(device, monkeypatch):
    monkeypatch.setattr(faults, "_local", faults._Local())  # so that the first use of all is inside the block
    monkeypatch.setattr(faults, "_records", [])
    module, at = ricci.lang.loads(STEP), ricci.array(np.array([1, 2], "i4"))
    w = ricci.array(np.arange(5, dtype="f4"))
    with ricci.capture() as graph:
        w, total = module.step(w, at, donate="w")
        assert module.RATE.shape == ()
    assert w.numpy()[0] == 0
    for _ in range(3):
        graph.launch()
    assert (w.numpy()[0], total.item()) == (1.5, 5)
    at.copy_from([1, 5])
    with pytest.raises(IndexError, match="index 5"):
        graph.launch()
        total.numpy()
    assert w.numpy()[0] == 1.5


def test_an_input_of_a_captured_call_is_replaced(device):
    a, b, other = (normal(128, 128, dtype="bf16", seed=seed) for seed in range(3))
    product, left, right = ricci.lang.loads(STEP).product, ricci.array(a), ricci.array(b)
    with compiling_for(sm_count=2), ricci.capture() as graph:
        result = product(left, right)
    graph.replace(left, ricci.array(other))
    graph.launch()
    assert_near(result.numpy(), (other.astype("f4") @ b.astype("f4")).astype(a.dtype), 1e-2)


def test_a_replacement_must_be_as_aligned_as_the_kernels_need(device):
    x, odd = ricci.zeros(1024, "float32"), ricci.zeros(1025, "float32")[1:]
    with compiling_for(sm_count=1), ricci.capture() as graph:
        result = ricci.lang.loads("").relu(x)
    for old in (x, result):
        with pytest.raises(ricci.ArgumentError, match="16"):
            graph.replace(old, odd)


def test_numpy_cannot_be_captured(device):
    with pytest.raises(ricci.ArgumentError, match='Load it without backend="numpy"'), ricci.capture():
        ricci.lang.loads(STEP, backend="numpy").relu(1.0)
