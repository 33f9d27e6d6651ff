"""What an operator asks of a GPU's driver: its streams, its waits and its parameters' bytes."""

import ctypes
import gc
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support.frames import python_run_by
from support.operators import NORM, SOURCE, require_nvrtc

import ricci

pytestmark = pytest.mark.filterwarnings("error:.*run again in Python")


@pytest.fixture
def kernels(standin):
    require_nvrtc()
    with ricci.device(0), ricci.compile(SOURCE) as module:
        standin.expect([8, 4, 8, 8])
        yield module
    gc.collect()  # an operator refers to itself


def make_scale(kernels):
    return ricci.op(lambda x, a, y: kernels["scale"].over(x.size, 32)(x, 2 * a, y, x.size), lambda x, a: x)


def parameters(launch):
    return struct.unpack("=QfQq", bytes.fromhex("".join(launch["parameters"])))


def test_a_call_is_one_launch_and_runs_no_python(standin, kernels):
    scale = ricci.op(lambda x, a, y: kernels["scale"].over(x.size, 32)(x, a, y, x.size), lambda x, a: x)
    x = ricci.zeros(70, "float32")
    assert python_run_by(lambda: scale(x, 1.5)) == []
    standin.log()
    y = scale(x, 2.5)
    (launch,) = standin.log("launch", "wait", "record")
    assert (launch["grid"], parameters(launch)) == ([3, 1, 1], (x.ptr, 2.5, y.ptr, 70))


def test_it_waits_for_its_arguments_and_for_what_it_closes_over(standin, kernels):
    x, bias = ricci.zeros(4, "float32"), ricci.zeros(4, "float32")
    shifted = ricci.op(lambda x, y: kernels["add"][1, 4](x, bias, y, 4), lambda x: x)
    shifted(x)
    standin.set(busy=1)
    for array in (x, bias):
        with ricci.Stream() as stream:
            array.fill(1)
        standin.log()
        shifted(x)
        assert standin.order()[-2:] == [("wait", 0, stream.handle), ("launch", 0)]
        with stream:
            array.fill(2)
        assert standin.order() == [("wait", stream.handle, 0)]
        stream.close()


def test_what_is_written_through_a_raw_address_is_waited_for(standin, kernels):
    launch, x = kernels["scale"][1, 4], ricci.zeros(4, "float32")
    operator = ricci.op(lambda x, y: (launch(x, 1.0, y.ptr, 4), launch(y.ptr, 1.0, x.ptr, 4)), lambda x: x, mutates="x")
    standin.set(busy=1)
    for choose in (lambda y: y, lambda y: x):
        written = choose(operator(x))
        with ricci.Stream() as stream:
            spare = ricci.empty(4, "float32")
            standin.log()
            launch(written, 1.0, spare, 4)
        assert ("wait", stream.handle, 0) in standin.order()
        stream.close()


def test_it_runs_on_its_arrays_gpu(standin, kernels):
    scale = make_scale(kernels)
    for index in (0, 1, 0):
        with ricci.device(index):
            x = ricci.zeros(4, "float32")
        standin.log()
        assert scale(x, 1.0).device.index == index
        assert [each["device"] for each in standin.log("launch")] == [index]


@pytest.mark.parametrize(("length", "calls"), [(4, ["launch"]), (8, ["launch", "copy"])])
def test_a_result_is_made_in_its_output_unless_more_of_its_array_is_used(standin, kernels, length, calls):
    def launch(x, y):
        kernels["scale"][1, 8](x, 1.0, result := ricci.empty(128, "float32")[:length], length)
        y.copy_from(result[:4])

    operator, x = ricci.op(launch, lambda x: (4, x.dtype)), ricci.zeros(8, "float32")
    operator(x)
    standin.log()
    operator(x)
    assert [each["call"] for each in standin.log("launch", "copy")] == calls


def test_a_captured_graph_keeps_the_scratch(standin, kernels):
    def launch(x, y):
        kernels["scale"][1, 4](x, 1.0, scratch := ricci.empty(4, "float32"), 4)
        kernels["scale"][1, 4](scratch, 1.0, y, 4)

    operator, x = ricci.op(launch, lambda x: x), ricci.zeros(4, "float32")
    with ricci.Stream() as stream:
        standin.set(capturing=stream.handle)
        standin.log()
        results = [operator(x) for _ in range(4)]
        launches = standin.log("launch")
        standin.set(capturing=0)
    assert [each["stream"] for each in launches] == [stream.handle] * 8
    assert len({parameters(each)[2] for each in launches}) == 2 * len(results)
    stream.close()


