"""A `MetricRing` that is not drained, is outrun, or is interrupted."""

import copy
import itertools
import time

import numpy as np
import pytest
from support.interrupting import ctrl_c, ctrl_c_at_each_place, interrupted, signalled
from support.standin import run_script

import ricci
from ricci.metrics._ring import Format, Mark


def steps(records):
    return [record.step for record in records]


def test_a_ring_that_is_not_drained_keeps_every_record(device):
    lengths = np.random.default_rng(0).choice([1, 1, 1, 3, 40, 60], 300).tolist()
    with ricci.MetricRing(256) as ring:
        for step, length in enumerate(lengths):
            ring.record("m", ricci.empty(length, "int32").fill(step), step)
            device.synchronize()
    assert [record.values.tolist() for record in ring.drain()] == [[step] * n for step, n in enumerate(lengths)]
    assert ring.dropped == 0


@pytest.mark.gpu
def test_the_default_ring_keeps_up_with_a_loop_that_never_waits():
    with ricci.device(0), ricci.MetricRing() as ring:
        x = ricci.zeros((), "float32")
        for step in range(200_000):
            ring.record("loss", x, step)
    assert steps(ring.drain()) == list(range(200_000))


def test_replays_are_kept_with_no_call_to_the_ring(device):
    with ricci.MetricRing(64) as ring, ricci.Batch() as batch:
        x, tail = ricci.zeros((), "int32"), np.asarray(ring._storage.pinned)[Format.TAIL :].view("uint64")
        ring.record("x", x, batch=batch)
        graph, deadline = batch.graph(), time.monotonic() + 60
        for replay in range(1, 6):
            x.fill(replay)
            graph.launch()
            while tail[0] < replay * Format.SHORT_RECORD and time.monotonic() < deadline:
                time.sleep(0.005)
    assert [int(record.values) for record in ring.drain()] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("closes", [False, True])
def test_a_ring_that_is_outrun_says_so_once_and_keeps_the_rest(device, closes):
    ring, x = ricci.MetricRing(64), ricci.zeros((), "float32")
    with ricci.Batch() as batch:
        for step in range(200):
            ring.record("x", x, step, batch)
    if closes:
        ring.close()
    with pytest.raises(ricci.RicciError, match=r'records found no room.*larger nbytes.*overflow="drop"'):
        ring.drain(wait=True)
    kept = steps(ring.drain())
    assert kept[:2] == [0, 1] and kept == sorted(kept) and len(kept) + ring.dropped == 200
    assert ring.drain() == []


def test_wrong_uses_name_the_remedy(reference):
    for overflow in ("wait", None, True, np.array(["drop"] * 2)):
        with pytest.raises(ricci.ArgumentError, match='Pass "raise" or "drop"'):
            ricci.MetricRing(overflow=overflow)
    for duplicate in (copy.copy, copy.deepcopy):
        with pytest.raises(ricci.ArgumentError, match="Send what drain"):
            duplicate(ricci.MetricRing())


@pytest.fixture
def halfway(reference):
    """Makes a ring, a long array, and a test of whether a record of it is begun but not finished."""

    def make(**options):
        ring, long = ricci.MetricRing(6 << 20, **options), ricci.array(np.arange(1 << 20, dtype="int32"))
        words = np.asarray(ring._storage.pinned)[Format.RECORDS :].view("uint64")
        return ring, long, lambda: int(words[0]) >> Mark.BEGUN_BIT

    return make


@pytest.mark.parametrize(("overflow", "batched"), [("raise", False), ("raise", True), ("drop", False)])
def test_a_record_that_ctrl_c_stops_holds_back_no_others_and_frees_its_room(halfway, overflow, batched):
    ring, long, is_begun = halfway(overflow=overflow)
    with pytest.raises(KeyboardInterrupt), signalled(is_begun, ctrl_c), ricci.Batch() as batch:
        ring.record("stopped", long, 0, batch if batched else None)
    ring.record("short", long[:1], 1)
    assert steps(ring.drain()) == [1]
    ring.record("long", long, 2)
    (record,) = ring.drain()
    assert np.array_equal(record.values, np.arange(1 << 20)) and ring.dropped == 0


def test_a_signal_handler_leaves_the_record_that_it_interrupts_whole(halfway):
    ring, long, is_begun = halfway()
    early = []
    with signalled(is_begun, lambda: (ring.record("short", long[:1], 1), early.extend(ring.drain(wait=True)))):
        ring.record("long", long, 0)
    records = early + ring.drain()
    assert steps(records) == [0, 1] and np.array_equal(records[0].values, np.arange(1 << 20))


def test_a_record_whose_ring_is_closed_under_it_says_so(halfway):
    ring, long, is_begun = halfway()
    with (
        pytest.raises(ricci.RicciError, match="closed during this call"),
        signalled(is_begun, lambda: (ring.record("short", long[:1], 1), ring.close())),
    ):
        ring.record("long", long, 0)
    assert steps(ring.drain()) == [1]


def test_ctrl_c_at_any_point_of_a_rings_life_loses_no_record(reference):
    x = ricci.zeros((), "float32")

    def life():
        with ricci.MetricRing(64) as ring:
            rings.append(ring)
            for step in range(3):
                ring.record("x", x, step)
                sent.append(step)
            received.extend(ring.drain(wait=True))
            ring.record("x", x, 3)
            sent.append(3)

    rings, sent, received = [], [], []
    for _ in ctrl_c_at_each_place("metrics", life):
        for ring in rings:
            ring.close()
            assert steps(received + ring.drain()) == sent
        rings, sent, received = [], [], []


def test_a_signal_handler_may_close_a_ring_that_is_being_closed(reference):
    x = ricci.zeros((), "float32")
    for place in itertools.count():
        ring = ricci.MetricRing(64)
        ring.record("x", x, 0)
        with interrupted("metrics", place, lambda ring=ring: ring.close() or ring.drain()) as results:
            ring.close()
        if not results:
            break
        assert steps(results[0] + ring.drain()) == [0]
        with ricci.MetricRing(64) as first, ricci.MetricRing(64) as second:  # which must not get the same memory
            first.record("x", x, 1)
            second.record("x", x, 2)
        assert steps(first.drain() + second.drain()) == [1, 2]
    assert place > 3


def test_a_ring_works_in_a_forked_child_after_the_main_thread_and_at_exit():
    script = """import atexit, os, threading, ricci
class Last:
    def __init__(self):
        self.ring, self.x = ricci.MetricRing(64), ricci.zeros((), "int32")
    def use(self):
        for step in range(5):
            self.ring.record("x", self.x, step)
        self.ring.close()
        print([record.step for record in self.ring.drain()], flush=True)
    def __del__(self):
        self.use()
        self.__init__()
        self.use()
def late():
    threading.main_thread().join()
    Last()
last = Last()
if not os.fork():
    last.use()
    os._exit(0)
os.wait()
threading.Thread(target=late).start()
atexit.register(Last)"""
    assert run_script(script, RICCI_DEVICE="cpu") == "[0, 1, 2, 3, 4]\n" * 7


@pytest.mark.parametrize("overflow", ["raise", "drop"])
def test_records_that_wait_in_a_batch_are_not_lost_in_silence(device, overflow):
    x = ricci.zeros((), "float32")
    with ricci.Batch() as late, ricci.MetricRing(overflow=overflow) as ring, ricci.Batch() as timely:
        ring.record("x", x, 0, late)
        ring.record("x", x, 1, timely)
    if overflow == "raise":
        with pytest.raises(ricci.RicciError, match="closed while a batch still held records"):
            ring.drain()
    assert steps(ring.drain()) == [1]
