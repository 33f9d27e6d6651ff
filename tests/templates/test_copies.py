"""The strided copy, and the TMA copy and transpose."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support.guarded import assert_same, random, view

import ricci
from ricci import templates

SIZES = ["uint8", "bfloat16", "float32", "int64"]


def check_copy(template, dtype, size, source, target, change=lambda each: each):
    """Compares the whole of the target's memory, so that a stray write shows."""
    before, expected = random(dtype, (2, size))
    x, out = ricci.array(before), ricci.array(expected)
    template(dtype)(view(x, source), view(out, target))
    target(expected)[...] = change(source(before))
    assert_same(out.numpy(), expected)


def dense(*shape, offset=0):
    return lambda a: a[offset : offset + int(np.prod(shape))].reshape(shape)


def padded(rows, columns, pitch, offset=0):
    return lambda a: dense(rows, pitch, offset=offset)(a)[:, :columns]


VIEWS = {
    "dense": (dense(7, 5003), dense(7, 5003)),
    "misaligned": (dense(30_001, offset=1), dense(30_001)),
    "transposed source": (lambda a: dense(131, 77)(a).T, dense(77, 131)),
    "transposed target": (dense(77, 131), lambda a: dense(131, 77)(a).T),
    "aligned rows": (padded(300, 96, 112), padded(300, 96, 128, 16)),
    "aligned rows, misaligned start": (padded(300, 96, 112, 1), padded(300, 96, 128)),
    "rows of one vector": (padded(300, 16, 32), dense(300, 16)),
    "odd rows": (padded(300, 97, 112), padded(300, 97, 128)),
    "odd pitch": (padded(300, 96, 113), dense(300, 96)),
    "reversed": (lambda a: dense(50, 64)(a)[::-1], lambda a: dense(50, 128)(a)[:, ::-2]),
    "broadcast": (lambda a: np.broadcast_to(a[:48], (9, 5, 48)), dense(9, 5, 48)),
    "eight axes": (lambda a: dense(2, 3, 4, 5, 3, 2, 7, 3)(a).T, dense(3, 7, 2, 3, 5, 4, 3, 2)),
    "twelve that merge": (lambda a: dense(*[2] * 12)(a).swapaxes(0, 11), dense(*[2] * 12)),
    "no axes": (dense(offset=3), dense(offset=5)),
    "one element": (dense(1, 1, offset=16), dense(1, 1)),
    "empty": (dense(3, 0), dense(3, 0)),
}


@pytest.mark.parametrize("dtype", SIZES)
@pytest.mark.parametrize("name", VIEWS)
def test_strided_copy(device, dtype, name):
    check_copy(templates.strided_copy, dtype, 40_000, *VIEWS[name])


def test_strided_copy_of_random_views(device):
    rng = np.random.default_rng(0)

    def some_view(shape):
        order, steps = rng.permutation(len(shape)), rng.choice([1, 1, -1, 2], len(shape))
        whole = (shape * abs(steps))[order]
        return lambda a: dense(*whole)(a).transpose(np.argsort(order))[tuple(slice(None, None, each) for each in steps)]

    for _ in range(60):
        shape = rng.choice([1, 2, 3, 4, 7, 8], rng.integers(1, 5))
        check_copy(templates.strided_copy, "int32", 1 << 16, some_view(shape), some_view(shape))


def test_strided_views_may_interleave(device):
    x = ricci.array(np.arange(6, dtype="int32"))
    templates.strided_copy("int32")(view(x, lambda a: a[::2]), view(x, lambda a: a[1::2]))
    assert x.numpy().tolist() == [0, 0, 2, 2, 4, 4]


