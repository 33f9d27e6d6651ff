"""Comparisons and selections."""

from __future__ import annotations

from ricci.ptx.syntax import Operand, Pair
from ricci.reference.decoder.forms import Form, rule
from ricci.reference.decoder.routine import Routine
from ricci.reference.decoder.steps import Slot
from ricci.reference.decoder.types import B32, BITS, FLOATS, HALVES, INTEGERS, PRED, Flag, Format, Type

_LESS, _EQUAL, _GREATER, _UNORDERED = 1, 2, 4, 8
ORDERINGS = {
    "eq": _EQUAL,
    "ne": _LESS | _GREATER,
    "lt": _LESS,
    "le": _LESS | _EQUAL,
    "gt": _GREATER,
    "ge": _GREATER | _EQUAL,
}
_OF_UNSIGNED = ORDERINGS | {"lo": ORDERINGS["lt"], "ls": ORDERINGS["le"], "hi": ORDERINGS["gt"], "hs": ORDERINGS["ge"]}
_OF_FLOATS = ORDERINGS | {f"{name}u": outcomes | _UNORDERED for name, outcomes in ORDERINGS.items()}
_OF_FLOATS |= {"num": _LESS | _EQUAL | _GREATER, "nan": _UNORDERED}
_CONDITIONS = {
    "f": _OF_FLOATS,
    "u": _OF_UNSIGNED,
    "s": ORDERINGS,
    "b": {name: ORDERINGS[name] for name in ("eq", "ne")},
}
_COMPARABLE = f"{BITS} {INTEGERS} {FLOATS}"
_SELECTABLE = f"{BITS} {INTEGERS} f32 f64"
_ONE = {Format.F16: 0x3C00, Format.BF16: 0x3F80, Format.F32: 0x3F800000}


def _comparison(form: Form, type: Type, condition: str | None = None) -> tuple[str, tuple[int, ...]]:
    """The engine's operation, and its facts."""
    conditions = _CONDITIONS[type.kind]
    outcomes = conditions[condition or form.need(*conditions)]
    flush = form.flags(ftz=Flag.FLUSH)
    if type.format is None:
        return "compare", (*type.integer, outcomes)
    return "compare.float", (type.format, flush if type.format != Format.F64 else 0, outcomes)


def _test(code: Routine, form: Form, type: Type, with_complement: bool) -> tuple[Operand, list[Slot]]:
    """The result operand, and the verdicts: one for each half of a pair, or else one and perhaps its complement."""
    name, facts = _comparison(form, type)
    combine = form.take("and", "or", "xor")
    result, a, b, *other = form.operands(4 if combine else 3)
    sources = [code.read(a, type), code.read(b, type)]
    verdicts = [code.compute(name, *sources, facts=facts)]
    if type.is_pair:
        upper = [code.compute("shr", each, code.constant(16), facts=B32.integer) for each in sources]
        verdicts.append(code.compute(name, *upper, facts=facts))
    elif with_complement:
        verdicts.append(code.compute("not", verdicts[0]))
    if combine:
        verdicts = [code.compute(combine, each, code.read(other[0], PRED)) for each in verdicts]
    return result, verdicts


@rule("setp")
def set_predicate(code: Routine, form: Form) -> None:
    type = form.type(_COMPARABLE)
    has_two = bool(form.given) and isinstance(form.given[0], Pair)
    if len(form.given) == 3 and not has_two and not type.is_pair:
        name, facts = _comparison(form, type)
        return code.apply(name, form.operands(3), (PRED, type, type), facts)
    result, verdicts = _test(code, form, type, has_two)
    for target, verdict in zip(code.write_both(result, PRED, PRED), verdicts, strict=False):
        code.emit("move", target, verdict)


@rule("set")
def set_value(code: Routine, form: Form) -> None:
    target, type = form.type(f"u16 s16 u32 s32 f32 {HALVES}"), form.type(_COMPARABLE)
    result, verdicts = _test(code, form, type, False)
    true = _ONE[target.format] if target.format is not None else 0xFFFF if type.is_pair else -1
    value = code.constant(0)
    for half, verdict in enumerate(verdicts):
        part = code.compute("choose", code.constant(true << 16 * half), code.constant(0), verdict)
        value = code.compute("or", value, part)
    code.emit("move", code.write(result, target), value)


@rule("selp")
def select(code: Routine, form: Form) -> None:
    type = form.type(_SELECTABLE)
    code.apply("choose", form.operands(4), (type, type, type, PRED))


@rule("slct")
def select_by_sign(code: Routine, form: Form) -> None:
    type, tested = form.type(_SELECTABLE), form.type("s32 f32")
    name, facts = _comparison(form, tested, "ge")
    result, a, b, c = form.operands(4)
    verdict = code.compute(name, code.read(c, tested), code.constant(0), facts=facts)
    code.emit("choose", code.write(result, type), code.read(a, type), code.read(b, type), verdict)
