"""What users of other launchers report, each as they would meet it, on every device that runs kernels."""

import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import guarded, kernels
from support.effort import turns
from support.standin import ROOT, run_python

import ricci

SAXPY = ROOT / "examples/saxpy.ptx"
SIGNATURE = "f32 a, const f32* x, f32* y, i32 n"
RAMP = np.arange(64, dtype="float32")
SPIN = "mov.u64 %d1, %globaltimer; AGAIN: mov.u64 %d2, %globaltimer; sub.u64 %d2, %d2, %d1;"
SPIN += "setp.lt.u64 %p0, %d2, 50000000; @%p0 bra AGAIN;"


class Saxpy:
    def __init__(self):
        self.kernel = ricci.load(SAXPY).kernel("saxpy", SIGNATURE)
        self.x, self.y = ricci.array(RAMP), ricci.zeros(64, "float32")
        self.launcher = self.kernel[1, 64]
        self.launcher(0.0, self.x, self.y, 64)  # so that later calls try the fast path

    def gave(self, a):
        np.testing.assert_array_equal(self.y.numpy(), np.float32(a) * RAMP)

    def refuses(self, message, *args):
        with pytest.raises(ricci.ArgumentError, match=message):
            self.launcher(*args)
        self.gave(0)


@pytest.fixture
def saxpy(device):
    return Saxpy()


# Silent wrong answers


@pytest.mark.parametrize("double", [0.1, np.float64(0.1)])
@pytest.mark.parametrize("signature", [SIGNATURE, None])
def test_a_double_for_a_float_is_converted(saxpy, double, signature):
    ricci.load(SAXPY).kernel("saxpy", signature)[1, 64](double, saxpy.x, saxpy.y, 64)
    saxpy.gave(0.1)


def test_a_float64_array_for_a_float_pointer(saxpy):
    saxpy.refuses("argument 2 .*expected float32, got a float64", 1.0, ricci.array(np.ones(64)), saxpy.y, 64)


def test_too_few_arguments(saxpy):
    saxpy.refuses("takes 4 arguments.*got 3", 1.0, saxpy.x, saxpy.y)


@pytest.mark.parametrize(
    "select",
    [lambda x: x[::2], lambda x: x.reshape(8, 8).T, lambda x: np.broadcast_to(x[:1], (64,)), lambda x: x[::-1]],
    ids=["sliced", "transposed", "broadcast", "reversed"],
)
def test_a_view_that_is_not_contiguous(saxpy, select):
    saxpy.refuses("not C-contiguous.*ricci.strided", 1.0, guarded.view(saxpy.x, select), saxpy.y, 32)


@pytest.mark.parametrize("n", [2**31, 2**32 + 64, -(2**31) - 1, np.int64(2**32 + 64), np.uint32(2**31)])
def test_an_integer_that_would_wrap(saxpy, n):
    saxpy.refuses("argument 4 .*2,?147,?483,?647", 1.0, saxpy.x, saxpy.y, n)


@pytest.mark.gpu
def test_no_stream_is_remembered_from_an_earlier_call():
    slow, done = kernels.from_ptx(SPIN)[1, 1], ricci.Stream()
    with done:
        slow(None)
    done.synchronize()
    with ricci.Stream() as busy:
        slow(None)
    assert (done.done, busy.done) == (True, False)
    busy.synchronize()
    slow(None)
    assert (done.done, busy.done, ricci.Event().record().done) == (True, True, False)


# Needless failures


def test_an_empty_array_with_a_null_pointer(saxpy):
    nothing = ricci.empty(0, "float32")
    assert nothing.ptr == 0
    saxpy.launcher(1.0, nothing, nothing, 0)
    saxpy.launcher(1.0, saxpy.x, saxpy.y, 64)
    saxpy.gave(1)


@pytest.mark.parametrize("grid", [0, (1, 0), (5, 1, 0)])
def test_a_grid_of_zero(saxpy, grid):
    saxpy.kernel[grid, 64](1.0, saxpy.x, saxpy.y, 64)
    saxpy.gave(0)


@pytest.mark.parametrize("excess", [0, 4])
def test_static_and_dynamic_shared_memory_just_over_48_kib(device, excess):
    dynamic = (32 << 10) + excess
    body = f"""st.shared.u32 [fixed+16380], 40; st.shared.u32 [rest+{dynamic - 4}], 2; bar.sync 0;
    ld.volatile.shared.u32 %r1, [fixed+16380]; ld.volatile.shared.u32 %r2, [rest+{dynamic - 4}];
    add.u32 %r1, %r1, %r2; st.u32 [%d0], %r1;"""
    kernel = kernels.from_ptx(body, ".shared .align 4 .b8 fixed[16384]; .extern .shared .align 4 .b8 rest[];")
    out = ricci.zeros(1, "uint32")
    kernel.configure(1, 1, shared=dynamic)(out)
    assert (kernel.attributes.shared_bytes, out.numpy()[0]) == (16384, 42)


