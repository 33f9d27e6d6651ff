"""A module's variables are one copy, whatever is instantiated, copied or launched, and on whichever stream."""

import copy
import threading

import pytest
from support import toolkit
from support.compiling import require_nvrtc
from support.effort import turns
from support.standin import run_script

import ricci

SOURCE = """
__device__ int total;
template <int STEP> __global__ void add() {
    extern __shared__ int room[];
    room[0] = STEP;
    atomicAdd(&total, room[0]);
}
"""


@pytest.fixture
def module(device):
    require_nvrtc()
    return ricci.compile(SOURCE)


def adder(module, step, **options):
    return module[f"add<{step}>"].configure(1, 1, shared=60_000, **options)  # which each copy must opt into


def total(module):
    return module.symbol("total", "int32").numpy()[0]


def test_launchers_batches_and_graphs_follow_the_variables(module):
    launcher, replayed, queued, frozen = adder(module, 1), adder(module, 1, replay=True), ricci.Batch(), ricci.Batch()
    frozen.add(launcher)
    graph = frozen.graph()
    for step in (100, 1000, 10_000):
        queued.add(launcher)
        adder(module, step)()
        for run in (launcher, replayed, graph.launch, graph.launch, queued.submit):
            run()
    assert total(module) == 11_115


def test_other_threads_lose_no_write(module, device):
    launcher, batch, counts, done = adder(module, 1), ricci.Batch(), [0, 0], threading.Event()
    batch.add(launcher)

    def keep_launching(index, run):
        with device, ricci.Stream() if index else device:
            while not done.is_set():
                run()
                counts[index] += 1

    threads = [
        threading.Thread(target=keep_launching, args=each) for each in enumerate((launcher, batch.graph().launch))
    ]
    for thread in threads:
        thread.start()
    try:
        for step in range(2, turns(8, 4)):
            adder(module, step)
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert total(module) == sum(counts) and min(counts) > 0


def test_a_child_forked_during_another_threads_launch_can_instantiate():
    require_nvrtc()
    source = SOURCE + 'extern "C" __global__ void wait(volatile int* x) { total = x[1] = 5; while (!x[0]); }'
    script = f"""
import os, threading, time, numpy, ricci
os.environ["RICCI_DEVICE"] = "cpu"
module, words = ricci.compile({source!r}), numpy.zeros(2, "int32")
def read():
    return module.symbol("total", "int32").numpy()[0]
threading.Thread(target=module["wait"][1, 1], args=[words], daemon=True).start()
while not words[1]:
    time.sleep(0.001)
if not os.fork():
    before = read()
    module["add<2>"].configure(1, 1, shared=4)()
    print(read() - before, flush=True)
    os._exit(0)
os.wait()
words[0] = 1
"""
    assert run_script(script) == "2\n"


def test_no_old_copy_stays_loaded(standin):
    before, module = standin.settle(), ricci.compile(SOURCE)
    for step in range(5):
        adder(module, step, replay=True)()
    assert standin.settle() == before + 1


def test_a_captured_graph_stops_an_instantiation_until_it_is_gone(standin):
    module = ricci.compile(SOURCE)
    with ricci.Stream() as stream:
        standin.set(capturing=stream.handle)
        adder(module, 1)()  # instantiating it disturbs no capture
        standin.set(capturing=0)
    with pytest.raises(ricci.ArgumentError, match="a captured graph uses them. Look up every template"):
        adder(module, 2)
    adder(module, 1)()
    standin.destroy_captured_graph()
    adder(module, 2)()


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_shares_the_variables(module, duplicate):
    module.symbol("total", "int32").fill(5)
    kernel, launcher = module["add<1>"], adder(module, 1)
    duplicate(kernel).configure(1, 1, shared=4)()
    duplicate(launcher)()
    assert total(duplicate(module)) == total(module) == 7


PLAIN = """
__constant__ int scale;
%s
extern "C" __global__ void k(int* out) { printf("%%f", sinf(*out)); *out = scale; }
"""


@pytest.mark.parametrize("form", ["-ptx", "-cubin", "-fatbin"])
@pytest.mark.parametrize("is_written", [False, True])
def test_launches_wait_for_each_other_only_if_a_variable_may_be_written(standin, form, is_written):
    source = PLAIN % "" if not is_written else (PLAIN % "__device__ int count;").replace("*out = scale", "++count")
    module = ricci.load(toolkit.nvcc("#include <cstdio>\n" + source, form, "-arch=sm_90"))
    first, second = ricci.Stream(), ricci.Stream()
    for stream in (first, second):
        module["k"].configure(1, 1, stream=stream)(None)
    assert [each["for"] for each in standin.log("wait")] == [first.handle] * is_written
    module.symbol("scale", "int32").fill(1)
    assert second.handle in [each["for"] for each in standin.log("wait")]
