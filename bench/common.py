"""What the benchmarks share: C helpers, the raw driver, and interleaved timing."""

from __future__ import annotations

import ctypes
import gc
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, TypeVar

ROOT = Path(__file__).parents[1]
BURST = 200
Key = TypeVar("Key", bound=Hashable)

_scratch = tempfile.TemporaryDirectory(prefix="ricci-bench-")


def compile_c(source: Path, *flags: str) -> str:
    library = f"{_scratch.name}/{source.stem}.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-Wl,-Bsymbolic", *flags, "-o", library, source], check=True)
    return library


class RawDriver:
    """The driver through ctypes alone, so that peers owe nothing to Ricci."""

    def __init__(self, path: str) -> None:
        self.library = ctypes.CDLL(path)

    def address(self, name: str, version: int) -> int:
        found = ctypes.c_void_p()
        self.library.cuGetProcAddress_v2(name.encode(), ctypes.byref(found), version, ctypes.c_uint64(0), None)
        if not found.value:
            raise RuntimeError(f"The driver has no {name}.")
        return found.value

    def call(self, name: str, version: int, *args: Any) -> None:
        if code := ctypes.CFUNCTYPE(ctypes.c_int)(self.address(name, version))(*args):
            raise RuntimeError(f"{name} failed with error {code}.")


def burst_of(statement: str, args: list[Any], times: int = BURST, **names: Any) -> Callable[[], None]:
    """A loop over `statement` with its arguments in locals a0, a1, ..., as a user would write it."""
    names.update({f"a{index}": value for index, value in enumerate(args)})
    defaults = ", ".join(f"{name}={name}" for name in names)
    scope = dict(names)
    exec(f"def burst({defaults}):\n  for _ in range({times}):\n    {statement}", scope)
    return scope["burst"]  # type: ignore[no-any-return]


def has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def pin_to_two_cores() -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-2:])


def interleave(
    bursts: Mapping[Key, Callable[[], object]], settle: Callable[[], object], rounds: int
) -> dict[Key, tuple[float, float]]:
    """Median seconds of each burst: until it returns, and until `settle` has too.

    Every round runs all of them, in a new order.
    """
    times: dict[Key, list[tuple[float, float]]] = {key: [] for key in bursts}
    order, shuffler = list(bursts), random.Random(0)
    gc.disable()
    try:
        settle()
        for _ in range(rounds):
            shuffler.shuffle(order)
            for key in order:
                start = time.perf_counter()
                bursts[key]()
                returned = time.perf_counter()
                settle()
                times[key].append((returned - start, time.perf_counter() - start))
    finally:
        gc.enable()
    return {
        key: (statistics.median(a for a, _ in each), statistics.median(b for _, b in each))
        for key, each in times.items()
    }


def report_target(what: str, measured: float, limit: float, unit: str, at_least: bool = False) -> dict[str, Any]:
    bound = "least" if at_least else "most"
    met = measured >= limit if at_least else measured <= limit
    print(f"{'met   ' if met else 'MISSED'} {what}: {measured:.3f}{unit} (at {bound} {limit:g}{unit})")
    return {"what": what, "measured": measured, f"at_{bound}": limit, "unit": unit.strip(), "met": met}
