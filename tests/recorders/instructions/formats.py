"""The widths and encodings of PTX's types."""

import math
import re
from typing import NamedTuple

import numpy as np


def split(kind):
    """The element type and lane count: "f16x2" gives ("f16", 2)."""
    element, _, lanes = kind.partition("x")
    return element, int(lanes or 1)


def width(kind):
    """Bits in memory, where a predicate takes a byte."""
    element, lanes = split(kind)
    return lanes * (8 if element in ("pred", "e4m3", "e5m2") else int(re.search(r"\d+", element)[0]))


def storage(kind):
    return np.dtype(f"<u{width(kind) // 8}")


class Float(NamedTuple):
    exponent: int
    mantissa: int
    largest: float

    @property
    def sign(self):
        return 1 << self.exponent + self.mantissa

    @property
    def infinity(self):
        return self.sign - (1 << self.mantissa)

    @property
    def quiet(self):
        return 1 << self.mantissa - 1

    @property
    def lowest_exponent(self):
        return 2 - (1 << self.exponent - 1)

    @property
    def epsilon(self):
        return math.ldexp(1, -self.mantissa)

    @property
    def normal(self):
        return math.ldexp(1, self.lowest_exponent)

    @property
    def tiny(self):
        return self.normal * self.epsilon

    def ulp(self, magnitude):
        return np.ldexp(self.epsilon, np.frexp(np.maximum(magnitude, self.normal))[1] - 1)

    def encode(self, value):
        """The bits of a value, cut toward zero and kept finite."""
        magnitude = min(abs(value), self.largest)
        exponent = math.frexp(max(magnitude, self.normal))[1] - 1
        steps = int(math.ldexp(magnitude, self.mantissa - exponent))
        return (exponent - self.lowest_exponent << self.mantissa) + steps + self.sign * (math.copysign(1, value) < 0)

    def decode(self, bits):
        """An array of bits as float64."""
        bits = np.asarray(bits, np.uint64)
        if self.exponent == 11:
            return bits.view(np.float64)
        with np.errstate(invalid="ignore"):
            if self.exponent == 5:
                return bits.astype(np.uint16).view(np.float16).astype(np.float64)
            return (bits.astype(np.uint32) << 23 - self.mantissa).view(np.float32).astype(np.float64)


FLOATS = {
    "e4m3": Float(4, 3, 448.0),
    "e5m2": Float(5, 2, 57344.0),
    "f16": Float(5, 10, 65504.0),
    "bf16": Float(8, 7, float.fromhex("1.fep127")),
    "tf32": Float(8, 10, float.fromhex("1.ffcp127")),
    "f32": Float(8, 23, float.fromhex("1.fffffep127")),
    "f64": Float(11, 52, float.fromhex("1.fffffffffffffp1023")),
}
