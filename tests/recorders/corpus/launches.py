"""The cases of scalar kernels. Each function is named after its kernel."""

import itertools
import math
import struct

import numpy as np
from describing import BF16_ULP, F16_ULP, Argument, Launch, bits, blank, case, normal, triton
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2
from numpy import float32 as f32
from numpy import int32 as i32


def chunks(array, size):
    return [array[start : start + size] for start in range(0, len(array), size)]


def normalized(x, epsilon=1e-5):
    x = x.astype("f8")
    mean, scale = x.mean(1, keepdims=True), (x.var(1, keepdims=True) + epsilon) ** -0.5
    return (x - mean) * scale, mean, scale


def philox(c, seed):
    mask, k0, k1 = 2**32 - 1, seed % 2**32, seed >> 32
    for _ in range(10):
        p, q = 0xCD9E8D57 * c[2], 0xD2511F53 * c[0]
        c = [p >> 32 ^ c[1] ^ k0, p & mask, q >> 32 ^ c[3] ^ k1, q & mask]
        k0, k1 = (k0 + 0x9E3779B9) & mask, (k1 + 0xBB67AE85) & mask
    return c


@case
def bitonic_sort(rng):
    keys = normal(rng, (3, 201)).round(1)
    args = [keys, blank(keys.shape), blank(keys.shape, "u2"), i32(201), i32(256)]
    return Launch("sorting.ptx", [3], [96], args, {1: np.sort(keys), 2: keys.argsort(kind="stable")}, shared=256 * 6)


@case
def radix_pass(rng):
    keys = bits(rng, 653)
    ordered = np.concatenate([tile[(tile >> 9 & 15).argsort(kind="stable")] for tile in chunks(keys, 192)])
    args = [keys, blank(653, "u4"), np.zeros(16, "u4"), i32(653), i32(9)]
    return Launch("sorting.ptx", [4], [192], args, {1: ordered, 2: np.bincount(keys >> 9 & 15, minlength=16)})


@case
def cub_sort_scan(rng):
    keys = bits(rng, 499).view("i4")
    tiles = [np.sort(tile) for tile in chunks(keys, 288)]
    meaning = {1: np.concatenate(tiles), 2: np.concatenate([tile.cumsum(dtype="i8") for tile in tiles])}
    return Launch("sorting.ptx", [2], [96], [keys, blank(499, "i4"), blank(499, "i8"), i32(499)], meaning)


@case
def layernorm(rng):
    x, gain, bias = normal(rng, (5, 332), scale=2, mean=1), normal(rng, 332), normal(rng, 332)
    unit, mean, scale = normalized(x)
    args = [x, gain, bias, blank(x.shape), blank((5, 2)), i32(83), f32(1e-5)]
    return Launch("learning.ptx", [5], [64], args, {3: unit * gain + bias, 4: np.hstack([mean, scale])}, 2e-6)


@case
def rmsnorm_bf16(rng):
    x, residual, gain = normal(rng, (7, 214), bfloat16), normal(rng, (7, 214), bfloat16), normal(rng, 214, bfloat16)
    total = (x + residual).astype("f8")
    y = total / np.sqrt((total**2).mean(1, keepdims=True) + 1e-6) * gain.astype("f8")
    args = [x, Argument(residual, tolerance=0), gain, blank(x.shape, bfloat16), i32(7), i32(107), f32(1e-6)]
    return Launch("learning.ptx", [3], [32, 3], args, {1: total, 3: y}, BF16_ULP)


@case
def hardswish_half2(rng):
    x, scale, bias = normal(rng, (31, 26), "f2", 3), normal(rng, 26, "f2"), normal(rng, 26, "f2")
    v = (x.astype("f8") * scale + bias).astype("f2")
    gate = np.clip(v.astype("f8") * np.float16(1 / 6) + 0.5, 0, 1).astype("f2")
    args = [x, scale, bias, blank(x.shape, "f2"), np.zeros(26, "f2"), i32(403), i32(13)]
    return Launch("learning.ptx", [4], [128], args, {3: v * gate, 4: (v > 0).sum(0)})


