"""Launches a second from eight threads that share one kernel: Ricci against eight threads in C.

Each thread has a stream and an output of its own, and all read one input. The contenders run interleaved on the same
threads, and each figure is the median of the rounds. The target holds for a Python without the GIL. Without a GPU the
driver's launch returns at once, which leaves Ricci's own cost and shows how that scales with the cores.
"""

from __future__ import annotations

import argparse
import ctypes
import os
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from common import ROOT, RawDriver, burst_of, compile_c, has_driver, report_target
from launch_cases import BLOCK, C_LOOP, CONFIGURED, kernel_ptx

import ricci

IN_A_BLOCK = "Ricci kernel[grid, block], in `with stream:`"
WAYS = (C_LOOP, CONFIGURED, IN_A_BLOCK)
WARM_UP = 3


class Share:
    """One thread's stream and output, and its burst of launches in each way."""

    def __init__(self, kernel: ricci.Kernel, source: ricci.Array, c_loop: Callable[..., int], burst: int) -> None:
        self.stream, self.bursts_run = ricci.Stream(), 0
        with self.stream:
            self.out = ricci.zeros(BLOCK, "float32")
        args = [source, source, self.out, BLOCK]
        self.words = (ctypes.c_uint64 * 4)(source.ptr, source.ptr, self.out.ptr, BLOCK)
        pointers = (ctypes.c_void_p * 4)(*(ctypes.addressof(self.words) + 8 * index for index in range(4)))
        indexed = burst_of("kernel[1, block](a0, a1, a2, a3)", args, burst, kernel=kernel, block=BLOCK)
        launcher = kernel.configure(1, BLOCK, stream=self.stream)

        def in_a_block() -> None:
            with self.stream:
                indexed()

        self.ways: dict[str, Callable[[], int | None]] = {
            C_LOOP: partial(c_loop, ctypes.c_void_p(self.stream.handle), pointers, burst),
            CONFIGURED: burst_of("launcher(a0, a1, a2, a3)", args, burst, launcher=launcher),
            IN_A_BLOCK: in_a_block,
        }

    def run(self, way: str, together: threading.Barrier) -> tuple[float, float]:
        """When the burst began and ended, which leaves out the time that Python takes to wake a thread."""
        together.wait()
        start, code, end = time.perf_counter(), self.ways[way](), time.perf_counter()
        if code:
            raise RuntimeError(f"cuLaunchKernel failed with error {code}.")
        self.bursts_run += 1
        return start, end


def c_loop_for(driver: RawDriver, ptx: bytes) -> Callable[..., int]:
    library, entry, function = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    driver.call("cuLibraryLoadData", 12000, ctypes.byref(library), ptx, None, None, 0, None, None, 0)
    driver.call("cuLibraryGetKernel", 12000, ctypes.byref(entry), library, b"add")
    driver.call("cuKernelGetFunction", 12000, ctypes.byref(function), entry)
    loop = ctypes.CDLL(compile_c(ROOT / "bench/thread_loop.c")).thread_loop
    return partial(loop, ctypes.c_void_p(driver.address("cuLaunchKernel", 4000)), function, BLOCK)


def measure(on_gpu: bool, threads: int, rounds: int, burst: int) -> None:
    path = "libcuda.so.1"
    if not on_gpu:
        path = os.environ["RICCI_LIBCUDA"] = compile_c(ROOT / "tests/support/libcuda.c", "-DDO_NOTHING")
    os.environ["RICCI_DEVICE"] = "cuda"
    ricci.synchronize()  # makes the context, which C uses too
    ptx = kernel_ptx(4).encode()
    kernel = ricci.load(ptx).kernel("add", "const f32*, const f32*, f32*, i32")
    source, c_loop = ricci.array(np.full(BLOCK, 0.5, "float32")), c_loop_for(RawDriver(path), ptx)
    shares = [Share(kernel, source, c_loop, burst) for _ in range(threads)]
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    where = ricci.device().name if on_gpu else "A do-nothing driver"
    print(f"{where}, {len(os.sched_getaffinity(0))} cores, the GIL {'on' if has_gil else 'off'}.")

    samples: dict[tuple[str, int], list[float]] = {(way, count): [] for way in WAYS for count in (1, threads)}
    shuffler = random.Random(0)
    with ThreadPoolExecutor(threads, initializer=ricci.synchronize) as pool:  # which gives each thread the context
        for _ in range(WARM_UP + rounds):
            for way, count in shuffler.sample(list(samples), len(samples)):
                run = partial(Share.run, way=way, together=threading.Barrier(count))
                starts, ends = zip(*pool.map(run, shares[:count]), strict=True)
                samples[way, count].append(count * burst / (max(ends) - min(starts)))
                ricci.synchronize()

    rates = {key: statistics.median(each[WARM_UP:]) for key, each in samples.items()}
    print(f"{'thousands of launches a second':<48}{'1 thread':>12}{f'{threads} threads':>12}")
    for way in WAYS:
        print(f"{way:<48}{rates[way, 1] / 1e3:>12,.0f}{rates[way, threads] / 1e3:>12,.0f}")
    if not on_gpu:
        return
    for share in shares:
        np.testing.assert_array_equal(share.out.numpy(), share.bursts_run * burst)
    print("Every thread's result was checked.")
    for way in WAYS[1:]:
        ratio = rates[way, threads] / rates[C_LOOP, threads]
        report_target(f"{way}, {threads} threads{', with the GIL' if has_gil else ''}", ratio, 0.8, "x C", True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--do-nothing", action="store_true", help="use the do-nothing driver even with a GPU")
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    if not (1 <= options.rounds <= 1000 and 1 <= options.threads <= 256):  # so that float32 holds each sum exactly
        parser.error("--rounds is from 1 to 1000, and --threads from 1 to 256")
    on_gpu = has_driver() and not options.do_nothing
    measure(on_gpu, options.threads, options.rounds, 1000 if on_gpu else 20_000)


if __name__ == "__main__":
    main()
