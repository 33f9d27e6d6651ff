"""The checks that run work on a device."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import numpy as np

from ricci import templates
from ricci._core.device.device import synchronize
from ricci._core.device.stream import Event
from ricci._core.launch.launcher import Launcher
from ricci.runtime import memory
from ricci.runtime.memory import Array
from ricci.tools.doctor.report import Check

ELEMENTS = 1 << 24
REFERENCE_ELEMENTS = 1 << 20
BURST = 200
WORTHWHILE = 0.9  # a smaller gain is within the noise


class _Sums:
    """A vector add on the current device, with its operands."""

    def __init__(self, count: int) -> None:
        self.a = np.random.default_rng(0).random(count, dtype=np.float32)
        self.b = np.roll(self.a, 12345)
        self.x, self.y = memory.array(self.a), memory.array(self.b)
        self.out = memory.empty(count, "float32").fill(np.nan)
        self._launcher = templates.vector_add().over(count)

    def add(self) -> None:
        self._launcher(self.x, self.y, self.out, len(self.a))

    def failure(self, remedy: str) -> Check | None:
        self.add()
        wrong = int(np.count_nonzero(self.out.numpy() != self.a + self.b))
        return (
            Check("vector add", "failed", f"{wrong:,} of {len(self.a):,} sums are wrong. {remedy}") if wrong else None
        )


def reference_vector_add() -> Check:
    sums = _Sums(REFERENCE_ELEMENTS)
    if failure := sums.failure("Build Ricci again, without unusual compiler flags."):
        return failure
    speed = REFERENCE_ELEMENTS / _seconds(sums.add, repeats=1, rounds=1) / 1e6
    detail = f"all {REFERENCE_ELEMENTS:,} sums are right, at {speed:,.0f} million a second"
    return Check("vector add", "ok", detail, figures={"million_sums_per_s": speed})


def vector_add() -> Check:
    """Adds 16M floats on the current device, checks each, and compares the speed with a copy."""
    sums = _Sums(ELEMENTS)
    if failure := sums.failure("Suspect the hardware: see nvidia-smi -q -d ECC."):
        return failure
    add_speed = 3 * sums.x.nbytes / _seconds(sums.add) / 1e9
    copy_speed = 2 * sums.x.nbytes / _seconds(lambda: sums.out.copy_from(sums.x)) / 1e9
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
        start = Event().record()
        for _ in range(repeats):
            work()
        times.append(start.elapsed_ms(Event().record()) / 1e3 / repeats)
    return statistics.median(times)


def launch_cost() -> Check:
    """Host time of a checked launch from Python, beside the driver's alone in a C loop."""
    x = memory.zeros(4, "float32")
    add = templates.vector_add().over(4)
    (python_us, _), (driver_us, _) = _burst_times(_in_turn(add, x), lambda: add.repeat(BURST, x, x, x, 4))
    return Check(
        "launch cost",
        "ok",
        f"{python_us:.2f} us from Python with every check on; the driver alone takes {driver_us:.2f} us",
        figures={"python_us": python_us, "driver_us": driver_us},
    )


def replay_cost() -> Check:
    x, plain = memory.zeros(4, "float32"), templates.vector_add().over(4)
    replayed = templates.vector_add().kernel.configure(plain.grid, plain.block, replay=True)
    (plain_us, plain_done_us), (replay_us, replay_done_us) = _burst_times(_in_turn(plain, x), _in_turn(replayed, x))
    pays = replay_us < WORTHWHILE * plain_us and replay_done_us < plain_done_us
    return Check(
        "replay",
        "ok",
        f"replay=True {'pays' if pays else 'does not pay'} here for short kernels: {replay_us:.2f} us of host time "
        f"against {plain_us:.2f} us, and {replay_done_us:.2f} us to completion against {plain_done_us:.2f} us",
        figures={"pays": pays, "plain_us": plain_us, "replay_us": replay_us}
        | {"plain_completion_us": plain_done_us, "replay_completion_us": replay_done_us},
    )


def _in_turn(launcher: Launcher, x: Array) -> Callable[[], None]:
    """A burst in which the arguments change every time."""

    def burst() -> None:
        for _ in range(BURST // 2):
            launcher(x, x, x, 4)
            launcher(x, x, x, 3)

    return burst


def _burst_times(*bursts: Callable[[], object], rounds: int = 15) -> list[tuple[float, float]]:
    """For each, the median microseconds of one launch: on the host, and to completion."""
    times = np.empty((rounds, len(bursts), 2))
    for each_round in times:
        for row, burst in zip(each_round, bursts, strict=True):
            synchronize()
            start = time.perf_counter()
            burst()
            row[0] = time.perf_counter() - start
            synchronize()
            row[1] = time.perf_counter() - start
    return [(float(host), float(done)) for host, done in np.median(times, axis=0) / BURST * 1e6]
