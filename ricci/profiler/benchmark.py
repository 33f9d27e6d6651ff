"""`ricci.benchmark`: a function's device time, from events."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from ricci._core.device.device import device
from ricci._core.device.stream import Event
from ricci._wording import describe
from ricci.errors import ArgumentError
from ricci.profiler import own_kernels

_FEWEST_ROUNDS, _MOST_ROUNDS = 5, 1000
_BUDGET_NS = 100_000_000
_SHORTEST_DELAY_NS, _LONGEST_DELAY_NS = 30_000, 10_000_000


@dataclass(frozen=True)
class Timing:
    """The median and the quartiles of the calls' times. `on_cpu` is true on the reference device."""

    median_us: float
    q1_us: float
    q3_us: float
    rounds: int
    on_cpu: bool

    def __str__(self) -> str:
        spread = f"quartiles {self.q1_us:,.2f} to {self.q3_us:,.2f}, {self.rounds:,} rounds"
        return f"{self.median_us:,.2f} us{' of CPU time' * self.on_cpu} ({spread})"


def benchmark(fn: Callable[[], object], *, rounds: int | None = None, warmup: int = 3) -> Timing:
    """Times the work that `fn()` queues on the current stream.

    It is called `warmup` times untimed, then `rounds` times: by default for 0.1 s, but 5 to 1,000 times.
    """
    if not callable(fn):
        raise ArgumentError(f"benchmark takes a function; got {describe(fn)}. Pass `lambda: launcher(x, y)`.")
    _check_count("warmup", warmup, 0)
    if rounds is not None:
        _check_count("rounds", rounds, 1)
    on_cpu = device().is_reference
    times: list[float] = []
    with contextlib.nullcontext() if on_cpu else own_kernels.module() as module, Event() as start, Event() as end:
        delay = None if module is None else module[own_kernels.DELAY][1, 1]

        def run(delay_ns: int) -> int:
            # The GPU is kept busy while Python queues the work, or the events would time Python.
            if delay is not None:
                delay(delay_ns)
            began = time.perf_counter_ns()
            start.record()
            fn()
            end.record()
            queuing = time.perf_counter_ns() - began
            times.append(start.elapsed_ms(end) * 1000)
            return min(2 * queuing + _SHORTEST_DELAY_NS, _LONGEST_DELAY_NS)

        delay_ns = _LONGEST_DELAY_NS // 10
        for _ in range(warmup):
            delay_ns = run(delay_ns)
        times.clear()
        deadline = time.perf_counter_ns() + _BUDGET_NS
        while len(times) < (rounds or _FEWEST_ROUNDS) or (
            rounds is None and len(times) < _MOST_ROUNDS and time.perf_counter_ns() < deadline
        ):
            delay_ns = run(delay_ns)
    q1, median, q3 = statistics.quantiles(times, method="inclusive") if len(times) > 1 else times * 3
    return Timing(median, q1, q3, len(times), on_cpu)


def _check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ArgumentError(f"benchmark's {name} must be an int of at least {least}; got {describe(value)}.")
