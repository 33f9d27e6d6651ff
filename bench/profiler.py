"""Checks the profiler on a GPU: its counts, its means against torch.profiler's, and what it leaves behind."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable

from common import BURST, burst_of, has_driver, interleave, pin_to_two_cores, report_target

import ricci

PTX = """
.version 7.0
.target sm_70
.address_size 64
.visible .entry nothing() { ret; }
.visible .entry spin(.param .u64 cycles) {
    .reg .u64 %limit, %start, %passed;
    .reg .pred %early;
    ld.param.u64 %limit, [cycles];
    mov.u64 %start, %clock64;
AGAIN:
    mov.u64 %passed, %clock64;
    sub.u64 %passed, %passed, %start;
    setp.lt.u64 %early, %passed, %limit;
    @%early bra AGAIN;
    ret;
}
"""
SPINS = {"spin_short": 42_000, "spin_medium": 200_000, "spin_long": 2_000_000}


def cost_after_stop(nothing: ricci.Launcher) -> None:
    """Runs first, since only a process that never profiled gives the cost before.

    Before and after cannot be interleaved, so each is divided by a loop that calls no driver and is interleaved.
    """
    bursts = {"launch": burst_of("launch()", [], launch=nothing), "plain": burst_of("sum(range(100))", [])}

    def measure(label: str) -> float:
        runs = [interleave(bursts, ricci.synchronize, 100) for _ in range(7)]
        ratios = [run["launch"][0] / run["plain"][0] for run in runs]
        cost = statistics.median(run["launch"][0] for run in runs) / BURST * 1e6
        print(f"{label:>17}: {cost:.3f} us a launch, {min(ratios):.3f} to {max(ratios):.3f} times the plain loop")
        return statistics.median(ratios)

    measure("warming up")
    before = measure("before")
    with ricci.profile() as profile:
        measure("while profiling")
        start = time.perf_counter()
        profile.stop()
        print(f"stop() took {(time.perf_counter() - start) * 1e3:.0f} ms")
    report_target("launch cost after stop(), against before", measure("after") / before, 1.05, "x")


def counts(kernel: ricci.Kernel) -> None:
    cases = {"plain": (kernel[1, 1], 100_000), "cooperative": (kernel.configure(2, 32, cooperative=True), 1000)}
    for serialize in (False, True):
        for label, (launcher, launches) in cases.items():
            with ricci.profile(serialize) as profile:
                launcher.repeat(launches)
            wrong = abs(profile.count("nothing") - launches)
            report_target(f"miscounted of {launches:,} {label} launches, serialize={serialize}", wrong, 0, "")


def means() -> None:
    import torch

    spins = {name: ricci.load(PTX.replace("spin", name))[name][1, 1] for name in SPINS}
    x = torch.ones(1 << 25, device="cuda")
    cases: dict[str, Callable[[], object]] = {name: lambda name=name: spins[name](SPINS[name]) for name in SPINS}
    cases["neg_kernel"] = x.neg_

    def work() -> None:
        for _ in range(100):
            for case in cases.values():
                case()
        torch.cuda.synchronize()

    work()
    with ricci.profile() as ours:
        work()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as theirs:
        work()
    print(ours.table())
    for name, case in cases.items():
        times = [each.device_time for each in theirs.events() if name in each.name]
        expected, mean = statistics.fmean(times or [float("nan")]), ours.mean_us(name)
        print(f"{name}: {mean:.2f} us; torch.profiler {expected:.2f} us; ricci.benchmark {ricci.benchmark(case)}")
        report_target(f"{name}, difference from torch.profiler's mean", abs(mean / expected - 1) * 100, 3, "%")


def main() -> None:
    if not has_driver():
        print("The profiler's benchmark needs a GPU.", file=sys.stderr)
        return
    pin_to_two_cores()
    print(ricci.device().name)
    kernel = ricci.load(PTX)["nothing"]
    cost_after_stop(kernel[1, 1])
    counts(kernel)
    means()


if __name__ == "__main__":
    main()
