"""`ricci.benchmark`: a function's device time, from events."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from ricci._base.values import flag
from ricci._base.wording import describe
from ricci._core.device.device import device
from ricci._core.device.stream import Event, follow_device, hold_back_device
from ricci._core.launch.launcher import Launcher
from ricci.errors import ArgumentError
from ricci.profiler import internal_kernels
from ricci.runtime.memory import Array, empty

_MIN_ROUNDS, _MAX_ROUNDS = 5, 1000
_BUDGET_NS = 100_000_000
_MIN_DELAY_NS, _MAX_DELAY_NS = 30_000, 10_000_000
_CACHE_SIZES_WRITTEN = 4  # L2 does not evict in strict order, so writing its size once would leave some lines
_JITTER_US = 0.5  # of the time that joining the streams takes


@dataclass(frozen=True)
class Timing:
    """The result of `ricci.benchmark`.

    Attributes
    ----------
    median_us, q1_us, q3_us : float
        The median and the quartiles of the calls' times, in microseconds.
    rounds : int
        The number of timed calls.
    on_cpu : bool
        Whether these are the reference device's CPU times.
    cold : bool
        Whether the cache was cleared before each call.
    """

    median_us: float
    q1_us: float
    q3_us: float
    rounds: int
    on_cpu: bool
    cold: bool = False

    def __str__(self) -> str:
        spread = f"quartiles {self.q1_us:,.2f} to {self.q3_us:,.2f}, {self.rounds:,} rounds"
        unit, cache = "us of CPU time" if self.on_cpu else "us", "cold" if self.cold else "warm"
        return f"{self.median_us:,.2f} {unit} ({cache} cache, {spread})"


def benchmark(fn: Callable[[], object], *, rounds: int | None = None, warmup: int = 3, cold: bool = False) -> Timing:
    """Times the work that a function queues, on any stream of the current device.

    Parameters
    ----------
    fn : callable
        It is called without arguments.
    rounds : int, optional
        The number of timed calls. By default, as many as fit in 0.1 s, from 5 to 1,000.
    warmup : int
        The number of untimed calls before those.
    cold : bool
        Clears the L2 cache before each timed call.

    Returns
    -------
    Timing
    """
    if not callable(fn):
        raise ArgumentError(f"benchmark takes a function; got {describe(fn)}. Pass `lambda: launcher(x, y)`.")
    _check_count("warmup", warmup, 0)
    if rounds is not None:
        _check_count("rounds", rounds, 1)
    return measure(fn, rounds, warmup, flag(cold, "benchmark's cold"), lambda: None)


def measure(
    fn: Callable[[], object], rounds: int | None, warmup: int, cold: bool, prepare: Callable[[], object]
) -> Timing:
    """`prepare` is called before each timed call, and before the cache is cleared."""
    on_cpu = device()._driver.is_synchronous
    with contextlib.ExitStack() as cleanup:
        # Not `enter_context`, which imports a module on Python 3.15, and so fails in a finalizer at exit.
        delay = flush_buffer = None
        if not on_cpu:
            cleanup.callback((module := internal_kernels.module()).close)
            delay = module[internal_kernels.DELAY][1, 1]
        if cold:
            cleanup.callback((flush_buffer := _l2_flush_buffer()).close)
        stopwatch = _Stopwatch(delay)
        for _ in range(warmup):
            stopwatch.time(fn)
        times: list[float] = []
        deadline = time.perf_counter_ns() + _BUDGET_NS
        while len(times) < (rounds or _MIN_ROUNDS) or (
            rounds is None and len(times) < _MAX_ROUNDS and time.perf_counter_ns() < deadline
        ):
            prepare()
            if flush_buffer is not None:
                flush_buffer.fill(0)
            times.append(stopwatch.time(fn))
    q1, median, q3 = statistics.quantiles(times, method="inclusive") if len(times) > 1 else times * 3
    return Timing(median, q1, q3, len(times), on_cpu, cold)


def _l2_flush_buffer() -> Array:
    """Writing all of it pushes everything else out of L2, or out of the CPU's caches on the reference device."""
    words = device().attribute("l2_cache_size") // 4
    return empty(words if device()._driver.uses_host_memory else words * _CACHE_SIZES_WRITTEN, "uint32")


class _Stopwatch:
    """Events around one call. On a GPU, every stream starts after the first and ends before the last."""

    def __init__(self, delay: Launcher | None) -> None:
        self.delay, self.delay_ns = delay, _MAX_DELAY_NS // 10
        self.start, self.own_end, self.end = Event(), Event(), Event()
        self.joining_us = 0.0
        if delay is not None:
            self.joining_us = statistics.median(self._round(lambda: None)[1] for _ in range(_MIN_ROUNDS))
            self.delay_ns = _MAX_DELAY_NS // 10

    def time(self, fn: Callable[[], object]) -> float:
        own_us, further_us = self._round(fn)
        further_us -= self.joining_us
        return own_us + further_us if further_us > _JITTER_US else own_us

    def _round(self, fn: Callable[[], object]) -> tuple[float, float]:
        """The time on the current stream, and from then until all other streams had finished too."""
        if self.delay is not None:
            # The GPU is kept busy while Python queues the work, or the events would time Python.
            self.delay(self.delay_ns)
        began = time.perf_counter_ns()
        self.start.record()
        if self.delay is None:
            fn()
            return self.start.elapsed_ms(self.own_end.record()) * 1000, 0.0
        hold_back_device(self.start)
        fn()
        self.own_end.record()
        follow_device()
        self.end.record()
        self.delay_ns = min(2 * (time.perf_counter_ns() - began) + _MIN_DELAY_NS, _MAX_DELAY_NS)
        return self.start.elapsed_ms(self.own_end) * 1000, self.own_end.elapsed_ms(self.end) * 1000


def _check_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ArgumentError(f"benchmark's {name} must be an int of at least {least}; got {describe(value)}.")