def test_a_thread_with_no_context(saxpy):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(saxpy.launcher, 3.0, saxpy.x, saxpy.y, 64).result()
    saxpy.gave(3)


def test_a_tensor_on_the_second_gpu():
    if len(ricci.devices()) < 2:
        pytest.skip("needs two GPUs, or the stand-in")
    with ricci.device(1):
        x, out = ricci.array(RAMP), ricci.zeros(64, "float32")
    with ricci.device(0):
        ricci.templates.vector_add()(*[guarded.view(each, lambda whole: whole) for each in (x, x, out)])
    np.testing.assert_array_equal(out.numpy(), 2 * RAMP)


# Bare "invalid value"


@pytest.mark.parametrize(
    ("grid", "message"),
    [(2**31, "x is 2,147,483,648"), ((1, 65536), "y is 65,536.*65,535.*long axis in x"), ((1, 1, 65536), "z is")],
)
def test_a_grid_axis_over_its_limit(saxpy, grid, message):
    with pytest.raises(ricci.ArgumentError, match=f"saxpy: grid {message}"):
        saxpy.kernel[grid, 64]


@pytest.mark.gpu
def test_a_block_that_the_kernels_registers_forbid():
    loads = "".join(f"ld.volatile.u32 %v{each}, [%d0+{4 * each}];" for each in range(120))
    stores = "".join(f"st.volatile.u32 [%d0+{4 * each}], %v{119 - each};" for each in range(120))
    kernel, out = kernels.from_ptx(f".reg .b32 %v<120>; {loads} {stores}"), ricci.zeros(120, "uint32")
    most = kernel.attributes.max_threads
    kernel[1, most](out)
    with pytest.raises(ricci.ArgumentError, match=rf"with 1\d\d registers each.*at most {most}.*smaller block"):
        kernel[1, most + 32](out)
    assert not out.numpy().any()


def test_a_block_that_reqntid_forbids(device):
    with pytest.raises(
        ricci.ArgumentError, match=r"requires the block \(128, 1, 1\) \(.reqntid\), but got \(64, 1, 1\)"
    ):
        kernels.from_ptx("", directives=".reqntid 128")[1, 64]


def test_a_cooperative_grid_too_large(saxpy, device):
    most = saxpy.kernel.occupancy(64) * device.sm_count
    saxpy.launcher = saxpy.kernel.configure(most + 1, 64, cooperative=True)
    saxpy.refuses(f"has {most + 1:,} blocks.*holds {most:,}.*smaller grid", 1.0, saxpy.x, saxpy.y, 64)


# Lifetimes


@pytest.mark.gpu
def test_an_array_dropped_while_another_stream_still_uses_it():
    saxpy, side = Saxpy(), ricci.Stream()
    slow = kernels.from_ptx(SPIN).configure(1, 1, stream=side)
    slow(None)
    saxpy.kernel.configure(1, 64, stream=side)(2.0, saxpy.x, saxpy.y, 64)
    del saxpy.x
    squatters = [ricci.empty(64, "float32").fill(-1) for _ in range(16)]
    assert not side.done
    saxpy.gave(2)
    assert all((each.numpy() == -1).all() for each in squatters)


@pytest.mark.gpu
def test_a_module_and_an_array_collected_during_a_capture(torch):
    y, graph = torch.zeros(1 << 22, device="cuda"), torch.cuda.CUDAGraph()
    kernel = ricci.load(SAXPY).kernel("saxpy", SIGNATURE)
    with torch.cuda.graph(graph):
        x = ricci.empty(len(y), "float32").fill(3)
        address = x.ptr
        kernel.over(len(y))(2.0, x, y, len(y))
        del kernel, x
        gc.collect()
    ricci.synchronize()
    squatter = ricci.zeros(len(y), "float32")
    graph.replay()
    graph.replay()
    assert (y == 12).all()
    assert squatter.ptr != address and not squatter.numpy().any()


@pytest.mark.gpu
def test_a_finalizer_in_another_thread_leaves_a_capture_alone(torch):
    y, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    exports = [ricci.empty(128 << 20, "uint8").__dlpack__()]  # enough that dropping it would wait for the device
    with torch.cuda.graph(graph), ThreadPoolExecutor(1) as pool:
        y += 1
        pool.submit(exports.clear).result()
    graph.replay()
    assert y.tolist() == [1] * 4


