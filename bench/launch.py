"""The time of one launch: Ricci against a C loop, ctypes and every peer that is installed.

All contenders run interleaved in one process pinned to two cores, in bursts of 200 launches with a synchronize
between them. Each figure is the median of 151 rounds. Without a GPU, or with --do-nothing, the driver's
launch returns at once, which leaves each binding's own overhead.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

import launch_graphs as graphs
import launch_peers as peers
from common import BURST, ROOT, RawDriver, compile_c, has_driver, interleave, pin_to_two_cores, report_target
from launch_cases import C_LOOP, CONFIGURED, INDEXED, PER_CALL, PER_CALL_LEAN, Case

import ricci

ARGUMENT_COUNTS = (0, 4, 16, 64)
TENSORS = "torch tensors"

Times = dict[tuple[int, str, str], float]  # ns, by the count of arguments, the way of launching and their kind


def print_tables(host: Times, done: Times, on_gpu: bool) -> None:
    def cell(times: Times, count: int, path: str, kind: str) -> str:
        time = times.get((count, path, kind))
        ratio = f" {time / times[count, C_LOOP, 'integers']:5.2f}x" if time and on_gpu else ""
        return f"{f'{time:,.0f}{ratio}' if time else '':>16}"

    headings = ["4 arguments", *["to completion"] * on_gpu, *(f"{count} arguments" for count in (0, 16, 64))]
    print(f"\n{'ns of host time for each launch':<58}" + "".join(f"{heading:>16}" for heading in headings))
    for _, *row in sorted((key for key in host if key[0] == 4), key=host.__getitem__):
        cells = [
            cell(host, 4, *row),
            *[cell(done, 4, *row)] * on_gpu,
            *(cell(host, count, *row) for count in (0, 16, 64)),
        ]
        print(f"{', '.join(row):<58}{''.join(cells)}".rstrip())
    print()


def gpu_targets(host: Times, done: Times, kind: str, frozen: dict[int, float]) -> Iterator[dict[str, Any]]:
    for times, what, path, arguments, limit in (
        (host, "", CONFIGURED, "integers", 1.07),
        (host, "", CONFIGURED, "Ricci arrays", 1.07),
        (host, "", CONFIGURED, TENSORS, 1.15),
        (host, "", INDEXED, TENSORS, 1.20),
        (host, "", graphs.REPLAY, kind, 0.65),
        (done, ", to completion", graphs.REPLAY, kind, 0.8),
        (host, "", graphs.BATCHED, kind, 0.25),
        (done, ", to completion", graphs.BATCHED, kind, 0.55),
    ):
        if (4, path, arguments) in times:
            ratio = times[4, path, arguments] / times[4, C_LOOP, "integers"]
            yield report_target(f"{path}, {arguments}{what}", ratio, limit, "x C")
    for nodes, path in graphs.FROZEN.items():
        excess = (host[4, path, kind] - host[4, graphs.C_GRAPH[nodes], "integers"]) * nodes
        yield report_target(f"{path}, beyond C in the table's {BURST // nodes} launches", excess, 300, " ns")
    yield report_target(f"{graphs.FROZEN[graphs.BATCH]}, beyond C in 20 launches", frozen[graphs.BATCH], 300, " ns")
    for count in (16, 64) if kind == TENSORS else ():
        further = (host[count, CONFIGURED, TENSORS] - host[4, CONFIGURED, TENSORS]) / (count - 4)
        yield report_target(f"each further torch tensor up to {count}, the driver's share included", further, 90, " ns")


def overhead_targets(host: Times) -> Iterator[dict[str, Any]]:
    for peer in (PER_CALL, PER_CALL_LEAN):
        ratio = host[4, peer, "integers"] / host[4, CONFIGURED, "integers"]
        yield report_target(f"{peer}, over Ricci", ratio, 20, "x", at_least=True)


def cuda_torch() -> Any:
    torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
    return torch if torch and torch.cuda.is_available() else None


def measure(on_gpu: bool, rounds: int) -> dict[str, Any]:
    path, torch = "libcuda.so.1", cuda_torch() if on_gpu else None
    if on_gpu:
        print(f"{ricci.device().name}; every check is on." + ("" if torch else " PyTorch with CUDA is not installed."))
    else:
        path = os.environ["RICCI_LIBCUDA"] = compile_c(ROOT / "tests/support/libcuda.c", "-DDO_NOTHING")
        os.environ["STANDIN_GPUS"] = "1"
        print("No GPU is used. These are each binding's own overheads, against a do-nothing driver.")
        print("Torch tensors and the peers are left out, since they need a real driver.")
    os.environ["RICCI_DEVICE"] = "cuda"
    driver, loops = RawDriver(path), ctypes.CDLL(compile_c(ROOT / "bench/launch_loop.c"))
    ricci.synchronize()  # makes the context, which the peers use too
    cases = {count: Case(count, driver, loops.launch_loop, torch) for count in ARGUMENT_COUNTS}
    kind = TENSORS if torch else "Ricci arrays"
    others, absent = peers.bursts(cases[4]) if on_gpu else ({}, {})
    cases[4].bursts |= graphs.bursts(cases[4], kind, driver, loops) | others
    for name, reason in absent.items():
        print(f"Left out: {name} ({reason})")

    pin_to_two_cores()
    bursts = {(count, *key): burst for count, case in cases.items() for key, burst in case.bursts.items()}
    interleave(bursts, ricci.synchronize, rounds=3)
    seconds = interleave(bursts, ricci.synchronize, rounds)
    host, done = ({key: pair[which] / BURST * 1e9 for key, pair in seconds.items()} for which in range(2))
    print_tables(host, done, on_gpu)
    rows = [
        {"arguments": key[0], "path": key[1], "kind": key[2], "host_ns": host[key], "completion_ns": done[key]}
        for key in host
    ]
    report = {"device": ricci.device().name if on_gpu else "a do-nothing driver", "rows": rows, "left_out": absent}
    if not on_gpu:
        return report | {"targets": list(overhead_targets(host))}
    frozen = graphs.frozen_excess(cases[4].bursts, kind, rounds)
    for case in cases.values():
        case.check(driver, overwrites=peers.OVERWRITES)
    print("Every contender's result was checked.")
    hard = graphs.hard_cases()
    for name, (host_ns, done_ns) in hard.items():
        print(f"{name}: {host_ns:,.0f} ns on the host, {done_ns:,.0f} ns to completion")
    return report | {"hard_cases": hard, "targets": list(gpu_targets(host, done, kind, frozen))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--do-nothing", action="store_true", help="use the do-nothing driver even with a GPU")
    parser.add_argument("--rounds", type=int, default=151)
    parser.add_argument("--json", action="store_true", help="print one object, for bench/chart.py; tables go to stderr")
    options = parser.parse_args()
    if not 1 <= options.rounds <= 4000:
        parser.error("--rounds is from 1 to 4000")
    with contextlib.redirect_stdout(sys.stderr if options.json else sys.stdout):
        report = measure(has_driver() and not options.do_nothing, options.rounds)
    if options.json:
        print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