@case
def adam(rng):
    weight, first, second, g = normal(rng, 613), normal(rng, 613), normal(rng, 613) ** 2, normal(rng, 613, "f2")
    g[[5, 100, 612]] = np.inf, np.nan, -np.inf
    wide, finite = g.astype("f8"), np.isfinite(g)
    m, v = 0.9 * first + 0.1 * wide, 0.99 * second + 0.01 * wide**2
    w = weight - 0.05 * (m / (1 - 0.9**17) / (np.sqrt(v / (1 - 0.99**17)) + 1e-8) + 0.1 * weight)
    meaning = {0: np.where(finite, w, weight), 1: np.where(finite, m, first), 2: np.where(finite, v, second)}
    options = struct.pack("5fi", 0.05, 0.9, 0.99, 1e-8, 0.1, 17)
    args = [weight, first, second, g, Argument(blank(613, "f2"), tolerance=F16_ULP), np.uint64(613), options]
    return Launch("learning.ptx", [2], [96], args, meaning | {4: np.where(finite, w, 77)}, 1e-6)


@case
def tiled_matmul(rng):
    a, b = normal(rng, (37, 45)), normal(rng, (45, 29))
    return Launch("learning.ptx", [2, 3], [8, 8], [a, b, blank((37, 29)), i32(37), i32(29), i32(45)], {2: a @ b})


@case
def int8_dp4a(rng):
    x, weights = normal(rng, (11, 172)), bits(rng, 172, "u1").view("i1")
    scale = f32(127) / abs(x).max(1)
    q = np.rint(x * scale[:, None])
    args = [x, weights, blank(x.shape, "i1"), blank(11), i32(11), i32(43)]
    return Launch("quantization.ptx", [3], [128], args, {2: q, 3: q @ weights / scale})


@case
def packed_pixels(rng):
    pixels = bits(rng, (2, 157 * 4), "u1")
    pixels[:, :144] = np.array(list(itertools.product([0, 1, 127, 128, 129, 255], repeat=2)) * 4).T
    left, right = pixels.view("u4")
    return Launch("quantization.ptx", [2], [96], [left, right, blank((17, 157), "u4"), i32(157)], {})


@case
def int4_dequantize(rng):
    words, scales, zeros = bits(rng, 204), normal(rng, 17, "f2", 0.1), rng.integers(0, 16, 17, "u1")
    nibbles, group = words[:, None] >> np.arange(0, 32, 4) & 15, np.arange(204)[:, None] // 12
    values = (nibbles[:, [0, 4, 1, 5, 2, 6, 3, 7]] - zeros[group]).astype("f2") * scales[group]
    table = np.array([0xBFAD9881, 0xF6EADDCF, 0x26190D01, 0x71594535], "u4").view("i1")
    args = [words, scales, zeros, blank((204, 8), "f2"), blank((204, 8), "i1"), i32(204), i32(12)]
    return Launch("quantization.ptx", [4], [64], args, {3: values, 4: table[nibbles]})


@case
def fp8_convert(rng):
    x = (rng.normal(size=602) * 2.0 ** rng.integers(-18, 18, 602)).astype("f4")
    x[:14] = 0, -0.0, np.inf, -np.inf, np.nan, 448, 464, 465, 57344, 61440, 2**-10, 3 * 2**-10, 1.0625, 1.1875
    fine, coarse = x.clip(-448, 448).astype(float8_e4m3fn), x.clip(-57344, 57344).astype(float8_e5m2)
    back = np.hstack([fine.astype("f4").reshape(-1, 2), coarse.astype("f4").reshape(-1, 2)])
    meaning = {1: fine, 2: coarse, 3: x.astype("f2").clip(-448, 448).astype(float8_e4m3fn), 4: back}
    outputs = [blank(602, dtype) for dtype in (float8_e4m3fn, float8_e5m2, float8_e4m3fn)]
    return Launch("quantization.ptx", [3], [128], [x, *outputs, blank(back.shape), i32(301)], meaning)


@case
def hash_table(rng):
    keys = rng.choice(bits(rng, 190, "u8") | np.uint64(1), 451)
    unique, inverse, counts = np.unique(keys, return_inverse=True, return_counts=True)
    table = [Argument(np.zeros(211, dtype), unchecked=True) for dtype in ("u8", "u4")]
    args = [keys, *table, np.zeros(1, "u4"), np.zeros(1, "u4"), blank(451, "u4"), i32(451), np.uint32(211)]
    return Launch("hashing.ptx", [5], [96], args, {3: [0], 4: [len(unique)], 5: counts[inverse]})


