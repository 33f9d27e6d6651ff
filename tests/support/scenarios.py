"""Short programs for the stand-in driver that between them make every driver call. Each checks its own results."""

import ctypes
import functools
import os
import struct

import numpy as np

import ricci
from ricci._core.device.stream import follow_device, hold_back_device
from ricci._core.launch.library import Function
from ricci._core.launch.subgraph import Subgraph
from support.echo import echo_ptx
from support.foreign import DLPackArray, ExchangeArray, InterfaceArray
from support.standin import StandIn

SCENARIOS = {}
# The stand-in knows this name, and adds.
ADD = echo_ptx(["u64"] * 4, "vector_add").replace(".version 8.1", ".version 8.0")
SIGNATURE = "const f32* a, const f32* b, f32* out, u64 n"
RAMP = np.arange(8, dtype="float32")


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def operands():
    return ricci.load(ADD).kernel("vector_add", SIGNATURE), ricci.array(RAMP), ricci.zeros(8, "float32")


def holds(array, expected):
    np.testing.assert_array_equal(array.numpy(), expected)


@scenario
def describing():
    gpu = ricci.device()
    assert gpu.attribute("warp_size") == 32
    assert gpu.memory_info() == (3 << 30, 1 << 32)
    assert gpu._has_context


@scenario
def copying():
    x = ricci.array(RAMP)
    holds(ricci.array(x), RAMP)
    for dtype, value in (("int8", 3), ("int16", 259), ("float32", 0.3), ("float64", 0.3)):
        holds(ricci.empty(5, dtype).fill(value), np.full(5, value, dtype))


@scenario
def pinning():
    kernel, x, out = operands()
    host = ricci.pinned(8, "float32").copy_from(x)
    kernel[1, 8](host, np.asarray(host), out, 8)
    holds(out.copy_from(np.asarray(host)), RAMP)


@scenario
def launching():
    kernel, x, out = operands()
    for total in (2, 3):  # the second takes the fast path
        kernel[1, 8](x, out if total == 3 else x, out, 8)
        holds(out, total * RAMP)
    assert kernel.attributes.registers == 40
    assert kernel.occupancy(256) == 8


@scenario
def launch_options():
    kernel, x, out = operands()
    kernel.configure(16, 8, shared=100_000, cluster=16)(x, out, out, 8)
    kernel.configure(1, 8, cooperative=True).repeat(2, x, out, out, 8)
    holds(out, 3 * RAMP)


@scenario
def symbols():
    with ricci.load(ADD) as module:
        holds(module.symbol("received", "uint8").fill(7), np.full(20, 7))


@scenario
def streams():
    kernel, x, out = operands()
    with ricci.Stream() as first, ricci.Event() as start:
        start.record()
        kernel[1, 8](x, x, out, 8)
        second = ricci.Stream()
        second.wait(first)
        kernel.configure(1, 8, stream=second.handle)(x, out, out, 8)
        second.synchronize()
        assert second.done and start.done
        assert start.elapsed_ms(second.record()) >= 0
    holds(out, 3 * RAMP)


@scenario
def foreign_arrays():
    kernel, x, out = operands()
    kernel[1, 8](InterfaceArray(x, stream=77), ExchangeArray(x), out, 8)
    kernel.configure(1, 8, stream=ricci.Stream())(DLPackArray(x), out, out, 8)
    assert out.__cuda_array_interface__["data"][0] == out.ptr
    holds(out, 3 * RAMP)


@scenario
def tensor_maps():
    x, y = ricci.zeros((4, 8, 16), "float32"), ricci.zeros((4, 8, 16), "float32")
    for made in (ricci.TensorMap(x, (1, 8, 16)), ricci.TensorMap.im2col(x, (0,), (0,), 16, 4)):
        assert [struct.unpack_from("Q", bytes(each))[0] for each in (made, made.rebind(y))] == [x.ptr, y.ptr]


@scenario
def replaying():
    kernel, x, out = operands()
    with ricci.Stream():
        launcher = kernel.configure(2, 8, replay=True, cluster=2)
        for first, second in ((x, out), (out, x), (x, out)):
            launcher(first, second, out, 8)
    holds(out, 3 * RAMP)


