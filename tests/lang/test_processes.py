"""The language under Ctrl-C, signal handlers, forks, copies and the end of the process."""

import copy
import itertools
import pickle

import numpy as np
import pytest
from support.interrupting import ctrl_c_at_each_place, interrupted
from support.standin import run_script

import ricci.lang

SOURCE = "fn f<N>(x: f32[N], at: i32[N]) -> f32[N] { gather(x, at) + 1 }"
PROLOGUE = f"""
import atexit, os, threading, numpy as np, ricci.lang
f = ricci.lang.loads({SOURCE!r}, backend="ptx").f
def show(n):
    print(f(np.ones(n, "f4"), np.zeros(n, "i4")).numpy().sum(), flush=True)
"""


def total(function, value, count=3):
    return function(np.full(count, value, "f4"), ricci.zeros(count, "int32"), donate="x").numpy().sum()


@pytest.mark.parametrize("backend", ["numpy", "ptx"])
def test_ctrl_c_reaches_the_caller_and_spoils_no_later_call(device, backend):
    function = ricci.lang.loads(SOURCE, backend=backend).f
    total(function, 1)
    for place in ctrl_c_at_each_place("lang", lambda: total(function, 1)):
        assert total(function, place) == 3 * (place + 1)


@pytest.mark.parametrize("handler", ["ctrl_c", "call"])
def test_a_first_call_can_be_interrupted(reference, handler):
    def interrupt():
        if handler == "ctrl_c":
            raise KeyboardInterrupt
        return total(function, 4)

    for place in itertools.count(0, 61):
        function = ricci.lang.loads(SOURCE, backend="ptx").f
        try:
            with interrupted("lang", place, interrupt) as results:
                assert total(function, 1) == 6
        except KeyboardInterrupt:
            assert total(function, 2) == 9
            continue
        if not results:
            break
        assert results == [15]
    assert place > 200


def test_a_signal_handler_may_call_the_function_that_it_interrupts(device):
    function = ricci.lang.loads(SOURCE, backend="ptx").f
    total(function, 1)
    for place in itertools.count():
        with interrupted("lang", place, lambda: total(function, 4)) as results:
            assert total(function, 1) == 6
        if not results:
            break
        assert results == [15]
    assert place > 3


def test_first_calls_after_the_main_thread_has_ended(device):
    script = """
atexit.register(show, 3)
threading.Thread(target=lambda: (threading.main_thread().join(), show(2))).start()"""
    where = "cpu" if device.is_reference else "cuda"
    assert run_script(PROLOGUE + script, library=None, RICCI_DEVICE=where) == "4.0\n6.0\n"


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_finalizer_at_exit_gets_its_result_or_a_clear_error(is_warm):
    script = f"""
class Last:
    def __del__(self, f=f, Error=ricci.RicciError, arguments=(np.ones(4, "f4"), np.zeros(4, "i4")), write=os.write):
        try:
            write(1, b"%d" % f(*arguments).numpy().tolist()[0])
        except Error as error:
            write(1, str(error).encode())
last = Last()
{"show(1)" * is_warm}"""
    output = run_script(PROLOGUE + script, library=None, RICCI_DEVICE="cpu")
    assert output.endswith(("\n2", "as from an atexit handler.")), output


def test_a_child_can_compile_while_another_thread_was_compiling_at_the_fork():
    script = """
import signal
show(1)
is_held, is_over = threading.Event(), threading.Event()
def hold():
    with f._caller.lock, ricci.lang.gpu.faults._lock:
        is_held.set()
        is_over.wait()
threading.Thread(target=hold).start()
is_held.wait()
if not (child := os.fork()):
    signal.alarm(60)
    show(2)
    os._exit(0)
os.waitpid(child, 0)
is_over.set()"""
    assert run_script(PROLOGUE + script, library=None, RICCI_DEVICE="cpu") == "2.0\n4.0\n"


def test_copies_and_pickles(reference):
    module = ricci.lang.loads(SOURCE)
    total(module.f, 1)
    assert total(copy.deepcopy(module).f, 1) == total(copy.copy(module.f), 1) == 6
    for loaded in (module, module.f):
        with pytest.raises(ricci.ArgumentError, match="Send its path or its text"):
            pickle.dumps(loaded)
    for fail in (
        lambda: ricci.lang.loads("fn"),
        lambda: module.g,
        lambda: module.f(np.ones(1, "f4"), np.ones(1, "i4")),
    ):
        with pytest.raises(ricci.RicciError) as caught:
            fail()
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(copy.deepcopy(caught.value)) == str(caught.value)
