"""`cvt` in all its forms."""

from __future__ import annotations

from ricci.reference.decoder.forms import Form, Unsupported
from ricci.reference.decoder.ops import Slot
from ricci.reference.decoder.routine import Routine
from ricci.reference.decoder.rules import rule
from ricci.reference.decoder.types import B32, FLOATS, IEEE_ROUNDINGS, INTEGERS, ROUNDINGS, S32, Type
from ricci.reference.engine.enums import Flag, Format

_TYPES = f"u8 s8 {INTEGERS} {FLOATS} tf32 e4m3x2 e5m2x2"
_TO_INTEGER = ("rni", "rzi", "rmi", "rpi")
# These conversions only move bits, so a NaN keeps its payload.
_COPIES = (("f32", "f32"), ("f64", "f64"), ("bf16", "f32"))


def _immediates(type: Type) -> tuple[int, int]:
    return type.integer if type.format is None else (type.format, 0)


@rule("cvt")
def convert(code: Routine, form: Form) -> None:
    if form.take("pack"):
        return _pack_integers(code, form)
    target, source = form.type(_TYPES), form.type(_TYPES)
    to_integer = form.take(*_TO_INTEGER) if source.kind == "f" else None
    rounding = to_integer[:2] if to_integer else form.take(*ROUNDINGS) if target.kind == "f" else None
    if source.kind == "f" and target.kind != "f" and not to_integer:
        form.need(*_TO_INTEGER)
    if target.kind == "f" and not rounding and (source.kind != "f" or target.bits < source.bits):
        form.need(*IEEE_ROUNDINGS)
    flags = form.flags(sat=Flag.SAT)
    if source.kind == target.kind == "f":
        flags |= form.flags(relu=Flag.RELU, satfinite=Flag.SATFINITE)
    if form.take("ftz"):
        flushes_source = (
            source.format == Format.F32 and target.name != "f16"
        )  # an H100 does not flush it on the way to f16
        if target.format == Format.F32:
            flags |= Flag.FTZ
        if flushes_source:
            flags |= Flag.FTZ_SOURCE
    name = "_to_".join("float" if each.kind == "f" else "integer" for each in (source, target))
    immediates = (
        *_immediates(target),
        *_immediates(source),
        flags,
        ROUNDINGS[rounding or "rn"],
        bool(to_integer),
    )
    if not target.is_pair:
        if source.is_pair:
            raise Unsupported(form.name)
        result, value = form.operands(2)
        written, read = code.write(result, target, True), code.read_any(value, source, True)
        if not flags and not to_integer and (source.name, target.name) in _COPIES:
            shift, width = code.constant(target.bits - source.bits), code.constant(source.bits)
            code.emit("deposit", written, read, code.constant(0), shift, width)
        else:
            code.emit(name, written, read, immediates=immediates)
        return
    result, *values = form.operands(2 if source.is_pair else 3)
    halves = [code.read(each, source, True) for each in values]
    if source.is_pair:
        halves.insert(0, code.compute("shr", halves[0], code.constant(source.bits // 2), immediates=B32.integer))
    high, low = (code.compute(name, each, immediates=immediates) for each in halves)
    width = code.constant(target.bits // 2)
    code.emit("deposit", code.write(result, target, True), high, low, width, width)


def _pack_integers(code: Routine, form: Form) -> None:
    form.need("sat")
    part = form.type("u2 s2 u4 s4 u8 s8 u16 s16")
    form.type("s32")
    has_rest = part.bits < 16 and form.type("b32")
    result, a, b, *rest = form.operands(4 if has_rest else 3)
    width = code.constant(part.bits)
    packed: Slot = code.read(rest[0], B32) if rest else code.constant(0)
    for value in (a, b):
        immediates = (*part.integer, *S32.integer, Flag.SAT)
        narrow = code.compute("integer_to_integer", code.read(value, S32), immediates=immediates)
        packed = code.compute("deposit", narrow, code.compute("shl", packed, width), code.constant(0), width)
    code.emit("move", code.write(result, B32), packed)
