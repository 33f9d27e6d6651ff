"""Each elementwise function, on registers. bf16 and f16 are held as f32, and i8 and u8 as s32.

`add` and `mul` name their rounding, so that ptxas never contracts them. A value that two kernels compute must have
the same bits in both, or `x == max(x)` could fail.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from ricci.lang.checker.dtypes import DTYPES, DType
from ricci.lang.gpu.kernels import fixed_point
from ricci.lang.ir.primitives import special
from ricci.ptx.builder import Builder, Register

LOG2_E = 1 / math.log(2)
Value = Register | float
_SIGN_AND_EXPONENT, _TF32_BITS = 0xFF800000, 0xFFFFE000  # masks for an f32
_BITS_OF_ROOT_OF_HALF = 0x3FE6A09E667F3BCD
_TWO_OVER_PI = 0xA2F9836_E4E4415_29FC275_7D1F534_DDC0DB6_295993C_439041F  # its first 196 bits
# Of 28 bits each, so that their products with an f32 are exact in double precision.
_PIECES_OF_TWO_OVER_PI = [(_TWO_OVER_PI >> 168 - 28 * n & 0xFFFFFFF) / 2 ** (28 * n + 28) for n in range(7)]

_COMPARISONS = {
    "equal": "eq",
    "not_equal": "ne",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
}
_ON_INTEGERS = {"add": "add", "subtract": "sub", "multiply": "mul.lo", "negative": "neg", "abs": "abs"}
_ON_INTEGERS |= {"maximum": "max", "minimum": "min"}
_ONE_INSTRUCTION = {
    "f32": {
        **{"add": "add.rn", "subtract": "sub.rn", "multiply": "mul.rn", "negative": "neg", "abs": "abs"},
        **{"maximum": "max.NaN", "minimum": "min.NaN", "sqrt": "sqrt.approx"},
        **{"portable_sqrt": "sqrt.rn", "floor": "cvt.rmi.f32", "round": "cvt.rni.f32"},
    },
    "s32": _ON_INTEGERS,
    "s64": _ON_INTEGERS,
    "pred": {"and": "and", "or": "or", "not": "not", "xor": "xor", "not_equal": "xor"},
}
_REDUCTIONS = {"sum": "add", "max": "maximum", "min": "minimum"}
# These need no rounding to bf16 or f16, because they give one of their operands, at most with another sign.
EXACT = ("copy", "where", "negative", "abs", "maximum", "minimum")


def apply(code: Builder, function: str, operands: Sequence[Register], dtype: str, result: str) -> Register:
    """`dtype` is that of the last operand. The result is not yet narrowed to its dtype."""
    held = DTYPES[dtype].register
    if function == "copy":
        return operands[0]
    if function == "cast":
        return _cast(code, operands[0], held, DTYPES[result])
    if function == "where":
        return _where(code, operands[0], operands[1], operands[2], held)
    if internal := _INTERNAL.get(function):
        return internal(code, *operands)
    if opcode := _ONE_INSTRUCTION[held].get(function):
        return code.compute(f"{opcode}.{held}", *operands)
    if (function, held) == ("equal", "pred"):
        return code.compute("not.pred", code.compute("xor.pred", *operands))
    if test := _COMPARISONS.get(function):
        return code.compute(f"setp.{test}{'u' if (test, held) == ('ne', 'f32') else ''}.{held}", *operands)
    if held != "f32":
        return _on_integers(code, function, operands, held)
    return _FLOATS[function](code, *operands)


def _on_integers(code: Builder, function: str, operands: Sequence[Register], held: str) -> Register:
    bits = held.replace("s", "b")
    if function in ("divide", "remainder"):
        answer = code.compute(f"{function[:3]}.{held}", *operands)
        return code.compute(f"selp.{held}", answer, 0, code.compute(f"setp.ne.{held}", operands[1], 0))
    if function in ("shift_left", "shift_right"):
        x, count = operands
        count = code.compute("cvt.u32.u64", code.compute("min.u64", count, 64)) if held == "s64" else count
        return code.compute(f"shl.{bits}" if function == "shift_left" else f"shr.{held}", x, count)
    return code.compute(f"{function}.{bits}", *operands)


def combine(code: Builder, reduction: str, a: Register, b: Register, dtype: str) -> Register:
    return apply(code, _REDUCTIONS[reduction], (a, b), dtype, dtype)


def packed(code: Builder, dtype: str, high: Value, low: Value) -> Register:
    """Rounds two numbers to bf16 or f16, in one register."""
    pair = code.register("b32")
    code.emit(f"cvt.rn.{dtype}x2.f32", pair, high, low)
    return pair


def unpacked(code: Builder, pair: Register, dtype: str, count: int) -> list[Register]:
    """The low half, or both, as f32."""
    if dtype == "bf16":
        return [code.compute("shl.b32", pair, 16), *([code.compute("and.b32", pair, 0xFFFF0000)] if count > 1 else [])]
    halves = [code.register("b16"), code.register("b16")]
    code.emit("mov.b32", halves, pair)
    return [code.compute("cvt.f32.f16", half) for half in halves[:count]]


def to_bf16(code: Builder, x: Register) -> Register:
    return packed(code, "bf16", x, 0.0)  # which also reads as an f32


def to_f16(code: Builder, x: Register) -> Register:
    return code.compute("cvt.f32.f16", code.compute("cvt.rn.f16.f32", x))


def to_tf32(code: Builder, x: Register, generation: int) -> Register:
    """Rounds to TF32. The tensor cores would truncate, which makes every product a little too small.

    The very largest numbers round to infinity.
    """
    rounded = code.register("b32")
    code.emit(f"cvt.{'rn' if generation >= 90 else 'rna'}.tf32.f32", rounded, x)
    return rounded


def round_for_truncation(code: Builder, x: Register) -> Register:
    """Adds half an ulp of TF32, so that truncation rounds. It is slower than `to_tf32`, but never overflows."""
    return code.compute("fma.rz.f32", code.compute("and.b32", x, _SIGN_AND_EXPONENT), 2.0**-11, x)


def is_finite(code: Builder, x: Register) -> Register:
    return _is_within(code, x, math.inf)


def any_non_finite(code: Builder, values: Sequence[Register]) -> Register:
    """True if any value is not finite, and perhaps if some are huge: they are multiplied in pairs to save work."""
    pairs = list(zip(values[::2], values[1::2], strict=True))
    probes = [code.compute("mul.rn.f32", *pair) for pair in pairs[:2]]  # two chains hide the latency
    for at, pair in enumerate(pairs[2:]):
        probes[at % 2] = code.compute("fma.rn.f32", *pair, probes[at % 2])
    total = functools.reduce(functools.partial(code.compute, "add.rn.f32"), probes)
    return code.compute("setp.geu.f32", code.compute("abs.f32", total), math.inf)


def _where(code: Builder, condition: Register, a: Register, b: Register, held: str) -> Register:
    if held != "pred":
        return code.compute(f"selp.{held}", a, b, condition)
    otherwise = code.compute("and.pred", code.compute("not.pred", condition), b)
    return code.compute("or.pred", code.compute("and.pred", condition, a), otherwise)


def _cast(code: Builder, x: Register, source: str, dtype: DType) -> Register:
    if source == (target := dtype.register):
        return x
    if source == "pred":
        return code.compute(f"selp.{target}", 1, 0, x)
    if target == "pred":
        return code.compute("setp.neu.f32" if source == "f32" else f"setp.ne.{source}", x, 0)
    if source != "f32":
        return code.compute(f"cvt{'.rn' if target == 'f32' else ''}.{target}.{source}", x)
    whole = code.compute(f"cvt.rzi.{target}.f32", x)
    if target == "s64":  # for which the instruction gives the lowest number for NaN
        return code.compute("selp.s64", 0, whole, code.compute("setp.nan.f32", x, x))
    if dtype.itemsize == 1:
        return code.compute("min.s32", code.compute("max.s32", whole, dtype.lowest), dtype.largest)
    return whole


def _times(code: Builder, a: Value, b: Value) -> Register:
    return code.compute("mul.rn.f32", a, b)


def _polynomial(code: Builder, x: Register, coefficients: Sequence[float]) -> Register:
    total = code.constant(type := "f64" if x.type.bits == 64 else "f32", coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = code.compute(f"fma.rn.{type}", total, x, coefficient)
    return total


def _odd_series(code: Builder, x: Register, coefficients: Sequence[float]) -> Register:
    """x + c[0] x^3 + c[1] x^5 + ..."""
    square = _times(code, x, x)
    return code.compute("fma.rn.f32", _times(code, _polynomial(code, square, coefficients), square), x, x)


def _is_within(code: Builder, x: Register, bound: float) -> Register:
    return code.compute("setp.lt.f32", code.compute("abs.f32", x), bound)


def _divide(code: Builder, a: Register, b: Register) -> Register:
    """`div.full` and one Newton step, which is exact wherever f32 can hold the quotient. `div.rn` would branch."""
    rough = code.compute("div.full.f32", a, b)
    residue = code.compute("fma.rn.f32", code.compute("neg.f32", rough), b, a)
    better = code.compute("fma.rn.f32", residue, code.compute("rcp.approx.ftz.f32", b), rough)
    signed = code.compute("copysign.f32", rough, better)  # for -0
    return code.compute("selp.f32", signed, rough, _is_within(code, better, math.inf))


def _remainder(code: Builder, a: Register, b: Register) -> Register:
    wide_a, wide_b = (code.compute("cvt.f64.f32", x) for x in (a, b))
    left = wide_a
    # Each iteration removes up to 29 bits of the quotient. Their product with the 24 bits of `b` is exact in f64.
    with code.loop("remainder") as end:
        quotient = code.compute("div.rz.f64", left, wide_b)
        leading = code.compute("and.b64", quotient, -(1 << 24))
        whole = code.compute("cvt.rzi.f64.f64", leading)
        code.emit("bra", end, when=code.compute("setp.eq.f64", whole, 0.0))
        code.emit("fma.rn.f64", left, code.compute("neg.f64", whole), wide_b, left)
        code.emit("bra", end, when=code.compute("setp.nan.f64", left, left))
    return code.compute("copysign.f32", a, code.compute("cvt.rn.f32.f64", left))


def _exp(code: Builder, x: Register) -> Register:
    return code.compute("ex2.approx.f32", _times(code, x, LOG2_E))


def _log(code: Builder, x: Register) -> Register:
    """Near 1 the instruction's error is absolute, so a series takes over."""
    excess = code.compute("sub.rn.f32", x, 1.0)
    ratio = _times(code, excess, code.compute("rcp.approx.ftz.f32", code.compute("add.rn.f32", x, 1.0)))
    near = _times(code, _odd_series(code, ratio, (1 / 3, 1 / 5, 1 / 7, 1 / 9)), 2.0)
    far = _times(code, code.compute("lg2.approx.f32", x), math.log(2))
    return code.compute("selp.f32", near, far, _is_within(code, excess, 0.35))


