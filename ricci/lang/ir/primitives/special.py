"""More primitives that work on each element: rounding, `erf`, `gelu`, bits, and what random numbers are made with."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.ir.primitives.elementwise import Cast, Elementwise, Sigmoid
from ricci.lang.ir.primitives.gradients import Map, unless_nan
from ricci.lang.ir.ssa import Node

# SplitMix64's increment, and the shift and the factor of each of its rounds.
INCREMENT, ROUNDS, LAST_SHIFT = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)), 31
ROOT_OF_HALF, LOG_SERIES = 0x3F3504F3, (2.0, 2 / 3, 2 / 5, 2 / 7, 2 / 9)  # the former as the bits of an f32
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC, GELU_FLAT = 0.044715 * GELU_LINEAR, 12.0  # beyond the latter, its slope is 0 or 1 in f32
_ERF_STEPS, _ERF_END = 64, 6  # its table has this many entries for each unit, up to where it is 1 in float64
_ERF_TABLE = np.array([math.erf(step / _ERF_STEPS) for step in range(_ERF_END * _ERF_STEPS + 1)])


class _Step(Elementwise):
    def chain_rule(self, m: Map, position: int, g: Node, y: Node, x: Sequence[Node]) -> Node:
        return unless_nan(m, m("multiply", g, 0), x[0])


class Floor(_Step):
    name = "floor"
    function = np.floor


class Round(_Step):
    """A tie goes to the even number."""

    name = "round"
    function = np.rint


class Gelu(Elementwise):
    """The tanh form, which is x * sigmoid(u) with u = x * (a + b * x^2).

    Made of other primitives, its gradient would take longer than the product before it.
    """

    name = "gelu"

    @staticmethod
    def function(x: Any) -> Any:
        return x * Sigmoid.function(x * (GELU_LINEAR + GELU_CUBIC * (x * x)))

    def chain_rule(self, m: Map, position: int, g: Node, y: Node, x: Sequence[Node]) -> Node:
        return m("gelu_gradient", g, x[0])


class GeluGradient(Elementwise):
    """The first operand times the slope of `gelu` at the second."""

    name = "gelu_gradient"

    @staticmethod
    def function(g: Any, x: Any) -> Any:
        square = np.minimum(x * x, GELU_FLAT**2)
        s = Sigmoid.function(x * (GELU_LINEAR + GELU_CUBIC * square))
        return g * (s + (s - s * s) * x * (GELU_LINEAR + 3 * GELU_CUBIC * square))

    def chain_rule(self, m: Map, position: int, g: Node, y: Node, x: Sequence[Node]) -> Node:
        if position == 0:
            return m("gelu_gradient", g, x[1])
        wide = m(Cast("f32"), x[1]) if DTYPES[y.dtype].is_half else x[1]
        near = m("minimum", m("maximum", wide, -GELU_FLAT), GELU_FLAT)
        cubic = m("multiply", m("multiply", near, near), GELU_CUBIC)
        u, rate = m("multiply", near, m("add", cubic, GELU_LINEAR)), m("add", m("multiply", cubic, 3), GELU_LINEAR)
        s, rest = m("sigmoid", u), m("sigmoid", m("negative", u))
        bend = m("multiply", m("multiply", near, m("subtract", rest, s)), m("multiply", rate, rate))
        curvature = m("add", bend, m("add", m("multiply", cubic, 12), 2 * GELU_LINEAR))
        curvature = m("multiply", m("multiply", s, rest), curvature)
        return m("multiply", m("multiply", g, x[0]), curvature if wide is x[1] else m(Cast(y.dtype), curvature))


class Erf(Elementwise):
    name = "erf"

    @staticmethod
    def function(x: Any) -> Any:
        """NumPy has none. This adds the rest of the integral to a table's entry, by Gauss-Legendre quadrature."""
        size = np.minimum(np.abs(x), _ERF_END).astype(np.float64)
        step = np.rint(np.nan_to_num(size) * _ERF_STEPS)
        half = (size - step / _ERF_STEPS) / 2
        points = (-math.sqrt(0.6), 5 / 9), (0, 8 / 9), (math.sqrt(0.6), 5 / 9)
        rest = half * sum(weight * np.exp(-((size + (point - 1) * half) ** 2)) for point, weight in points)
        return np.copysign(_ERF_TABLE[step.astype(np.intp)] + 2 / math.sqrt(math.pi) * rest, x).astype(x.dtype)

    def chain_rule(self, m: Map, position: int, g: Node, y: Node, x: Sequence[Node]) -> Node:
        density = m("exp", m("negative", m("multiply", x[0], x[0])))
        return m("multiply", g, m("multiply", density, 2 / math.sqrt(math.pi)))


class Xor(Elementwise):
    name = "xor"
    function = np.bitwise_xor


class ShiftLeft(Elementwise):
    """A count that is negative, or not below the width, shifts every bit out."""

    name = "shift_left"
    function = np.left_shift


class ShiftRight(Elementwise):
    """It keeps the sign."""

    name = "shift_right"
    function = np.right_shift


class SplitMix(Elementwise):
    """From a state and a count, both i64: the number that the generator SplitMix64 gives after that many others."""

    name = "splitmix"

    @staticmethod
    def function(state: Any, count: Any) -> Any:
        bits = state.astype(np.uint64) + (count.astype(np.uint64) + np.uint64(1)) * np.uint64(INCREMENT)
        for shift, factor in ROUNDS:
            bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
        return (bits ^ bits >> np.uint64(LAST_SHIFT)).astype(np.int64)


class PortableSqrt(Elementwise):
    """Correctly rounded, so that it has the same bits on every back end."""

    name = "portable_sqrt"
    function = np.sqrt


class PortableLog(Elementwise):
    """For a positive, normal f32. Each step is correctly rounded, so that it has the same bits on every back end."""

    name = "portable_log"

    @staticmethod
    def function(x: Any) -> Any:
        bits, one = x.view(np.int32), np.float32(1)
        exponent = bits - np.int32(ROOT_OF_HALF) >> np.int32(23)
        fraction = (bits - (exponent << np.int32(23))).view(np.float32)
        ratio, series = (fraction - one) / (fraction + one), np.float32(LOG_SERIES[-1])
        for coefficient in LOG_SERIES[-2::-1]:
            series = series * (ratio * ratio) + np.float32(coefficient)
        return exponent.astype(np.float32) * np.float32(math.log(2)) + series * ratio
