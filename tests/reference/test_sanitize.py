"""`ricci.sanitize` itself: its options and reports, streams, NaNs and `last_write`."""

import copy
import pickle
import warnings

import numpy as np
import pytest
from support import hazards
from support.compiling import require_nvrtc
from support.kernels import from_ptx
from support.standin import run_script
from support.threads import in_another_thread

import ricci

pytestmark = pytest.mark.usefixtures("reference")

OWN_WORD = "mad.wide.u32 %d1, %r0, 4, %d0;"
RACE = "st.global.u32 [%d0], %r0;"
INCREMENT = f"{OWN_WORD} ld.global.u32 %r1, [%d1]; add.u32 %r1, %r1, 1; st.global.u32 [%d1], %r1;"
SOURCE = """extern "C" __global__ void reverse(int* x) {
    __shared__ int tile[64];
    tile[threadIdx.x] = x[threadIdx.x];
    x[threadIdx.x] = tile[63 - threadIdx.x];
}
extern "C" __global__ void ratio(const float* x, float* y) {
    int i = blockIdx.y * 32 + threadIdx.x;
    float shifted = x[i] - 2;
    y[i] = shifted / (x[i] - 2 * x[i] + 2);
}
"""


@pytest.fixture
def compiled(tmp_path):
    require_nvrtc()
    (tmp_path / "kernels.cu").write_text(SOURCE)
    return ricci.compile(tmp_path / "kernels.cu")


def test_a_report_has_both_accesses_the_variable_and_the_cure(compiled):
    with pytest.raises(ricci.HazardError) as raised, ricci.sanitize():
        compiled["reverse"][1, 64](ricci.zeros(64, "int32"))
    lines = str(raised.value).splitlines()
    assert lines[0] == "reverse: race in shared memory, 128 bytes into reverse::tile."
    assert lines[1].startswith("  read by block (0, 0, 0), thread (31, 0, 0)") and lines[1].endswith("kernels.cu:4)")
    assert lines[2] == "     4 | x[threadIdx.x] = tile[63 - threadIdx.x];"
    assert lines[4].startswith("  write by block (0, 0, 0), thread (32, 0, 0)") and lines[4].endswith("kernels.cu:3)")
    assert lines[-1] == "Put __syncthreads() between them."


def test_the_error_is_a_cuda_error_that_pickles():
    with pytest.raises(ricci.CudaError) as raised, ricci.sanitize():
        from_ptx(INCREMENT)[1, 1](ricci.empty(1, "int32"))
    again = pickle.loads(pickle.dumps(raised.value))
    assert (type(again), again.kind, str(again)) == (ricci.HazardError, "uninitialized", str(raised.value))


def test_nothing_is_checked_outside_the_block_or_in_another_thread():
    kernel, x = from_ptx(RACE), ricci.zeros(1, "int32")
    with ricci.sanitize():
        in_another_thread(kernel[1, 32], x)
    assert x.numpy()[0] == 31
    kernel[1, 16](x)
    assert x.numpy()[0] == 15


def test_the_variable_checks_a_whole_run(monkeypatch):
    monkeypatch.setenv("RICCI_SANITIZE", "1")
    with pytest.raises(ricci.HazardError):
        from_ptx(RACE)[1, 32](ricci.zeros(1, "int32"))
    with ricci.sanitize(ignore="race"):
        from_ptx(RACE)[1, 32](ricci.zeros(1, "int32"))
    ricci.synchronize()


def test_a_warned_kind_lets_the_kernel_finish_and_others_still_stop_it():
    x = ricci.zeros(1, "int32")
    with ricci.sanitize(warn=["race"]):
        with pytest.warns(RuntimeWarning, match="race in global memory") as caught:
            from_ptx(RACE)[3, 64](x)
        assert (len(caught), caught[0].filename, x.numpy()[0]) == (1, __file__, 63)
        with pytest.raises(ricci.HazardError, match="uninitialized"):
            from_ptx(INCREMENT)[1, 1](ricci.empty(1, "int32"))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"warn": "races"}, "Did you mean 'race'"),
        ({"ignore": [1]}, "names kinds of hazard"),
        ({"ignore": None}, "got None"),
        ({"warn": "sync", "ignore": ["sync"]}, "in both"),
        ({"seed": 1.5}, "an int or None"),
        ({"nan": "yes"}, "True or False"),
    ],
)
def test_wrong_options(options, words):
    with pytest.raises(ricci.ArgumentError, match=words):
        ricci.sanitize(**options)