def _wide_log2(code: Builder, x: Register) -> Register:
    """In double precision, since a power multiplies its error by as much as 100."""
    wide = code.compute("mov.b64", code.compute("cvt.f64.f32", x))
    whole = code.compute("shr.s64", code.compute("sub.s64", wide, _BITS_OF_ROOT_OF_HALF), 52)
    fraction = code.compute("mov.b64", code.compute("sub.s64", wide, code.compute("shl.b64", whole, 52)))
    above, below = (code.compute("add.rn.f64", fraction, one) for one in (-1.0, 1.0))
    rough = code.compute("cvt.f64.f32", code.compute("rcp.approx.ftz.f32", code.compute("cvt.rn.f32.f64", below)))
    factor = code.compute("fma.rn.f64", code.compute("neg.f64", below), rough, 2.0)
    ratio = code.compute("mul.rn.f64", code.compute("mul.rn.f64", above, rough), factor)
    series = _polynomial(code, code.compute("mul.rn.f64", ratio, ratio), [2 * LOG2_E / n for n in range(1, 12, 2)])
    logarithm = code.compute("fma.rn.f64", series, ratio, code.compute("cvt.rn.f64.s64", whole))
    single = code.compute("lg2.approx.f32", x)
    return code.compute("selp.f64", logarithm, code.compute("cvt.f64.f32", single), is_finite(code, single))


