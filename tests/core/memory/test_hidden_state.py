"""Arrays whose memory does not hold their values are refused alike on every route, cached or not."""

import numpy as np
import pytest
from support.echo import echo_ptx, writer_ptx

import ricci
import ricci.lang
from ricci._core.memory.adapters import torch_table


def shrunk(tensor, nbytes):
    tensor.untyped_storage().resize_(nbytes)
    return tensor


# Each spoils a plain float32 tensor of 64 elements, and keeps its dtype and shape.
SPOILERS = {
    "negated": (lambda torch, x: torch._neg_view(x), "resolve_neg"),
    "negated parameter": (lambda torch, x: torch.nn.Parameter(torch._neg_view(x)), "resolve_neg"),
    "one byte short": (lambda torch, x: shrunk(x, 255), "freed or resized"),
    "freed": (lambda torch, x: shrunk(x, 0), "freed or resized"),
    "offset past the end": (lambda torch, x: shrunk(x.repeat(2)[64:], 256), "freed or resized"),
    "subclass": (lambda torch, x: shrunk(x.as_subclass(type("Derived", (torch.Tensor,), {})), 64), "freed or resized"),
}


def submit(kernel, x, is_frozen):
    batch = ricci.Batch()
    batch.add(kernel[1, 1], x)
    batch.graph().launch() if is_frozen else batch.submit()


def replace(kernel, x):
    batch, old = ricci.Batch(), ricci.zeros(64, "float32")
    batch.add(kernel[1, 1], old)
    batch.graph().replace(old, x)


PROGRAM = "fn twice<N>(x: f32[N]) -> f32[N] { x + x }"
ROUTES = {
    "launch": lambda kernel, twice, x: kernel[1, 1](x),
    "strided": lambda kernel, twice, x: kernel[1, 1](ricci.strided(x)),
    "replay": lambda kernel, twice, x: kernel.configure(1, 1, replay=True)(x),
    "batch": lambda kernel, twice, x: submit(kernel, x, False),
    "graph": lambda kernel, twice, x: submit(kernel, x, True),
    "replace": lambda kernel, twice, x: replace(kernel, x),
    "pack": lambda kernel, twice, x: ricci.load(echo_ptx(["b8[8]"]))["echo"][1, 1](ricci.pack("f32* x", x)),
    "tensor map": lambda kernel, twice, x: ricci.TensorMap(x, (32,)),
    "template": lambda kernel, twice, x: ricci.templates.vector_add()(x, x, ricci.empty(64, "float32")),
    "language": lambda kernel, twice, x: twice(x),
    "array": lambda kernel, twice, x: ricci.array(x),
    "list": lambda kernel, twice, x: ricci.array([[x], [x]]),
    "copy_from": lambda kernel, twice, x: ricci.empty(64, "float32").copy_from(x),
}


@pytest.fixture
def ones(device, torch):
    return lambda dtype=torch.float32: torch.ones(64, dtype=dtype, device="cpu" if device.is_reference else "cuda")


@pytest.fixture
def kernel(device):
    return ricci.load(writer_ptx(["u64"]))["echo"]


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_every_route_refuses_a_tensor_that_is_not_what_it_seems(torch, kernel, ones, route):
    twice = ricci.lang.loads(PROGRAM).twice
    for spoil, message in SPOILERS.values():
        for _ in range(3):  # so that whatever can be cached is
            route(kernel, twice, ones())
        with pytest.raises(ricci.ArgumentError, match=message):
            route(kernel, twice, spoil(torch, ones()))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_storage_that_shrinks_before_the_launch_is_refused(kernel, ones, is_frozen):
    batch, x = ricci.Batch(), ones()
    batch.add(kernel[1, 1], x)
    run = batch.graph().launch if is_frozen else batch.submit
    shrunk(x, 128)
    with pytest.raises(ricci.ArgumentError, match="freed or resized"):
        run()


def test_lazy_complex_views_are_refused(torch, kernel, ones):
    numbers = ones(torch.complex64)
    for route in (kernel[1, 1], ricci.array):
        route(numbers), route(numbers)
        for view, remedy in ((numbers.conj(), "resolve_conj"), (numbers[0].conj().imag, "resolve_neg")):
            with pytest.raises(ricci.ArgumentError, match=remedy):
                route(view)


def test_a_view_that_ends_with_its_storage_is_taken(ones):
    x = ones().reshape(8, 8).cumsum(1)
    for view in (x[7], x[:, 7], x.T, x[7, 7], x[7, 7].expand(100), x[8:]):
        assert ricci.array(view).numpy().tolist() == view.tolist()


@pytest.mark.parametrize("ndim", range(9))
def test_tensors_of_any_rank_are_read_from_their_fields(torch, ones, ndim):
    x = ones().repeat(5).cumsum(0)[3 : 3 + 2**ndim].reshape([2] * ndim)
    for view in (ones(), x, x, x.permute(*reversed(range(ndim))) if ndim else x):
        assert ricci.array(view).numpy().tolist() == view.tolist()
    assert torch_table.reads_fields()


def test_writing_a_copy_on_write_tensor_leaves_its_twin(torch, ones):
    x, add = ones(), ricci.templates.vector_add()
    add(x, x, x)
    twin = torch._lazy_clone(x)
    add(twin, twin, twin)
    assert (x.tolist(), twin.tolist()) == ([2] * 64, [4] * 64)


class Wrapper:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


MASKED = np.ma.masked_array(np.float32([1, 2]), [0, 1])


@pytest.mark.parametrize(
    "source",
    [MASKED, MASKED.view(type("Derived", (np.ma.MaskedArray,), {})), [1.0, np.ma.masked], Wrapper(MASKED)],
    ids=["plain", "subclass", "constant", "__array__"],
)
def test_a_mask_is_never_dropped(device, source):
    twice = ricci.lang.loads(PROGRAM).twice
    twice(MASKED.data)
    for route in (ricci.array, lambda x: ricci.array([(x,)]), ricci.empty(2, "float32").copy_from, twice):
        with pytest.raises(ricci.ArgumentError, match="mask|Pass a NumPy" if route is twice else "mask"):
            route(source)


def test_a_masked_view_of_pinned_memory_is_not_launched(kernel):
    with pytest.raises(ricci.ArgumentError, match="mask"):
        kernel[1, 1](np.ma.masked_array(np.asarray(ricci.pinned(2, "float32")), [0, 1]))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_that_an_array_cannot_hold_are_named(any_device, torch):
    for source, message in (
        (torch.nn.LazyLinear(2).weight, "UninitializedParameter"),
        (torch.ones(2, dtype=torch.complex32), "holds torch.complex32"),
        (torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False])), "MaskedTensor"),
    ):
        with pytest.raises(ricci.ArgumentError, match=message):
            ricci.array(source)
