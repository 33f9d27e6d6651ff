"""Compiling and instantiating beside Ctrl-C, signal handlers, forks and a compiler that dies."""

import ctypes
import gc
import itertools
import os
import sys

import pytest
from support.compiling import require_nvrtc
from support.interrupting import ctrl_c_at_each_place, interrupted
from support.standin import run_script

import ricci
from ricci.runtime.compiler import nvrtc_process
from ricci.runtime.compiler.program import Program

COUNTING = "__device__ int total; template <int STEP> __global__ void add() { total += STEP; }"

# The worker is paused, so the next compilation lasts until the test lets it go on.
STUCK = """
import os, signal, sys, threading, time, ricci
from ricci.runtime.compiler import nvrtc_process
module = ricci.compile("__device__ int n; template <int N> __global__ void add() { n += N; }")
(worker,) = nvrtc_process._idle
worker.send_signal(signal.SIGSTOP)
def await_compilation():
    while not any(frame.f_code.co_name == "ask" for frame in sys._current_frames().values()):
        time.sleep(0.001)
    time.sleep(0.1)  # Python misses a signal that comes just before a read starts
def meanwhile(action, *args):
    threading.Thread(target=lambda: await_compilation() or action(*args)).start()
def total():
    module["add<3>"][1, 1]()
    return module.symbol("n", "int32").numpy()[0]
"""


@pytest.fixture(autouse=True)
def nvrtc():
    return require_nvrtc()


@pytest.fixture
def run(tmp_path):
    return lambda script: run_script(STUCK + script, RICCI_DEVICE="cpu", RICCI_CACHE_DIR=tmp_path)


@pytest.fixture
def fresh(reference, monkeypatch):
    """Makes modules that have counted to 1. Their builds are remembered, so that there are fewer places to try."""
    builds, real = {}, Program.build

    def build(program, expressions=(), known=None):
        if tuple(expressions) not in builds:
            builds[tuple(expressions)] = real(program, expressions, known)
        return builds[tuple(expressions)]

    def make():
        module = ricci.compile(COUNTING)
        module["add<1>"][1, 1]()
        return module

    monkeypatch.setattr(Program, "build", build)
    for steps in itertools.permutations((10, 100)):
        module = make()
        for step in steps:
            module[f"add<{step}>"]
    return make


def total(module):
    return module.symbol("total", "int32").numpy()[0]


def test_ctrl_c_stops_nvrtc(run):
    script = """
meanwhile(signal.pthread_kill, threading.get_ident(), signal.SIGINT)
try:
    module["add<3>"]
except KeyboardInterrupt:
    print(worker.returncode, total())
"""
    assert run(script).split() == ["-9", "3"]


def test_a_compiler_that_dies_gives_an_error(run):
    script = """
meanwhile(worker.kill)
try:
    module["add<3>"]
except ricci.CompileError as error:
    print(error, total())
"""
    output = run(script)
    assert "crashed or was killed on add<3> in <source> (exit status -9)" in output
    assert output.split()[-1] == "3"


def test_a_child_forked_during_an_instantiation_compiles_for_itself(run):
    script = """
thread = threading.Thread(target=lambda: module["add<4>"])
thread.start()
await_compilation()
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(total())
status = os.waitpid(child, 0)[1]
worker.send_signal(signal.SIGCONT)
thread.join()
print(os.waitstatus_to_exitcode(status), *module.kernels)
"""
    assert run(script).split() == ["3", "add<4>"]


def test_a_handler_compiles_while_nvrtc_is_at_work(run):
    script = """
signal.signal(signal.SIGUSR1, lambda *_: print(total()) or worker.send_signal(signal.SIGCONT))
meanwhile(signal.pthread_kill, threading.get_ident(), signal.SIGUSR1)
print(total())
"""
    assert run(script).split() == ["3", "6"]


def test_a_finalizer_at_exit_compiles_and_instantiates(run, tmp_path):
    (tmp_path / "k.h").write_text('extern "C" __global__ void k(float*) {}')
    (tmp_path / "k.cu").write_text('#include "k.h"')
    script = f"""
class Last:
    def __del__(self, module=module, write=os.write, compile=ricci.compile):
        assert compile({str(tmp_path / "k.cu")!r})["k"].params[0].type == "f32*"
        module["add<5>"][1, 1]()
        write(1, b"%d" % module.symbol("n", "int32").numpy()[0])
worker.send_signal(signal.SIGCONT)
total()
last = Last()
"""
    assert run(script) == "8"