@case
def murmur_philox(rng):
    starts, seed = np.cumsum([0, *rng.integers(0, 24, 149)]).astype("i4"), 0x9E3779B97F4A7C15
    text = bits(rng, starts[-1], "u1")

    def times(a, b, rotation=0):
        a = a * b % 2**32
        return (a << rotation | a >> 32 - rotation) % 2**32

    def murmur(data):
        h = seed % 2**32
        for chunk in chunks(data, 4):
            h ^= times(times(int.from_bytes(chunk, "little"), 0xCC9E2D51, 15), 0x1B873593)
            h = (times(h, 1, 13) * 5 + 0xE6546B64) % 2**32 if len(chunk) == 4 else h
        h ^= len(data)
        h = times(h ^ h >> 16, 0x85EBCA6B)
        h = times(h ^ h >> 13, 0xC2B2AE35)
        return h ^ h >> 16

    hashes = [murmur(text[a:b].tobytes()) for a, b in itertools.pairwise(starts)]
    draws = [philox([h, int(f"{h:032b}"[::-1], 2), 32 - h.bit_length(), i], seed) for i, h in enumerate(hashes)]
    args = [text, starts, blank(149, "u4"), blank((149, 4), "u4"), i32(149), np.uint64(seed)]
    return Launch("hashing.ptx", [3], [64], args, {2: hashes, 3: draws})


@case
def wide_integers(rng):
    limbs, modulus = bits(rng, (2, 75, 4)), 2**64 - 59
    # Limbs of all zeros or all ones make the longest carries.
    limbs[:, :20] = rng.choice([0, 1, 2**32 - 1, 2**32 - 1], (2, 20, 4))
    products, rest = [], []
    for left, right in zip(*limbs, strict=True):
        a, b = (int.from_bytes(each.tobytes(), "little") for each in (left, right))
        (low, high), other = left.view("i8").tolist(), right.view("i8").tolist()[1]
        quotient = abs(low) // (int(right[1]) | 2) * (1 if low < 0 else -1)
        power = pow(a % 2**64, b % 8, modulus)
        products.append(np.frombuffer((a * b).to_bytes(32, "little"), "u4"))
        rest.append([v % 2**64 for v in (a - b, a - b >> 64, a - b >> 128, power, high * other >> 64, quotient)])
    args = [*limbs, blank((75, 8), "u4"), blank((75, 6), "u8"), i32(75), np.uint64(modulus)]
    return Launch("hashing.ptx", [2], [48], args, {2: products, 3: np.array(rest, "u8")})


@case
def stencil_3d(rng):
    x, weights = normal(rng, (7, 10, 13)), f32([0.4, 0.06, -0.015, 0.0075, 0.125])
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, 1, "edge"), (3, 3, 3))
    y = weights[4] + (windows * weights[abs(np.indices((3, 3, 3)) - 1).sum(0)]).sum((3, 4, 5))
    args = [x, blank(x.shape), i32(13), i32(10), i32(7)]
    return Launch("science.ptx", [2, 3, 3], [8, 4, 3], args, {1: y}, symbols={"coefficients": weights})


@case
def nbody(rng):
    position, mass, velocity = rng.normal(size=(83, 3)), rng.uniform(0.1, 1, (83, 1)), rng.normal(size=(83, 3))
    apart = position[None] - position[:, None]
    after = velocity + 0.01 * (apart * mass * ((apart**2).sum(2, keepdims=True) + 1e-3) ** -1.5).sum(1)
    args = [np.hstack([position, mass]), velocity, blank((83, 4), "f8"), i32(83), np.float64(0.01), np.float64(1e-3)]
    meaning = {1: after, 2: np.hstack([position + 0.01 * after, mass])}
    return Launch("science.ptx", [3], [32], args, meaning, 1e-14, shared=32 * 32)


@case
def csr_matvec(rng):
    present = rng.random((61, 89)) < rng.random((61, 1)) ** 2 * 0.6
    present[[7, 60]] = False
    matrix, x = normal(rng, present.shape) * present, normal(rng, 89)
    starts, columns = np.cumsum([0, *present.sum(1)]).astype("i4"), present.nonzero()[1].astype("i4")
    reach = np.where(present, abs(np.arange(89) - np.arange(61)[:, None]), -1).max(1)
    args = [starts, columns, matrix[present], x, blank(61), blank(61, "i4"), i32(61)]
    return Launch("science.ptx", [6], [96], args, {4: matrix @ x, 5: reach})


