"""Templates over lists of arrays, and `clip_norm`."""

import numpy as np
import pytest
from support import toolkit
from support.foreign import InterfaceArray
from support.guarded import FLOATS, Guarded, assert_same, random

import ricci
from ricci import templates
from ricci.templates.clipping import build_norm_kernel

SIZES = [0, 1, 3, 17, 1025, 40_001, 8192]


def guarded(dtype, sizes, seed=0):
    return [Guarded(random(dtype, n, seed + at), (at + seed) % 3) for at, n in enumerate(sizes)]


def arrays(items):
    return [each.array for each in items]


def test_ptxas_keeps_every_table_out_of_local_memory():
    made = [templates.adam(dtype) for dtype in FLOATS] + [templates.fill("bool"), templates.cast("int8", "float64")]
    texts = [each._list_code()[0].text() for each in (*made, *map(templates.clip_norm, FLOATS))]
    texts += [build_norm_kernel(templates.clip_norm(dtype)._parameters[0].element)[0].text() for dtype in FLOATS]
    for text in texts:
        assert toolkit.ptxas(text, "sm_90", "--warn-on-local-memory-usage", "--warning-as-error")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("sizes", [SIZES, [5, 0, 64] * 130, []], ids=["mixed", "many", "none"])
def test_a_list_gives_what_each_item_does_alone(device, dtype, sizes):
    a, b, together, alone = (guarded(dtype, sizes, seed) for seed in (0, 1, 2, 2))
    templates.vector_add(dtype)(arrays(a), tuple(arrays(b)), arrays(together))
    templates.axpy(dtype)(3, arrays(together), arrays(together))
    for x, y, ours, expected in zip(a, b, together, alone, strict=True):
        templates.vector_add(dtype)(x.array, y.array, expected.array)
        templates.axpy(dtype)(3, expected.array, expected.array)
        assert_same(ours.read(), expected.read())


def test_fill_and_cast_take_lists(device):
    x, out = [ricci.empty(n, "int16") for n in SIZES], [ricci.empty(n, "float64") for n in SIZES]
    templates.fill("int16")(-3, x)
    templates.cast("int16", "float64")(x, out)
    assert [each.numpy().sum() for each in out] == [-3 * n for n in SIZES]


def test_adam_on_many_tensors_follows_torch(device, torch):
    shapes = [(3, 5), (7,), (), (130, 33)] + [(2,)] * 100
    expected = [torch.from_numpy(np.asarray(random("float32", shape, at))) for at, shape in enumerate(shapes)]
    params = list(map(ricci.array, expected))
    means, squares = ([ricci.zeros(shape, "float32") for shape in shapes] for _ in range(2))
    optimizer = torch.optim.AdamW(expected, lr=0.01, weight_decay=0.1)
    for step in range(1, 6):
        for each in expected:
            each.grad = torch.sin(each * step)
        grads = [ricci.array(each.grad) for each in expected]
        optimizer.step()
        count = step if step % 2 else ricci.array(np.float32(step))
        templates.adam()(params, grads, means, squares, count, lr=0.01, weight_decay=0.1, decoupled=True)
    for ours, theirs in zip(params, expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-5, atol=1e-6)


def test_each_written_tensor_counts_as_changed(reference, torch):
    x, y = [torch.ones(3), torch.ones(5)], [torch.ones(3), torch.ones(5)]
    templates.axpy()(1.0, x, y)
    assert [each._version for each in x + y] == [0, 0, 1, 1]


def test_arrays_may_share_any_order_of_axes(reference, torch):
    weight, other = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), torch.randn(3, 2).T
    expected = [weight.clone(), other.clone()]
    for each in expected:
        each.grad = torch.randn_like(each)
    grads, out = [each.grad.clone() for each in expected], torch.zeros(1)
    torch.nn.utils.clip_grad_norm_(expected, 1)
    torch.optim.Adam(expected, eps=0.1).step()
    templates.clip_norm()(grads, 1, out)
    moments = ([torch.zeros_like(each) for each in grads] for _ in range(2))
    templates.adam()([weight, other], grads, *moments, 1, eps=0.1)
    torch.testing.assert_close([weight, other], expected)
    templates.max()(weight, out)
    assert out == weight.max()
    for x, y, message in (
        (weight, weight.contiguous(), "y has its axes in another order in memory than x"),
        (torch.ones(8).as_strided((2, 2, 2), (1, 3, 3)), None, "not C-contiguous"),
        (iter([weight]), [weight], "x is no list"),
        (iter([weight]), iter([weight]), "Pass a list or a tuple"),
    ):
        with pytest.raises(ricci.ArgumentError, match=message):
            templates.axpy()(1.0, x, y)