def _tanh(code: Builder, x: Register) -> Register:
    power = code.compute("ex2.approx.ftz.f32", _times(code, x, 2 * LOG2_E))
    far = code.compute(
        "fma.rn.f32", code.compute("rcp.approx.ftz.f32", code.compute("add.rn.f32", power, 1.0)), -2.0, 1.0
    )
    near = _odd_series(code, x, (-1 / 3, 2 / 15, -17 / 315, 62 / 2835))
    return code.compute("selp.f32", near, far, _is_within(code, x, 0.3))


def _sigmoid(code: Builder, x: Register) -> Register:
    """From the root of exp(-|x|), which is normal wherever the result is not 0, and is the same for x and -x."""
    root = code.compute("ex2.approx.ftz.f32", _times(code, code.compute("abs.f32", x), -LOG2_E / 2))
    upper = code.compute("rcp.approx.ftz.f32", code.compute("fma.rn.f32", root, root, 1.0))
    lower = _times(code, _times(code, root, upper), root)
    return code.compute("selp.f32", lower, upper, code.compute("setp.lt.f32", x, 0.0))


def _gelu_gate(code: Builder, x: Register, square: Register) -> Register:
    """The factor by which `gelu` scales x."""
    rate = code.compute("fma.rn.f32", square, -LOG2_E * special.GELU_CUBIC, -LOG2_E * special.GELU_LINEAR)
    power = code.compute("ex2.approx.ftz.f32", _times(code, x, rate))
    return code.compute("rcp.approx.ftz.f32", code.compute("add.rn.f32", power, 1.0))


