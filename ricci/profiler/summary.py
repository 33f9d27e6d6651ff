"""What a profile says about each kernel, as values and as a table."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from ricci._base.wording import counted, printable
from ricci.profiler import _activity, internal_kernels
from ricci.ptx import demangling
from ricci.ptx.image import Dims

_MAX_NAME_WIDTH = 72


@dataclass(frozen=True)
class KernelTimes:
    """The launches of one kernel in a profile.

    Attributes
    ----------
    name, symbol : str
        Its demangled and mangled names.
    count : int
    total_us, mean_us, median_us, p99_us : float
        Microseconds. The last two are from a sample of at most 8,192 launches.
    grid, block : tuple of int
        Those of the first launch.
    grid_varies : bool
        Whether a later launch had another grid.
    registers : int or None
        For each thread. None on the reference device.
    on_cpu : bool
        Whether these are the reference device's CPU times.
    """

    name: str
    symbol: str
    count: int
    total_us: float
    mean_us: float
    median_us: float
    p99_us: float
    grid: Dims
    grid_varies: bool
    block: Dims
    registers: int | None
    on_cpu: bool


def summarize(accumulator: _activity.Accumulator, on_cpu: bool) -> dict[int, KernelTimes]:
    """The kernels by their index in the accumulator."""
    found = {}
    for index, raw_name, count, total, samples, grid, grid_varies, block, registers in accumulator.kernels():
        symbol = raw_name.decode("utf-8", "replace")
        if symbol in (internal_kernels.CHECK, internal_kernels.DELAY):
            continue
        times = sorted(memoryview(samples).cast("Q"))
        found[index] = KernelTimes(
            name=demangling.readable(symbol),
            symbol=symbol,
            count=count,
            total_us=total / 1000,
            mean_us=total / count / 1000,
            median_us=statistics.median(times) / 1000,
            p99_us=times[math.ceil(len(times) * 99 / 100) - 1] / 1000,
            grid=grid,
            grid_varies=grid_varies,
            block=block,
            registers=None if on_cpu else registers,
            on_cpu=on_cpu,
        )
    return found


def matches(kernel: KernelTimes, substring: str) -> bool:
    if substring in kernel.symbol:
        return True
    # Users copy names from other tools, which show anonymous namespaces. Our demangled names do not.
    wanted = substring.replace("(anonymous namespace)::", "")
    return bool(wanted) and wanted in (demangling.spelled_out(kernel.symbol) or "")


def table(kernels: Sequence[KernelTimes], dropped: int) -> str:
    lines = []
    for on_cpu, title in ((False, "GPU times"), (True, "CPU times, on the reference device")):
        if chosen := [each for each in kernels if each.on_cpu == on_cpu]:
            launches = counted(sum(each.count for each in chosen), "launch", "launches")
            lines += [f"{title}: {launches} of {counted(len(chosen), 'kernel')}", *_rows(chosen)]
    lines = lines or ["No kernels were recorded."]
    if any(each.grid_varies for each in kernels):
        lines.append("* The first launch's grid. Others differ.")
    if any(each.count > _activity.SAMPLES_KEPT for each in kernels):
        lines.append(f"Above {_activity.SAMPLES_KEPT:,} launches, median and p99 are from a sample of that size.")
    if dropped:
        lines.append(f"{counted(dropped, 'record')} dropped, so counts and totals are too low.")
    return "\n".join(lines)


def _rows(kernels: Sequence[KernelTimes]) -> list[str]:
    rows = [["count", "total us", "mean us", "median us", "p99 us", "grid", "registers", "kernel"]]
    for each in kernels:
        times = [f"{time:,.2f}" for time in (each.total_us, each.mean_us, each.median_us, each.p99_us)]
        grid = "x".join(map(str, each.grid)).removesuffix("x1").removesuffix("x1") + ("*" if each.grid_varies else "")
        registers = "-" if each.registers is None else str(each.registers)
        rows.append([f"{each.count:,}", *times, grid, registers, _shortened(each.name)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([*map(str.rjust, row[:-1], widths), row[-1]]) for row in rows]


def _shortened(name: str) -> str:
    name = printable(name)
    if len(name) <= _MAX_NAME_WIDTH:
        return name
    # Instances of one template often differ only towards the end.
    half = _MAX_NAME_WIDTH // 2
    return f"{name[:half]}...{name[3 - half :]}"
