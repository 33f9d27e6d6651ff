"""Many threads in the core at once. These prove most without the GIL, and under `make sanitize-threads`."""

import contextlib
import os
import sys
import sysconfig
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.compiling import require_nvrtc
from support.standin import ROOT, run_script

import ricci
from ricci.lang.ir import attention_terms

THREADS, LENGTH = 8, 32
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
ROUNDS = 400 if FREE_THREADED else 40
free_threaded = pytest.mark.skipif(not FREE_THREADED, reason="needs a Python without the GIL")

# The stand-in driver runs a kernel of this name too.
VECTOR_ADD = """.version 7.0
.target sm_70
.address_size 64
.visible .entry vector_add(.param .u64 a, .param .u64 b, .param .u64 out, .param .u64 n) {
    .reg .u32 %i; .reg .u64 %at; .reg .f32 %x, %y;
    mov.u32 %i, %tid.x;
    ld.param.u64 %at, [a]; mad.wide.u32 %at, %i, 4, %at; ld.global.f32 %x, [%at];
    ld.param.u64 %at, [b]; mad.wide.u32 %at, %i, 4, %at; ld.global.f32 %y, [%at];
    add.f32 %x, %x, %y;
    ld.param.u64 %at, [out]; mad.wide.u32 %at, %i, 4, %at; st.global.f32 [%at], %x;
    ret;
}"""


def load(name="vector_add"):
    module = ricci.load(VECTOR_ADD.replace("vector_add", name))
    return module, module.kernel(name, "const f32* a, const f32* b, f32* out, u64 n")


def ramp():
    return ricci.array(np.arange(LENGTH, dtype="float32"))


def together(*jobs):
    """Runs each job in a thread of its own, on the current device, and gives their results."""
    start, device = threading.Barrier(len(jobs)), ricci.device()

    def run(job):
        start.wait()
        with device:
            return job()

    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(run, jobs))


def repeated(step, times=ROUNDS):
    return lambda: [step() for _ in range(times)][-1]


def until_closed(launch):
    def step():
        try:
            launch()
        except ricci.RicciError as error:
            assert "closed" in str(error)

    return repeated(step)


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.parametrize("way", ["indexed", "shared launcher", "with stream", "stream=", "replay", "batch", "numpy n"])
def test_eight_threads_that_share_a_kernel_get_exact_results(any_device, way):
    kernel, shared = load()[1], ramp()
    launcher, rounds = kernel[1, LENGTH], 10 if any_device.is_reference else ROUNDS

    def add_up():
        total, stream, batch = ricci.zeros(LENGTH, "float32"), ricci.Stream(), ricci.Batch()
        launch = {
            "indexed": lambda *args: kernel[1, LENGTH](*args),
            "stream=": kernel.configure(1, LENGTH, stream=stream),
            "replay": kernel.configure(1, LENGTH, stream=stream, replay=True),
            "batch": lambda *args: (batch.add(launcher, *args), batch.submit()),
        }.get(way, launcher)
        with stream if way in ("with stream", "batch") else contextlib.nullcontext():
            for _ in range(rounds):
                launch(total, shared, total, np.uint64(LENGTH) if way == "numpy n" else LENGTH)
        return total.numpy()

    for total in together(*[add_up] * THREADS):
        np.testing.assert_array_equal(total, np.arange(LENGTH) * rounds)


