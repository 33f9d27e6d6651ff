"""The Triton kernels of the corpus. generate.py compiles each of KERNELS to a PTX file of its name."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

KERNELS = {}


def kernel(types, warps, aligned="", options=(), **constants):
    """`types` are those of the other parameters, in order; `aligned` names those that are multiples of 16.

    `options` are Triton's, and may give another `name` for the file, or another `target` than 90.
    """

    def register(function):
        given = {"name": function.__name__, "num_warps": warps, **dict(options)}
        KERNELS[given.pop("name")] = triton.jit(function), types.split(), given, aligned.split(), constants
        return function

    return register


@kernel("*fp16 *fp16 *fp16 *fp16 *fp32 *fp32 i32 fp32", 2, "x gain bias y n", BLOCK=512)
def t_layernorm(x, gain, bias, y, means, scales, n, epsilon, BLOCK: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    inside = i < n
    v = tl.load(x + row * n + i, inside, 0.0).to(tl.float32)
    mean = tl.sum(v) / n
    centered = tl.where(inside, v - mean, 0.0)
    scale = 1 / tl.sqrt(tl.sum(centered * centered) / n + epsilon)
    tl.store(means + row, mean)
    tl.store(scales + row, scale)
    result = centered * scale * tl.load(gain + i, inside, 0.0) + tl.load(bias + i, inside, 0.0)
    tl.store(y + row * n + i, result, inside)


@kernel("*fp32 *fp32 *fp32 *fp32 *fp32 *fp32 *fp32 *fp32 *i32 i32", 4, BLOCK=256)
def t_layernorm_backward(x, dy, gain, means, scales, dx, dgain, dbias, lock, n, BLOCK: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    inside = i < n
    scale, slope = tl.load(scales + row), tl.load(dy + row * n + i, inside, 0.0)
    normal = tl.where(inside, (tl.load(x + row * n + i, inside, 0.0) - tl.load(means + row)) * scale, 0.0)
    weighted = slope * tl.load(gain + i, inside, 0.0)
    correction = (normal * tl.sum(normal * weighted) + tl.sum(weighted)) / n
    tl.store(dx + row * n + i, (weighted - correction) * scale, inside)
    tl.atomic_add(dbias + i, slope, inside, sem="relaxed")
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(dgain + i, tl.load(dgain + i, inside, 0.0, cache_modifier=".cg") + slope * normal, inside)
    # One thread releases the lock, so all must have stored by then.
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@kernel("*fp32 *i64 *fp32 i32", 2, BLOCK=128)
def t_cross_entropy(logits, labels, losses, n, BLOCK: tl.constexpr):
    """Replaces the logits with their gradient. A negative label is ignored."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * n
    label = tl.load(labels + row)
    if label < 0:
        for start in range(0, n, BLOCK):
            i = start + tl.arange(0, BLOCK)
            tl.store(logits + i, 0.0, i < n)
        tl.store(losses + row, 0.0)
        return
    top, total = -float("inf"), 0.0
    for start in range(0, n, BLOCK):
        i = start + tl.arange(0, BLOCK)
        v = tl.load(logits + i, i < n, -float("inf"))
        higher = tl.maximum(top, tl.max(v))
        total = total * tl.exp(top - higher) + tl.sum(tl.exp(v - higher))
        top = higher
    tl.store(losses + row, top + tl.log(total) - tl.load(logits + label))
    # The label's logit must be read before any thread overwrites it.
    tl.debug_barrier()
    for start in range(0, n, BLOCK):
        i = start + tl.arange(0, BLOCK)
        v = tl.load(logits + i, i < n, 0.0)
        tl.store(logits + i, tl.exp(v - top) / total - (i == label).to(tl.float32), i < n)


