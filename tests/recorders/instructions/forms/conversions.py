"""cvt and cvt.pack."""

import itertools

from recorders.instructions.formats import FLOATS, split, width
from recorders.instructions.forms.form import expand, table
from recorders.instructions.values import lane, unary

INTEGERS = expand("{s,u}{8,16,32,64}")
REALS = ["f16", "bf16", "f32", "f64"]
ROUND = "{.rn,.rz,.rm,.rp}"
TO_WHOLE = "{.rni,.rzi,.rmi,.rpi}"


def _convert(modifiers, target, source):
    return table(f"cvt{modifiers}.{target}.{source}", "S = T", inputs=(unary(source, split(target)[0]),))


def _flags(*types):
    return "{.ftz}" * ("f32" in types) + "{.sat}" * ("bf16" not in types)


def _holds(target, source):
    if target[0] == source[0]:
        return width(target) >= width(source)
    return target[0] == "s" and width(target) > width(source)


def between_integers():
    for source, target in itertools.product(INTEGERS, INTEGERS):
        yield from _convert("" if _holds(target, source) else "{.sat}", target, source)
    yield from table("cvt.pack.sat.{u16,s16}.s32", "b32 = T T")
    yield from table("cvt.pack.sat.{u,s}{2,4,8}.s32.b32", "b32 = S S T")


def from_integers():
    for source, target in itertools.product(INTEGERS, REALS):
        yield from _convert(ROUND + _flags(target), target, source)


def to_integers():
    for source, target in itertools.product(REALS, INTEGERS):
        yield from _convert(TO_WHOLE + _flags(source), target, source)


def between_floats():
    for source, target in itertools.product(REALS, REALS):
        if source == target:
            rounding = f"{{,{TO_WHOLE}}}"
        elif "bf16" in (source, target) and width(source) <= width(target):
            rounding = f"{{,{ROUND}}}"
        else:
            rounding = ROUND if FLOATS[target].mantissa < FLOATS[source].mantissa else ""
        yield from _convert(rounding + _flags(source, target), target, source)
    for target in ("f16", "bf16"):
        yield from _convert("{.rn,.rz}{.relu,{.relu}.satfinite}", target, "f32")
    yield from _convert("{.rna{.satfinite},{.rn,.rz}{.relu}}", "tf32", "f32")
    for target in ("f16", "bf16", "e4m3", "e5m2"):
        modifiers = "{.rn,.rz}{.relu}{.satfinite}" if target in REALS else ".rn.satfinite{.relu}"
        column = unary("f32", target)
        yield from table(f"cvt{modifiers}.{target}x2.f32", "S = T T", inputs=(lane(column, 1), column))
    for small in ("e4m3x2", "e5m2x2"):
        yield from _convert(".rn.satfinite{.relu}", small, "f16x2")
        yield from _convert(".rn{.relu}", "f16x2", small)


def in_wider_registers():
    """A source's upper bits must be ignored, and a result must be extended as its own type says."""
    for bits in (16, 32, 64):
        note = f"in b{bits}"
        narrow = f"{{{','.join(each for each in INTEGERS if width(each) < bits)}}}"
        yield from table(f"cvt.{{s8,u16,s32,u64}}.{narrow} cvt.rn.f32.{narrow}", f"S = b{bits}", note=f"source {note}")
        patterns = f"cvt{{.sat}}.{narrow}.s64 cvt.{narrow}.{{s8,u8}} cvt.rni.{narrow}.f32"
        yield from table(patterns, f"b{bits} = T", note=f"result {note}")
    yield from table("cvt.f32.f16 cvt.rzi.s32.f16", "S = f16x2", note="source in b32")
    yield from table("cvt.rn.f16.{f32,s32}", "b32 = T", note="result in b32")
