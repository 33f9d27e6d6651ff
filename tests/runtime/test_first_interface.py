"""`ricci.runtime.cuda`, the ctypes interface of 0.0.1."""

import copy
import ctypes
import pickle

import numpy as np
import pytest
from support.standin import ROOT, run_script

import ricci
from ricci.runtime import cuda

SAXPY = (ROOT / "examples/saxpy.ptx").read_text()


@pytest.fixture
def context(device, monkeypatch):
    if device.is_reference:
        monkeypatch.setenv("RICCI_DEVICE", "cpu")
    driver = cuda.Driver()
    assert device in driver.devices()
    assert driver.version() >= (12, 0)
    return driver.context(driver.devices().index(device))


def test_a_script(context):
    module = context.load_ptx(SAXPY)
    saxpy, host = module.function("saxpy"), (ctypes.c_float * 100)(*range(100))
    x, y = context.alloc(400), context.alloc(400)
    assert type(x) is ctypes.c_uint64
    context.to_device(x, ctypes.addressof(host), 400)
    context.to_device(y, host, 400)
    args = [ctypes.c_float(2), x, ctypes.c_void_p(y.value), ctypes.c_int(100)]
    context.launch(saxpy, (2, 1, 1), (64, 1, 1), args)
    assert context.time_ms(lambda: context.launch(saxpy, 2, 64, args, shared_bytes=16), repeat=4, warmup=2) > 0
    context.synchronize()
    result = np.zeros(90, "float32")
    context.to_host(result.ctypes.data, y.value + 40, result.nbytes)
    np.testing.assert_array_equal(result, 15 * np.arange(10, 100))
    module.unload()
    with pytest.raises(ricci.ArgumentError, match="closed"):
        context.launch(saxpy, 2, 64, args)
    context.free(x)
    context.free(y)
    with pytest.raises(ricci.ArgumentError, match="not a live allocation"):
        context.free(x)


def test_bad_input(context):
    saxpy, x, host = context.load_ptx(SAXPY).function("saxpy"), context.alloc(16), (ctypes.c_char * 32)()
    for misuse, message in (
        (lambda: context.launch(saxpy, 1, 1, [2.0, x, x, ctypes.c_int(1)]), "argument 1: expected a ctypes value"),
        (lambda: context.launch(saxpy, 1, 1, [ctypes.c_double(2), x, x, ctypes.c_int(1)]), "exactly 4 bytes"),
        (lambda: context.launch(saxpy, 1, 1, [x]), "takes 4 arguments"),
        (lambda: context.launch("saxpy", 1, 1, []), "Module.function"),
        (lambda: context.to_device(x, host, 17), "ends after 16"),
        (lambda: context.to_device(x, (ctypes.c_char * 15)(), 16), "host buffer has 15"),
        (lambda: context.to_host((ctypes.c_char * 15)(), x, 16), "host buffer has 15"),
        (lambda: context.to_host(0, x, 16), "null"),
        (lambda: context.to_host(host, 64, 16), "not (live device|GPU) memory"),
        (lambda: context.alloc(-1), "nbytes"),
        (lambda: context.time_ms(context.synchronize, repeat=0), "repeat"),
        (lambda: cuda.Driver().context(99), "99"),
    ):
        with pytest.raises(ricci.ArgumentError, match=message):
            misuse()
    with pytest.raises(cuda.PtxError):
        context.load_ptx("not PTX")
    context.free(x)


def test_without_a_driver_only_the_setting_gives_the_reference_device():
    script = """
import os, ricci._base.libcuda
ricci._base.libcuda.NAMES = ()
ricci._base.libcuda.missing_driver = lambda: ricci.DriverNotFound("No driver.")
from ricci.runtime.cuda import CudaError, Driver
try:
    Driver()
except CudaError as error:
    print(type(error).__name__)
os.environ["RICCI_DEVICE"] = "cpu"
print([each.is_reference for each in Driver().devices()])
"""
    assert run_script(script, library=None, RICCI_DEVICE="") == "DriverNotFound\n[True]\n"


def test_a_driver_copies_and_pickles(standin):
    driver = cuda.Driver()
    for other in copy.deepcopy(driver), pickle.loads(pickle.dumps(driver)):
        assert other.devices() == driver.devices()