def test_a_block_cannot_be_copied_or_entered_twice():
    with ricci.sanitize() as block:
        with pytest.raises(ricci.ArgumentError, match="cannot be copied"):
            copy.copy(block)
        with pytest.raises(ricci.ArgumentError, match="already open"):
            block.__enter__()


def test_a_seed_shuffles_warps_and_blocks_and_repeats():
    kernel = from_ptx("""mov.u32 %r1, %ctaid.x; mad.lo.u32 %r1, %r1, 128, %r0; atom.global.add.u32 %r2, [%d0], 1;
        mad.wide.u32 %d1, %r2, 4, %d0; st.global.u32 [%d1+4], %r1;""")

    def order(seed):
        with ricci.sanitize(seed=seed):
            kernel[4, 128](x := ricci.zeros(513, "int32"))
        assert sorted(x.numpy()[1:]) == list(range(512))
        return tuple(x.numpy()[1::32])

    assert order(None) == tuple(range(0, 512, 32))
    orders = [order(seed) for seed in (0, 1, -1, 2**70)]
    assert len({order(None), *orders}) == 5 and orders == [order(seed) for seed in (0, 1, -1, 2**70)]
    assert any(each[0] >= 128 for each in orders)


# Unwritten arrays


def fill_by_kernel(x):
    from_ptx(f"{OWN_WORD} st.global.u32 [%d1], -1;")[1, 8](x)


WRITERS = {
    "fill": lambda x: x.fill(-1),
    "copy": lambda x: x.copy_from(np.full(8, -1, "int32")),
    "copy on the device": lambda x: x.copy_from(ricci.array(np.full(8, -1, "int32"))),
    "halves": lambda x: (x[:3].fill(-1), x[3:].fill(-1)),
    "NumPy view": lambda x: np.asarray(x).fill(-1),
    "DLPack": lambda x: __import__("torch").from_dlpack(x).fill_(-1),
    "kernel": fill_by_kernel,
    "raw address": lambda x: fill_by_kernel(x.ptr),
}


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("writer", WRITERS)
def test_every_way_of_writing_counts_even_with_the_bits_of_an_empty_array(writer, is_inside):
    if writer == "DLPack":
        pytest.importorskip("torch")
    x = ricci.empty(8, "int32")
    if not is_inside:
        WRITERS[writer](x)
    with ricci.sanitize():
        if is_inside:
            WRITERS[writer](x)
        from_ptx(INCREMENT)[1, 8](x)
    assert not x.numpy().any()


def test_a_copy_carries_unwritten_bytes_along():
    x, y = ricci.empty(8, "int32"), ricci.empty(8, "int32")
    x[:7].fill(1)
    y.copy_from(x)
    with ricci.sanitize():
        from_ptx(INCREMENT)[1, 7](y)
        with pytest.raises(ricci.HazardError, match="28 bytes into argument 1"):
            from_ptx(INCREMENT)[1, 8](y)


def test_a_graph_is_checked_after_its_array_is_closed():
    x = ricci.zeros(8, "int32")
    batch, view = ricci.Batch(), x[:]
    batch.add(from_ptx(INCREMENT)[1, 8], view)
    graph = batch.graph()
    view.close()
    with ricci.sanitize():
        graph.launch()
    assert x.numpy().tolist() == [1] * 8


# Streams


def increment_on(stream, target):
    from_ptx(INCREMENT).configure(1, 8, stream=stream)(target)


ORDERS = {
    "event": lambda first, second: second.wait(first.record()),
    "stream": lambda first, second: second.wait(first),
    "host waits for the stream": lambda first, second: first.synchronize(),
    "host waits for an event": lambda first, second: first.record().synchronize(),
    "host waits for the device": lambda first, second: ricci.synchronize(),
    "third stream": lambda first, second: ((third := ricci.Stream()).wait(first), second.wait(third)),
}


