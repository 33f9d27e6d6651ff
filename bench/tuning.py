"""How near `ricci.tune` comes to an exhaustive search, on three kernels, and how long it takes.

The search times every candidate for many rounds with events and a cold cache, in shuffled passes. Without a GPU, the
problems are tiny and only their results are checked.
"""

from __future__ import annotations

import functools
import itertools
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from common import report_target

import ricci

SOURCE = """
template <int Unroll> __global__ void scale(const float* x, float* y, int n) {
    int first = blockIdx.x * blockDim.x * Unroll + threadIdx.x;
    float values[Unroll];
    for (int k = 0; k < Unroll; k++) values[k] = first + k * blockDim.x < n ? x[first + k * blockDim.x] : 0;
    for (int k = 0; k < Unroll; k++) if (first + k * blockDim.x < n) y[first + k * blockDim.x] = 2 * values[k];
}
template <int Tile> __global__ void transpose(const float* x, float* y, int n) {
    __shared__ float tile[Tile][Tile + 1];
    int row = blockIdx.y * Tile, column = blockIdx.x * Tile;
    for (int r = threadIdx.y; r < Tile; r += blockDim.y) tile[r][threadIdx.x] = x[(row + r) * n + column + threadIdx.x];
    __syncthreads();
    for (int r = threadIdx.y; r < Tile; r += blockDim.y) y[(column + r) * n + row + threadIdx.x] = tile[threadIdx.x][r];
}
// Each thread has Each x Each results, and each step of the loop brings Depth columns of a and rows of b.
template <int Each, int Depth> __global__ void multiply(const float* a, const float* b, float* c, int n) {
    constexpr int Tile = 16 * Each;
    __shared__ float left[Depth][Tile + 1], right[Depth][Tile];
    int row = blockIdx.y * Tile, column = blockIdx.x * Tile, x = threadIdx.x % 16, y = threadIdx.x / 16;
    float sums[Each][Each] = {};
    for (int start = 0; start < n; start += Depth) {
        for (int at = threadIdx.x; at < Tile * Depth; at += 256) {
            left[at % Depth][at / Depth] = a[(row + at / Depth) * n + start + at % Depth];
            right[at / Tile][at % Tile] = b[(start + at / Tile) * n + column + at % Tile];
        }
        __syncthreads();
        for (int k = 0; k < Depth; k++)
            for (int i = 0; i < Each; i++)
                for (int j = 0; j < Each; j++) sums[i][j] += left[k][y + 16 * i] * right[k][x + 16 * j];
        __syncthreads();
    }
    for (int i = 0; i < Each; i++)
        for (int j = 0; j < Each; j++) c[(row + y + 16 * i) * n + column + x + 16 * j] = sums[i][j];
}
"""
PASSES, ROUNDS = 3, 30
kernels = ricci.compile(SOURCE)


def scale(x: Any, y: Any, *, block: int, unroll: int) -> None:
    kernels["scale", unroll].over(-(-x.size // unroll), block)(x, y, x.size)


def transpose(x: Any, y: Any, *, tile: int, rows: int) -> None:
    kernels["transpose", tile][(len(x) // tile,) * 2, (tile, rows)](x, y, len(x))


def multiply(x: Any, y: Any, *, each: int, depth: int) -> None:
    kernels["multiply", each, depth][(len(x) // (16 * each),) * 2, 256](x, x, y, len(x))


def problems(on_gpu: bool) -> Iterator[tuple[Callable[..., None], dict[str, list[int]], int, Callable[[Any], Any]]]:
    yield scale, {"block": [32, 128, 512, 1024], "unroll": [1, 2, 4, 8]}, 4096 if on_gpu else 64, lambda x: 2 * x
    yield transpose, {"tile": [16, 32, 64], "rows": [2, 4, 8, 16, 32]}, 4096 if on_gpu else 64, lambda x: x.T
    yield multiply, {"each": [1, 2, 4, 8], "depth": [8, 16, 32]}, 1024 if on_gpu else 128, lambda x: x @ x


def exhaustively(function: Callable[..., None], space: dict[str, list[int]], *args: Any) -> dict[Any, float]:
    times: dict[Any, list[float]] = {}
    candidates = list(itertools.product(*space.values()))
    for seed in range(PASSES):
        for values in random.Random(seed).sample(candidates, len(candidates)):
            call = functools.partial(function, *args, **dict(zip(space, values, strict=True)))
            try:
                times.setdefault(values, []).append(ricci.benchmark(call, rounds=ROUNDS, cold=True).median_us)
            except ricci.ArgumentError:  # too many threads
                del times[values]
    return {values: statistics.median(each) for values, each in times.items()}


def main() -> int:
    on_gpu, results = not ricci.device().is_reference, []
    for function, space, n, expected in problems(on_gpu):
        values = np.random.default_rng(0).standard_normal((n, n), "float32")
        x, y, tuned = ricci.array(values), ricci.zeros((n, n), "float32"), ricci.tune(**space)(function)
        start = time.perf_counter()
        tuned(x, y)
        print(f"{tuned.report()}\nTuning took {time.perf_counter() - start:.1f} s.")
        np.testing.assert_allclose(y.numpy(), expected(values), rtol=1e-3, atol=1e-2)
        if on_gpu:
            times = exhaustively(function, space, x, y)
            ratio = times[tuple(tuned.best(x, y).values())] / min(times.values())
            results.append(report_target(f"{function.__name__}: the choice over the best", ratio, 1.05, "x"))
    return 0 if all(each["met"] for each in results) else 1


if __name__ == "__main__":
    sys.exit(main())