@scenario
def batching():
    kernel, x, out = operands()
    for count in (8, 8, 4):
        with ricci.Batch() as batch:
            batch.add(kernel[1, 8], x, out, out, count)
    holds(out, RAMP * ([3] * 4 + [2] * 4))


@scenario
def dependent_launches():
    kernel, x, out = operands()
    batch = ricci.Batch()
    batch.add(kernel[1, 8], x, out, out, 8)
    batch.add(kernel.configure(1, 8, pdl=ricci.device().compute_capability >= (9, 0)), x, out, out, 8)
    with batch.graph() as graph:
        graph.launch()
    holds(out, 2 * RAMP)


@scenario
def frozen_graphs():
    kernel, x, out = operands()
    batch = ricci.Batch()
    batch.add(kernel[1, 8], x, out, out, 8)
    with batch.graph() as graph:
        graph.launch(ricci.Stream())
        graph.replace(x, ricci.array(10 * RAMP))
        graph.launch()
        graph.launch()
    holds(out, 21 * RAMP)


@scenario
def captures():
    standin = StandIn(os.environ["RICCI_LIBCUDA"])
    kernel, x, out = operands()
    with ricci.Stream() as stream:
        standin.set(capturing=stream.handle)
        try:
            kernel[1, 8](x, ricci.empty(8, "float32").fill(1), out, 8)
            del kernel, x
        finally:
            standin.set(capturing=0)
            standin.destroy_captured_graph()
    holds(out, RAMP + 1)


@scenario
def benchmarking():
    _, x, _ = operands()
    with ricci.Event() as start:
        hold_back_device(start.record())
        x.fill(1)
        follow_device()
    holds(x, np.ones(8))


@scenario
def streams_of_other_gpus():
    with ricci.device(1 - ricci.device().index):
        other = ricci.Stream()
    kernel, x, out = operands()
    kernel[1, 8](InterfaceArray(x, stream=other.handle), x, out, 8)
    holds(out, 2 * RAMP)


@scenario
def textures():
    ptx = echo_ptx(["u64"], "sample").replace(".version 8.1", ".version 8.0")  # for the oldest driver
    ricci.load(ptx).kernel("sample", "u64 texture")[1, 1](ricci.Texture(RAMP))


@scenario
def rings():
    with ricci.MetricRing(256) as ring:
        ring.record("loss", ricci.zeros((), "float32"))
    assert ring.drain() == []  # the stand-in does not run that kernel


@functools.cache
def _raw_function():
    name = b"borrowed"
    return np.frombuffer(bytes(8) + name + bytes(1), "uint8").copy()  # as the stand-in lays one out


@scenario
def borrowing():
    ricci.Kernel.from_handle(_raw_function().ctypes.data, "")[1, 1]()


@scenario
def subgraphs():
    standin, (kernel, x, out) = StandIn(os.environ["RICCI_LIBCUDA"]), operands()

    def queue(stream):
        arguments = _raw_function().ctypes, 1, 1, 1, 1, 1, 1, 0, ctypes.c_size_t(stream), None, None
        # The other library's call may be the one that is made to fail.
        assert any(standin.library.cuLaunchKernel(*arguments) == 0 for _ in range(2))

    def queued():
        batch = ricci.Batch()
        batch.add(kernel[1, 8], x, out, out, 8)
        batch._add_subgraph(theirs, "theirs")
        return batch

    theirs = Function(x.device, 0, None, Subgraph(x.device, queue))
    queued().submit()
    queued().graph().launch()
    with ricci.Stream() as stream:
        standin.set(capturing=stream.handle)
        try:
            queued().submit()
        finally:
            standin.set(capturing=0)
            standin.destroy_captured_graph()
    holds(out, 3 * RAMP)


@scenario
def compressed_code():
    member = struct.pack("<H2xIQI4xHHI8xQ", 2, 48, 8, 8, 0, 0, 90, 0x1000) + bytes(8)
    assert ricci.load(struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(member)) + member).kernels == ["listed"]