REFUSED = [
    ("strided_copy", r"out has shape \(4, 3\)", dense(3, 4), dense(4, 3, offset=512)),
    ("strided_copy", "9 axes that cannot be merged", lambda a: dense(*[2] * 9)(a).T, dense(*[2] * 9, offset=512)),
    ("strided_copy", "out is broadcast", dense(4), lambda a: as_strided(a[512:], (4,), (0,))),
    ("strided_copy", "stride is not a multiple", lambda a: as_strided(a, (4,), (6,)), dense(4, offset=512)),
    ("strided_copy", "out overlaps x", lambda a: dense(4, 4)(a).T, dense(4, 4)),
    ("tma_copy", "Reshape it to two axes", dense(16), dense(16, offset=512)),
    ("tma_copy", "a row of out has 20 bytes", padded(4, 5, 8), padded(4, 5, 8, 512)),
    ("tma_copy", "16", dense(4, 8, offset=1), dense(4, 8, offset=512)),
    ("tma_transpose", r"Make out \(8, 4\)", dense(4, 8), dense(4, 8, offset=512)),
    ("tma_transpose", "out overlaps x", dense(8, 8), dense(8, 8)),
]


@pytest.mark.parametrize(("name", "message", "source", "target"), REFUSED, ids=[row[1] for row in REFUSED])
def test_bad_copies_are_refused(request, device, name, message, source, target):
    if name.startswith("tma"):
        request.getfixturevalue("tma")
    values = random("float32", 1024)
    memory = ricci.array(values)
    with pytest.raises(ricci.ArgumentError, match=message):
        getattr(templates, name)()(view(memory, source), view(memory, target))
    assert_same(memory.numpy(), values)


@pytest.fixture
def tma(device):
    if device.compute_capability < (9, 0):
        pytest.skip("needs sm_90")


@pytest.mark.parametrize("dtype", SIZES)
@pytest.mark.parametrize(("rows", "columns"), [(0, 16), (1, 16), (64, 256), (301, 528), (2500, 48)])
def test_tma_copy(tma, dtype, rows, columns):
    source, target = padded(rows, columns, columns + 32, 16), padded(rows, columns, columns + 16, 48)
    check_copy(templates.tma_copy, dtype, 220_000, source, target)
    check_copy(templates.tma_copy, dtype, 220_000, dense(rows, columns), dense(rows, columns))


@pytest.mark.parametrize("dtype", SIZES)
@pytest.mark.parametrize(("rows", "columns"), [(16, 0), (16, 1), (128, 256), (304, 531), (2512, 35)])
def test_tma_transpose(tma, dtype, rows, columns):
    source, target = padded(rows, columns, columns // 16 * 16 + 16, 16), padded(columns, rows, rows + 16, 48)
    check_copy(templates.tma_transpose, dtype, 220_000, source, target, np.transpose)


@pytest.mark.gpu
def test_tma_passes_32_bits(torch):
    if ricci.device().compute_capability < (9, 0) or ricci.device().memory_info()[0] < 12e9:
        pytest.skip("needs sm_90 and 12 GB of GPU memory")
    x = torch.empty(65536 + 16, 65536, dtype=torch.uint8, device="cuda")
    corner = x[-64:, -512:].random_()
    out = torch.zeros_like(x)
    templates.tma_copy("uint8")(x, out)
    assert torch.equal(out[-64:, -512:], corner)
    out = out.view(x.shape[::-1])
    templates.tma_transpose("uint8")(x, out)
    assert torch.equal(out[-512:, -64:], corner.T)
    del x, corner, out
    torch.cuda.empty_cache()


def test_tma_views_may_lie_side_by_side_but_not_on_each_other(reference):
    whole = np.arange(8 * 20, dtype="float32").reshape(8, 20)
    for out in (whole[:, :8], whole[:, 4:12]):
        with pytest.raises(ricci.ArgumentError, match="out overlaps x"):
            ricci.templates.tma_transpose()(whole[:, :8], out)
    ricci.templates.tma_transpose()(whole[:, :8], whole[:, 8:16])
    assert (whole[:, 8:16] == whole[:, :8].T).all()
