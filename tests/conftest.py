"""Chooses the driver for this process: NVIDIA's if there is one, or else the stand-in.

A process has one driver, so on a GPU machine test_standin_rerun.py runs the stand-in's tests in another.
"""

import ctypes
import importlib
import os
import signal
import sys

import pytest
from hypothesis import settings
from support import standin as standin_support
from support.echo import Echo

import ricci
from ricci.lang.ir import verifier

verifier.is_enabled = True
# A shell's background job ignores Ctrl-C, and the tests that interrupt endless work would then never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, max_examples=150, deadline=None, database=None)
settings.load_profile("seeded")


def has_real_driver():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


ON_STANDIN = sys.platform == "linux" and (os.environ.get("RICCI_TEST_STANDIN") == "1" or not has_real_driver())
os.environ.pop("RICCI_DEVICE", None)
os.environ.setdefault("OMP_NUM_THREADS", "1")  # or the idle BLAS threads of several test processes spin
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
if ON_STANDIN:
    os.environ["RICCI_LIBCUDA"] = str(standin_support.build())
GPUS = [] if ON_STANDIN else [each.index for each in ricci.devices()]


@pytest.hookimpl(tryfirst=True)  # so that `-m gpu` sees the marks
def pytest_collection_modifyitems(items):
    for item in items:
        chosen = getattr(getattr(item, "callspec", None), "params", {})
        if any(isinstance(chosen.get(fixture), int) for fixture in ("device", "any_device")):
            item.add_marker("gpu")
        if GPUS and "world" in item.fixturenames:
            item.add_marker("gpu")
        if item.get_closest_marker("gpu") and not GPUS:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture
def standin():
    """The stand-in driver, with two GPUs. Checks that the test leaves no handle behind."""
    if not ON_STANDIN:
        pytest.skip("runs in the stand-in's own process")
    driver = standin_support.StandIn(os.environ["RICCI_LIBCUDA"])
    driver.allowed = driver.settle()
    yield driver
    driver.reset()
    assert driver.settle() <= driver.allowed


@pytest.fixture(params=["cpu", *GPUS], ids=str)
def device(request):
    """Each device that runs kernels, made current."""
    with ricci.device(request.param) as chosen:
        yield chosen
        chosen.synchronize()


@pytest.fixture(params=["cpu", *(["standin"] if ON_STANDIN else GPUS)], ids=str)
def any_device(request):
    """Like `device`, with the stand-in too, for tests that need no kernel to run."""
    with ricci.device(0 if request.param == "standin" else request.param) as chosen:
        yield chosen


@pytest.fixture
def reference():
    with ricci.device("cpu") as chosen:
        yield chosen


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    os.environ["RICCI_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def echo(any_device):
    """Makes kernels that report the bytes they were given."""
    on_standin = ON_STANDIN and not any_device.is_reference
    driver = standin_support.StandIn(os.environ["RICCI_LIBCUDA"]) if on_standin else None
    return lambda types, signature=None, **options: Echo(driver, types, signature, **options)


@pytest.fixture(scope="session")
def _world():
    if os.environ.get("RICCI_TEST_SIMULATOR") == "1":
        return importlib.import_module("support.simulated_world").World()
    if not GPUS:
        pytest.skip("runs on a GPU, and in the simulator's own process")
    for name in ("torch", "cupy", "jax"):
        pytest.importorskip(name)
    return importlib.import_module("support.gpu_world").World()


@pytest.fixture
def world(_world):
    """PyTorch, CuPy and JAX with work that is really pending: on a GPU, or their stand-ins on the simulator."""
    if _world.is_simulated:
        _world.sim.progress = 0
    yield _world
    _world.make_current("torch", _world.torch_stream())
    _world.make_current("cupy", _world.cupy_stream("default"))
    ricci.synchronize()
    _world.verify()


@pytest.fixture
def torch():
    return pytest.importorskip("torch")