@pytest.mark.parametrize("order", [*ORDERS, "none", "the wrong way", "an older event"])
def test_raw_addresses_on_two_streams_need_an_order(order):
    x, first, second = ricci.zeros(8, "int32"), ricci.Stream(), ricci.Stream()
    with ricci.sanitize():
        older = first.record()
        increment_on(first, x.ptr)
        if order in ORDERS:
            ORDERS[order](first, second)
            increment_on(second, x.ptr)
            return
        if order != "none":
            first.wait(second) if order == "the wrong way" else second.wait(older)
        with pytest.raises(ricci.HazardError, match="race between streams") as raised:
            increment_on(second, x.ptr)
    assert raised.value.kind == "stream"


def test_ricci_orders_arrays_by_itself_and_other_bytes_need_no_order():
    x, y, streams = ricci.zeros(8, "int32"), ricci.zeros(16, "int32"), [ricci.Stream(), ricci.Stream()]
    with ricci.sanitize():
        for number, stream in enumerate(streams):
            increment_on(stream, x)
            increment_on(stream, y.ptr + 32 * number)
        assert (x.numpy() == 2).all()


@pytest.mark.parametrize("use", [lambda x: x.numpy(), lambda x: x.fill(0), lambda x: x.copy_from(np.zeros(8, "int32"))])
def test_a_copy_races_with_a_kernel_on_another_stream(use):
    x, stream = ricci.zeros(8, "int32"), ricci.Stream()
    with ricci.sanitize():
        increment_on(stream, x.ptr)
        with pytest.raises(ricci.HazardError, match=r"write by k, at PTX line(.|\n)*by a (copy|fill)"):
            use(x)
        stream.synchronize()
        assert (x.numpy() == 1).all()


def test_memory_that_is_allocated_again_starts_afresh():
    with ricci.sanitize():
        for stream in [ricci.Stream() for _ in range(8)]:
            with stream:
                x = ricci.zeros(8, "int32")
            increment_on(stream, x.ptr)
            del x


def test_a_metric_ring_orders_its_streams_through_memory():
    with ricci.MetricRing(256) as ring, ricci.sanitize():
        for step, stream in enumerate([ricci.Stream() for _ in range(12)]):
            with stream:
                ring.record("x", ricci.zeros(5 + step, "int32"), step)
            assert [each.step for each in ring.drain()] == [step]


# Views


@pytest.mark.parametrize(
    "view", [np.s_[::2, :], np.s_[:, 1:6], np.s_[1::2, ::3], np.s_[::-1, 5:1:-2], np.s_[2:3, 4], np.s_[1:3, None, 2:4]]
)
def test_exactly_the_elements_of_a_strided_view_may_be_touched(view):
    whole = np.arange(32, dtype="int32").reshape(4, 8)
    part = whole[view]
    for element in range(part.min(), part.max() + 1):
        kernel = from_ptx(f"ld.global.u32 %r1, [%d0+{4 * (element - part.flat[0])}];")
        with warnings.catch_warnings(record=True) as caught, ricci.sanitize(warn="bounds"):
            warnings.simplefilter("always")
            kernel[1, 1](ricci.strided(part))
        assert bool(caught) == (element not in part)


# NaNs


def test_the_first_nan_is_named(compiled):
    x, y = np.arange(64, dtype="float32")[::-1].copy(), np.zeros(64, "float32")
    x[0] = np.nan  # this one is only passed on
    with ricci.sanitize():
        compiled["ratio"][(1, 2), 32](x, y)
    with pytest.raises(ricci.HazardError) as raised, ricci.sanitize(nan=True):
        compiled["ratio"][(1, 2), 32](x, y)
    assert raised.value.kind == "nan"
    assert "div.rn.f32 makes a NaN from 0, 0.\n  in block (0, 1, 0), thread (29, 0, 0)" in str(raised.value)
    assert "kernels.cu:9" in str(raised.value)