@kernel("*fp32 *fp32 *i8 i32 fp32 i64", 4, BLOCK=256)
def t_dropout(x, y, kept, n, p, seed, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    keep = tl.rand(seed, i) > p
    tl.store(y + i, tl.where(keep, tl.div_rn(tl.load(x + i, i < n, 0.0), 1 - p), 0.0), i < n)
    tl.store(kept + i, keep.to(tl.int8), i < n)


@kernel("*fp32 *fp32 *i64 i32", 4, BLOCK=256)
def t_cumsum(x, sums, later, n, BLOCK: tl.constexpr):
    """`later` counts the positive values from each one to the end of its chunk."""
    carry = 0.0
    for start in range(0, n, BLOCK):
        i = start + tl.arange(0, BLOCK)
        at = tl.program_id(0) * n + i
        v = tl.load(x + at, i < n, 0.0)
        tl.store(sums + at, carry + tl.cumsum(v, 0), i < n)
        tl.store(later + at, tl.cumsum((v > 0).to(tl.int64), 0, reverse=True), i < n)
        carry += tl.sum(v)


@kernel("*fp32 *fp32 i32", 2, BLOCK=128)
def t_sort(x, y, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + i
    tl.store(y + at, tl.sort(tl.load(x + at, i < n, -float("inf")), descending=True), i < n)


@kernel("*fp16 *fp16 *i64 i32 i32", 4, ROWS=4, BLOCK=256)
def t_argmax(x, largest, places, rows, n, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row, i = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)
    v = tl.load(x + row[:, None] * n + i[None, :], (row[:, None] < rows) & (i[None, :] < n), -float("inf"))
    value, place = tl.max(v, 1, return_indices=True)
    tl.store(largest + row, value, row < rows)
    tl.store(places + row, place, row < rows)


@kernel("*i32 *i32 i32", 4, BLOCK=512, BINS=64)
def t_histogram(x, counts, n, BLOCK: tl.constexpr, BINS: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(counts + tl.arange(0, BINS), tl.histogram(tl.load(x + i, i < n, 0), BINS, mask=i < n))


@kernel("*bf16 *i32 *bf16 i32 fp32", 2, "x y", HEADS=8, HALF=32)
def t_rotary(x, positions, y, heads, decay, HEADS: tl.constexpr, HALF: tl.constexpr):
    """Rotates interleaved pairs, for one token in each program."""
    token, head = tl.program_id(0), tl.arange(0, HEADS)[:, None]
    at = (token * heads + head) * 2 * HALF + tl.arange(0, 2 * HALF)[None, :]
    even, odd = tl.split(tl.load(x + at, head < heads, 0.0).to(tl.float32).reshape(HEADS, HALF, 2))
    angle = (tl.load(positions + token) * tl.exp2(-decay * tl.arange(0, HALF)))[None, :]
    cos, sin = tl.cos(angle), tl.sin(angle)
    tl.store(y + at, tl.interleave(even * cos - odd * sin, even * sin + odd * cos), head < heads)


@kernel("*bf16 *bf16 *bf16 i32", 2, "gate up y n", BLOCK=512)
def t_swiglu(gate, up, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + i, i < n, 0.0).to(tl.float32)
    tl.store(y + i, (g * tl.sigmoid(g)).to(tl.bfloat16) * tl.load(up + i, i < n, 0.0), i < n)


@kernel("*bf16 *fp8e4nv *i8 *fp32 i32", 4, "x fp8 int8", GROUPS=16, SIZE=64)
def t_quantize(x, fp8, int8, tops, groups, GROUPS: tl.constexpr, SIZE: tl.constexpr):
    group = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)
    at, inside = group[:, None] * SIZE + tl.arange(0, SIZE)[None, :], group[:, None] < groups
    v = tl.load(x + at, inside, 0.0).to(tl.float32)
    top = tl.maximum(tl.max(tl.abs(v), 1), 1e-6)
    unit = tl.div_rn(v, top[:, None])
    tl.store(fp8 + at, tl.clamp(unit * 448, -448.0, 448.0).to(tl.float8e4nv), inside)
    tl.store(int8 + at, libdevice.rint(unit * 127).to(tl.int8), inside)
    tl.store(tops + group, top, group < groups)


@kernel("*fp32 *fp32 *fp64 i32", 4, BLOCK=128)
def t_libdevice(x, out, wide, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < n
    v = tl.load(x + i, inside, 1.0)
    tl.store(out + i, libdevice.tanh(v), inside)
    tl.store(out + n + i, libdevice.erf(v), inside)
    tl.store(out + 2 * n + i, libdevice.pow(tl.abs(v), v), inside)
    tl.store(out + 3 * n + i, libdevice.log1p(libdevice.exp(v)), inside)
    tl.store(out + 4 * n + i, libdevice.asinh(v), inside)
    tl.store(out + 5 * n + i, libdevice.atan(v), inside)
    tl.store(wide + i, libdevice.log(libdevice.cosh(v.to(tl.float64))), inside)
