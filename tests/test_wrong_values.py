"""Each argument of each public callable gets each wrong value. It may accept one, or raise a Ricci error."""

import contextlib
import ctypes
import fractions
import itertools

import numpy as np
import pytest
from support.echo import echo_ptx
from support.standin import run_python

import ricci
from ricci import templates


def wrong_values():
    endless, closed, closed_stream = [], ricci.zeros(4, "float32"), ricci.Stream()
    endless.append(endless)
    closed.close()
    closed_stream.close()
    return [
        *(None, True, -1, 2**64, -(2**200), 10**5000, 1.5, float("nan"), 1j, fractions.Fraction(1, 3)),
        *("", "x", "\0", "\ud800", "é" * 5000, b"", b"\xff\0", bytearray(3), memoryview(b"abcd")[::2]),
        *((), [], [[]], (None,), (-1, -1), [1.5], (10**5000,), {}, {1: 2}, set(), range(3), endless, iter([1])),
        *(object(), int, ricci.Array, ricci.Stream, len, ..., slice(0, 1, 0), ctypes.c_int(1), np),
        *(np.float64(2), np.str_("x"), np.datetime64(1, "s"), np.array(1), np.zeros((0, 2)), np.array([None])),
        *(np.zeros(4, ">f4"), np.zeros(2, "i1,f8"), np.ma.zeros(4), np.zeros(4, "V0"), np.zeros((2, 2))),
        *(closed, closed_stream, ricci.Event(), ricci.device(), ricci.zeros((), "int8"), ricci.pack("i32", 1)),
    ]


def calls():
    """(callable, positional arguments, keywords), all of them sound."""
    ptx = echo_ptx(["u64", "u32"])
    module, x, matrix = ricci.load(ptx), ricci.zeros(4, "float32"), ricci.zeros((2, 8, 16), "float32")
    kernel, stream, batch, ring = module.kernel("echo", "f32*, i32"), ricci.Stream(), ricci.Batch(), ricci.MetricRing()
    batch.add(kernel[1, 1], x, 1)
    graph, start = batch.graph(), ricci.Event().record()
    options = {"swizzle": 0, "element_strides": (1, 1, 1), "interleave": 0, "l2_promotion": 0, "nan_fill": False}
    shape = {"shared": 0, "stream": stream, "cluster": 1, "cooperative": False, "pdl": False, "replay": False}

    def submit(stream):
        batch.add(kernel[1, 1], x, 1)
        batch.submit(stream)

    plain = [
        *((ricci.device, 0), (ricci.device().attribute, "warp_size"), (ricci.load, ptx), (ricci.from_triton,)),
        *((module.kernel, "echo", "f32*, i32", None), (module.__getitem__, "echo"), (module.__contains__, "echo")),
        *((module.symbol, "received", "uint8"), (kernel.__getitem__, (1, 1)), (kernel.over, 1, 1)),
        *((kernel.occupancy, 32, 0), (kernel[1, 1], x, 1), (kernel[1, 1].repeat, 1, x, 1), (ricci.strided, x)),
        *((ricci.pack, "f32*, i8[2], bytes[1]", x, [1, 2], b"a"), (ricci.array, [1]), (ricci.empty, 1, "int8")),
        *((ricci.zeros, (1, 2), "int8"), (ricci.pinned, 1, "int8", False), (x.copy_from, x), (x.fill, 1)),
        *((ricci.zeros(2, "int8,float32").copy_from, [(1, 2)] * 2), (ricci.zeros(2, "complex64").fill, 1)),
        *((x.reshape, 2, 2), (x.__getitem__, 0), (ricci.Stream, 0), (stream.wait, start), (ricci.Event, True)),
        *((ricci.Event().record, stream), (start.elapsed_ms, start), (batch.add, kernel[1, 1], x, 1), (submit, stream)),
        *((graph.launch, stream), (graph.replace, x, x), (ricci.TensorMap(matrix, (1, 8, 16)).rebind, matrix)),
        (ricci.create_tensor_map, 7, 2, matrix.ptr, (16, 8), (64,), (16, 8), (1, 1), 0, 0, 0, 0),
        *((ricci.MetricRing, 64), (ring.record, "loss", x, 1, None), (ring.drain, False), (ricci.profile, False)),
        *((templates.axpy, "float32"), (templates.axpy(), 2.0, x, x), (templates.fill(), 1.0, x)),
        (templates.adam(), *(ricci.zeros(4, "float32") for _ in range(4)), 1),
    ]
    return [
        *((function, arguments or [None], {}) for function, *arguments in plain),
        (kernel.configure, [1, 1], shape),
        (x.__dlpack__, [], {"stream": None, "max_version": (1, 0), "dl_device": None, "copy": None}),
        (ricci.TensorMap, [matrix, (1, 8, 16)], options),
        (ricci.TensorMap.im2col, [matrix, (0,), (0,), 16, 4], options),
    ]


def test_no_wrong_value_gives_another_error(reference):
    escaped = []
    for function, arguments, keywords in calls():
        if function not in (ricci.from_triton, ricci.device):
            function(*arguments, **keywords)
        for place, value in itertools.product([*range(len(arguments)), *keywords], wrong_values()):
            changed = [value if at == place else each for at, each in enumerate(arguments)]
            try:
                with contextlib.suppress(ricci.RicciError):
                    function(*changed, **{key: value if key == place else each for key, each in keywords.items()})
            except Exception as error:
                name = getattr(function, "__qualname__", None) or type(function).__name__
                escaped.append(f"{name}, {place}, {type(value).__name__}: {type(error).__name__}: {error}"[:200])
    assert escaped == [], "\n".join(escaped)


CLASSES = [each for name in ricci.__all__ if isinstance(each := getattr(ricci, name), type)]


@pytest.mark.parametrize("kind", [each for each in CLASSES if not issubclass(each, Exception)], ids=str)
def test_an_object_that_skipped_its_constructor_cannot_crash(reference, kind):
    try:
        hollow = kind.__new__(kind)
    except TypeError:
        return
    for name, count in itertools.product(dir(hollow), range(3)):
        if not name.startswith("_") or name in ("__call__", "__repr__", "__len__", "__getitem__"):
            with contextlib.suppress(Exception):
                getattr(hollow, name)(*[None] * count)
    assert ricci.array([1]).numpy() == [1]


def test_a_negative_index_is_refused_before_the_gpus_are_listed():
    assert "ArgumentError: There is no GPU -1" in run_python("-c", "import ricci; ricci.device(-1)").stderr
