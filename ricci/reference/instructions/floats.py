"""Floating-point arithmetic in every format."""

from __future__ import annotations

from ricci.reference.decoder.forms import Form
from ricci.reference.decoder.routine import Routine
from ricci.reference.decoder.rules import rule
from ricci.reference.decoder.types import FLOATS, HALVES, PRED, ROUNDINGS, Flag, Format, Type

_DIRECTED = ROUNDINGS[:4]
_APPROXIMATED = {"sin": "f32", "cos": "f32", "lg2": "f32", "ex2": f"f32 {HALVES}", "tanh": f"f32 {HALVES}"}
_ZERO, _SUBNORMAL, _NORMAL, _INFINITE, _NAN = 1, 2, 4, 8, 16
_CLASSES = {
    "finite": _ZERO | _SUBNORMAL | _NORMAL,
    "infinite": _INFINITE,
    "number": _NAN - 1,
    "notanumber": _NAN,
    "normal": _ZERO | _NORMAL,
    "subnormal": _SUBNORMAL,
}


def _flush(form: Form, type: Type) -> int:
    return form.flags(ftz=Flag.FLUSH) if type.format != Format.F64 else 0


def _apply(code: Routine, form: Form, name: str, type: Type, count: int, flags: int, rounding: str = "rn") -> None:
    immediates = (type.format or 0, flags | Flag.PAIR if type.is_pair else flags, ROUNDINGS.index(rounding))
    code.apply(name, form.operands(count), [type] * count, immediates)


@rule("add sub mul fma mad", FLOATS)
def arithmetic(code: Routine, form: Form) -> None:
    type, fused = form.type(FLOATS), form.opcode in ("fma", "mad")
    is_half = type.name in HALVES.split()
    roundings = ("rn",) if is_half else _DIRECTED
    rounding = form.need(*roundings) if fused else form.take(*roundings) or "rn"
    flags = _flush(form, type) | (form.flags(sat=Flag.SATURATE) if type.format != Format.F64 else 0)
    flags |= form.flags(relu=Flag.RELU, oob=Flag.ZERO_OUT_OF_BOUNDS) if is_half and fused else 0
    name = f"{'fma' if fused else form.opcode}.{'half' if is_half else type.name}"
    _apply(code, form, name, type, 3 + fused, flags, rounding)


@rule("div rcp sqrt rsqrt", "f32 f64")
def divide_or_root(code: Routine, form: Form) -> None:
    type, opcode = form.type("f32 f64"), form.opcode
    loose = ("approx", "full") if opcode == "div" else ("approx",)
    precision = form.need(*loose) if opcode == "rsqrt" else form.need(*loose, *_DIRECTED)
    name = f"{opcode}.{type.name}"
    if type.name == "f64" and opcode in ("rcp", "rsqrt") and precision == "approx" and form.take("ftz"):
        name = f"{opcode}.coarse"
    elif opcode == "div" and precision == "approx" and type.name == "f32":
        name = "div.approx"
    rounding = precision if precision in _DIRECTED else "rn"
    _apply(code, form, name, type, 2 + (opcode == "div"), _flush(form, type), rounding)


@rule(" ".join(_APPROXIMATED))
def approximation(code: Routine, form: Form) -> None:
    type = form.type(_APPROXIMATED[form.opcode])
    form.need("approx")
    _apply(code, form, f"{form.opcode}.float", type, 2, _flush(form, type))


@rule("abs neg", FLOATS)
def change_sign(code: Routine, form: Form) -> None:
    type = form.type(FLOATS)
    _apply(code, form, f"{form.opcode}.float", type, 2, _flush(form, type))


@rule("copysign")
def copy_sign(code: Routine, form: Form) -> None:
    _apply(code, form, "copysign.float", form.type("f32 f64"), 3, 0)


@rule("min max", FLOATS)
def min_or_max(code: Routine, form: Form) -> None:
    type = form.type(FLOATS)
    flags = _flush(form, type)
    if type.format != Format.F64:
        flags |= form.flags(NaN=Flag.KEEP_NAN, xorsign=Flag.XOR_SIGNS)
    if flags & Flag.XOR_SIGNS:
        form.need("abs")
    _apply(code, form, f"{form.opcode}.float", type, 3, flags)


@rule("testp")
def classify(code: Routine, form: Form) -> None:
    type, classes = form.type("f32 f64"), _CLASSES[form.need(*_CLASSES)]
    code.apply("testp", form.operands(2), (PRED, type), (type.format or 0, 0, classes))
