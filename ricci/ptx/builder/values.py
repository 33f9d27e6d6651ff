"""PTX's types, and the things that can be operands."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ricci.errors import ArgumentError


class Type(NamedTuple):
    name: str
    kind: str  # p, b, u, s or f
    bits: int

    @property
    def declared(self) -> str:
        """Narrow floats live in untyped registers, which every target has."""
        return f"b{self.bits}" if self.kind == "f" and self.name not in ("f32", "f64") else self.name

    def fits(self, wanted: Type, may_be_wider: bool = False) -> bool:
        """PTX's rule for a register of this type where an instruction wants another."""
        kinds = {self.kind, wanted.kind}
        if self.bits == wanted.bits:
            return self == wanted or "b" in kinds or kinds == {"u", "s"}
        return may_be_wider and self.bits > wanted.bits and kinds <= {"b", "u", "s"}


_FLOATS = {16: "f16 bf16 e4m3x2 e5m2x2", 32: "f32 tf32 f16x2 bf16x2", 64: "f64"}
TYPES = {
    "pred": Type("pred", "p", 1),
    **{f"{kind}{bits}": Type(f"{kind}{bits}", kind, bits) for kind in "bus" for bits in (8, 16, 32, 64)},
    **{name: Type(name, "f", bits) for bits, names in _FLOATS.items() for name in names.split()},
}
_EXPONENT_BITS = {"f16": 5, "bf16": 8, "f32": 8, "f64": 11}


def type_named(name: str) -> Type:
    if name not in TYPES:
        raise ArgumentError(f"{name!r} is not a PTX type. Use one of {', '.join(TYPES)}.")
    return TYPES[name]


@dataclass(frozen=True, slots=True)
class Register:
    text: str
    type: Type

    def __invert__(self) -> Register:
        """A predicate's negation, for guards and conditions."""
        if self.type.kind != "p":
            raise ArgumentError(f"{self.text} is a .{self.type.name}, and ~ negates only predicates. Use not.b32.")
        return Register(self.text[1:] if self.text.startswith("!") else f"!{self.text}", self.type)


@dataclass(frozen=True, slots=True)
class Symbol:
    """A parameter or a variable. As an operand of `mov` or `cvta`, it is its own address."""

    text: str


@dataclass(frozen=True, slots=True)
class Label:
    text: str


@dataclass(frozen=True, slots=True)
class Address:
    """`[base+offset]`, or `[map, {coordinates}]` for a tensor map."""

    base: Register | Symbol
    offset: int = 0
    coordinates: Sequence[Register] = ()


SINK = Symbol("_")
Operand: TypeAlias = "Register | Symbol | Label | Address | int | float | Sequence[Register | int | float]"


def float_bits(value: float, type: Type) -> int:
    """The encoding of `value`, rounded once to the nearest."""
    if type.name not in _EXPONENT_BITS:
        raise ArgumentError(f"There are no .{type.name} constants. Convert a .f32 one.")
    exponent_bits = _EXPONENT_BITS[type.name]
    if math.isfinite(value) and type.bits < 64:
        highest = 2 ** (exponent_bits - 1)
        quantum = math.ldexp(1, max(math.frexp(value)[1], 3 - highest) - (type.bits - exponent_bits))
        steps = round(value / quantum)
        if abs(steps) * quantum >= 2.0**highest:
            raise ArgumentError(f"{value!r} is too large for a .{type.name}. Use a wider type, or math.inf.")
        value = math.copysign(steps * quantum, value)
    encoded = struct.pack({"f16": ">e", "f64": ">d"}.get(type.name, ">f"), value)
    return int.from_bytes(encoded[: type.bits // 8], "big")  # a bf16 is the upper half of an f32


def literal(value: float, type: Type) -> str:
    """Floats are written as their bits, so that no decimal conversion can change them."""
    if type.name == "f32":
        return f"0f{float_bits(value, type):08X}"
    if type.name == "f64":
        return f"0d{float_bits(value, type):016X}"
    if type.kind == "f":
        raise ArgumentError(f"PTX has no .{type.name} literals. Put {value!r} in a register with constant().")
    if not isinstance(value, int):
        raise ArgumentError(f"expected an integer for a .{type.name}, got {value!r}. Convert it with int().")
    if not -(1 << type.bits - 1) <= value < 1 << type.bits:
        raise ArgumentError(f"{value} does not fit in a .{type.name}. Use a wider type.")
    return f"0x{value:X}" if type.kind == "b" and value > 255 else str(int(value))