def test_a_wrong_item_is_named_and_nothing_is_launched(device):
    count = 300  # more than one launch takes
    x, y = ([ricci.zeros(4, "float32").fill(1) for _ in range(count)] for _ in range(2))
    for last, message in (
        (ricci.zeros(4, "int32"), "argument y, item 299: .*int32"),
        (ricci.zeros(5, "float32"), r"y\[299\] has shape \(5,\), but x\[299\] has \(4,\)"),
        (None, "item 299: expected an array, got None"),
        (y[0], r"y\[\d+\] overlaps y\[\d+\]"),
        (x[0], r"y\[299\] overlaps x\[0\]"),
    ):
        with pytest.raises(ricci.ArgumentError, match=message):
            templates.axpy()(1.0, x, [*y[:-1], last])
    for other, message in ((y[:-1], "y is a list of 299 items"), (y[0], "y is no list")):
        with pytest.raises(ricci.ArgumentError, match=f"x is a list of 300 items, {message}"):
            templates.axpy()(1.0, x, other)
    with pytest.raises(ricci.ArgumentError, match="real number"):
        templates.axpy()("1", x, y)
    frozen = np.ones(4, "float32")
    frozen.flags.writeable = False
    with pytest.raises(ricci.ArgumentError, match="read-only|not pinned"):
        templates.axpy()(1.0, x, [*y[:-1], frozen])
    assert y[0].numpy()[0] == 1


def test_an_item_on_another_gpu_is_refused_before_any_launch(standin):
    with standin.keeping():
        templates.fill()(0, [ricci.empty(1, "float32")])
    with ricci.device(1):
        stray = InterfaceArray(ricci.empty(1, "float32"))
    standin.log()
    with pytest.raises(ricci.ArgumentError, match="GPU 1"):
        templates.fill()(0, [*(ricci.empty(1, "float32") for _ in range(396)), stray])
    assert standin.log("launch") == []


@pytest.mark.parametrize("count", [2, 300])
def test_lists_go_into_batches_and_graphs(device, count):
    x, y = ([ricci.zeros(4, "float32").fill(1) for _ in range(count)] for _ in range(2))
    batch = ricci.Batch()
    for _ in range(2):
        batch.add(*templates.axpy().bind(2.0, x, y))
    graph = batch.graph()
    graph.replace(y[-1], other := ricci.zeros(4, "float32"))
    graph.launch()
    assert [each.numpy()[0] for each in (y[0], y[-1], other)] == [5, 1, 4]
    with ricci.capture(), pytest.raises(ricci.ArgumentError, match="bias correction"):
        templates.adam()(x, y, *([ricci.empty(4, "float32") for _ in x] for _ in range(2)), 1)


@pytest.mark.parametrize(("dtype", "tolerance"), list(zip(FLOATS, (2e-3, 1e-2, 1e-6, 1e-13), strict=True)))
@pytest.mark.parametrize("sizes", [SIZES, [7, 0] * 250], ids=["mixed", "many"])
def test_clip_norm_follows_torch(device, torch, dtype, tolerance, sizes):
    gradients = guarded(dtype, sizes)
    out = ricci.empty(1, "float64" if dtype == "float64" else "float32")
    for max_norm in (1e9, 3):
        before = [each.read() for each in gradients]
        tensors = [torch.zeros(len(each), dtype=torch.float64) for each in before]
        for tensor, values in zip(tensors, before, strict=True):
            tensor.grad = torch.from_numpy(values.astype("float64"))
        norm = torch.nn.utils.clip_grad_norm_(tensors, max_norm)
        templates.clip_norm(dtype)(arrays(gradients), max_norm, out)
        np.testing.assert_allclose(out.numpy()[0], norm, rtol=min(tolerance, 1e-6))
        for ours, theirs in zip(gradients, tensors, strict=True):
            np.testing.assert_allclose(ours.read().astype("float64"), theirs.grad, rtol=tolerance, atol=tolerance / 1e3)


def test_clip_norm_at_the_edges(device):
    clip, out = templates.clip_norm(), ricci.empty((), "float32").fill(5)
    clip([], 1, out)
    assert out.numpy() == 0
    x, y = ricci.array(np.float32([3, 4])), ricci.array(np.float32([np.nan]))
    clip(x, np.float32(2.5), out)
    assert (out.numpy(), x.numpy().round(4).tolist()) == (5, [1.5, 2])
    for arguments, message in (
        (([x], -1, out), "max_norm is the int -1"),
        (([x], float("nan"), out), "max_norm is the float nan"),
        (([x, x], 1, out), "overlaps"),
        (([x], 1, x[1:]), "overlaps"),
        (([x], 1, x), "one element"),
    ):
        with pytest.raises(ricci.ArgumentError, match=message):
            clip(*arguments)
    clip([x, y], 1, out)
    assert np.isnan([out.numpy(), *x.numpy()]).all()
