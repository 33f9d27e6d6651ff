"""`ricci.capture`."""

import gc
import itertools
import random
import weakref

import numpy as np
import pytest
from support.echo import echo_ptx, writer_ptx
from support.guarded import Guarded
from support.kernels import from_ptx

import ricci
from ricci import templates


def ramp(n=8):
    return ricci.array(np.arange(n, dtype="float32"))


def test_an_upload_a_step_and_a_download_replay_as_one_graph(device):
    given, taken = ricci.pinned(1001, "float32"), ricci.pinned(1, "float32")
    with ricci.capture() as graph:
        x, total = ricci.empty(1001, "float32").copy_from(given), ricci.zeros(1, "float32")
        templates.axpy()(2.0, x, x)
        with ricci.Batch() as batch:
            batch.add(*templates.sum().bind(x, total))
        taken.copy_from(total)
    del x, total
    assert (len(graph), taken.numpy()[0]) == (5, 0)
    for value in (1, 2):
        given.fill(value)
        graph.launch()
        assert taken.numpy()[0] == 3003 * value


@pytest.mark.parametrize("dtype", ["uint8", "float16", "int64", "complex128", "u1,<f4,u2"])
def test_copies_and_fills_take_any_size_and_alignment(device, dtype):
    size = np.dtype(dtype).itemsize
    for n, offset in itertools.product((0, 1, 37, 5000), (0, 1, 4)):
        values = np.frombuffer(random.Random(n).randbytes((n + 9) * size), dtype)
        source, copied, filled = ricci.array(values), ricci.array(values), ricci.array(values)
        element = (1, 2.5, 3) if "," in dtype else 77
        with ricci.capture() as graph:
            copied[offset : offset + n].copy_from(source[4 : 4 + n])
            filled[offset : offset + n].fill(element)
        graph.launch()
        for array, part in ((copied, values[4 : 4 + n]), (filled, np.array(element, dtype))):
            expected = values.copy()
            expected[offset : offset + n] = part
            assert array.numpy().tobytes() == expected.tobytes()


def test_what_needs_the_cpu_is_refused_and_the_capture_goes_on(device):
    x, pinned = ramp(), ricci.pinned(8, "float32")
    with ricci.capture() as graph:
        for call, message in (
            (x.numpy, "copy to or from the host cannot be part of a graph"),
            (pinned.numpy, "CPU's use of an array"),
            (lambda: np.asarray(pinned), "CPU's use of an array"),
            (lambda: ricci.array([1.0]), "ricci.pinned"),
            (lambda: x[:4].copy_from(x[2:6]), "apart from the target"),
            (lambda: templates.adam()(*(ricci.empty(8, "float32") for _ in range(4)), 1), "bias correction"),
            (graph.launch, "still being captured"),
            (ricci.MetricRing, "Call it outside"),
        ):
            with pytest.raises(ricci.ArgumentError, match=message):
                call()
        assert str(x) == repr(x)
        pinned.fill(4)
    graph.launch()
    assert (len(graph), pinned.numpy()[7], x.numpy()[7]) == (1, 4, 7)


def test_an_exception_closes_the_graph_and_ends_the_recording(device):
    x = ramp()
    with pytest.raises(KeyboardInterrupt), ricci.capture() as graph:
        x.fill(9)
        raise KeyboardInterrupt
    assert x.numpy()[1] == 1
    with pytest.raises(ricci.ArgumentError, match="closed"):
        graph.launch()


def test_graphs_repeats_and_captures_nest(device):
    x, step = ricci.zeros(1, "int32"), from_ptx("red.add.u32 [%d0], 1;")[1, 1]
    with ricci.capture() as outer:
        with ricci.capture() as inner:
            step.repeat(3, x)
        inner.launch()
        inner.launch()
    inner.replace(x, other := ricci.zeros(1, "int32"))
    inner.close()
    outer.launch()
    assert (len(outer), x.numpy()[0], other.numpy()[0]) == (6, 6, 0)


def test_a_graph_keeps_its_arrays_exactly_as_long_as_it_lives(reference):
    x = np.zeros(1, "int32")
    with ricci.capture() as graph:
        from_ptx("st.u32 [%d0], 1;")[1, 1](x)
    kept = weakref.ref(x)
    del x
    graph.launch()
    assert kept()[0] == 1
    gc.disable()
    try:
        del graph
        assert kept() is None
    finally:
        gc.enable()


def test_scratch_that_is_passed_by_its_address_lives_with_the_graph(device):
    with ricci.capture() as graph:
        from_ptx("st.u32 [%d0], 7;")[1, 1](ricci.empty(1, "int32").ptr)
    later = ricci.zeros(1, "int32")
    graph.launch()
    assert later.numpy()[0] == 0


def test_events_in_the_block_keep_no_time(device):
    with ricci.capture():
        start, end = ricci.Event().record(), ricci.Event().record()
    with pytest.raises(ricci.ArgumentError, match="keeps no time"):
        start.elapsed_ms(end)
    assert start.record().elapsed_ms(end.record()) >= 0


def edges(standin, count):
    """The nodes that each node of the latest graph follows."""
    follows = [{at - 1} - {-1} for at in range(count)]
    for entry in standin.log("branch", "edge"):
        follows[entry["node"]] = follows[entry["node"]] | {entry["after"]} if "after" in entry else set()
    return follows


