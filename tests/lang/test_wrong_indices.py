"""A wrong index is always reported, and leaves donated arrays as they were."""

import contextlib
import gc
import threading
import weakref

import numpy as np
import pytest
from support.lang import on_host
from support.lang_ptx import kinds_of, normal
from support.standin import run_python

import ricci.lang
from ricci.lang.gpu import faults

SOURCE = """
fn loss<N>(w: f32[5, 4], at: i32[N]) -> f32 { let rows = gather(w, at); sum(rows * rows) }
fn step<N>(w: f32[5, 4], turns: i32, at: i32[N]) -> (f32[5, 4], i32) { (w - grad(loss)(w, at) / N, turns + 1) }
fn apart<N>(w: f32[5, 4], turns: i32, at: i32[N]) -> (f32[5, 4], i32, i32[N], f32[4]) {
    (concat([w[1:], w[:1]]), turns + 1, gather(iota(5), at), gather(w, turns % 5))
}
fn first(w: f32[5, 4], at: i32[3]) -> f32[4] { gather(w, at)[0] }
fn chosen(w: f32[5, 4], at: i32[3]) -> f32[4] { gather(gather(w, at), 0) }
"""


def stop_waiting(function):
    """The reference device then reports as late as a GPU does."""
    function._caller.recent[-1].always_waits = False


def on_device(*values):
    return [ricci.array(np.asarray(each, "f4" if np.ndim(each) == 2 else "i4")) for each in values]


@pytest.mark.parametrize("is_late", [False, True], ids=["prompt", "late"])
@pytest.mark.parametrize("count", [1, 3, 40_000])
@pytest.mark.parametrize("name", ["step", "apart"])
def test_donated_arrays_stay_usable_and_unchanged(device, name, count, is_late):
    function, good = ricci.lang.loads(SOURCE, backend="ptx")[name], np.arange(count) % 5
    want = on_host(ricci.lang.loads(SOURCE, backend="numpy")[name](*on_device(normal(5, 4), 7, good)))
    if is_late:
        function(*on_device(normal(5, 4), 7, good), donate=("w", "turns"))
        stop_waiting(function)
    w, turns, bad = on_device(normal(5, 4), 7, [*good[:-1], 5])
    with pytest.raises(IndexError, match=f"(?s)index 5.*{'earlier call' * is_late}.*left its donated arrays unchanged"):
        function(w, turns, bad, donate=("w", "turns"))[1].numpy()
    assert (w.numpy() == normal(5, 4)).all() and turns.numpy() == 7
    got = on_host(function(w, turns, *on_device(good), donate=("w", "turns")))
    np.testing.assert_allclose(got[0], want[0], 1e-5)
    assert got[1] == 8


def test_a_donated_tensor_is_unchanged(device, torch):
    step, home = ricci.lang.loads(SOURCE, backend="ptx").step, "cpu" if device.is_reference else "cuda"
    for w in (torch.ones(5, 4, device=home), torch.ones(4, 5, device=home).T) * 2:
        with pytest.raises(IndexError):
            step(w, 0, *on_device([0, -1]), donate="w")
            ricci.synchronize()
        assert (w == 1).all()


@pytest.mark.gpu
def test_a_replay_with_a_wrong_index_changes_nothing(torch):
    step, graph = ricci.lang.loads(SOURCE).step, torch.cuda.CUDAGraph()
    w, at = torch.ones(5, 4, device="cuda"), torch.zeros(4, dtype=torch.int32, device="cuda")
    turns = torch.zeros((), dtype=torch.int32, device="cuda")
    with torch.cuda.graph(graph):
        step(w, turns, at, donate=("w", "turns"))
    for index in (0, 9, 1):
        at.fill_(index)
        graph.replay()
    with pytest.raises(IndexError, match="index 9"):
        ricci.synchronize()
    assert (w[:, 0].tolist(), turns.item()) == ([-1, -1, 1, 1, 1], 2)


def test_sparing_the_donors_costs_a_loss_no_launch(reference):
    source = """fn loss(w: f32[6, 4], y: i32[6]) -> f32 { cross_entropy(w, y) }
    fn f(w: f32[6, 4], y: i32[6]) -> (f32[6, 4], f32) { let (l, g) = value_and_grad(loss)(w, y); (w - l * g, l) }"""
    function, counts = ricci.lang.loads(source, backend="ptx").f, []
    for donate in ((), "w"):
        function(*on_device(normal(6, 4), [0] * 6), donate=donate)
        counts.append(len(kinds_of(function)))
    assert counts[0] == counts[1]


