"""What `ricci.sanitize` costs on the reference device, in CPU time and in memory. Every result is checked."""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from common import report_target

import ricci

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

SOURCE = r"""
#define KERNEL extern "C" __global__ void
#define INDEX (blockIdx.x * blockDim.x + threadIdx.x)
KERNEL add(const float* a, const float* b, float* c) { c[INDEX] = a[INDEX] + b[INDEX]; }
KERNEL copy(const float4* a, float4* c) { c[INDEX] = a[INDEX]; }
KERNEL naive_matmul(const float* a, const float* b, float* c, int n) {
    int row = INDEX / n, column = INDEX % n;
    float sum = 0;
    for (int k = 0; k < n; k++) sum += a[row * n + k] * b[k * n + column];
    c[INDEX] = sum;
}
KERNEL tiled_matmul(const float* a, const float* b, float* c, int n) {
    __shared__ float left[16][16], up[16][16];
    int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 16 + y, column = blockIdx.x * 16 + x;
    float sum = 0;
    for (int k = 0; k < n; k += 16) {
        left[y][x] = a[row * n + k + x], up[y][x] = b[(k + y) * n + column];
        __syncthreads();
        for (int i = 0; i < 16; i++) sum += left[y][i] * up[i][x];
        __syncthreads();
    }
    c[row * n + column] = sum;
}
KERNEL transpose(const float* a, float* c, int n) {
    __shared__ float tile[32][33];
    tile[threadIdx.y][threadIdx.x] = a[(blockIdx.y * 32 + threadIdx.y) * n + blockIdx.x * 32 + threadIdx.x];
    __syncthreads();
    c[(blockIdx.x * 32 + threadIdx.y) * n + blockIdx.y * 32 + threadIdx.x] = tile[threadIdx.x][threadIdx.y];
}
KERNEL block_sums(const float* a, float* c) {
    __shared__ float s[256];
    s[threadIdx.x] = a[INDEX];
    for (int step = 128; step; step /= 2) {
        __syncthreads();
        if (threadIdx.x < step) s[threadIdx.x] += s[threadIdx.x + step];
    }
    if (threadIdx.x == 0) c[blockIdx.x] = s[0];
}
KERNEL histogram(const float* a, int* c) { atomicAdd(&c[int(a[INDEX] * 256)], 1); }
KERNEL locked_sum(const float* a, float* c, int* lock) {
    while (threadIdx.x == 0 && atomicCAS(lock, 0, 1)) {}
    __threadfence(), __syncthreads();
    c[threadIdx.x] += a[INDEX];
    __threadfence(), __syncthreads();
    if (threadIdx.x == 0) atomicExch(lock, 0);
}
"""
Case = tuple[Callable[[], object], Callable[[], None]]  # one run, and a check of its result


def small_kernels() -> dict[str, Case]:
    module, n, side = ricci.compile(SOURCE), 1 << 20, 192
    a, b = np.random.default_rng(0).random((2, n), dtype="float32")
    left, up = (each[: side * side].reshape(side, side) for each in (a, b))
    lock = np.zeros(1, "int32")

    def case(
        name: str, shape: tuple[object, object], inputs: tuple[object, ...], wanted: np.ndarray, *rest: object
    ) -> Case:
        out = np.zeros(wanted.shape, "int32" if name == "histogram" else "float32")

        def run() -> None:
            out.fill(0)
            module[name][shape](*inputs, out, *rest)

        return run, lambda: np.testing.assert_allclose(out, wanted, rtol=1e-4)

    flat, tiles = (n // 256, 256), ((side // 16,) * 2, (16, 16))
    cases = [
        ("add", flat, (a, b), a + b),
        ("copy", (n // 1024, 256), (a,), a),
        ("naive_matmul", (side * side // 256, 256), (left, up), left @ up, side),
        ("tiled_matmul", tiles, (left, up), left @ up, side),
        ("transpose", ((32, 32), (32, 32)), (a,), a.reshape(1024, 1024).T, 1024),
        ("block_sums", flat, (a,), a.reshape(-1, 256).sum(1)),
        ("histogram", flat, (a,), np.bincount((a * 256).astype(int))),
        ("locked_sum", flat, (a,), a.reshape(-1, 256).sum(0, "float64"), lock),
    ]
    return {each[0]: case(*each) for each in cases}


def compiled_kernels() -> dict[str, Case]:
    """The kernels that nvcc and Triton made for the tests' corpus, with the answers that a GPU gave."""
    from support import corpus

    def case(described: dict[str, Any]) -> Case:
        module, results = ricci.load(corpus.DIRECTORY / described["ptx"]), {}
        recorded = dict(np.load(corpus.DIRECTORY / f"{described['name']}.npz"))
        return (
            lambda: results.update(corpus.launch(described, recorded, module)),
            lambda: corpus.compare(described, recorded, results),
        )

    return {f"corpus/{name}": case(described) for name, described in corpus.CASES.items()}


def cpu_seconds(case: Case, is_checked: bool) -> float:
    run, check = case
    with ricci.sanitize() if is_checked else contextlib.nullcontext():
        start = time.process_time()
        run()
        taken = time.process_time() - start
    check()
    return taken


def resident_bytes(field: str) -> int:
    """Unlike `getrusage`, this does not start from the parent's peak."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def extra_memory(name: str, n: int) -> None:
    """Runs in a process of its own, and prints the peak memory that checking adds, over the bytes touched."""
    with ricci.device("cpu"):
        kernel, a, c = ricci.compile(SOURCE)[name], ricci.zeros(n, "float32"), ricci.zeros(n, "float32").fill(1)
    if name == "add":
        run = functools.partial(kernel.over(n), a, a, c)
    else:
        run = functools.partial(kernel[(math.isqrt(n) // 32,) * 2, (32, 32)], a, c, math.isqrt(n))
    before = resident_bytes("VmRSS")
    with ricci.sanitize():
        run()
    grown = resident_bytes("VmHWM") - before
    np.testing.assert_array_equal(c.numpy(), 0)
    print(f"{name}, {2 * a.nbytes >> 20} MiB touched: {grown / (2 * a.nbytes):.2f} more bytes for each")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these kernels")
    names = parser.parse_args().names
    ratios = []
    for name, case in (small_kernels() | compiled_kernels()).items():
        if names and name not in names:
            continue
        rounds = [(cpu_seconds(case, False), cpu_seconds(case, True)) for _ in range(5)]
        plain, checked = map(min, zip(*rounds, strict=True))
        ratios.append(checked / plain)
        print(f"{name:<24} {plain * 1e3:8.1f} ms, checked {checked * 1e3:8.1f} ms: {ratios[-1]:.1f}x")
    report_target("slowest checked run, over the unchecked one", max(ratios), 5, "x")
    for arguments in itertools.product(("add", "transpose"), () if names else (1 << 22, 1 << 24)):
        process = multiprocessing.get_context("spawn").Process(target=extra_memory, args=arguments)
        process.start()
        process.join()


if __name__ == "__main__":
    os.environ.setdefault("RICCI_WORKERS", "1")
    with ricci.device("cpu"):
        main()
