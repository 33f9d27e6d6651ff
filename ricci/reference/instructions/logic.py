"""Logic, shifts and bit fields."""

from __future__ import annotations

from ricci.reference.decoder.forms import Form
from ricci.reference.decoder.routine import Routine
from ricci.reference.decoder.rules import rule
from ricci.reference.decoder.types import B32, BITS, INTEGERS, PRED, TYPES

# The types that each takes, and its operands, where T is the instruction's own type.
_PLAIN = {
    "and": (f"pred {BITS}", "T T T"),
    "or": (f"pred {BITS}", "T T T"),
    "xor": (f"pred {BITS}", "T T T"),
    "not": (f"pred {BITS}", "T T"),
    "cnot": (BITS, "T T"),
    "shl": (BITS, "T T u32"),
    "shr": (f"{BITS} {INTEGERS}", "T T u32"),
    "popc": ("b32 b64", "u32 T"),
    "clz": ("b32 b64", "u32 T"),
    "brev": ("b32 b64", "T T"),
    "bfind": ("u32 u64 s32 s64", "u32 T"),
    "fns": ("b32", "T T T T"),
    "bfe": ("u32 u64 s32 s64", "T T u32 u32"),
    "bfi": ("b32 b64", "T T T u32 u32"),
    "szext": ("u32 s32", "T T u32"),
    "bmsk": ("b32", "T T T"),
    "prmt": ("b32", "T T T T"),
    "shf": ("b32", "T T T u32"),
}
# Each named mode of prmt, as its four selectors.
_PERMUTATIONS = {
    "f4e": 0x6543_5432_4321_3210,
    "b4e": 0x0123_7012_6701_5670,
    "rc8": 0x3333_2222_1111_0000,
    "ecl": 0x3333_3222_3211_3210,
    "ecr": 0x3210_2210_1110_0000,
    "rc16": 0x3232_1010_3232_1010,
}


@rule(" ".join(_PLAIN))
def plain(code: Routine, form: Form) -> None:
    allowed, pattern = _PLAIN[form.opcode]
    type, name, mode = form.type(allowed), form.opcode, 0
    if name in ("szext", "bmsk", "shf"):
        mode = form.mode("wrap", "clamp")
    if name == "shf":
        name += "." + form.need("l", "r")
    elif name == "bfind":
        mode = form.flags(shiftamt=1)
    elif name == "prmt":
        mode = form.flags(**_PERMUTATIONS) if len(form.modifiers) == 1 else 0
    types = [type if each == "T" else TYPES[each] for each in pattern.split()]
    code.apply(name, form.operands(len(types)), types, (*type.integer, mode))


@rule("lop3")
def truth_table(code: Routine, form: Form) -> None:
    form.type("b32")
    combine = form.take("and", "or")
    if not combine:
        return code.apply("lop3", form.operands(5), [B32] * 5)
    results, *sources, other = form.operands(6)
    value = code.compute("lop3", *(code.read(each, B32) for each in sources))
    nonzero = code.compute("not", code.compute("cnot", value, immediates=B32.integer))
    result, predicate = code.write_both(results, B32, PRED)
    code.emit(combine, predicate, nonzero, code.read(other, PRED))
    code.emit("move", result, value)
