"""`MetricRing`."""

import gc
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import toolkit
from support.effort import turns
from support.rings import flood
from support.standin import run_script

import ricci
from ricci import dtypes
from ricci.metrics import storage
from ricci.metrics._ring import Format
from ricci.metrics.kernel import record_ptx


def scalar(value):
    return ricci.array(np.array(value, "float32"))


def listed(records):
    return [(name, step, values.tolist()) for name, step, values in records]


def assert_exact(values, expected):
    assert (values.dtype, values.shape, values.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


@pytest.fixture
def ring(device):
    with ricci.MetricRing() as made:
        yield made


@pytest.mark.parametrize("machine", ["sm_75", "sm_90", "sm_120"])
def test_ptxas_assembles_the_kernel(machine):
    assert toolkit.ptxas(record_ptx(), machine).startswith(b"\x7fELF")


def test_importing_ricci_brings_no_array_library():
    code = "import sys, ricci; ricci.MetricRing; print({'numpy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("name", dtypes.BY_NAME)
def test_every_dtype_and_shape_comes_back_exact(ring, name):
    dtype, random, sent = dtypes.to_numpy(name), np.random.default_rng(0), []
    for shape in ((), (1, 1), (0,), (3, 0), (2,), (3,), (9,), (5, 7), (8195,)):
        raw = random.integers(0, 2 if name == "bool" else 256, int(np.prod(shape)) * dtype.itemsize, "uint8")
        sent += [raw.view(dtype).reshape(shape), np.zeros(shape, dtype)]
    for each in sent:
        ring.record(name, ricci.array(each))
    for record, expected in zip(ring.drain(wait=True), sent, strict=True):
        assert (record.name, record.step) == (name, None)
        assert_exact(record.values, expected)


def test_views_at_every_alignment_wrap_at_every_place(device):
    data = np.arange(1, 65, dtype="uint8")
    array = ricci.array(data)
    with ricci.MetricRing(100) as ring:
        for start in range(8):
            for length in (*range(11), 12, 16, 17, 40):
                ring.record("bytes", array[start : start + length])
                (record,) = ring.drain(wait=True)
                assert_exact(record.values, data[start : start + length])
        assert (ring.nbytes, ring.dropped) == (112, 0)


def test_steps(ring):
    steps = [None, 0, -1, 2**32, 2**63 - 1, -(2**63), np.int32(7), True]
    for array in (scalar(1), ricci.zeros(5, "float32")):
        for step in steps:
            ring.record(np.str_("é"), array, step=step)
        assert [record[:2] for record in ring.drain(wait=True)] == [("é", step) for step in steps]


def test_a_record_has_the_values_of_its_moment(ring):
    x, host = scalar(0), ricci.pinned(3, "int32").fill(4)
    for step in range(3):
        ring.record("x", x.fill(step), step)
    ring.record("pinned", ricci.strided(host))
    assert listed(ring.drain(wait=True)) == [("x", 0, 0), ("x", 1, 1), ("x", 2, 2), ("pinned", None, [4, 4, 4])]
    assert ring.drain() == []


def test_a_full_ring_drops_new_records_and_keeps_old_ones(device):
    x, long = scalar(5), ricci.zeros(8, "float32")
    with ricci.MetricRing(128, overflow="drop") as ring:
        for lap in range(1, 4):
            for step, array in enumerate((x, x, x, long, x, x)):
                ring.record("m", array, step)
            assert [record.step for record in ring.drain(wait=True)] == [0, 1, 2, 4]
            assert ring.dropped == 2 * lap
    assert ring.dropped == 6


def test_a_record_may_fill_the_ring_but_not_exceed_it(device):
    data = np.arange(241, dtype="uint8")
    with ricci.MetricRing(256) as ring:
        with pytest.raises(ricci.ArgumentError, match="needs 272 bytes .* has 256"):
            ring.record("big", ricci.array(data))
        for expected in (data[:1], data[:240], data[1:]):
            ring.record("big", ricci.array(expected))
            assert_exact(ring.drain(wait=True)[0].values, expected)


@pytest.mark.parametrize(("length", "late_word"), [(1, 0), (1, 1), (1, 2), (1, 3), (4, 0), (4, 1)])
def test_an_unfinished_record_holds_back_later_ones(device, length, late_word):
    ring = ricci.MetricRing(overflow="drop")  # which leaves the records where they are
    for step in range(3):
        ring.record("m", ricci.zeros(length, "int32").fill(step), step)
    device.synchronize()
    second = np.asarray(ring._storage.pinned)[Format.RECORDS + 32 :].view("uint64")
    held, second[late_word] = second[late_word], 0
    assert listed(ring.drain()) == [("m", 0, [0] * length)]
    second[late_word] = held
    assert listed(ring.drain()) == [("m", 1, [1] * length), ("m", 2, [2] * length)]


def test_batches_and_frozen_graphs(ring):
    x, batch = scalar(1), ricci.Batch()
    ring.record("late", x, 0, batch)
    ring.record("early", x)
    batch.submit()
    assert listed(ring.drain(wait=True)) == [("early", None, 1), ("late", 0, 1)]
    batch.add(*ricci.templates.vector_add().bind(x, x, x))
    ring.record("x", x, 9, batch=batch)
    ring.record("none", ricci.empty(0, "int8"), batch=batch)
    graph = batch.graph()
    for _ in range(3):
        graph.launch()
    assert listed(ring.drain(wait=True)) == [each for n in (2, 4, 8) for each in (("x", 9, n), ("none", None, []))]


def test_streams_and_threads_share_a_small_ring(device):
    sent, lengths, received = turns(3000, 150), (1, 2, 7, 300), []

    def send(length):
        with device, ricci.Stream() as stream:
            x = ricci.empty(length, "int32")
            for step in range(sent):
                ring.record(str(length), x.fill(step), step)
            stream.synchronize()

    with ricci.MetricRing(4096, overflow="drop") as ring, ThreadPoolExecutor(len(lengths)) as pool:
        senders = [pool.submit(send, length) for length in lengths]
        while not all(each.done() for each in senders):
            received += ring.drain(wait=True)
    assert [each.result() for each in senders] == [None] * len(lengths)
    received += ring.drain()
    assert received and len(received) + ring.dropped == sent * len(lengths)
    last = dict.fromkeys(map(str, lengths), -1)
    for name, step, values in received:
        assert step > last[name] and values.tolist() == [step] * int(name)
        last[name] = step


def test_draining_concurrently(device):
    with ricci.MetricRing(2000, overflow="drop") as ring:
        received = flood(ring, sent := turns(3000, 600))
        assert received > 0 and received + ring.dropped == sent


def test_the_last_records_can_be_drained_after_close(device):
    with ricci.MetricRing(1024) as ring:
        ring.record("loss", scalar(0.5), 99)
    ring.close()
    assert repr(ring) == f"<ricci.MetricRing of 1,024 bytes on {device}, 0 dropped, closed>"
    assert listed(ring.drain()) == [("loss", 99, 0.5)]
    assert ring.drain(wait=True) == []
    with pytest.raises(ricci.ArgumentError, match="closed"):
        ring.record("loss", scalar(0))


def test_a_profile_counts_one_launch_for_each_record(ring):
    x = scalar(1)
    with ricci.profile() as profile:
        ring.record("loss", x)
        ring.close()
    assert profile.count("record_metric") == 1


@pytest.mark.parametrize("closes", [True, False])
def test_a_graph_may_outlive_its_ring(device, closes):
    gc.collect()  # so that no other test's ring is released along with this one
    ring, batch = ricci.MetricRing(), ricci.Batch()
    ring.record("old", scalar(1), batch=batch)
    ring.record("old", ricci.zeros(100, "float32"), batch=batch)
    graph, state = batch.graph(), ring._storage.state.ptr
    if closes:
        ring.close()
    del ring
    gc.collect()
    graph.launch()
    with ricci.MetricRing() as successor:
        assert successor._storage.state.ptr == state and not storage._abandoned[device]
        graph.launch()
        successor.record("new", scalar(2))
        assert listed(successor.drain(wait=True)) == [("new", None, 2)]


def test_host_arrays_on_the_reference_device(reference, torch):
    ring, weight = ricci.MetricRing(), torch.ones(3, requires_grad=True)
    ring.record("unaligned", np.frombuffer(b"\0" + np.arange(3.0).tobytes(), "float64", offset=1))
    ring.record("loss", weight.sum())
    ring.record("weight", weight.bfloat16()[1:])
    assert listed(ring.drain()) == [("unaligned", None, [0, 1, 2]), ("loss", None, 3), ("weight", None, [1, 1])]


def test_the_table_of_names_is_bounded(reference):
    ring, x = ricci.MetricRing(), scalar(1)
    with ricci.Batch() as batch:
        for index in range(1 << 16):
            ring.record(str(index), x, batch=batch)
            batch.close()
    with pytest.raises(ricci.ArgumentError, match="keeps 65,536 combinations"):
        ring.record("another", x)
    ring.record("65535", x)
    assert listed(ring.drain()) == [("65535", None, 1)]


def test_refusals(ring):
    x, closed = scalar(1), scalar(1)
    closed.close()
    for args, message in (
        ((x, "loss"), "the name is"),
        (("m", 1.0), "the float 1.0. Pass an array"),
        (("m", np.float32(1)), "Pass an array"),
        (("m", closed), "closed"),
        (("m", np.zeros(4)[::2]), "not C-contiguous"),
        (("m", ricci.strided(np.zeros(4)[::2])), "not C-contiguous"),
        (("m", ricci.zeros(1, np.dtype("i4, f4"))), "cannot be recorded"),
        (("m", np.array([None])), "MetricRing.record"),
        (("m", x, 1.0), "step is"),
        (("m", x, 2**63), "step is"),
        (("m", x, np.array(1)), "step is"),
        (("m", x, 0, []), "Pass a ricci.Batch"),
    ):
        with pytest.raises(ricci.ArgumentError, match=message):
            ring.record(*args)
    for nbytes in (0, 31, -1, 1e6, "1M", None, True, 2**70):
        with pytest.raises(ricci.ArgumentError, match="nbytes is"):
            ricci.MetricRing(nbytes)
    with pytest.raises(ricci.ArgumentError, match="pickled"):
        pickle.dumps(ring)
    assert (ring.drain(wait=True), ring.dropped) == ([], 0)


def test_an_array_on_another_device_is_refused(any_device):
    with ricci.device("cpu"):
        ring = ricci.MetricRing()
    if any_device.is_reference:
        ring.record("m", scalar(1))
        assert len(ring.drain()) == 1
    else:
        with pytest.raises(ricci.ArgumentError, match="a ring for each device"):
            ring.record("m", scalar(1))


@pytest.mark.parametrize("library", ["standin", pytest.param(None, marks=pytest.mark.gpu)])
def test_a_forked_child_leaves_the_parents_records_alone(library):
    script = """import os, ricci
ring = ricci.MetricRing()
if not os.fork():
    for action in (ring.drain, ring.close, lambda: ring.dropped):
        try:
            action()
        except ricci.RicciError as error:
            print("spawn" in str(error), flush=True)
    print("parent" in repr(ring), flush=True)
    os._exit(0)
print(os.wait()[1], ring.drain(), ring.dropped)"""
    assert run_script(script, library=library) == "True\n" * 4 + "0 [] 0\n"


@pytest.fixture
def torch_ring(torch):
    with ricci.device(torch.cuda.current_device()):
        ring = ricci.MetricRing()
    with ring:
        yield ring


@pytest.mark.gpu
def test_torch_tensors(torch, torch_ring):
    weight = torch.arange(9.0, device="cuda", requires_grad=True)
    sent = [weight, weight.sum(), weight[3], weight[:0], weight > 4, weight.bfloat16()[1:]]
    sent += [weight.detach().to(torch.float8_e4m3fn)[3:]]
    for each in sent:
        torch_ring.record("m", each)
    with ricci.Batch() as batch:
        for each in sent:
            torch_ring.record("m", each, batch=batch)
    for record, each in zip(torch_ring.drain(wait=True), 2 * sent, strict=True):
        assert f"torch.{record.values.dtype}" == str(each.dtype)
        assert record.values.astype("float32").tolist() == each.float().tolist()


@pytest.mark.gpu
def test_nothing_waits_and_streams_stay_independent(torch, torch_ring):
    x, slow, quick = torch.ones((), device="cuda"), torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(slow):
        torch.cuda._sleep(500_000_000)
        torch_ring.record("slow", x)
    with torch.cuda.stream(quick):
        torch_ring.record("quick", x)
    quick.synchronize()
    assert listed(torch_ring.drain()) == [("quick", None, 1)]
    torch_ring.close()
    assert listed(torch_ring.drain()) == [("slow", None, 1)]


@pytest.mark.gpu
def test_each_replay_of_a_torch_graph_records(torch, torch_ring):
    x, graph = torch.zeros(5, device="cuda"), torch.cuda.CUDAGraph()
    x += 1
    with torch.cuda.graph(graph):
        x += 1
        torch_ring.record("first", x[0])
        with ricci.Batch() as batch:
            torch_ring.record("all", x, 3, batch)
        with pytest.raises(ricci.ArgumentError, match="being captured"):
            torch_ring.drain(wait=True)
    assert torch_ring.drain(wait=True) == []
    for _ in range(3):
        graph.replay()
    expected = [each for n in (2, 3, 4) for each in (("first", None, n), ("all", 3, [n] * 5))]
    assert listed(torch_ring.drain(wait=True)) == expected
    torch_ring.close()
    torch_ring.device.synchronize()  # which frees the pinned memory
    graph.replay()
    assert x.tolist() == [5] * 5 and torch_ring.drain() == []


@pytest.mark.gpu
def test_a_million_records_drained_concurrently():
    with ricci.device(0), ricci.MetricRing(1 << 16, overflow="drop") as ring:
        received = flood(ring, 1_000_000, ricci.Batch())
        assert received > 0 and received + ring.dropped == 1_000_000