def test_sanitize_checks_a_gpus_operator(standin, kernels):
    too_far, x = ricci.op(lambda x, y: kernels["scale"][1, 32](x, 1.0, y, 5), lambda x: x), ricci.zeros(4, "float32")
    too_far(x)
    with ricci.sanitize(), pytest.raises(ricci.CudaError, match="argument 1"):
        too_far(x)


def test_a_refusal_of_the_driver_is_raised(standin, kernels):
    scale, x = make_scale(kernels), ricci.zeros(4, "float32")
    scale(x, 1.0)
    standin.fail("cuLaunchKernel", 701)
    with pytest.raises(ricci.CudaError, match="Launching .*scale.* failed"):
        scale(x, 1.0)


@pytest.fixture
def xla(standin, tmp_path):
    jax = pytest.importorskip("jax")
    from support import xla

    command = ["cc", "-shared", "-fPIC", f"-I{jax.ffi.include_dir()}", Path(xla.__file__).with_suffix(".c")]
    subprocess.run([*command, "-o", tmp_path / "xla.so"], check=True)
    xla.holding_the_gil, xla.library = ctypes.PyDLL(tmp_path / "xla.so"), ctypes.CDLL(tmp_path / "xla.so")
    xla.message = (ctypes.c_char * 1024).in_dll(xla.library, "xla_message")
    yield xla
    standin.allowed = standin.settle()  # a JAX program's code stays loaded


def test_xla_gets_its_launch_on_its_stream_and_gpu_without_the_gil(xla, standin, kernels):
    scale, stream = make_scale(kernels), ricci.Stream()
    handler, site = xla.traced(lambda x: scale(x, 1.5), ricci.devices(), np.zeros(70, "float32"))
    x, y = ricci.zeros(70, "float32"), ricci.zeros(70, "float32")
    assert xla.library.xla_traits(ctypes.c_size_t(handler)) == 1
    for gpu, handle in ((0, stream.handle), (1, 0)):
        standin.log()
        assert xla.holding_the_gil.xla_call_in_thread(xla.request(handler, site, gpu, handle, [x], [y]))
        (launch,) = standin.log("launch")
        assert (launch["device"], launch["stream"], parameters(launch)) == (gpu, handle, (x.ptr, 3.0, y.ptr, 70))
    for call, message in (((site + 1, 0), b"has not traced"), ((site, 2), b"other devices"), ((site, 0), b"Launching")):
        standin.fail("cuLaunchKernel", 701)
        xla.library.xla_call(xla.request(handler, *call, 0, [x], [y]))
        assert message in xla.message.value


def test_xla_brings_a_traced_number_back_and_is_told_not_to_capture_that(xla, standin, kernels):
    with pytest.warns(RuntimeWarning, match="a number is traced"):
        handler, site = xla.traced(make_scale(kernels), ricci.devices(), np.zeros(70, "float32"), 0.0)
    x, a, y, stream = ricci.zeros(70, "float32"), ricci.array(np.float32(4)), ricci.zeros(70, "float32"), ricci.Stream()
    assert xla.library.xla_traits(ctypes.c_size_t(handler)) == 0
    standin.log()
    xla.library.xla_call(xla.request(handler, site, 0, stream.handle, [x, a], [y]))
    (launch,) = standin.log("launch")
    assert (xla.message.value, launch["stream"], parameters(launch)) == (b"", stream.handle, (x.ptr, 8.0, y.ptr, 70))


def test_xla_raises_the_languages_report_of_a_wrong_index(xla, standin, kernels):
    from ricci.lang.gpu import faults

    pick = ricci.op(ricci.lang.loads(NORM).pick)
    handler, site = xla.traced(pick, ricci.devices()[:1], np.zeros(4, "float32"), np.zeros(2, "int32"))
    table, ids, y, scratch = (ricci.zeros(1024, "float32") for _ in range(4))
    call, record = xla.request(handler, site, 0, 0, [table, ids], [y, scratch]), faults.record_for(y.device, None)
    assert xla.library.xla_traits(ctypes.c_size_t(handler)) == 0  # no handler runs when a graph is replayed
    assert xla.holding_the_gil.xla_call_in_thread(call) and not xla.message.value
    record.words[2], record.words[0] = 77, -1  # as a kernel would
    xla.library.xla_call(call)
    assert b"index 77" in xla.message.value