@case
def intervals(rng):
    a, b = (rng.normal(size=(2, 131)) * 2.0 ** rng.integers(-12, 12, (2, 131))).astype("f4")
    a[:6], b[:6] = [1.5, 3e38, -3e38, 1e-40, -1e-30, 0], [-1.5, 3e38, 2, 3e-41, 1e-30, -5]
    args = [a, b, blank((11, 131)), blank((4, 131), "f8"), blank((3, 131), "i8"), i32(131)]
    p, q = a.astype("f8") / 3, b.astype("f8") / 7
    return Launch("science.ptx", [3], [64], args, {3: [p + q, p * q, p * q + p, np.sqrt(abs(q))]})


def math_library(rng, dtype, decades, tolerance):
    small, positive = rng.uniform(-4, 4, 101).astype(dtype), rng.uniform(0.01, 9, 101).astype(dtype)
    huge = (rng.uniform(-1, 1, 101) * 10.0 ** rng.uniform(0, decades, 101)).astype(dtype)
    small[:5], positive[:5], huge[:5] = [0, -0.0, 2.5, -4, 1e-20], [1, 2, 4, 0.5, 8], [0, np.inf, np.nan, 1e-30, -1]
    x, p, h = (each.astype("f8") for each in (small, positive, huge))
    erf, erfc, lgamma = map(np.vectorize, (math.erf, math.erfc, math.lgamma))
    rows = [np.sin(h), np.cos(h), np.tan(x), p**x, erf(x), erfc(x), lgamma(p), np.fmod(h, p), np.arctan2(x, p - 4)]
    rows += [np.exp(x), np.expm1(x), np.log(p), np.log1p(p), np.tanh(x), np.arcsin(x / 4), np.cbrt(h)]
    rows += [np.hypot(x, p), np.trunc(x + np.copysign(0.5, x)), *np.frexp(h)]
    args = [small, positive, huge, blank((20, 101), dtype), i32(101)]
    return Launch("math_library.ptx", [2], [64], args, {3: rows}, tolerance)


@case
def math_f32(rng):
    return math_library(rng, "f4", 38, 1e-6)


@case
def math_f64(rng):
    return math_library(rng, "f8", 300, 2e-15)


@case
def lookback_scan(rng):
    x = rng.integers(0, 200, 2345, "u4")
    args = [x, blank(2345, "u4"), np.zeros(37, "u8"), np.zeros(1, "u4"), i32(2345)]
    return Launch("synchronization.ptx", [37], [64], args, {1: x.cumsum(), 3: [37]})


@case
def grid_jacobi(rng):
    plates = [normal(rng, (19, 27))]
    for _ in range(5):
        plates.append(sum(np.roll(plates[-1], by, axis) for by in (1, -1) for axis in (0, 1)) / 4)
    args = [plates[0], blank((19, 27)), i32(27), i32(19), i32(5)]
    return Launch("synchronization.ptx", [5], [64], args, {0: plates[4], 1: plates[5]}, cooperative=True)


@case
def spin_lock(rng):
    groups, values = rng.integers(0, 11, 173, "i4"), normal(rng, 173)
    member = groups == np.arange(11)[:, None]
    meaning = {2: np.zeros(11), 3: np.stack([member.sum(1), member @ np.arange(173) ** 2], 1)}
    meaning |= {4: np.where(member, values, -np.inf).max(1), 5: member @ values, 6: member @ values**2}
    sums = [Argument(np.zeros(11, "f4"), tolerance=5e-6), Argument(np.zeros(11, "f8"), tolerance=1e-14)]
    args = [groups, values, np.zeros(11, "i4"), np.zeros((11, 2), "i8"), np.full(11, -np.inf, "f4"), *sums, i32(173)]
    return Launch("synchronization.ptx", [3], [64], args, meaning)


@case
def barrier_votes(rng):
    rows = rng.integers(-99, 99, (3, 75), "i4")
    rows[1].sort()
    return Launch("synchronization.ptx", [3], [75], [rows, blank((3, 3), "i4")], {0: np.sort(rows)}, shared=75 * 4)


