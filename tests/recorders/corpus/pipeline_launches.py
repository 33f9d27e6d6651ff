"""The cases of whole pipelines for the tensor cores, in the styles of well-known libraries."""

import numpy as np
from describing import BF16_ULP, F16_ULP, Argument, Launch, blank, case, normal, triton
from hopper_launches import factor, product
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn
from numpy import float32 as f32
from numpy import int32 as i32


def tiled(array, box, swizzle=0):
    return Argument(array, map={"box": box, "swizzle": swizzle})


def descriptor(array, box, swizzle):
    """Triton passes a shape and strides after each map."""
    return [tiled(array, box, swizzle), *map(i32, array.shape), np.int64(array.shape[1]), np.int64(1)]


def causal_softmax(q, k, scale):
    """The weights, and the base-2 logarithm of what each row was divided by."""
    weights = np.tril(np.exp(product(q, k) * scale))
    return weights / weights.sum(-1, keepdims=True), np.log2(weights.sum(-1))


@case
def pingpong_attention(rng):
    q, (k, v) = normal(rng, (2, 168, 64), "f2"), normal(rng, (2, 168, 64), "f2")
    weights, log_sums = causal_softmax(q, k, 1 / 8)
    args = [tiled(q, [1, 128, 64], 128), tiled(k, [64, 64], 128), tiled(v, [64, 64], 128)]
    args += [tiled(blank(q.shape, "f2"), [1, 64, 64], 128), Argument(blank((2, 168)), tolerance=1e-5)]
    args += [i32(168), f32(np.log2(np.e) / 8)]
    return Launch("pingpong_attention.ptx", [2, 2], [384], args, {3: weights @ v, 4: log_sums}, F16_ULP, 66 << 10)


@case
def im2col_convolution(rng):
    x, filters, bias = factor(rng, (4, 13, 11, 32), bfloat16), factor(rng, (64, 288), bfloat16), normal(rng, 64)
    padded = np.pad(x.astype("f8"), [(0, 0), (1, 1), (1, 1), (0, 0)])
    patches = np.concatenate([padded[:, r : r + 13 : 2, s : s + 11 : 2] for r, s in np.ndindex(3, 3)], -1)
    y = np.maximum(product(patches, filters) + bias, 0)
    gather = {"lower_corner": [-1, -1], "upper_corner": [-1, -1], "channels": 32, "pixels": 64}
    image = Argument(x, map={**gather, "element_strides": [1, 2, 2, 1], "swizzle": 64})
    args = [image, tiled(filters, [64, 32], 64), bias, blank(y.shape, bfloat16), i32([6, 7, 4]).tobytes()]
    return Launch("im2col_convolution.ptx", [3], [128], args, {3: y}, slack=BF16_ULP)


@case
def cluster_split_k(rng):
    a, b, c = factor(rng, (90, 236), "f4"), factor(rng, (24, 236), "f4"), normal(rng, (90, 24))
    args = [a, b, c, i32(90), i32(236)]
    return Launch("cluster_split_k.ptx", [2, 1, 4], [128], args, {2: c - product(a, b)}, slack=0.01)


@case
def fp8_block_scales(rng):
    a, b = normal(rng, (100, 256), float8_e4m3fn, 16), normal(rng, (256, 256), float8_e4m3fn, 16)
    a_scales, b_scales = (rng.uniform(0.01, 0.03, shape).astype("f4") for shape in ((2, 100), (2, 2)))
    c = product(a.astype("f8") * a_scales.T.repeat(128, 1), b.astype("f8") * np.kron(b_scales, np.ones((128, 128))))
    args = [tiled(a, [64, 128], 128), tiled(b, [64, 128], 128), tiled(a_scales, [1, 64]), b_scales]
    args += [tiled(blank(c.shape, bfloat16), [64, 64], 128), i32(100), i32(256), i32(256)]
    return Launch("fp8_block_scales.ptx", [2], [160], args, {4: c}, shared=58 << 10, slack=BF16_ULP)


