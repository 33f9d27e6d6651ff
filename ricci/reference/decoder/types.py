"""PTX's fundamental types."""

from __future__ import annotations

from typing import NamedTuple

from ricci.reference.engine.enums import Format, Rounding


class Type(NamedTuple):
    name: str
    bits: int
    kind: str  # b, u, s, f or p
    format: Format | None = None
    is_pair: bool = False

    @property
    def integer(self) -> tuple[int, int]:
        """The two immediates that describe an integer type, or half of a packed one: its width, and whether signed."""
        return self.bits >> self.is_pair, self.kind == "s"

    @property
    def doubled(self) -> Type:
        return TYPES[f"{self.kind}{2 * self.bits}"]


_ALL = (
    Type("pred", 1, "p"),
    Type("b128", 128, "b"),
    *(Type(f"{kind}{bits}", bits, kind) for kind in "bus" for bits in (8, 16, 32, 64)),
    *(Type(f"{kind}{bits}", bits, kind) for kind in "us" for bits in (2, 4)),
    *(Type(f"{kind}16x2", 32, kind, is_pair=True) for kind in "us"),
    Type("f16", 16, "f", Format.F16),
    Type("bf16", 16, "f", Format.BF16),
    Type("f32", 32, "f", Format.F32),
    Type("f64", 64, "f", Format.F64),
    Type("tf32", 32, "f", Format.TF32),
    Type("f16x2", 32, "f", Format.F16, True),
    Type("bf16x2", 32, "f", Format.BF16, True),
    Type("b1", 1, "b"),
    Type("e4m3", 8, "f", Format.E4M3),
    Type("e5m2", 8, "f", Format.E5M2),
    Type("e4m3x2", 16, "f", Format.E4M3, True),
    Type("e5m2x2", 16, "f", Format.E5M2, True),
)
TYPES = {each.name: each for each in _ALL}
PRED, B16, B32, B64, U32, S32, U64 = (TYPES[name] for name in ("pred", "b16", "b32", "b64", "u32", "s32", "u64"))

ROUNDINGS = {each.name.lower(): each for each in Rounding}
IEEE_ROUNDINGS = ("rn", "rz", "rm", "rp")

SIGNED = "s16 s32 s64"
INTEGERS = f"u16 u32 u64 {SIGNED}"
BITS = "b16 b32 b64"
HALVES = "f16 bf16 f16x2 bf16x2"
FLOATS = f"f32 f64 {HALVES}"
