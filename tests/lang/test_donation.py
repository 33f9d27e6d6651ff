"""A donated tensor ends up holding its own new value, on every device and back end."""

import numpy as np
import pytest

import ricci.lang
from ricci import dtypes
from ricci._core.memory.output_pool import OutputPool

SOURCE = """
struct Pair { a: f32[4, 4], b: f32[4, 4] }
fn both(w: f32[4, 4], m: f32[4, 4]) -> (f32[4, 4], f32[4, 4]) { (w + 1, m + 10) }
fn momentum(w: f32[4, 4], m: f32[4, 4], g: f32[4, 4]) -> (f32[4, 4], f32[4, 4]) {
    let m = g + 0.5 * m;
    (w - 0.25 * m, m)
}
fn after_input(x: f32[4, 4], w: f32[4, 4], m: f32[4, 4]) -> (f32[4, 4], f32[4, 4]) {
    let m = 0.5 * m + (w - x);
    (w - 0.25 * m, m)
}
fn output_first(w: f32[4, 4]) -> (f32[4, 4], f32[4, 4]) { (w @ w, w - 1) }
fn descend(lr: f32, x: f32) -> (f32, f32) { (x - lr * 2 * x, x * x) }
fn leapfrog(before: f32[4, 4], now: f32[4, 4]) -> (f32[4, 4], f32[4, 4]) { (now, 3 * now - before) }
fn nested(p: Pair, m: f32[4, 4]) -> (f32[4, 4], Pair) { (m + p.a, p + 1) }
"""


@pytest.fixture(params=["ptx", "numpy"])
def module(request, device):
    return ricci.lang.loads(SOURCE, backend=request.param, tf32=False)


@pytest.fixture(params=["own", "host"])
def full(request, torch, device):
    """Makes tensors on the current device, or on the CPU."""
    home = "cuda" if request.param == "own" and not device.is_reference else "cpu"
    return lambda value, shape=(4, 4): torch.full(shape, float(value), device=home)


@pytest.mark.parametrize(
    ("name", "donate", "expected"),
    [
        ("both", "m", [1, 12]),
        ("both", ("m", "w"), [2, 12]),
        ("momentum", "m", [1, 4, 3]),
        ("momentum", ("w", "m", "g"), [0, 4, 3]),
        ("after_input", "m", [1, 2, 2.5]),
        ("after_input", ("x", "w", "m"), [1, 1.375, 2.5]),
        ("output_first", "w", [0]),
        ("descend", "x", [1, -2]),
        ("leapfrog", ("before", "now"), [2, 5]),
    ],
)
def test_each_tensor_gets_its_own_value(module, full, name, donate, expected):
    tensors = [full(at + 1, () if name == "descend" else (4, 4)) for at in range(len(expected))]
    before = [each._version for each in tensors]
    module[name](*tensors, donate=donate)
    assert [each.unique().item() for each in tensors] == expected
    changed = [value != at + 1 for at, value in enumerate(expected)]
    assert [each._version != version for each, version in zip(tensors, before, strict=True)] == changed


def test_a_struct_pairs_with_a_struct(module, full):
    p, m = {"b": full(2), "a": full(1)}, full(5)
    module.nested(p, m, donate=("p", "m"))
    assert [each.unique().item() for each in (p["a"], p["b"], m)] == [2, 3, 6]


VIEWS = {
    "transposed": lambda x: x[:4, :4].T,
    "gaps": lambda x: x[::2, 1::2],
    "odd": lambda x: x.view(-1)[1:17].view(4, 4),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_are_written_in_place(torch, module, full, view):
    whole = full(0, (8, 8))
    whole += torch.arange(64, device=whole.device).view(8, 8)
    expected = whole.clone()
    view(expected).add_(2)
    for _ in range(2):
        result, _ = module.both(view(whole), full(0), donate="w")
    assert torch.equal(whole, expected) and result.numpy().tolist() == view(expected).tolist()


def test_what_cannot_be_written_in_place_is_refused_before_anything_is(module, full):
    m = full(0)
    for w in (full(1, (4,)).expand(4, 4), full(1, (7,)).unfold(0, 4, 1)):
        with pytest.raises(ricci.ArgumentError, match="`w` is a view whose elements share memory. Leave `w` out"):
            module.both(w, m, donate=("w", "m"))
    with pytest.raises(ricci.ArgumentError, match="shares its memory"):
        module.both(m, m, donate="m")
    assert not m.any()


def test_donated_views_may_interleave_but_not_overlap(module, full):
    whole = full(0, (4, 8))
    left = whole[:, :4]
    for w, m in ((left, left), (left, whole[:, 3:7]), (whole.view(8, 4)[:4], left.T)):
        with pytest.raises(ricci.ArgumentError, match="shares its memory"):
            module.both(w, m, donate=("w", "m"))
    module.both(whole[:, ::2], whole[:, 1::2], donate=("w", "m"))
    assert whole.tolist() == [[1, 10] * 4] * 4


def test_views_of_a_donated_array_see_the_new_values(module):
    for room in (ricci.zeros(17, "float32"), ricci.pinned(17, "float32")):
        module.both(room[1:].reshape(4, 4), np.zeros((4, 4), "f4"), donate="w")
        assert room.numpy().tolist() == [0] + [1] * 16


@pytest.mark.gpu
def test_a_result_in_a_tensors_memory_still_tells_autograd_of_a_write(torch):
    both, w = ricci.lang.loads(SOURCE).both, torch.zeros(4, 4, device="cuda")
    result, m = both(w, torch.zeros_like(w), donate="w")
    for expected in range(2, 5):
        before = w._version
        result, m = both(result, m, donate=("w", "m"))
        assert w._version > before and (w == expected).all()


@pytest.mark.gpu
def test_a_captured_step_with_a_transposed_weight(torch):
    both, graph = ricci.lang.loads(SOURCE).both, torch.cuda.CUDAGraph()
    w, m = torch.zeros(4, 4, device="cuda").T, torch.zeros(4, 4, device="cuda")
    with torch.cuda.graph(graph):
        both(w, m, donate=("w", "m"))
    for _ in range(3):
        graph.replay()
    assert (w == 3).all() and (m == 30).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_export_of_a_result_keeps_the_donated_tensor_from_being_resized(torch, device, dtype):
    home = "cpu" if device.is_reference else "cuda"
    w = torch.ones(4, dtype=getattr(torch, dtype), device=home)
    # A call does this on a GPU. On the reference device it works on a copy of the tensor.
    result = OutputPool(device, ricci.Array, []).reuse_donated(w, dtypes.to_numpy(dtype), ricci.zeros(1, "int32"))
    assert w.untyped_storage().resizable()
    exported = torch.from_dlpack(result)
    with pytest.raises(RuntimeError, match="not resizable"):
        w.untyped_storage().resize_(0)
    w += 1
    assert exported.tolist() == [2] * 4
