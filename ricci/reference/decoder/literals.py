"""The bits of a constant, as an instruction or a variable of some type sees it."""

from __future__ import annotations

import math
import struct

from ricci.ptx.operands import value_of
from ricci.ptx.syntax import Double, Malformed, Single
from ricci.reference.decoder.types import Type


def bits_of(literal: int | Single | Double, type: Type) -> int:
    if isinstance(literal, int):
        if type.kind == "f":
            raise Malformed(f"{literal} is an integer, but .{type.name} needs a float. Write {literal}.0.")
        return bool(literal) if type.kind == "p" else literal % 2 ** max(type.bits, 64)
    width = 32 if isinstance(literal, Single) else 64
    if type.kind in "bf" and type.bits == width and not type.is_pair:
        return literal.bits
    if type.name not in ("f32", "f64"):
        raise Malformed(f"this float constant is not a .{type.name}. Write its bits as an integer.")
    layout, value = "<f" if type.name == "f32" else "<d", value_of(literal)
    try:
        return int.from_bytes(struct.pack(layout, value), "little")
    except OverflowError:
        return int.from_bytes(struct.pack(layout, math.copysign(math.inf, value)), "little")
