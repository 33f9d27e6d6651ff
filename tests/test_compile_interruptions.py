"""Compiling and instantiating beside Ctrl-C, signal handlers, forks and a compiler that dies."""

import gc
import itertools
import os
import sys

import pytest
from support.compiling import require_nvrtc
from support.interrupting import ctrl_c_at_each_place, interrupted
from support.standin import run_script

import ricci
from ricci.interop import nvrtc_process
from ricci.interop.program import Program

COUNTING = "__device__ int total; template <int STEP> __global__ void add() { total += STEP; }"

# NVRTC blocks on a header that is a pipe, so `compiling()` returns exactly when it is at work.
STUCK = """
import os, signal, sys, threading, ricci
from ricci.interop import nvrtc_process
os.chdir(os.environ["FOLDER"])
os.mkfifo("slow.h")
module = ricci.compile("__device__ int n; template <int N> __global__ void add() { n += N; }")
(worker,) = nvrtc_process._idle
def compile_slowly(*_):
    return ricci.compile('#include "slow.h"')
def compiling():
    return open("slow.h", "w")
def total():
    module["add<3>"][1, 1]()
    return module.symbol("n", "int32").numpy()[0]
"""


@pytest.fixture(autouse=True)
def nvrtc():
    return require_nvrtc()


@pytest.fixture
def run(tmp_path):
    return lambda script: run_script(STUCK + script, RICCI_DEVICE="cpu", FOLDER=tmp_path, RICCI_CACHE_DIR=tmp_path)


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
signal.signal(signal.SIGINT, signal.default_int_handler)
kept, main = [], threading.get_ident()
threading.Thread(target=lambda: kept.append(compiling()) or signal.pthread_kill(main, signal.SIGINT)).start()
try:
    compile_slowly()
except KeyboardInterrupt:
    print(worker.returncode, total())
"""
    assert run(script).split() == ["-9", "3"]


def test_a_compiler_that_dies_gives_an_error(run):
    script = """
kept = []
threading.Thread(target=lambda: kept.append(compiling()) or os.kill(worker.pid, signal.SIGKILL)).start()
try:
    compile_slowly()
except ricci.CompileError as error:
    print(error, total())
"""
    assert "crashed or was killed on <source> (exit status -9)" in (output := run(script))
    assert output.split()[-1] == "3"


def test_a_child_forked_during_an_instantiation_compiles_for_itself(run):
    script = """
from ricci.interop.program import Program
real, Program.build = Program.build, lambda *_: (setattr(Program, "build", real), compile_slowly())
threading.Thread(target=lambda: module["add<3>"], daemon=True).start()
header = compiling()
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(total())
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
worker.kill()
os._exit(0)
"""
    assert run(script).split() == ["3"]


def test_a_handler_compiles_while_nvrtc_is_at_work(run):
    script = """
def handler(*_):
    print(total())
    kept[0].close()
signal.signal(signal.SIGUSR1, handler)
kept, main = [], threading.get_ident()
threading.Thread(target=lambda: kept.append(compiling()) or signal.pthread_kill(main, signal.SIGUSR1)).start()
print(compile_slowly().kernels)
"""
    assert run(script).split() == ["3", "[]"]


def test_a_finalizer_at_exit_instantiates(run):
    script = """
class Last:
    def __del__(self, module=module, write=os.write):
        module["add<5>"][1, 1]()
        write(1, b"%d" % module.symbol("n", "int32").numpy()[0])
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


def test_ctrl_c_anywhere_in_an_instantiation_loses_nothing(fresh):
    modules = [fresh()]
    for _ in ctrl_c_at_each_place("interop", lambda: modules[0]["add<10>"]):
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
        with interrupted("interop", place, handler) as added:
            found = module["add<10>"] if outer == "instantiate" else module.symbol("total", "int32")
        if not added:
            break
        if outer == "instantiate":
            found[1, 1]()
        else:
            found.copy_from(found.numpy() + 10)
        assert total(module) == 11 + added[0]
        outcomes.add(added[0])
    assert outcomes == {0, 100}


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
    owner = module["add<1>"]
    owner[1, 1]()
    handle = standin.log("launch")[0]["function"]
    dropped = [module.kernel("add<1>"), module.symbol("total", "int32"), ricci.Kernel.from_handle(handle)]
    gc.collect()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    dropped.clear()  # Python code that ran now would swallow a Ctrl-C
    sys.setprofile(None)
    assert calls == []
