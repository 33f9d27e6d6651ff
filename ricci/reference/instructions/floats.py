"""Floating-point arithmetic in every format."""

from __future__ import annotations

from ricci.reference.decoder.forms import Form
from ricci.reference.decoder.routine import Routine
from ricci.reference.decoder.rules import rule
from ricci.reference.decoder.types import FLOATS, HALVES, IEEE_ROUNDINGS, PRED, ROUNDINGS, Type
from ricci.reference.engine.enums import Flag, FloatClass, Format

_APPROXIMATED = {"sin": "f32", "cos": "f32", "lg2": "f32", "ex2": f"f32 {HALVES}", "tanh": f"f32 {HALVES}"}
_CLASSES = {
    "finite": FloatClass.ZERO | FloatClass.SUBNORMAL | FloatClass.NORMAL,
    "infinite": FloatClass.INFINITE,
    "number": FloatClass.ZERO | FloatClass.SUBNORMAL | FloatClass.NORMAL | FloatClass.INFINITE,
    "notanumber": FloatClass.NAN,
    "normal": FloatClass.ZERO | FloatClass.NORMAL,
    "subnormal": FloatClass.SUBNORMAL,
}


def _flush(form: Form, type: Type) -> int:
    return form.flags(ftz=Flag.FTZ) if type.format != Format.F64 else 0


def _apply(code: Routine, form: Form, name: str, type: Type, count: int, flags: int, rounding: str = "rn") -> None:
    immediates = (type.format or 0, flags | Flag.PAIR if type.is_pair else flags, ROUNDINGS[rounding])
    code.apply(name, form.operands(count), [type] * count, immediates)


@rule("add sub mul fma mad", FLOATS)
def arithmetic(code: Routine, form: Form) -> None:
    type, fused = form.type(FLOATS), form.opcode in ("fma", "mad")
    is_half = type.name in HALVES.split()
    roundings = ("rn",) if is_half else IEEE_ROUNDINGS
    rounding = form.need(*roundings) if fused else form.take(*roundings) or "rn"
    flags = _flush(form, type) | (form.flags(sat=Flag.SAT) if type.format != Format.F64 else 0)
    flags |= form.flags(relu=Flag.RELU, oob=Flag.OOB) if is_half and fused else 0
    name = f"{'fma' if fused else form.opcode}.{'half' if is_half else type.name}"
    _apply(code, form, name, type, 3 + fused, flags, rounding)


@rule("div rcp sqrt rsqrt", "f32 f64")
def divide_or_root(code: Routine, form: Form) -> None:
    type, opcode = form.type("f32 f64"), form.opcode
    loose = ("approx", "full") if opcode == "div" else ("approx",)
    precision = form.need(*loose) if opcode == "rsqrt" else form.need(*loose, *IEEE_ROUNDINGS)
    name = f"{opcode}.{type.name}"
    if type.name == "f64" and opcode in ("rcp", "rsqrt") and precision == "approx" and form.take("ftz"):
        name = f"{opcode}.coarse"
    elif opcode == "div" and precision == "approx" and type.name == "f32":
        name = "div.approx"
    rounding = precision if precision in IEEE_ROUNDINGS else "rn"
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
        flags |= form.flags(NaN=Flag.KEEP_NAN, xorsign=Flag.XORSIGN)
    if flags & Flag.XORSIGN:
        form.need("abs")
    _apply(code, form, f"{form.opcode}.float", type, 3, flags)


@rule("testp")
def classify(code: Routine, form: Form) -> None:
    type, classes = form.type("f32 f64"), _CLASSES[form.need(*_CLASSES)]
    code.apply("testp", form.operands(2), (PRED, type), (type.format or 0, 0, classes))
