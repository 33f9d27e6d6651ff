"""Random numbers, in primitives. Each element is a function of the key and of its own position."""

from __future__ import annotations

import math

from ricci.lang.frontend import limits
from ricci.lang.frontend.diagnostics import TooLarge
from ricci.lang.ir.builder import Builder
from ricci.lang.ir.primitives.special import PortableLog, PortableSqrt, SplitMix
from ricci.lang.ir.ssa import Node, Shape

_SINE = [(-1) ** n * math.pi ** (2 * n + 1) / math.factorial(2 * n + 1) for n in range(7)]  # of pi times its argument


def fold(builder: Builder, key: Node, number: Node) -> Node:
    return builder.map(SplitMix(), key, builder.cast(number, "i64"))


def _bits(builder: Builder, key: Node, shape: Shape) -> Node:
    """The key is inverted, or these would be the keys that `fold` gives."""
    if (size := math.prod(shape)) <= limits.EXTENT:
        return fold(builder, builder.map("not", key), builder.reshape(builder.iota(size), shape))
    raise TooLarge(
        f"{size:,} random numbers are too many for one key", f"Keep to {limits.EXTENT:,}, and `fold` the key."
    )


def _fraction(builder: Builder, bits: Node, start: int, count: int, offset: float = 0) -> Node:
    """Takes `count` bits as an integer, adds the offset, and divides by 2**count. An f32 holds every step exactly."""
    m = builder.map
    whole = m("and", builder.cast(m("shift_right", bits, start), "i32"), 2**count - 1)
    number = builder.cast(whole, "f32")
    return m("multiply", m("add", number, offset) if offset else number, 2.0**-count)


def uniform(builder: Builder, key: Node, shape: Shape) -> Node:
    return _fraction(builder, _bits(builder, key, shape), 40, 24)


def normal(builder: Builder, key: Node, shape: Shape) -> Node:
    """Box and Muller's method, with the sine of half a turn."""
    bits, m = _bits(builder, key, shape), builder.map
    radius = m(PortableSqrt(), m("multiply", m(PortableLog(), _fraction(builder, bits, 40, 24, 1)), -2))
    turn = m("subtract", _fraction(builder, bits, 0, 23, 0.5), 0.5)
    square, series = m("multiply", turn, turn), builder.constant(_SINE[-1], "f32")
    for coefficient in _SINE[-2::-1]:
        series = m("add", m("multiply", series, square), coefficient)
    return m("multiply", radius, m("multiply", series, turn))


def gumbel(builder: Builder, key: Node, shape: Shape) -> Node:
    m, x = builder.map, _fraction(builder, _bits(builder, key, shape), 41, 23, 0.5)
    return m("negative", m(PortableLog(), m("negative", m(PortableLog(), x))))
