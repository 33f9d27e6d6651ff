"""The checks that run work on a device."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import numpy as np

import ricci
from ricci import templates
from ricci.doctor.findings import Check

ELEMENTS = 1 << 24


def vector_add() -> Check:
    """Adds 16M floats on the current device, checks each, and compares the speed with a copy."""
    a = np.random.default_rng(0).random(ELEMENTS, dtype=np.float32)
    b = np.roll(a, 12345)
    x, y, out = ricci.array(a), ricci.array(b), ricci.empty(ELEMENTS, "float32").fill(np.nan)
    add = templates.vector_add().over(ELEMENTS)
    add(x, y, out, ELEMENTS)
    wrong = int(np.count_nonzero(out.numpy() != a + b))
    if wrong:
        return Check(
            "vector add",
            "failed",
            f"{wrong:,} of {ELEMENTS:,} sums are wrong. Suspect the hardware: see nvidia-smi -q -d ECC.",
        )
    add_speed = 3 * a.nbytes / _seconds(lambda: add(x, y, out, ELEMENTS)) / 1e9
    copy_speed = 2 * a.nbytes / _seconds(lambda: out.copy_from(x)) / 1e9
    return Check(
        "vector add",
        "ok",
        f"all {ELEMENTS:,} sums are right, at {add_speed:,.0f} GB/s; "
        f"a device-to-device copy runs at {copy_speed:,.0f} GB/s ({add_speed / copy_speed:.0%})",
        figures={"gb_per_s": add_speed, "copy_gb_per_s": copy_speed},
    )


def _seconds(work: Callable[[], object], repeats: int = 10, rounds: int = 5) -> float:
    """The median device time of `work`."""
    times = []
    for _ in range(rounds):
        work()  # keeps the device busy while the timed work is queued
        start = ricci.Event().record()
        for _ in range(repeats):
            work()
        times.append(start.elapsed_ms(ricci.Event().record()) / 1e3 / repeats)
    return statistics.median(times)


def launch_cost(burst: int = 200, rounds: int = 15) -> Check:
    """Host time of a checked launch from Python, beside the driver's alone in a C loop."""
    x = ricci.zeros(4, "float32")
    add = templates.vector_add().over(4)
    python, driver = [], []
    for _ in range(rounds):
        ricci.synchronize()
        start = time.perf_counter()
        for _ in range(burst):
            add(x, x, x, 4)
        python.append(time.perf_counter() - start)
        ricci.synchronize()
        start = time.perf_counter()
        add.repeat(burst, x, x, x, 4)
        driver.append(time.perf_counter() - start)
    python_us, driver_us = (statistics.median(times) / burst * 1e6 for times in (python, driver))
    return Check(
        "launch cost",
        "ok",
        f"{python_us:.2f} us from Python with every check on; the driver alone takes {driver_us:.2f} us",
        figures={"python_us": python_us, "driver_us": driver_us},
    )
