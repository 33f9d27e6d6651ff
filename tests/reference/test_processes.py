"""The reference device under signal handlers, Ctrl-C, forks and the end of the process."""

import gc
import itertools
import sys

import numpy as np
import pytest
from support.interrupting import ctrl_c, interrupted, signalled
from support.kernels import HEADER, ptx
from support.standin import run_script

import ricci
from ricci.reference.driver import library
from ricci.reference.state import heap

COUNT = ptx("red.global.add.u32 [%d0], 1;")
# Counts its start in word 1, waits for word 0, and counts its end in word 2.
WAIT = ptx(
    """red.global.add.u32 [%d0+4], 1; W: ld.volatile.global.u32 %r1, [%d0]; setp.eq.u32 %p0, %r1, 0; @%p0 bra W;
    red.global.add.u32 [%d0+8], 1;"""
)
# Uses a variable of its own and the heap, to add 7 to word 0.
EVERYTHING = ptx(
    """.global .u32 seven = 7; .global .u64 pointer = seven; ld.global.u64 %d2, [pointer]; ld.global.u32 %r1, [%d2];
    mov.u64 %d1, 64; call (%d2), malloc, (%d1); st.u32 [%d2], %r1; ld.u32 %r1, [%d2]; call free, (%d2);
    red.global.add.u32 [%d0], %r1;""",
    ".extern .func (.param .b64 block) malloc(.param .b64 size);\n.extern .func free(.param .b64 block);\n",
)


def batched(launcher, arrays):
    batch = ricci.Batch()
    for each in arrays:
        batch.add(launcher, each)
    return batch


ROUTES = {
    "plain": lambda kernel, arrays: [kernel[1, 1](each) for each in arrays],
    "replay": lambda kernel, arrays: [kernel.configure(1, 1, replay=True)(each) for each in arrays],
    "batch": lambda kernel, arrays: batched(kernel[1, 1], arrays).submit(),
    "graph": lambda kernel, arrays: batched(kernel[1, 1], arrays).graph().launch(),
}


def at_each_place(action, handler, folder="reference"):
    """Yields after each run of `action`, with `handler` one place later each time. Yields whether Ctrl-C came out."""
    for place in itertools.count():
        try:
            with interrupted(folder, place, handler) as calls:
                action()
        except KeyboardInterrupt:
            yield True
            continue
        if not calls:
            assert place > 3
            return
        yield False


@pytest.mark.parametrize("outer", ROUTES)
@pytest.mark.parametrize("inner", ROUTES)
def test_a_handler_launches_inside_a_running_kernel(reference, outer, inner):
    wait, count = ricci.load(WAIT)["k"], ricci.load(COUNT)["k"]
    first, second = np.zeros(3, "uint32"), np.zeros(3, "uint32")
    with signalled(lambda: first[1], lambda: ROUTES[inner](count, [first[:1], second[:1]])):
        ROUTES[outer](wait, [first, second])
    assert first.tolist() == second.tolist() == [1, 1, 1]


@pytest.mark.parametrize("replay", [False, True])
def test_a_handler_launches_inside_repeat(reference, replay):
    launcher, words, other = ricci.load(WAIT)["k"].configure(1, 1, replay=replay), *np.zeros((2, 3), "uint32")

    def handler():
        words[0] = other[0] = 1
        launcher.repeat(20, other)

    with signalled(lambda: words[1], handler):
        launcher.repeat(40, words)
    assert (words.tolist(), other.tolist()) == ([1, 40, 40], [1, 20, 20])


def test_a_handler_may_fault_free_and_close_under_a_running_kernel(reference):
    module, words = ricci.load(WAIT), ricci.zeros(3, "uint32")
    view, others = np.asarray(words), [ricci.zeros(9, "uint32") for _ in range(50)]

    def handler():
        with pytest.raises(ricci.CudaError, match="out-of-bounds"):
            module["k"][1, 1](np.zeros(1, "uint32"))
        others.clear()
        module.close()
        view[0] = 1

    with signalled(lambda: view[1], handler):
        module["k"][1, 1](words)
    assert view.tolist() == [1, 1, 1]


@pytest.mark.parametrize("route", ROUTES)
def test_a_handler_launches_at_every_place_of_a_launch(reference, route):
    kernel, outer, inner = ricci.load(EVERYTHING)["k"], np.zeros((2, 1), "uint32"), np.zeros(1, "uint32")
    kernel[1, 1](np.zeros(1, "uint32"))
    places = len(list(at_each_place(lambda: ROUTES[route](kernel, outer), lambda: ROUTES[route](kernel, [inner]))))
    assert (outer.ravel().tolist(), inner[0]) == ([7 * (places + 1)] * 2, 7 * places)


def test_a_fault_in_a_handler_does_not_replace_the_one_being_reported(reference):
    trap, overrun = (ricci.load(ptx(body))["k"][1, 1] for body in ("trap;", "st.u32 [%d0+8], 1;"))

    def fault(launcher, message):
        with pytest.raises(ricci.CudaError, match=message):
            launcher(np.zeros(1, "uint32"))

    assert not any(at_each_place(lambda: fault(trap, "ran trap"), lambda: fault(overrun, "4 bytes past the end")))