@pytest.mark.gpu
def test_what_a_captured_graph_kept_goes_with_it(torch):
    nbytes = ricci.device().total_memory // 16
    for _ in range(20):  # more than the device holds at once
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            first = ricci.empty(nbytes, "uint8")[:4].fill(1)
        graph.replay()
        assert first.numpy().tolist() == [1] * 4
        del graph, first
        ricci.synchronize()


def closed(thing):
    thing.close()
    thing.close()
    return thing


USES_AFTER_CLOSE = {
    "array": lambda s: s.launcher(1.0, closed(s.x), s.y, 64),
    "array in a struct": lambda s: ricci.pack("f32*", closed(s.x)),
    "stream": lambda s: s.kernel.configure(1, 64, stream=closed(ricci.Stream()))(1.0, s.x, s.y, 64),
    "event": lambda s: closed(ricci.Event()).record(),
    "graph": lambda s: closed(ricci.Batch().graph()).launch(),
    "ring": lambda s: closed(ricci.MetricRing()).record("x", s.x),
    "module": lambda s: pickle.dumps(closed(ricci.load(SAXPY))),
}


@pytest.mark.parametrize("name", USES_AFTER_CLOSE)
def test_use_after_close(saxpy, name):
    with pytest.raises(ricci.ArgumentError, match="is closed"):
        USES_AFTER_CLOSE[name](saxpy)
    saxpy.gave(0)


@pytest.mark.parametrize("replay", [False, True])
def test_a_launcher_after_its_module_is_closed(saxpy, replay):
    with ricci.load(SAXPY) as module:
        saxpy.launcher = module["saxpy"].configure(1, 64, replay=replay)
        for _ in range(2):
            saxpy.launcher(0.0, saxpy.x, saxpy.y, 64)
    saxpy.refuses("is closed. Load it again", 1.0, saxpy.x, saxpy.y, 64)


EXIT = f"""
import sys, threading, numpy as np, ricci
kernel = ricci.load({str(SAXPY)!r}).kernel("saxpy", {SIGNATURE!r})
ring, stream, pinned = ricci.MetricRing(), ricci.Stream(), ricci.pinned(4, "int8")
event, capsule, under_way = stream.record(), ricci.zeros(4, "int8").__dlpack__(), threading.Barrier(5)

def launch(x): kernel.over(len(x))(0.0, x, x, len(x))
def churn(x):
    with ricci.Stream():
        launch(ricci.array(x))
def submit(x):
    with ricci.Batch() as batch:
        batch.add(kernel[1, 1], 0.0, x, x, 1)
        ring.record("x", x[:1], batch=batch)
    ring.drain()
def for_ever(work):
    x = ricci.zeros(1 << 16, "float32")
    work(x)
    under_way.wait()
    while True:
        work(x)

for work in (launch, churn, submit, ricci.Array.numpy):
    threading.Thread(target=for_ever, args=(work,), daemon=True).start()
under_way.wait()
sys.exit(7)
"""


@pytest.mark.parametrize("driver", ["cpu", "standin", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_exit_with_live_objects_and_running_threads(driver):
    options = {"library": "standin"} if driver == "standin" else {"library": None, "RICCI_DEVICE": driver}
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda _: run_python("-c", EXIT, **options), range(3))
    assert [(each.returncode, each.stderr) for each in results] == [(7, "")] * 3


def test_eight_threads_launch_together_with_exact_results(device):
    """Each has arguments of its own, and all share the kernel, the launchers and the graphs behind them."""
    kernel, start = ricci.load(SAXPY).kernel("saxpy", SIGNATURE), threading.Barrier(8)
    plain, replayed, rounds = kernel[1, 64], kernel.configure(1, 64, replay=True), turns(2000, 10)

    def work(index):
        with device, ricci.Stream() if index % 2 else device:
            x, y = ricci.array(RAMP), ricci.zeros(64, "float32")
            start.wait()
            for _ in range(rounds):
                plain(float(index), x, y, 64)
                replayed(float(index), x, y, 64)
                with ricci.Batch() as batch:
                    batch.add(plain, float(index), x, y, 64)
                    batch.add(plain, 1.0, x, y, 64)
            return y.numpy()

    with ThreadPoolExecutor(8) as pool:
        for index, result in enumerate(pool.map(work, range(8))):
            np.testing.assert_array_equal(result, rounds * (3 * index + 1) * RAMP)
