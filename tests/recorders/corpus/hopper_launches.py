"""The cases of kernels that use tensor cores, clusters or TMA."""

import dataclasses
import functools

import numpy as np
from describing import BF16_ULP, F16_ULP, Argument, Launch, blank, case, normal, triton
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from numpy import float32 as f32
from numpy import int32 as i32


def factor(rng, shape, dtype):
    return rng.integers(-128, 128, shape, dtype) if dtype == "i1" else normal(rng, shape, dtype, 0.5)


def product(a, b):
    return a.astype("f8") @ b.astype("f8").T


def wmma_tiles(tile, dtype, sums, slack, rng):
    a, b = factor(rng, (2 * tile[0], 80), dtype), factor(rng, (4 * tile[1], 80), dtype)
    c = normal(rng, (len(a), len(b)), sums, 3)
    args = [a, b, c, blank(c.shape, sums), i32(len(b)), i32(80)]
    return Launch("tensor_cores.ptx", [2], [128], args, {3: np.maximum(product(a, b) + c, 0)}, slack=slack)


for label, how in {
    "f16": ((16, 16), "f2", "f2", 0.01),
    "bf16": ((8, 32), bfloat16, "f4", 0),
    "tf32": ((16, 16), "f4", "f4", 0.01),
    "int8": ((32, 8), "i1", "i4", 0),
}.items():
    case(functools.partial(wmma_tiles, *how), f"wmma_{label}")


@case
def mma_pipeline(rng):
    a, b = factor(rng, (32, 104), "f2"), factor(rng, (104, 32), "f2")
    args = [a, b, blank((32, 32), "f2"), i32(104)]
    return Launch("tensor_cores.ptx", [1], [128], args, {2: product(a, b.T)}, slack=F16_ULP)


@case
def cluster_histogram(rng):
    x, places = rng.integers(0, 64, 3001, "i4"), np.zeros((2, 4, 4), "u4")
    for (row, column, other), _ in np.ndenumerate(places):
        rank = column % 2 + 2 * row
        places[row, column, other] = (
            other + 10 * rank + 100 * row + 1000 * (column // 2) + 10000 + 100000 * (other == rank)
        )
    args = [x, np.zeros(64, "i4"), blank(32, "u4"), i32(3001)]
    return Launch("clusters.ptx", [4, 2], [96], args, {1: np.bincount(x), 2: places}, cluster=[2, 2])


@case
def cluster_ring(rng):
    x = rng.integers(-1100, -900, (2, 4, 64), "i4")
    y = np.maximum(x[:, :, ::-1] + 1000, np.arange(64))
    args = [x, blank(x.shape, "i4"), np.zeros(64, "i4")]
    return Launch("clusters.ptx", [8], [64], args, {1: y, 2: y.sum((0, 1))})


@case
def cluster_multicast(rng):
    row, x = normal(rng, 16, scale=9).round(), normal(rng, (13, 16), scale=9).round()
    args = [row, Argument(x, map={"box": [8, 16]}), Argument(blank(x.shape), map={"box": [8, 16]})]
    return Launch("clusters.ptx", [8], [128], args, {2: 77 + 10 * x + 9 * row}, cluster=[4])


@case
def hopper_gemm(rng):
    a, b = factor(rng, (150, 264), "f2"), factor(rng, (136, 264), "f2")
    args = [
        Argument(a, map={"box": [128, 64], "swizzle": 128}),
        Argument(b, map={"box": [64, 64], "swizzle": 128}),
        Argument(blank((150, 136), "f2"), map={"box": [64, 128]}),
        i32(264),
    ]
    return Launch(
        "hopper_gemm.ptx", [2, 2], [384], args, {2: product(a, b)}, shared=129 << 10, cluster=[2], slack=F16_ULP
    )


def t_matmul(name, dtypes, slack, rng, programs=2):
    a, b = factor(rng, (75, 144), dtypes[0]), factor(rng, (48, 144), dtypes[1])
    args = [a, b, blank((75, 48), dtypes[2]), i32(75), i32(48), i32(144)]
    return dataclasses.replace(triton(name, programs, args, {2: product(a, b)}), slack=slack)


for label, how in {
    "f16": (("f2", "f2", "f2"), 0.01),
    "tf32": (("f4", "f4", "f4"), 0.01),
    "int8": (("i1", "i1", "i4"), 0),
    "fp8": ((float8_e4m3fn, float8_e5m2, "f4"), 0.01),
}.items():
    for name in (f"t_matmul_{label}_sm{89 if label == 'fp8' else 80}", f"t_matmul_{label}_sm90"):
        case(functools.partial(t_matmul, name, *how), name)


@case
def t_matmul_cluster(rng):
    return dataclasses.replace(t_matmul("t_matmul_cluster", ("f2", "f2", "f4"), 0, rng), cluster=[2])


def t_matmul_by_maps(name, rng):
    a, b = factor(rng, (140, 168), bfloat16), factor(rng, (168, 72), bfloat16)
    args = [a, b, blank((140, 72), bfloat16), i32(140), i32(72), i32(168)]
    return dataclasses.replace(triton(name, 2, args, {2: product(a, b.T)}), slack=BF16_ULP)


for name in ("t_matmul_maps", "t_matmul_specialized"):
    case(functools.partial(t_matmul_by_maps, name), name)


def t_attention(name, dtype, ulp, rng):
    q, k, v = normal(rng, (3, 171, 32), dtype)
    weights = np.tril(np.exp(product(q, k) * 32**-0.5))
    args = [q, k, v, blank(q.shape, dtype), i32(171), f32(32**-0.5)]
    return triton(name, 3, args, {3: weights / weights.sum(1, keepdims=True) @ v.astype("f8")}, ulp)


case(functools.partial(t_attention, "t_attention_sm80", "f2", F16_ULP), "t_attention_sm80")
case(functools.partial(t_attention, "t_attention_sm90", bfloat16, BF16_ULP), "t_attention_sm90")