def test_pending_donations_go_with_their_function(device):
    step = ricci.lang.loads(SOURCE, backend="ptx").step
    step(*on_device(normal(5, 4), 7, [0]), donate="w")
    stop_waiting(step)
    step(*on_device(normal(5, 4), 7, [0]), donate="w")
    pending = weakref.ref(step._caller.recent[-1].executable.pending)
    assert pending()
    del step
    gc.collect()
    assert pending() is None


@pytest.mark.parametrize("backend", ["numpy", "ptx"])
@pytest.mark.parametrize("name", ["first", "chosen"])
def test_an_index_whose_row_is_never_read_is_reported(device, name, backend):
    with pytest.raises(IndexError, match=r"index 8, at \[2\]"):
        ricci.lang.loads(SOURCE, backend=backend)[name](*on_device(normal(5, 4), [0, 1, 8])).numpy()


def test_threads_that_have_ended_pass_their_records_on(device):
    first, arguments = ricci.lang.loads(SOURCE, backend="ptx").first, on_device(normal(5, 4), [0, 1, 2])
    before = len(faults._records)
    for _ in range(5):
        (thread := threading.Thread(target=first, args=arguments)).start()
        thread.join()
    assert len(faults._records) <= before + 1


SCRIPT = """
import atexit, threading, numpy as np, ricci.lang
atexit.register(print, "all handlers ran")
{before}
f = ricci.lang.loads("fn f(t: i32[2], i: i32[2]) -> i32[2] {{ gather(t, i) }}", backend="ptx").f
table, good, bad = (ricci.array(np.array(each, "i4")) for each in ([5, 6], [0, 1], [0, 9]))
f(table, good)
f._caller.recent[-1].always_waits = False
{after}
"""
ENDINGS = {
    "unread": ("", "f(table, bad)", 1, "never raised. The index 9"),
    "dropped": ("", "f(table, bad); del f", 1, "never raised. The index 9"),
    "thread": ("", "(t := threading.Thread(target=f, args=(table, bad))).start(); t.join()", 1, "never raised"),
    "handler": ("atexit.register(lambda: f(table, bad))", "", 0, "OutOfRange: The index 9"),
    "caught": ("", "try: f(table, bad).numpy()\nexcept IndexError: pass", 0, ""),
}


@pytest.mark.parametrize(("before", "after", "status", "words"), ENDINGS.values(), ids=ENDINGS)
def test_the_end_of_the_process_reports_what_nothing_else_has(device, before, after, status, words):
    where = "cpu" if device.is_reference else "cuda"
    done = run_python("-c", SCRIPT.format(before=before, after=after), library=None, RICCI_DEVICE=where)
    assert (done.returncode, done.stdout) == (status, "all handlers ran\n"), done.stderr
    assert words in done.stderr and bool(words) == bool(done.stderr)


def test_a_forked_worker_reports_too():
    work = SCRIPT.format(before="", after="f(table, bad)")
    script = f"""import multiprocessing
work = multiprocessing.get_context("fork").Process(target=exec, args=({work!r}, {{}}))
work.start()
work.join()"""
    assert "never raised. The index 9" in run_python("-c", script, library=None, RICCI_DEVICE="cpu").stderr


@pytest.mark.parametrize("backend", ["numpy", "ptx"])
def test_a_lookup_that_no_result_depends_on_cannot_change_one(device, backend):
    source = """fn loss(x: f32[3], table: f32[5], i: i32[3]) -> f32 { sum(x * x + gather(table, i)) }
    fn f(x: f32[3], table: f32[5], i: i32[3]) -> (f32[3], f32[3]) {
        (grad(loss)(x, table, i), where(false, gather(table, i), x))
    }"""
    function, x = ricci.lang.loads(source, backend=backend).f, np.array([1, 2, 3], "f4")
    results = function(x, np.ones(5, "f4"), np.array([5, -1, 2**31 - 1], "i4"))
    assert [each.numpy().tolist() for each in results] == [[2, 4, 6], [1, 2, 3]]


def test_neither_donation_nor_a_report_is_a_race(reference):
    source = """fn f(w: f32[37, 9], x: f32[37, 8], b: f32[7], at: i32[9]) -> (f32[37, 9], f32[7], f32[9]) {
        (w + x @ transpose(x[:9]), b + 1, gather(x[0], at))
    }"""
    function = ricci.lang.loads(source, backend="ptx").f
    for at, outcome in ((0, contextlib.nullcontext()), (8, pytest.raises(IndexError))):
        w, x, b, indices = map(ricci.array, (normal(37, 9), normal(37, 8), normal(7), np.full(9, at, "i4")))
        with ricci.sanitize(), outcome:
            function(w, x, b, indices, donate=("w", "b"))