@case
def recursion(rng):
    values = rng.integers(-(10**6), 10**6, 107, "i4")
    parts = [values[i : i + 1 + i % 13] for i in range(107)]
    want = [[part.sum(), (len(part) - 1).bit_length(), (part & 1).sum(), part.max()] for part in parts]
    return Launch("calls.ptx", [2], [64], [values, blank((107, 4), "i8"), i32(107)], {1: want})


@case
def indirect_calls(rng):
    items = rng.integers(1, 100, (139, 3), "i4")
    kind, a, b = items.T
    area = np.choose(kind % 3, [0, (a + 2) * (b + 2), (a + 2) * (b + 2) // 2])
    want = np.stack([area, np.choose(kind // 3 % 3, [a - b, np.gcd(a, b), -(a % b)])], 1)
    return Launch("calls.ptx", [2], [96], [items, blank((139, 2), "i4"), i32(139)], {1: want})


@case
def bytecode(rng):
    programs = bits(rng, (77, 23, 4), "u1")
    programs[..., 0] %= 15
    return Launch("calls.ptx", [2], [64], [programs, blank((77, 8), "u4"), i32(77), i32(23)], {})


@case
def median_filter(rng):
    image = bits(rng, (13, 21), "u1")
    windows = [image[max(y - 2, 0) : y + 3, max(x - 2, 0) : x + 3].ravel() for y, x in np.ndindex(13, 21)]
    want = [[np.sort(window)[len(window) // 2], np.bincount(window // 16).max()] for window in windows]
    return Launch("calls.ptx", [2, 3], [12, 5], [image, blank((13, 21, 2), "u1"), i32(21), i32(13)], {1: want})


@case
def debug_bucketize(rng):
    x, edges = normal(rng, 171), np.linspace(-2.5, 2.5, 11, dtype="f4")
    bins = edges.searchsorted(x)
    meaning = {2: np.bincount(bins, minlength=12), 3: [[part.min(), part.max()] for part in chunks(bins, 32)]}
    return Launch("debug.ptx", [3], [64], [x, edges, np.zeros(12, "i4"), blank((6, 2), "i4"), i32(171)], meaning)


@case
def fast_paths(rng):
    uniform, tiny = rng.uniform(0.001, 0.95, (211, 2)).astype("f4"), normal(rng, 211, scale=2e-38)
    u, v = uniform.T.astype("f8")
    a, b = (np.sqrt(-2 * np.log(u)) * turn(2 * np.pi * (v - 0.5)) for turn in (np.cos, np.sin))
    out = np.stack([a, np.exp(0.3 * 0.75**0.5 * a - 0.09 * 0.75 / 2), b / (1 + np.exp(-b)), u**v / np.sqrt(1 + v)], 1)
    gelu = 0.5 * a * (1 + np.tanh(0.79788456 * (a + 0.044715 * a**3)))
    # tanh.approx is only good to 11 bits.
    outputs = [blank((211, 4)), Argument(blank(211), tolerance=1e-3), Argument(blank(211), tolerance=0)]
    args = [uniform, tiny, *outputs, i32(211), f32(0.3), f32(0.75)]
    return Launch("fast_math.ptx", [2], [128], args, {2: out, 3: gelu}, 5e-6)


@case
def t_layernorm(rng):
    x, gain, bias = normal(rng, (5, 336), "f2", 2, 1), normal(rng, 336, "f2"), normal(rng, 336, "f2")
    unit, mean, scale = normalized(x)
    args = [x, gain, bias, Argument(blank(x.shape, "f2"), tolerance=F16_ULP), blank(5), blank(5), i32(336), f32(1e-5)]
    return triton("t_layernorm", 5, args, {3: unit * gain + bias, 4: mean, 5: scale}, 1e-6)


@case
def t_layernorm_backward(rng):
    x, dy, gain = normal(rng, (7, 187)), normal(rng, (7, 187)), normal(rng, 187)
    (unit, mean, scale), weighted = normalized(x), dy * gain
    dx = (weighted - unit * (unit * weighted).mean(1, keepdims=True) - weighted.mean(1, keepdims=True)) * scale
    sums = [np.zeros(187, "f4"), np.zeros(187, "f4")]
    args = [x, dy, gain, mean.astype("f4"), scale.astype("f4"), blank(x.shape), *sums, np.zeros(1, "i4"), i32(187)]
    return triton("t_layernorm_backward", 7, args, {5: dx, 6: (dy * unit).sum(0), 7: dy.sum(0), 8: [0]}, 3e-6)


@case
def t_cross_entropy(rng):
    logits, labels = normal(rng, (6, 301), scale=3), np.array([0, 300, -100, 17, 128, 255], "i8")
    p = np.exp(logits.astype("f8"))
    p /= p.sum(1, keepdims=True)
    hot = np.arange(301) == labels[:, None]
    meaning = {0: (p - hot) * (labels >= 0)[:, None], 2: -(np.log(p) * hot).sum(1)}
    return triton("t_cross_entropy", 6, [logits, labels, blank(6), i32(301)], meaning, 1e-6)


@case
def t_dropout(rng):
    x, seed = normal(rng, 901), 0x123456789ABCDEF
    draws = np.array([philox([i, 0, 0, 0], seed)[0] for i in range(901)], "u4").view("i4")
    keep = np.where(draws < 0, ~draws, draws) / 2**31 > 0.3
    args = [x, blank(901), blank(901, "i1"), i32(901), f32(0.3), np.int64(seed)]
    return triton("t_dropout", 4, args, {1: x * keep / 0.7, 2: keep})


@case
def t_cumsum(rng):
    x = normal(rng, (3, 601))
    later = np.concatenate([(part[::-1] > 0).cumsum(0)[::-1] for part in chunks(x.T, 256)]).T
    return triton("t_cumsum", 3, [x, blank(x.shape), blank(x.shape, "i8"), i32(601)], {1: x.cumsum(1), 2: later})


@case
def t_sort(rng):
    x = normal(rng, (5, 109))
    return triton("t_sort", 5, [x, blank(x.shape), i32(109)], {1: np.sort(x)[:, ::-1]})


@case
def t_argmax(rng):
    # Whole numbers give ties, which go to the first.
    x = normal(rng, (10, 203), "f2", 1.5).round()
    args = [x, blank(10, "f2"), blank(10, "i8"), i32(10), i32(203)]
    return triton("t_argmax", 3, args, {1: x.max(1), 2: x.argmax(1)})


@case
def t_histogram(rng):
    x = (rng.random(1301) ** 2 * 64).astype("i4")
    return triton("t_histogram", 3, [x, np.zeros(64, "i4"), i32(1301)], {1: np.bincount(x, minlength=64)})


@case
def t_rotary(rng):
    x, positions, decay = normal(rng, (7, 5, 64), bfloat16), i32([0, 1, 2, 19, 100, 257, 1023]), np.log2(10000) / 32
    turned = x.astype("f8").view("c16") * np.exp(1j * positions[:, None, None] * 2 ** (-decay * np.arange(32)))
    args = [x, positions, blank(x.shape, bfloat16), i32(5), f32(decay)]
    return triton("t_rotary", 7, args, {2: turned.view("f8")}, BF16_ULP)


@case
def t_swiglu(rng):
    gate, up = normal(rng, 1328, bfloat16, 3), normal(rng, 1328, bfloat16)
    y = gate.astype("f8") / (1 + np.exp(-gate.astype("f8"))) * up.astype("f8")
    # The result is rounded twice.
    return triton("t_swiglu", 3, [gate, up, blank(1328, bfloat16), i32(1328)], {2: y}, 2 * BF16_ULP)


@case
def t_quantize(rng):
    x = normal(rng, (37, 64), bfloat16, 10.0 ** rng.uniform(-3, 3, (37, 1)))
    x[11] = 0
    top = np.maximum(abs(x.astype("f4")).max(1, keepdims=True), f32(1e-6))
    unit = x.astype("f4") / top
    args = [x, blank(x.shape, float8_e4m3fn), blank(x.shape, "i1"), blank(37), i32(37)]
    return triton("t_quantize", 3, args, {1: (unit * 448).astype(float8_e4m3fn), 2: np.rint(unit * 127), 3: top})


@case
def t_libdevice(rng):
    x = normal(rng, 299, scale=2)
    v = x.astype("f8")
    rows = [np.tanh(v), np.vectorize(math.erf)(v), abs(v) ** v, np.log1p(np.exp(v)), np.arcsinh(v), np.arctan(v)]
    args = [x, blank((6, 299)), Argument(blank(299, "f8"), tolerance=2e-15), i32(299)]
    return triton("t_libdevice", 3, args, {1: rows, 2: np.log(np.cosh(v))}, 1e-6)
