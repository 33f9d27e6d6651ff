"""Comparisons and selections."""

from __future__ import annotations

from ricci.ptx.syntax import Operand, Pair
from ricci.reference.decoder.forms import Form
from ricci.reference.decoder.ops import Slot
from ricci.reference.decoder.routine import Routine
from ricci.reference.decoder.rules import rule
from ricci.reference.decoder.types import B32, BITS, FLOATS, HALVES, INTEGERS, PRED, Type
from ricci.reference.engine.enums import Flag, Format, Outcome

COMPARISONS = {
    "eq": Outcome.EQUAL,
    "ne": Outcome.LESS | Outcome.GREATER,
    "lt": Outcome.LESS,
    "le": Outcome.LESS | Outcome.EQUAL,
    "gt": Outcome.GREATER,
    "ge": Outcome.GREATER | Outcome.EQUAL,
}
_OF_UNSIGNED = COMPARISONS | {
    "lo": COMPARISONS["lt"],
    "ls": COMPARISONS["le"],
    "hi": COMPARISONS["gt"],
    "hs": COMPARISONS["ge"],
}
_OF_FLOATS = COMPARISONS | {f"{name}u": outcomes | Outcome.UNORDERED for name, outcomes in COMPARISONS.items()}
_OF_FLOATS |= {"num": Outcome.LESS | Outcome.EQUAL | Outcome.GREATER, "nan": Outcome.UNORDERED}
_CONDITIONS = {
    "f": _OF_FLOATS,
    "u": _OF_UNSIGNED,
    "s": COMPARISONS,
    "b": {name: COMPARISONS[name] for name in ("eq", "ne")},
}
_COMPARABLE = f"{BITS} {INTEGERS} {FLOATS}"
_SELECTABLE = f"{BITS} {INTEGERS} f32 f64"
_ONE = {Format.F16: 0x3C00, Format.BF16: 0x3F80, Format.F32: 0x3F800000}


def _comparison(form: Form, type: Type, condition: str | None = None) -> tuple[str, tuple[int, ...]]:
    """The engine's operation, and its immediates."""
    conditions = _CONDITIONS[type.kind]
    outcomes = conditions[condition or form.need(*conditions)]
    flush = form.flags(ftz=Flag.FTZ)
    if type.format is None:
        return "compare", (*type.integer, outcomes)
    return "compare.float", (type.format, flush if type.format != Format.F64 else 0, outcomes)


def _test(code: Routine, form: Form, type: Type, with_complement: bool) -> tuple[Operand, list[Slot]]:
    """The result operand, and the predicates: one for each half of a packed type, else one and perhaps its inverse."""
    name, immediates = _comparison(form, type)
    combine = form.take("and", "or", "xor")
    result, a, b, *other = form.operands(4 if combine else 3)
    sources = [code.read(a, type), code.read(b, type)]
    predicates = [code.compute(name, *sources, immediates=immediates)]
    if type.is_pair:
        upper = [code.compute("shr", each, code.constant(16), immediates=B32.integer) for each in sources]
        predicates.append(code.compute(name, *upper, immediates=immediates))
    elif with_complement:
        predicates.append(code.compute("not", predicates[0]))
    if combine:
        predicates = [code.compute(combine, each, code.read(other[0], PRED)) for each in predicates]
    return result, predicates


@rule("setp")
def set_predicate(code: Routine, form: Form) -> None:
    type = form.type(_COMPARABLE)
    has_two = bool(form.given) and isinstance(form.given[0], Pair)
    if len(form.given) == 3 and not has_two and not type.is_pair:
        name, immediates = _comparison(form, type)
        return code.apply(name, form.operands(3), (PRED, type, type), immediates)
    result, predicates = _test(code, form, type, has_two)
    for target, predicate in zip(code.write_both(result, PRED, PRED), predicates, strict=False):
        code.emit("move", target, predicate)


@rule("set")
def set_value(code: Routine, form: Form) -> None:
    target, type = form.type(f"u16 s16 u32 s32 f32 {HALVES}"), form.type(_COMPARABLE)
    result, predicates = _test(code, form, type, False)
    true = _ONE[target.format] if target.format is not None else 0xFFFF if type.is_pair else -1
    value = code.constant(0)
    for half, predicate in enumerate(predicates):
        part = code.compute("select", code.constant(true << 16 * half), code.constant(0), predicate)
        value = code.compute("or", value, part)
    code.emit("move", code.write(result, target), value)


@rule("selp")
def select(code: Routine, form: Form) -> None:
    type = form.type(_SELECTABLE)
    code.apply("select", form.operands(4), (type, type, type, PRED))


@rule("slct")
def select_by_sign(code: Routine, form: Form) -> None:
    type, tested = form.type(_SELECTABLE), form.type("s32 f32")
    name, immediates = _comparison(form, tested, "ge")
    result, a, b, c = form.operands(4)
    predicate = code.compute(name, code.read(c, tested), code.constant(0), immediates=immediates)
    code.emit("select", code.write(result, type), code.read(a, type), code.read(b, type), predicate)