def _gelu_gradient(code: Builder, g: Register, x: Register) -> Register:
    square = code.compute("min.f32", _times(code, x, x), special.GELU_FLAT**2)  # or 0 * inf would give NaN
    gate = _gelu_gate(code, x, square)
    rise = _times(code, code.compute("fma.rn.f32", code.compute("neg.f32", gate), gate, gate), x)
    rate = code.compute("fma.rn.f32", square, 3 * special.GELU_CUBIC, special.GELU_LINEAR)
    return _times(code, g, code.compute("fma.rn.f32", rise, rate, gate))


def _erf(code: Builder, x: Register) -> Register:
    """Taylor's series below 1, and above it formula 7.1.26 of Abramowitz and Stegun."""
    series = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(10)]
    square = _times(code, x, x)
    near = _times(code, _polynomial(code, square, series), x)
    t = code.compute("rcp.approx.ftz.f32", code.compute("fma.rn.f32", code.compute("abs.f32", x), 0.3275911, 1.0))
    tail = _times(code, _polynomial(code, t, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)), t)
    far = code.compute("fma.rn.f32", code.compute("neg.f32", tail), _exp(code, code.compute("neg.f32", square)), 1.0)
    return code.compute("selp.f32", near, code.compute("copysign.f32", x, far), _is_within(code, x, 1.0))


def _portable_log(code: Builder, x: Register) -> Register:
    """The same steps as the primitive's NumPy meaning."""
    bits = code.compute("mov.b32", x)
    exponent = code.compute("shr.s32", code.compute("sub.s32", bits, special.ROOT_OF_HALF), 23)
    fraction = code.compute("mov.b32", code.compute("sub.s32", bits, code.compute("shl.b32", exponent, 23)))
    ratio = code.compute(
        "div.rn.f32", code.compute("sub.rn.f32", fraction, 1.0), code.compute("add.rn.f32", fraction, 1.0)
    )
    square, series = _times(code, ratio, ratio), code.constant("f32", special.LOG_SERIES[-1])
    for coefficient in special.LOG_SERIES[-2::-1]:
        series = code.compute("add.rn.f32", _times(code, series, square), coefficient)
    whole = _times(code, code.compute("cvt.rn.f32.s32", exponent), math.log(2))
    return code.compute("add.rn.f32", whole, _times(code, series, ratio))


def _splitmix(code: Builder, state: Register, count: Register) -> Register:
    def mixed(bits: Register, shift: int) -> Register:
        return code.compute("xor.b64", bits, code.compute("shr.u64", bits, shift))

    bits = code.compute("mad.lo.u64", code.compute("add.u64", count, 1), special.INCREMENT, state)
    for shift, factor in special.ROUNDS:
        bits = code.compute("mul.lo.u64", mixed(bits, shift), factor)
    return mixed(bits, special.LAST_SHIFT)


def _sort_key(code: Builder, x: Register) -> Register:
    """An s32 in the order of the floats, with both zeros equal and every NaN the largest."""
    bits = code.compute("mov.b32", code.compute("add.rn.f32", x, 0.0))
    ordered = code.compute("xor.b32", bits, code.compute("shr.u32", code.compute("shr.s32", bits, 31), 1))
    return code.compute("selp.s32", 2**31 - 1, ordered, code.compute("setp.nan.f32", x, x))