def test_streams_become_branches_that_wait_for_what_they_share(standin):
    write = ricci.load(writer_ptx(["u64", "u64"])).kernel("echo", "const f32* a, f32* out")[1, 1]
    x, left, right, out = (ricci.zeros(8, "float32") for _ in range(4))
    one, two = ricci.Stream(), ricci.Stream()
    standin.log()
    with ricci.capture():
        write(None, x)
        with one:
            write(x, left)
        with two:
            write(x, right)
            write(right[:4], right[4:])
        write(left[2:], out)
        write(None, x[7:])
    assert edges(standin, 6) == [set(), {0}, {0}, {2}, {0, 1}, {0, 1, 2, 4}]


def test_waits_order_work_that_ricci_cannot_see_into(standin):
    raw = ricci.load(writer_ptx(["u64"]))["echo"]
    origin, one, two = (ricci.Stream() for _ in range(3))
    standin.log()
    with origin, ricci.capture():
        raw.configure(1, 1, stream=one)(4096)
        event = one.record()
        raw.configure(1, 1, stream=one)(4096)
        two.wait(event)
        raw.configure(1, 1, stream=two)(4096)
        raw.configure(1, 1, stream=77)(4096)  # its waits are unknown, so it is no branch
        origin.wait(one)
        raw[1, 1](4096)
    assert edges(standin, 5) == [set(), {0}, {0}, set(), {1, 3}]


@pytest.mark.parametrize("wait", ["ricci.synchronize()", "side.synchronize()", "side.record().synchronize()"])
def test_a_wait_of_the_host_joins_the_branches(standin, wait):
    raw, side = ricci.load(writer_ptx(["u64"]))["echo"], ricci.Stream()
    standin.log()
    with ricci.capture():
        raw.configure(1, 1, stream=side)(4096)
        raw[1, 1](4096)
        eval(wait)
        raw[1, 1](4096)
    assert edges(standin, 3) == [set(), set(), {0, 1}]


def test_replace_leaves_no_part_of_the_old_array_behind(device):
    store, whole, other = from_ptx("st.u32 [%d0], 7;")[1, 1], ricci.zeros(9, "int32"), ricci.zeros(8, "int32")
    for rest in (whole[4:].ptr, whole[7:]):
        with ricci.capture() as graph:
            store(whole[:2])
            store(rest)
        with pytest.raises(ricci.ArgumentError, match="left behind"):
            graph.replace(whole[:8], other)


def test_work_on_a_second_gpu_is_refused(standin):
    write = ricci.load(writer_ptx(["u64"]))["echo"][1, 1]
    with ricci.device(1):
        elsewhere = ricci.zeros(1, "int8")
    with ricci.capture() as graph:
        write(ricci.empty(1, "int8"))
        with pytest.raises(ricci.ArgumentError, match="one batch or graph for each device"):
            write(elsewhere)
    assert len(graph) == 1


def test_replace_moves_the_views_too(device):
    flat, other, third = (Guarded(np.arange(12, dtype="float32") * scale, 0).array for scale in (1, 10, 100))
    with ricci.capture() as graph:
        templates.vector_add()(flat[:4], flat[4:8], flat[8:])
        flat.view("int32")[1:2].fill(0)
    for old, new, scale in ((flat, other, 10), (other, third, 100)):
        graph.replace(old, new)
        graph.launch()
        assert (new.numpy() / scale).tolist() == [0, 0, 2, 3, 4, 5, 6, 7, 4, 6, 8, 10]
    assert flat.numpy().tolist() == list(range(12))
    with pytest.raises(ricci.ArgumentError, match="new one is float32 \\(11,\\)"):
        graph.replace(third, ramp(11))


def test_replace_moves_a_tensors_views(reference, torch):
    old, new, out = torch.zeros(4, 8), torch.arange(32.0).reshape(4, 8), torch.zeros(8)
    with ricci.capture() as graph:
        templates.vector_add()(old[1], old[3], out)
        templates.strided_copy("float32")(out[:4], old[:, 0])
    graph.replace(old, new)
    graph.launch()
    assert (out[1], new[:, 0].tolist(), new._version, old.any()) == (34, [32, 34, 36, 38], 1, False)


def test_replace_checks_a_views_new_alignment(standin):
    kernel = ricci.load(echo_ptx(["u64"])).kernel("echo", "f32x4* x")
    whole, shifted = ricci.empty(16, "float32"), ricci.empty(17, "float32")[1:]
    with ricci.capture() as graph:
        kernel[1, 1](whole[4:])
    with pytest.raises(ricci.ArgumentError, match="16"):
        graph.replace(whole, shifted)


@pytest.mark.parametrize("is_raw", [False, True])
def test_replace_moves_a_map_of_a_view(standin, is_raw):
    kernel = ricci.load(echo_ptx(["b8[128]", "u64"])).kernel("echo", "tensormap, f32*")
    first, second, third = (ricci.empty((8, 16), "float32") for _ in range(3))
    raw = ricci.create_tensor_map(7, 1, first[2].ptr, (16,), (), (16,), (1,), 0, 0, 0, 0)
    with ricci.capture() as graph:
        kernel[1, 1](raw if is_raw else ricci.TensorMap(first[2], (16,)), first)
    standin.expect([128, 8])
    for old, new in ((first, second), (second, third)):
        graph.replace(old, new)
        graph.launch()
        sent = standin.log("launch")[-1]["parameters"]
        assert [int.from_bytes(bytes.fromhex(each)[:8], "little") for each in sent] == [new.ptr + 128, new.ptr]
