"""The language's one table of element types. Every pass and both back ends read it."""

from __future__ import annotations

import sys
from typing import NamedTuple

from ricci.dtypes import BY_SHORT


class DType(NamedTuple):
    name: str  # as in a signature, where `ricci.dtypes` has its size and its NumPy name
    python: type[bool | int | float]  # the type of its constants
    largest: float  # finite value
    accumulator: str  # the type in which both back ends hold it, and add it up
    register: str  # the PTX type that holds it
    in_source: bool = True  # whether a program can name it

    @property
    def is_float(self) -> bool:
        return self.python is float

    @property
    def is_integer(self) -> bool:
        return self.python is int

    @property
    def is_half(self) -> bool:
        """Whether it is a float that both back ends hold as an f32, and round after each operation."""
        return self.is_float and self.accumulator != self.name

    @property
    def lowest(self) -> float:
        return -self.largest if self.is_float else BY_SHORT[self.name].limits[0]

    @property
    def itemsize(self) -> int:
        return BY_SHORT[self.name].size

    @property
    def numpy_name(self) -> str:
        return BY_SHORT[self.name].name

    @property
    def held_as(self) -> str:
        """The NumPy dtype that the NumPy back end computes in."""
        return BY_SHORT[self.accumulator].name

    def holds(self, number: float) -> bool:
        """Whether the number is within its finite range."""
        return self.lowest <= number <= self.largest

    def misfit(self, number: float) -> tuple[str, str]:
        """The message and the hint for a number that this integer type does not hold."""
        wider = "a float" if not DTYPES["i64"].holds(number) else "an `i64` or a float"
        message = f"{number} does not fit in {'a' if self.name == 'u8' else 'an'} {self.name}"
        return message, f"That holds {self.lowest} to {self.largest}. Use {wider}."


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("f32", float, 2.0**128 - 2.0**104, "f32", "f32"),
        DType("bf16", float, 2.0**128 - 2.0**120, "f32", "f32"),
        DType("f16", float, 65504.0, "f32", "f32"),
        DType("i32", int, 2**31 - 1, "i32", "s32"),
        DType("i64", int, 2**63 - 1, "i64", "s64"),
        DType("i8", int, 127, "i8", "s32"),
        DType("u8", int, 255, "u8", "s32"),
        DType("bool", bool, 1, "bool", "pred"),
        DType("f64", float, sys.float_info.max, "f64", "f64", in_source=False),  # replaces f32 with `float64=True`
    )
}