@pytest.mark.parametrize("route", [*ROUTES, "cooperative"])
def test_ctrl_c_at_every_place_of_a_launch_arrives_and_leaks_nothing(reference, route):
    kernel, words = ricci.load(EVERYTHING)["k"], np.zeros((2, 1), "uint32")
    launch = ROUTES.get(route, lambda kernel, arrays: kernel.configure(1, 1, cooperative=True)(arrays[0]))
    launch(kernel, words)
    gc.collect()
    reference.synchronize()
    before = reference.memory_info(), len(heap.live)
    for has_arrived in at_each_place(lambda: launch(kernel, words), ctrl_c):
        assert has_arrived
    gc.collect()
    assert (reference.memory_info(), len(heap.live)) == before
    with pytest.raises(ricci.CudaError, match="out-of-bounds"):  # the arrays are no longer lent
        kernel[1, 1](words.ctypes.data)


@pytest.mark.parametrize("handler", ["ctrl_c", "launch"])
def test_a_variable_gets_its_first_value_once_whatever_interrupts(reference, monkeypatch, handler):
    monkeypatch.setattr(library, "_MAX_BYTES_CHECKED_AT_LOAD", 0)  # as in a large module
    code = (
        HEADER
        + """.entry first() { ret; }
        .entry k(.param .u64 out) { .reg .b64 a; .reg .b32 v; .global .u32 n = 7; .global .u64 p = n;
        ld.global.u64 a, [p]; atom.global.add.u32 v, [a], 1; ld.param.u64 a, [out]; red.global.max.u32 [a], v; }"""
    )
    for place in itertools.count():
        module, word = ricci.load(code), np.zeros(1, "uint32")

        def launch(module=module, word=word):
            module["k"][1, 1](word)

        try:
            with interrupted("reference/decoder/module", place, ctrl_c if handler == "ctrl_c" else launch) as calls:
                launch()
        except KeyboardInterrupt:
            word[0] = 0
            launch()
            assert word[0] == 7, place
            continue
        assert word[0] == 7 + len(calls), place
        if not calls:
            break
    assert place > 20


@pytest.mark.parametrize("folder", ["reference", "ptx", "runtime"])
def test_ctrl_c_at_every_place_of_a_modules_life_arrives(reference, folder):
    code = HEADER + ".global .u32 g = 1;\n.entry k() { ret; }"

    def live():
        with ricci.load(code) as module:
            module["k"][1, 1]()

    live()
    gc.collect()
    reference.synchronize()
    before = reference.memory_info()
    assert all(at_each_place(live, ctrl_c, folder))
    gc.collect()
    reference.synchronize()
    assert reference.memory_info() == before


def test_dropping_a_kernel_runs_no_python_that_could_swallow_ctrl_c(reference):
    module, calls = ricci.load(COUNT), []
    kernel = module.kernel("k", "u32*")
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    del kernel, module
    gc.collect()
    sys.setprofile(None)
    assert not [each for each in calls if "weakref" in each.co_filename or "ricci" in each.co_filename]


BESIDE_A_THREAD = f"""
import os, signal, threading, time, numpy as np, ricci
signal.alarm(60)
module, words, mine = ricci.load({WAIT!r}), np.zeros(3, "uint32"), np.array([1, 0, 0], "uint32")
launcher = module["k"][1, 1]
threading.Thread(target=launcher, args=[words], daemon=True).start()
while not words[1]:
    time.sleep(0.001)
"""


def test_a_child_launches_though_another_thread_was_running_a_kernel():
    script = """
if not os.fork():
    signal.alarm(60)
    launcher(mine)
    print(*mine, *words, flush=True)
    os._exit(0)
os.wait()
"""
    assert run_script(BESIDE_A_THREAD + script, RICCI_DEVICE="cpu") == "1 1 1 0 1 0\n"


def test_a_finalizer_at_exit_launches_though_a_daemon_was_running_a_kernel():
    script = """
class Last:
    def __del__(self, launcher=launcher, mine=mine, write=os.write):
        launcher(mine)
        write(1, b"%d" % mine[2])
last = Last()
"""
    assert run_script(BESIDE_A_THREAD + script, RICCI_DEVICE="cpu") == "1"


def test_a_child_uses_a_module_that_another_thread_was_loading():
    script = f"""
import os, signal, sys, threading, numpy as np, ricci
module, word = ricci.load({COUNT!r}), np.zeros(1, "uint32")
launcher, is_inside = module["k"][1, 1], threading.Event()

def stall(frame, event, _):
    if frame.f_code.co_name == "_library_in_use":
        is_inside.set()
        threading.Event().wait()

threading.setprofile(stall)
threading.Thread(target=launcher, args=[word], daemon=True).start()
assert is_inside.wait(60)
if not os.fork():
    signal.alarm(60)
    launcher(word)
    print(*word, flush=True)
    os._exit(0)
os.wait()
"""
    assert run_script(script, RICCI_DEVICE="cpu") == "1\n"
