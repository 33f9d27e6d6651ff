"""Operators with CuPy's arrays, while work is really pending: on a GPU, and on the simulator."""

import contextlib
import os
import sys
import types

import pytest
from support import schedules
from support.standin import run_python

import ricci


@pytest.mark.skipif("RICCI_TEST_SIMULATOR" in os.environ, reason="this is that run")
def test_these_on_the_simulator():
    result = run_python("-m", "pytest", "-q", __file__, RICCI_TEST_STANDIN=1, RICCI_TEST_SIMULATOR=1)
    assert result.returncode == 0 and " 1 skipped" in result.stdout, result.stdout[-6000:]


@pytest.fixture
def cupy(world, monkeypatch):
    cupy = sys.modules["cupy"]
    if world.is_simulated:
        monkeypatch.setattr(cupy, "empty", lambda shape, dtype: world.new("cupy", -1), raising=False)
        monkeypatch.setattr(cupy.ndarray, "device", types.SimpleNamespace(id=0), raising=False)
        monkeypatch.setattr(cupy, "cuda", types.SimpleNamespace(Device=contextlib.nullcontext), raising=False)
        monkeypatch.setattr(cupy.ndarray, "flags", types.SimpleNamespace(c_contiguous=True), raising=False)
    return cupy


@pytest.mark.parametrize("stream", ["default", "non-blocking"])
@pytest.mark.parametrize("is_chosen", [False, True])
def test_a_call_follows_the_pending_work_on_its_inputs_and_on_outside_arrays(world, cupy, stream, is_chosen):
    mix, bias = schedules.Code().module["mix"][1, 1], ricci.zeros(1, "int32")
    operator = ricci.op(lambda a, out: mix(a, bias, out, 0), lambda a: a, zeroed="out")  # 3 * a + bias + 1
    world.make_current("cupy", world.cupy_stream(stream))
    a, value = world.new("cupy", 1), 1
    for turn in range(3):
        a, value = world.update("cupy", a, True), 2 * value + 1
        with ricci.Stream():
            bias.fill(turn)
        with ricci.Stream() if is_chosen else contextlib.nullcontext():
            out = operator(a)
        assert type(out) is cupy.ndarray
        assert ricci.array(out).item() == 3 * value + turn + 1