def _quarter_turns(code: Builder, x: Register) -> tuple[Register, Register]:
    """Range reduction: x / (pi/2) as the nearest whole number, right modulo 4, and the rest. Both are f64."""
    wide, head = code.compute("cvt.f64.f32", x), 2 / math.pi
    nearest = code.compute("cvt.rni.f64.f64", code.compute("mul.rn.f64", wide, head))
    rest = code.compute("fma.rn.f64", wide, head, code.compute("neg.f64", nearest))
    rest = code.compute("fma.rn.f64", wide, (_TWO_OVER_PI - int(head * 2**196)) / 2**196, rest)
    with code.if_(~_is_within(code, x, 2.0**40)):
        for register in (nearest, rest):
            code.emit("mov.f64", register, 0.0)
        for piece in _PIECES_OF_TWO_OVER_PI:
            turns = code.compute("mul.rn.f64", wide, piece / 4)
            part = code.compute("sub.rn.f64", turns, code.compute("cvt.rni.f64.f64", turns))
            total = code.compute("fma.rn.f64", part, 4.0, rest)
            whole = code.compute("cvt.rni.f64.f64", total)
            code.emit("add.rn.f64", nearest, nearest, whole)
            code.emit("sub.rn.f64", rest, total, whole)
    return nearest, rest


def _sine(code: Builder, x: Register, phase: int) -> Register:
    """sin(x + phase * pi/2)."""
    nearest, rest = _quarter_turns(code, x)
    angle = code.compute("cvt.rn.f32.f64", code.compute("mul.rn.f64", rest, math.pi / 2))
    sine = _odd_series(code, angle, [(-1) ** n / math.factorial(2 * n + 1) for n in range(1, 5)])
    cosine = _polynomial(code, _times(code, angle, angle), [(-1) ** n / math.factorial(2 * n) for n in range(6)])
    count = code.compute("add.u32", code.compute("cvt.u32.u64", code.compute("cvt.rzi.s64.f64", nearest)), phase)
    chosen = code.compute("selp.f32", cosine, sine, code.compute("setp.ne.u32", code.compute("and.b32", count, 1), 0))
    return code.compute("xor.b32", chosen, code.compute("shl.b32", code.compute("and.b32", count, 2), 30))


def _pow(code: Builder, a: Register, b: Register) -> Register:
    size = code.compute("abs.f32", a)
    exponent = code.compute("mul.rn.f64", code.compute("cvt.f64.f32", b), _wide_log2(code, size))
    head = code.compute("cvt.rm.f32.f64", exponent)
    tail = code.compute("cvt.rn.f32.f64", code.compute("sub.rn.f64", exponent, code.compute("cvt.f64.f32", head)))
    tail = code.compute("min.f32", tail, 1.0)  # which is NaN if the head is infinite
    power = _times(code, code.compute("ex2.approx.f32", head), code.compute("fma.rn.f32", tail, math.log(2), 1.0))
    power = code.compute("selp.f32", 1.0, power, code.compute("setp.eq.f32", size, 1.0))
    half = _times(code, b, 0.5)
    is_whole, is_even = (code.compute("setp.eq.f32", code.compute("cvt.rzi.f32.f32", x), x) for x in (b, half))
    is_odd = code.compute("and.pred", is_whole, code.compute("not.pred", is_even))
    signed = code.compute("selp.f32", code.compute("copysign.f32", a, power), power, is_odd)
    is_negative = code.compute("setp.lt.and.f32", a, 0.0, code.compute("setp.gt.f32", a, -math.inf))
    is_complex = code.compute("and.pred", is_negative, code.compute("not.pred", is_whole))
    result = code.compute("selp.f32", math.nan, signed, is_complex)
    return code.compute("selp.f32", 1.0, result, code.compute("setp.eq.f32", b, 0.0))


# Functions that the compiler adds, and that no source can name.
_INTERNAL: dict[str, Callable[..., Register]] = {
    "tf32": lambda code, x: code.compute("and.b32", round_for_truncation(code, x), _TF32_BITS),
    "is_outside": lambda code, x, limit: code.compute("selp.s32", 1, 0, code.compute("setp.ge.u32", x, limit)),
    "splitmix": _splitmix,
    "portable_log": _portable_log,
    "sort_key": _sort_key,
    "join": lambda code, high, low: code.compute("mov.b64", [low, high]),
    "magnitude": fixed_point.magnitude,
    "to_fixed": fixed_point.to_fixed,
    "from_fixed": fixed_point.from_fixed,
}
_FLOATS: dict[str, Callable[..., Register]] = {
    "divide": _divide,
    "remainder": _remainder,
    "exp": _exp,
    "log": _log,
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "gelu": lambda code, x: _times(code, x, _gelu_gate(code, x, _times(code, x, x))),
    "gelu_gradient": _gelu_gradient,
    "erf": _erf,
    "sin": lambda code, x: _sine(code, x, 0),
    "cos": lambda code, x: _sine(code, x, 1),
    "pow": _pow,
}
