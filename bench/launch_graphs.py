"""Replay, batches and frozen graphs, for the kernel of four arguments."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from common import BURST, RawDriver, burst_of, interleave
from launch_cases import BLOCK, Case

import ricci

BATCH = 50
REPLAY, BATCHED, UNREPEATED = "Ricci replay=True", f"Ricci Batch of {BATCH}", "Ricci Batch, never the same sequence"
FROZEN = {1: "Ricci graph.launch(), 1 kernel", BATCH: f"Ricci graph.launch(), {BATCH} kernels"}
C_GRAPH = {1: "C cuGraphLaunch, 1 kernel", BATCH: f"C cuGraphLaunch, {BATCH} kernels"}
C_UPDATE = {1: "C, updating a graph of 1 kernel", BATCH: f"C, updating a graph of {BATCH} kernels"}

# Runs for a number of cycles, and counts its threads.
SPIN = """.version 7.0\n.target sm_70\n.address_size 64
.entry spin(.param .u64 count, .param .u32 cycles) {
    .reg .pred %more; .reg .u32 %start, %now, %cycles; .reg .u64 %count;
    ld.param.u32 %cycles, [cycles]; mov.u32 %start, %clock;
    AGAIN: mov.u32 %now, %clock; sub.u32 %now, %now, %start; setp.lt.u32 %more, %now, %cycles; @%more bra AGAIN;
    ld.param.u64 %count, [count]; red.global.add.u32 [%count], 1; ret; }"""


class NodeParams(ctypes.Structure):
    _fields_ = (("function", ctypes.c_void_p), ("shape", ctypes.c_uint * 7), ("pointers", ctypes.c_void_p * 4))


def c_graph(case: Case, driver: RawDriver, nodes: int) -> dict[str, Any]:
    graph, node, executable = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    packed = (ctypes.c_void_p * 4)(*map(ctypes.addressof, case.values))
    params = NodeParams(case.function, (1, 1, 1, BLOCK, 1, 1, 0), (ctypes.addressof(packed), None, None, None))
    driver.call("cuGraphCreate", 10000, ctypes.byref(graph), 0)
    handles = (ctypes.c_void_p * nodes)()
    for index in range(nodes):
        before = ctypes.byref(ctypes.c_void_p(node.value)), ctypes.c_size_t(index > 0)
        driver.call("cuGraphAddKernelNode", 12000, ctypes.byref(node), graph, *before, ctypes.byref(params))
        handles[index] = node.value
    driver.call("cuGraphInstantiateWithFlags", 11040, ctypes.byref(executable), graph, ctypes.c_uint64(0))
    return {"graph": executable, "nodes": handles, "params": ctypes.pointer(params), "packed": packed}


def bursts(case: Case, kind: str, driver: RawDriver, loops: Any) -> dict[tuple[str, str], Callable[[], object]]:
    """Each makes BURST launches. Swapping the two inputs gives new arguments, and the same sums."""
    args, kernel = case.kinds[kind], case.module.kernel("add", "const f32*, const f32*, f32*, i32")
    launcher, replayed = kernel[1, BLOCK], kernel.configure(1, BLOCK, replay=True)
    batched = "\n    ".join(
        line
        for order in ("a0, a1", "a1, a0")
        for line in (f"for _ in range({BATCH}): batch.add(launcher, {order}, a2, a3)", "batch.submit()")
    )
    found: dict[tuple[str, str], Callable[[], object]] = {
        (REPLAY, kind): burst_of("go(a0, a1, a2, a3); go(a1, a0, a2, a3)", args, BURST // 2, go=replayed),
        (BATCHED, kind): burst_of(batched, args, BURST // BATCH // 2, batch=ricci.Batch(), launcher=launcher),
        (UNREPEATED, kind): _unrepeated(case, args),
    }
    launch = ctypes.c_void_p(driver.address("cuGraphLaunch", 10000))
    update = ctypes.c_void_p(driver.address("cuGraphExecKernelNodeSetParams", 12000))
    for nodes in FROZEN:
        batch, times = ricci.Batch(), BURST // nodes
        for _ in range(nodes):
            batch.add(launcher, *args)
        found[FROZEN[nodes], kind] = burst_of("graph.launch()", [], times, graph=batch.graph())
        raw = {"loop": loops.graph_loop, "launch": launch, **c_graph(case, driver, nodes)}
        found[C_GRAPH[nodes], "integers"] = burst_of(f"loop(launch, graph, {times})", [], 1, **raw)
        raw = {"loop": loops.update_loop, "launch": launch, "update": update, **c_graph(case, driver, nodes)}
        statement = f"assert not loop(launch, update, graph, nodes, {nodes}, params, packed, {times})"
        found[C_UPDATE[nodes], "integers"] = burst_of(statement, [], 1, **raw)
    return found


def frozen_excess(bursts: dict[tuple[str, str], Callable[[], object]], kind: str, rounds: int) -> dict[int, float]:
    """The ns by which `graph.launch()` exceeds `cuGraphLaunch`, for each size of graph.

    A burst of the large graph is only four launches, which mostly measures cold caches, so here it runs five times.
    """
    keys = {
        (nodes, ours): (FROZEN[nodes], kind) if ours else (C_GRAPH[nodes], "integers")
        for nodes in FROZEN
        for ours in (0, 1)
    }
    repeats = {1: 1, BATCH: 5}
    longer = {key: burst_of("go()", [], repeats[key[0]], go=bursts[row]) for key, row in keys.items()}
    times = interleave(longer, ricci.synchronize, rounds)
    return {
        nodes: (times[nodes, 1][0] - times[nodes, 0][0]) / (BURST // nodes * repeats[nodes]) * 1e9 for nodes in FROZEN
    }


def _unrepeated(case: Case, args: list[Any]) -> Callable[[], None]:
    """Spells a counter with two copies of the kernel."""
    copies = [ricci.load(case.ptx).kernel("add", "const f32*, const f32*, f32*, i32")[1, BLOCK] for _ in range(2)]
    patterns = iter([[copies[number >> bit & 1] for bit in range(BATCH)] for number in range(20000)])

    def burst() -> None:
        batch, (a, b, out, n) = ricci.Batch(), args
        for _ in range(BURST // BATCH):
            for launcher in next(patterns):
                batch.add(launcher, a, b, out, n)
            batch.submit()

    return burst


def hard_cases(rounds: int = 21) -> dict[str, tuple[float, float]]:
    """Host and completion ns for each launch, where replay has least to offer."""
    kernel, count, loops, blocks = ricci.load(SPIN)["spin"], ricci.zeros(1, "uint32"), {}, 0
    for case, grids, cycles in (
        ("10 us kernels of 1 block", (1, 1), 20000),
        ("10 us kernels of 1,024 blocks", (1024, 1024), 20000),
        ("short kernels, a new grid every time", (1, 2), 0),
    ):
        for replay in (False, True):
            first, second = (kernel.configure(grid, 1, replay=replay) for grid in grids)
            statement = f"first(a0, {cycles}); second(a0, {cycles + 1})"
            loops[f"{case}, replay={replay}"] = burst_of(statement, [count], BURST // 2, first=first, second=second)
            blocks += sum(grids) * BURST // 2 * rounds
    times = interleave(loops, ricci.synchronize, rounds)
    if count.numpy() != blocks:
        raise SystemExit("A kernel of the hard cases was not run the right number of times.")
    return {name: (host / BURST * 1e9, done / BURST * 1e9) for name, (host, done) in times.items()}
