"""One of two ranks for tests/lang/test_ranks.py: ranks.py RANK FOLDER MODE CASE..."""

import ctypes
import datetime
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import standin
from support.lang import each, on_host
from support.lang_ptx import DTYPES, assert_near, indices, normal, plan_of

import ricci.lang
from ricci.lang.gpu import watchdog
from ricci.lang.ir import buckets, verifier

RANK, FOLDER, MODE = int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
SOURCE = """
struct Model { table: f32[11, 6], layers: [f32[6, 6]; 3], bias: f32[6] }
fn centred<B>(x: f32[B, 6]) -> f32[B, 6] { x - all_mean(mean(x, axis = 0)) }
fn loss<B>(p: Model, ids: i32[B], y: i32[B]) -> f32 {
    cross_entropy(for w in p.layers with h = centred(gather(p.table, ids)) { tanh(h @ w) } + p.bias, y)
}
fn step<B>(p: Model, ids: i32[B], y: i32[B]) -> (Model, f32) {
    let (l, g) = value_and_grad(loss)(p, ids, y);
    (p - 0.5 * all_mean(g), all_mean(l))
}
fn total<P>(p: P) -> (P, P, i32) { (all_sum(p), p + p, all_sum(1)) }
fn average<P>(p: P) -> P { all_mean(p) }
fn turn(h: f32[3], x: f32[3]) -> (f32[3], f32[3]) { (all_sum(h * x), h) }
fn looped(h: f32[3], xs: f32[4, 3]) -> f32 { sum(scan(turn)(h, xs).0) }
fn slope(h: f32[3], xs: f32[4, 3]) -> f32[3] { grad(looped)(h, xs) }
fn some(x: f32[3], chosen: bool[3]) -> f32 { sum(where(chosen, all_sum(sqrt(x)), 0)) }
fn roots(x: f32[3], chosen: bool[3]) -> f32[3] { grad(some)(x, chosen) }
"""


def load(backend=None, is_alone=False):
    return ricci.lang.loads(SOURCE, tf32=False, backend=backend, group=None if is_alone else dist.group.WORLD)


def model():
    layers = [normal(6, 6, seed=at) for at in range(3)]
    return each(ricci.array, {"table": normal(11, 6), "layers": layers, "bias": normal(6)})


def share(count=8):
    return [np.split(indices(limit, count), 2)[RANK] for limit in (11, 6)]


def losses_are_those_of_one_process(backend):
    ours, alone, p, q = load(backend), load("numpy", is_alone=True), model(), model()
    for count in (8, 8, 8, 12, 8):
        p, loss = ours.step(p, *share(count), donate="p")
        q, expected = alone.step(q, indices(11, count), indices(6, count))
        assert_near(on_host((p, loss)), on_host((q, expected)), 2e-5)
    copies = [None, None]
    dist.all_gather_object(copies, on_host(p))
    assert_near(*copies, 0)


def every_dtype(backend):
    ours, kinds = load(backend), [name for name in DTYPES if name != "bool"]
    mine, other = ({kind: normal(5, dtype=kind, seed=at) for kind in kinds} for at in (RANK, 1 - RANK))
    want = {kind: mine[kind] + other[kind] for kind in kinds}, each(lambda x: x + x, mine), np.array(2, "i4")
    assert_near(on_host(ours.total(mine)), want, 0)
    assert ours.average(np.float16([60000, RANK])).numpy().tolist() == [60000, 0.5]


def gradients(backend):
    ours, xs = load(backend), [normal(4, 3, seed=at) for at in range(2)]
    assert_near(ours.slope(normal(3), xs[RANK]).numpy(), 2 * xs[RANK][0] * sum(xs)[1:].prod(0), 1e-5)
    chosen = np.array([True, RANK == 0, False])
    assert ours.roots(np.float32([4, 4, -1]), chosen).numpy().tolist() == [0.5, 0.25, 0]


def ranks_that_differ(backend):
    ours, p = load(backend), model()
    before = on_host(p)
    ours.step(model(), *share(), donate="p")
    for _ in range(2):  # once as a new shape, and once as a known one
        with pytest.raises(ricci.ArgumentError, match=r"rank 0 passes i32\[4\] for `ids`, but rank 1 passes i32\[3\]"):
            ours.step(p, *share(8 - 2 * RANK), donate="p")
    with pytest.raises(ricci.ArgumentError, match="rank 0 calls `total`, but rank 1 calls `average`"):
        (ours.average if RANK else ours.total)(normal(3 + RANK))
    assert_near(on_host(p), before, 0)
    ours.step(p, *share(), donate="p")


def a_wrong_index_on_one_rank(backend):
    ours, p, (ids, y) = load(backend), model(), share()
    before = on_host(p)
    ids[0] += 99 * RANK
    if backend == "numpy" and RANK:  # it raises before its first sum, which the other hears of at its next call
        with pytest.raises(IndexError):
            ours.step(p, ids, y, donate="p")
        ids[0] = 0
    other = "rank 0 is inside a call" if backend == "numpy" else "outside an axis" if RANK else "Another rank had"
    with pytest.raises(ricci.ArgumentError, match=other):
        ours.step(p, ricci.array(ids), ricci.array(y), donate="p")
    assert_near(on_host(p), before, 0)