def test_a_worker_that_died_while_idle_is_replaced(reference):
    ricci.compile("__global__ void k() { __TIME__; }")  # which is never cached
    (worker,) = nvrtc_process._idle
    worker.kill()
    os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
    assert "k" in ricci.compile("__global__ void k() { __TIME__; }")


def test_nvrtc_runs_where_there_is_no_python_to_start(reference, monkeypatch):
    monkeypatch.setattr(nvrtc_process, "_idle", [])
    monkeypatch.setattr(sys, "executable", "/opt/frozen-application")
    assert "k" in ricci.compile("__global__ void k() { __TIME__; }")
    assert not nvrtc_process._idle


def test_ctrl_c_does_not_wait_for_nvrtc_where_there_is_no_python_to_start(tmp_path):
    script = """
import os, signal, subprocess, sys, threading, ricci
from ricci.runtime.compiler import nvrtc_worker
sys.executable, real, done = "/opt/frozen-application", nvrtc_worker.run, threading.Event()
def run(*request):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # as deaf as NVRTC
    os.kill(os.getpid(), signal.SIGINT)
    print(done.wait(30))
    return real(*request)
nvrtc_worker.run, sys.frozen, subprocess.run = run, True, None  # the application must not be started again
try:
    ricci.compile("__global__ void k() {}")
except KeyboardInterrupt:
    nvrtc_worker.run = real
    done.set()
assert "k" in ricci.compile("__global__ void k() {}")
"""
    assert run_script(script, RICCI_DEVICE="cpu", RICCI_CACHE_DIR=tmp_path).strip() == "True"


def test_ctrl_c_anywhere_in_an_instantiation_loses_nothing(fresh):
    modules = [fresh()]
    for _ in ctrl_c_at_each_place("runtime/compiler", lambda: modules[0]["add<10>"]):
        for step in 1, 10:
            modules[0][f"add<{step}>"][1, 1]()
        assert total(modules[0]) == 12
        modules[0] = fresh()


@pytest.mark.parametrize("outer", ["instantiate", "symbol"])
def test_a_handler_anywhere_instantiates_or_is_refused(fresh, outer):
    def handler():
        try:
            module["add<100>"][1, 1]()
        except ricci.ArgumentError as error:
            assert "has interrupted" in str(error) or "still points to" in str(error)
            return 0
        return 100

    outcomes = set()
    for place in itertools.count():
        module = fresh()
        with interrupted("runtime/compiler", place, handler) as added:
            found = module["add<10>"] if outer == "instantiate" else module.symbol("total", "int32")
        if not added:
            break
        if outer == "instantiate":
            found[1, 1]()
        else:
            found.copy_from(found.numpy() + 10)
        assert total(module) == 11 + added[0]
        outcomes.add(added[0])
    assert outcomes == ({0, 100} if outer == "instantiate" else {100})


@pytest.mark.parametrize("way", ["launch", "batch"])
def test_a_handler_does_not_wait_for_the_launch_that_it_interrupted(fresh, way):
    module, batch = fresh(), ricci.Batch()
    launcher = module["add<1>"][1, 1]
    batch.add(launcher)

    def handler():
        with pytest.raises(ricci.ArgumentError, match="has interrupted a launch"):
            module["add<10>"]

    with interrupted("reference", 0, handler) as calls:
        launcher() if way == "launch" else batch.submit()
    module["add<10>"][1, 1]()
    assert calls and total(module) == 12


def test_dropping_kernels_and_variables_runs_no_python(standin):
    module, calls = ricci.compile(COUNTING), []
    function = ctypes.create_string_buffer(bytes(8) + b"borrowed")  # as the stand-in lays one out
    standin.expect([])
    dropped = [module.kernel("add<1>"), module.symbol("total", "int32")]
    dropped.append(ricci.Kernel.from_handle(ctypes.addressof(function)))
    before = standin.settle()
    for _ in range(3):
        dropped[-1].configure(1, 1, replay=True)()
    assert standin.live > before
    gc.collect()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    dropped.clear()  # Python code that ran now would swallow a Ctrl-C
    sys.setprofile(None)
    assert calls == []
    assert standin.live == before  # the graph is gone, so its owner may reuse the handle
