"""Fixed point for atomic sums, which then do not depend on the order of their terms.

A term is a 64-bit integer, scaled so that the largest term has `bits` bits. `peak` is that term's `magnitude`. If the
peak is not finite, the two halves of the integer count the positive and the negative infinities instead.
"""

from __future__ import annotations

import math

from ricci.ptx.builder import Builder, Register

_INFINITY = 0x7F800000
_F32_BIAS, _F64_BIAS = 127, 1023


def magnitude(code: Builder, x: Register) -> Register:
    """The bits of abs(x). As integers they have the same order, with NaN the largest."""
    return code.compute("and.b32", x, 0x7FFFFFFF)


def _unit(code: Builder, peak: Register, bits: Register, power: int) -> Register:
    """The value of the integer 1, as an f64. With a `power` of -1, its reciprocal."""
    exponent = code.compute("sub.s32", code.compute("shr.u32", peak, 23), bits)
    field = code.compute("mad.lo.s32", exponent, power, _F64_BIAS + power * (1 - _F32_BIAS))
    return code.compute("shl.b64", code.compute("cvt.u64.u32", field), 52)


def to_fixed(code: Builder, x: Register, peak: Register, bits: Register) -> Register:
    scaled = code.compute("mul.rn.f64", code.compute("cvt.f64.f32", x), _unit(code, peak, bits, -1))
    count = code.compute("selp.s64", 1, 0, code.compute("setp.eq.f32", x, math.inf))
    count = code.compute("selp.s64", 1 << 32, count, code.compute("setp.eq.f32", x, -math.inf))
    is_finite = code.compute("setp.lt.u32", peak, _INFINITY)
    return code.compute("selp.s64", code.compute("cvt.rni.s64.f64", scaled), count, is_finite)


def from_fixed(code: Builder, total: Register, peak: Register, bits: Register) -> Register:
    wide = code.compute("mul.rn.f64", code.compute("cvt.rn.f64.s64", total), _unit(code, peak, bits, 1))
    above, below = code.register("u32"), code.register("u32")
    code.emit("mov.b64", [above, below], total)
    other = code.compute("mov.b32", peak)
    negative = code.compute("selp.f32", math.nan, code.compute("neg.f32", other), code.compute("setp.ne.u32", above, 0))
    other = code.compute("selp.f32", negative, other, code.compute("setp.ne.u32", below, 0))
    is_finite = code.compute("setp.lt.u32", peak, _INFINITY)
    return code.compute("selp.f32", code.compute("cvt.rn.f32.f64", wide), other, is_finite)