def replays(backend):
    ours, x, out = load(backend), ricci.zeros(3, "float32"), ricci.zeros(3, "float32")
    ours.average(x)
    if MODE == "cpu":
        with pytest.raises(ricci.ArgumentError, match="cannot be part of a graph"), ricci.capture():
            ours.average(x)
        return
    with ricci.capture() as own:
        out.copy_from(ours.average(x))
    with torch.cuda.graph(theirs := torch.cuda.CUDAGraph()):
        out.copy_from(ours.average(x))
    for at, replay in enumerate((own.launch, theirs.replay) * 2):
        x.fill(at + RANK)
        replay()
        assert out.numpy().tolist() == [at + 0.5] * 3


def calls_of_nccl(backend):
    driver, nccl = standin.StandIn(os.environ["RICCI_LIBCUDA"]), ctypes.CDLL(os.environ["MOCK_NCCL"])
    ours, p, batch = load(), model(), [ricci.array(x) for x in share()]
    with mock.patch.object(dist, "get_backend_config", lambda group: "cuda:nccl"):
        alone = ricci.lang.loads(SOURCE, group=dist.new_group())  # it takes no host memory, for all that Ricci knows
    ctypes.c_int.in_dll(nccl, "mock_join_result").value = 5
    with pytest.raises(ricci.RicciError, match=r"join the ranks \(invalid usage: said the mock\). Give each rank"):
        alone.average(normal(3))
    ctypes.c_int.in_dll(nccl, "mock_join_result").value = 0
    log = (ctypes.c_char * 65536).in_dll(nccl, "mock_log")
    log.value = b""
    for _ in range(3):
        driver.log()
        p, _ = ours.step(p, *batch, donate="p")
    calls, seen = log.value.decode().splitlines(), driver.log("graph", "launch")
    sums = [line.split()[1] for line in calls if line.startswith("sum")][::2]  # each runs, and then is captured
    assert calls[: -2 * len(sums)] == ["id", f"join {RANK} of 2 on GPU {RANK}"][RANK:]
    assert len(sums) == sum(launch.kind == "all_sum" for launch in plan_of(ours.step).launches) > 4
    assert [each["call"] for each in seen].count("graph") == 1
    assert [each["kernel"][5:] for each in seen[1:] if each["kernel"].startswith("nccl")] == sums

    ours.average(normal(9999))  # which moves the buckets
    log.value = b""
    ours.step(p, *batch)
    assert log.value == b""  # or it could not be in a capture


def save_and_lose_rank_1(p):
    """Rank 1 waits for the file. After a barrier, its death could still fail that barrier on rank 0."""
    if RANK == 0:
        ricci.lang.save(FOLDER / "run.safetensors", p)
        return
    deadline = time.monotonic() + 400
    while not (FOLDER / "run.safetensors").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)


def a_destroyed_group(backend):
    kept = ricci.lang.loads(SOURCE, backend=backend, group=(group := dist.new_group()))
    kept.average(1.0).numpy()
    dist.barrier()
    dist.destroy_process_group(group)
    del group
    with pytest.raises(ricci.ArgumentError, match="has been destroyed"):
        kept.average(1.0)


def death(backend):
    """Rank 1 dies between two steps."""
    ours, p = load(backend), model()
    p, _ = ours.step(p, *share(), donate="p")
    save_and_lose_rank_1(p)
    if MODE == "mock":  # the GPU has started a sum, and NCCL sees the connection close
        exchange = ours.step._caller.recent[-1].executable.exchange
        exchange.watchdog.counts[0] = 1
        ctypes.c_int.in_dll(ctypes.CDLL(os.environ["MOCK_NCCL"]), "mock_async_result").value = 6
        time.sleep(400)
    ricci.lang.save(FOLDER / "run.safetensors", ours.step(p, *share(), donate="p")[0])


def death_inside_a_sum(backend):
    ours, batch = load(backend), each(ricci.array, share())
    p, _ = ours.step(model(), *batch)
    with ricci.capture() as step:
        result, _ = ours.step(p, *batch)
    save_and_lose_rank_1(p)
    step.launch()
    ricci.lang.save(FOLDER / "run.safetensors", result)


def main():
    verifier.is_enabled, buckets._FEWEST_BYTES, watchdog._POLL_SECONDS = True, 1, 0.05
    if MODE == "mock":
        ctypes.CDLL(os.environ["MOCK_NCCL"])
    timeout = datetime.timedelta(seconds=60 if MODE == "gpu" else 400)
    backend = os.environ.get("GROUP_BACKEND", "gloo")
    dist.init_process_group(backend, (FOLDER / "store").as_uri(), timeout, 2, RANK)
    with ricci.device({"cpu": "cpu", "mock": RANK, "gpu": 0}[MODE]):
        try:
            for name, _, backend in (case.partition(":") for case in sys.argv[4:]):
                globals()[name](backend or "ptx")
                print(name, flush=True)
        finally:
            dist.destroy_process_group()


main()