def test_a_write_waits_for_the_last_read_of_every_thread(standin):
    kernel, shared = load("logged")[1], ramp()
    streams = [ricci.Stream() for _ in range(THREADS)]

    def reader(stream):
        launch, out = kernel.configure(1, LENGTH, stream=stream), ricci.empty(LENGTH, "float32")
        return repeated(lambda: launch(shared, shared, out, LENGTH), 5)

    readers = [reader(each) for each in streams]
    for _ in range(ROUNDS // 10):
        together(*readers)
        standin.log()
        kernel[1, LENGTH](0, 0, shared, LENGTH)
        assert {each["for"] for each in standin.log("wait")} == {each.handle for each in streams}


@pytest.mark.parametrize("victim", ["array", "stream", "module"])
def test_what_a_launch_uses_may_be_closed_by_another_thread(standin, victim):
    def make():
        (module, kernel), stream = load(), ricci.Stream()
        launcher = kernel.configure(1, LENGTH, stream=stream)
        # ThreadSanitizer cannot see that a list orders the hand-over. It does see the lock that `zeros` takes.
        return {"array": ricci.zeros(LENGTH, "float32"), "stream": stream, "module": module, "launcher": launcher}

    latest, shared = [make()], ramp()

    def launch():
        made = latest[0]
        made["launcher"](shared, shared, made["array"], LENGTH)

    def replace():
        old, latest[0] = latest[0], make()
        old[victim].close()

    together(repeated(replace, ROUNDS // 10), *[until_closed(launch)] * 3)
    launch()
    np.testing.assert_array_equal(latest[0]["array"].numpy(), 2 * np.arange(LENGTH))


def test_streams_and_memory_come_and_go_while_others_look_them_up(standin):
    kernel, shared, handles, views = load()[1], ramp(), [0], [ricci.pinned(LENGTH, "float32").numpy()]

    def churn():
        with ricci.Stream() as stream:
            out, pinned = ricci.empty(LENGTH, "float32"), ricci.pinned(LENGTH, "float32")
            handles[0], views[0] = stream.handle, np.asarray(pinned)
            kernel[1, LENGTH](shared, shared, out, LENGTH)
            return out.numpy()

    def look_up():
        kernel.configure(1, LENGTH, stream=handles[0])(shared, shared, ricci.empty(LENGTH, "float32"), LENGTH)
        ricci.array(views[0])

    jobs = [*[repeated(churn, ROUNDS // 4)] * 2, *[repeated(look_up, ROUNDS // 4)] * 2]
    results = together(*jobs, repeated(ricci.device().empty_cache, 5))
    np.testing.assert_array_equal(results[:2], [2 * np.arange(LENGTH)] * 2)


def test_new_types_of_argument_do_not_confuse_other_threads(standin):
    kernel, shared = load()[1], ramp()

    def add_up(count_of):
        total = ricci.zeros(LENGTH, "float32")
        for _ in range(ROUNDS):
            kernel[1, LENGTH](total, shared, total, count_of())
        return total.numpy()

    totals = together(*[lambda: add_up(lambda: LENGTH)] * 2, lambda: add_up(lambda: type("N", (int,), {})(LENGTH)))
    np.testing.assert_array_equal(totals, [np.arange(LENGTH) * ROUNDS] * 3)


def test_a_dict_may_change_while_it_is_read(standin):
    require_nvrtc()
    kernel = ricci.compile("struct P { float* x; double v[2]; }; __global__ void k(P p) {}")["k"]
    fields = {"x": ramp(), "v": [0.5, 0.5]}

    def change():
        fields["v"][:] = [0.25 * len(fields)] * 2
        fields.update(x=ramp(), v=[0.25 * len(fields)] * 2)

    standin.expect([24])
    together(repeated(change), *[repeated(lambda: kernel[1, 1](fields))] * 2)
    sent = [np.frombuffer(bytes.fromhex(each["parameters"][0]))[1:] for each in standin.log("launch")]
    np.testing.assert_array_equal(sent, np.full((2 * ROUNDS, 2), 0.5))


def test_threads_that_compile_attention_share_its_terms():
    made = together(*[lambda: [attention_terms.constant(each, "i32") for each in range(5000)]] * THREADS)
    assert all(terms == made[0] for terms in made)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_busy_threads_hang_neither_a_forked_child_nor_the_exit():
    script = """if True:
        import os, threading, warnings, ricci
        warnings.simplefilter("ignore")
        def spin():
            while True:
                ricci.Stream().close()
        ricci.Stream()
        for _ in range(3):
            threading.Thread(target=spin, daemon=True).start()
        for _ in range(5):
            if not os.fork():
                os._exit(7 if ricci.device("cpu").is_reference else 1)
            print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_script(script, RICCI_DEVICE="cpu").split() == ["7"] * 5


@free_threaded
def test_no_extension_turns_the_gil_on():
    names = [".".join(each.relative_to(ROOT).with_suffix("").parts) for each in (ROOT / "ricci").rglob("*.pyx")]
    assert run_script(f"import sys, {', '.join(names)}; print(sys._is_gil_enabled())") == "False\n"


@free_threaded
@pytest.mark.parametrize("chosen", ["default", "with stream", "stream="])
def test_the_usual_launch_takes_no_lock_and_other_calls_do(standin, chosen):
    kernel, stream, state = load()[1], ricci.Stream(), set()

    def spin_until(name, seconds=20):
        """Neither sleeps nor blocks, which would release the lock."""
        deadline = time.monotonic() + seconds
        while name not in state and time.monotonic() < deadline:
            pass
        return name in state

    class Holder:
        def __cuda_stream__(self):  # Ricci calls it under the lock
            state.add("held")
            seen.extend([spin_until("launched"), spin_until("made an event", 0.2)])
            return 0, 0

    def hold():
        spin_until("warm")
        ricci.Event().record(Holder())

    def launch():
        with stream if chosen == "with stream" else contextlib.nullcontext():
            launcher = kernel.configure(1, LENGTH, stream=stream if chosen == "stream=" else None)
            with contextlib.nullcontext() if chosen == "default" else stream:
                x = ramp()
            for _ in range(3):
                launcher(x, x, x, LENGTH)
            state.add("warm")
            spin_until("held")
            launcher(x, x, x, LENGTH)
            kernel[1, LENGTH], kernel.over(LENGTH), kernel.configure(1, LENGTH)
            state.add("launched")
            ricci.Event()
            state.add("made an event")
        return x.numpy()

    seen = []
    np.testing.assert_array_equal(together(launch, hold)[0], 16 * np.arange(LENGTH))
    assert seen == [True, False]