MMA = """mov.b32 %r1, {a}; mov.b32 %r2, 0; mov.f32 %f0, 0.0;
    mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32
    {{%f0, %f1, %f2, %f3}}, {{%r1, %r1}}, {{%r2}}, {{%f0, %f0, %f0, %f0}};"""


@pytest.mark.parametrize(
    ("code", "makes_nan"),
    [
        ("lg2.approx.f32 %f1, -1.0;", True),
        ("mov.f32 %f1, 0f7F800000; sub.f32 %f1, %f1, %f1;", True),
        ("add.f32 %f1, 0f7FC00000, 1.0;", False),
        ("div.rn.f32 %f1, 1.0, 0.0;", False),
        ("sqrt.rn.f64 %d1, -1.0;", True),
        ("mov.b32 %r1, 0x7C007E00; sub.f16x2 %r2, %r1, %r1;", True),
        ("mov.b32 %r1, 0x3C007E00; sub.f16x2 %r2, %r1, %r1;", False),
        (MMA.format(a=0x7C00), True),
        (MMA.format(a=0x7E00), False),
    ],
)
def test_which_instructions_make_a_nan(code, makes_nan):
    with warnings.catch_warnings(record=True) as caught, ricci.sanitize(nan=True, warn="nan"):
        warnings.simplefilter("always")
        from_ptx(code)[1, 32](ricci.zeros(1, "int32"))
    assert len(caught) == makes_nan


# last_write


def test_last_write_names_the_thread_and_the_line(compiled):
    x, y = np.full(64, 5, "float32"), ricci.zeros((3, 32), "float32")
    with ricci.sanitize() as run:
        compiled["ratio"][(1, 2), 32](x, y)
        from_ptx(f"{OWN_WORD} red.global.add.u32 [%d1], 0;")[3, 2](y)
        y[0][9:10].fill(0)
    write = run.last_write(y, (1, 7))
    assert (write.kernel, write.block, write.thread, write.line) == ("ratio", (0, 1, 0), (7, 0, 0), 9)
    assert write.file.endswith("kernels.cu") and write == run.last_write(y, 39) == run.last_write(y[1], -25)
    assert run.last_write(np.asarray(y).T, (7, 1)) == write
    assert run.last_write(y, 1)[:3] == ("k", (2, 0, 0), (1, 0, 0))
    assert run.last_write(y, (0, 9)) is run.last_write(y, (2, 0)) is run.last_write(x, 0) is None
    for index, words in ((96, "outside"), ((0, 32), "outside"), ((1,), "one for each axis"), (1.0, "is an int")):
        with pytest.raises(ricci.ArgumentError, match=words):
            run.last_write(y, index)


@pytest.mark.parametrize("start", [0, 1, 4, 33])
def test_last_write_in_a_host_array_at_any_alignment(start):
    x = np.zeros(400, "int32")[start:]
    with ricci.sanitize() as run:
        from_ptx(INCREMENT)[1, 300](x)
        from_ptx(INCREMENT)[1, 64](x[100:])
    wanted = [*range(100), *range(64), *range(164, 300)]
    assert [run.last_write(x, at).thread[0] for at in range(300)] == wanted and run.last_write(x, 300) is None


def test_memory_follows_the_bytes_touched_and_not_the_arrays_size():
    script = """
import resource, numpy as np, ricci
from support.kernels import from_ptx
with ricci.sanitize():
    kernel = from_ptx("mad.wide.u32 %d1, %r0, 1048576, %d0; ld.global.u32 %r1, [%d1];")
    x = np.zeros(1 << 30, "uint8")
    kernel[1, 1](x)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    kernel[500, 1024](x)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    assert int(run_script(script, cwd=hazards.FOLDER.parents[1])) < 50_000


def test_a_dependent_launch_races_in_a_host_array_too():
    x = np.zeros(64, "int32")[3:]
    with ricci.sanitize():
        from_ptx(INCREMENT)[1, 8](x)
        from_ptx(f"griddepcontrol.wait; {INCREMENT}").configure(1, 8, pdl=True)(x)
        with pytest.raises(ricci.HazardError, match="race with the previous grid in global memory, 0 bytes into"):
            from_ptx(INCREMENT).configure(1, 1, pdl=True)(x[7:])