@case
def int4_gemm(rng):
    a, weights = factor(rng, (13, 768), "f2"), rng.integers(0, 16, (768, 128))
    scales = rng.uniform(0.01, 0.03, (12, 128)).astype("f2")
    block, group, warp, g, t, step, nibble = np.indices((2, 12, 4, 8, 4, 4, 8))
    k = 64 * group + 16 * step + 2 * t + nibble // 4 + nibble % 2 * 8
    packed = (weights[k, 64 * block + 16 * warp + g + nibble // 2 % 2 * 8] << 4 * nibble).sum(-1).astype("u4")
    c = product(a, ((weights - 8) * scales.repeat(64, 0)).astype("f2").T)
    args = [a, packed.ravel(), scales, blank(c.shape, "f2"), np.zeros(2, "i4"), i32(13), i32(128), i32(768)]
    return Launch("int4_gemm.ptx", [2, 3], [128], args, {3: c, 4: [3, 3]}, shared=3 * 264 * 16, slack=2 * F16_ULP)


@case
def debug_mlp(rng):
    x, weights = normal(rng, (64, 32), "f2"), normal(rng, (3, 32, 32), "f2", 0.25)
    hidden = x
    for each in weights:
        y = product(hidden, each)
        hidden = np.maximum(y, y / 8).astype("f2")
    return Launch("debug_mlp.ptx", [2], [128], [x, weights, blank((32, 64)), i32(3)], {2: y.T}, slack=2 * F16_ULP)


@case
def kmeans_f64(rng):
    points, centers, penalties = (normal(rng, shape, "f8") for shape in ((320, 32), (8, 32), 8))
    scores = (centers**2).sum(1) + penalties - 2 * product(points, centers)
    args = [points, centers, penalties, blank(320, "i4"), blank(320, "f8"), np.zeros(8, "i4"), i32(5)]
    meaning = {3: scores.argmin(1), 4: scores.min(1), 5: np.bincount(scores.argmin(1), minlength=8)}
    return Launch("kmeans_f64.ptx", [2], [64], args, meaning)


@case
def t_attention_backward(rng):
    (q, k, v, do), scale = normal(rng, (4, 176, 32), "f2"), 32**-0.5
    weights, log_sums = causal_softmax(q, k, scale)
    deltas = (weights @ v * do).sum(1)
    ds = weights * (product(do, v) - deltas[:, None]) * scale
    args = [q, k, v, do, f32(log_sums), f32(deltas), np.zeros(q.shape, "f4"), blank(k.shape, "f2")]
    args += [blank(v.shape, "f2"), i32(176), f32(scale)]
    return triton("t_attention_backward", 3, args, {6: ds @ k, 7: ds.T @ q, 8: weights.T @ do}, F16_ULP)


@case
def t_matmul_microscaled(rng):
    a, codes, c = normal(rng, (150, 320), float8_e4m3fn), rng.integers(0, 16, (72, 320), "u1"), normal(rng, (150, 72))
    a_scales, b_scales = (rng.integers(123, 128, (rows, 10), "u1") for rows in (150, 72))
    left, right = (
        values.astype("f8") * 2 ** (scales.repeat(32, 1) - 127.0)
        for values, scales in ((a, a_scales), (codes.view(float4_e2m1fn), b_scales))
    )
    args = [*descriptor(a, [128, 64], 64), *descriptor(codes[:, ::2] | codes[:, 1::2] << 4, [32, 32], 32)]
    args += [*descriptor(c, [128, 32], 128), a_scales, b_scales, i32(150), i32(72), i32(320)]
    return triton("t_matmul_microscaled", 2, args, {10: c + product(left, right)})


@case
def t_gluon_weight_gradient(rng):
    x, dy = factor(rng, (230, 104), bfloat16), factor(rng, (230, 16), bfloat16)
    args = [*descriptor(x, [32, 64], 128), *descriptor(dy, [32, 16], 32), *descriptor(blank((104, 16)), [64, 16], 64)]
    meaning = {10: product(x.T, dy.T), 15: dy.astype("f8").sum(0)}
    return triton("t_gluon_weight_gradient", 2, [*args, blank(16), i32(230)], meaning)
