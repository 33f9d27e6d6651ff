"""The operands that each instruction takes, and their checks."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ricci._base.wording import describe, suggestion
from ricci.errors import ArgumentError
from ricci.ptx.builder.values import SINK, TYPES, Address, Label, Operand, Register, Symbol, Type, literal

# Results, then sources. T is the opcode's last type and D its first; W is T, doubled by .wide; V is T, or a vector
# of them by .v2 or .v4; U is a .u32, P a predicate, A an address and L a label. After *, types are left to ptxas.
_PATTERNS = {
    "T=": "activemask",
    "T=T": "mov cvta abs neg not cnot brev rcp sqrt rsqrt sin cos lg2 ex2 tanh",
    "W=TT": "add addc sub subc mul div rem min max and or xor copysign",
    "W=TTW": "mad madc fma prmt",
    "T=TU": "shl shr redux",
    "T=TUU": "bfe",
    "T=TTU": "shf",
    "T=TTUU": "bfi",
    "T=TTTU": "lop3",
    "T=TUUU": "shfl",
    "U=T": "popc clz bfind",
    "P=T": "testp",
    "P=U": "elect",
    "P=TT": "setp",
    "T=TTP": "selp",
    "T=PU": "vote",
    "T=UP": "bar.red",
    "D=T": "cvt",
    "V=A": "ld",
    "=AV": "st red",
    "V=AV": "atom",
    "=AU": "mbarrier.init mbarrier.expect_tx",
    "=L": "bra",
    "=U": "nanosleep setmaxnreg",
    "=": "ret exit trap membar griddepcontrol",
    "=*": "bar barrier fence prefetch cp mbarrier ldmatrix stmatrix movmatrix mma wgmma dp4a",
}
_BY_NAME = {name: pattern for pattern, names in _PATTERNS.items() for name in names.split()}


class Slot(NamedTuple):
    """What one operand must be."""

    role: str  # value, address or label
    type: Type = TYPES["b64"]
    length: int = 1
    may_be_wider: bool = False


class Form(NamedTuple):
    name: str
    results: tuple[Slot, ...]
    sources: tuple[Slot, ...] | None  # None if they are not checked


@functools.cache
def form_of(opcode: str) -> Form:
    name, *modifiers = opcode.split(".")
    pattern = _BY_NAME.get(".".join((name, *modifiers[:1]))) or _BY_NAME.get(name)
    if pattern is None:
        remedy = suggestion(name, _BY_NAME) or " Add it to the tables of forms and requirements."
        raise ArgumentError(f"The PTX builder does not know the instruction {name!r}.{remedy}")
    if pattern == "=*":
        return Form(name, (), None)
    if name == "setp" and {"and", "or", "xor"} & set(modifiers):
        pattern += "P"
    if "cas" in modifiers:
        pattern += "T"  # the value to compare with
    if "L2::cache_hint" in modifiers:
        pattern += "H"  # the cache policy
    slots = {"U": Slot("value", TYPES["u32"]), "P": Slot("value", TYPES["pred"]), "H": Slot("value", TYPES["b64"])}
    slots |= {"A": Slot("address"), "L": Slot("label")}
    if set(pattern) & set("TDWV"):
        types = [TYPES[each] for each in modifiers if each in TYPES]
        if not types:
            raise ArgumentError(f"{opcode} has no type. Add one, as in {opcode}.u32.")
        first, last, may_be_wider = types[0], types[-1], name in ("ld", "st", "cvt")
        if name == "cvt" and first.name.endswith("x2") and last.name == "f32":
            pattern += "T"
        wide = TYPES.get(f"{last.kind}{2 * last.bits}", last) if "wide" in modifiers else last
        count = next((int(each[1]) for each in modifiers if each in ("v2", "v4", "v8")), 1)
        slots |= {"T": Slot("value", last, 1, may_be_wider), "D": Slot("value", first, 1, may_be_wider)}
        slots |= {"W": Slot("value", wide), "V": Slot("value", last, count, may_be_wider)}
    results, sources = (tuple(slots[letter] for letter in part) for part in pattern.split("="))
    return Form(name, results, sources)


def spell(opcode: str, operands: Sequence[Operand]) -> str:
    """One instruction's text, once its operands have been checked."""
    form = form_of(opcode)
    slots = [None] * len(operands) if form.sources is None else [*form.results, *form.sources]
    if len(operands) != len(slots):
        raise ArgumentError(f"{opcode} takes {len(slots)} operands, counting its result, but got {len(operands)}.")
    texts = []
    for index, (operand, slot) in enumerate(zip(operands, slots, strict=True)):
        try:
            texts.append(_checked(operand, slot, form.name, index < len(form.results)) if slot else _text(operand))
        except ArgumentError as error:
            raise ArgumentError(f"{opcode}, operand {index + 1}: {error}") from None
    if form.name == "elect":  # whose other result, the lane's number, is dropped
        texts[0] = f"_|{texts[0]}"
    return f"{opcode} {', '.join(texts)};" if texts else f"{opcode};"


def _checked(operand: Operand, slot: Slot, instruction: str, is_result: bool) -> str:
    if slot.role != "value":
        wanted = Address if slot.role == "address" else Label
        if not isinstance(operand, wanted):
            raise ArgumentError(f"got {describe(operand)}. Pass a ricci.ptx.builder.{wanted.__name__}.")
        return _text(operand)
    if isinstance(operand, tuple | list):
        if instruction == "mov" and slot.type.kind == "b" and len(operand) in (2, 4):  # packs or unpacks
            slot = Slot("value", TYPES.get(f"b{slot.type.bits // len(operand)}", slot.type), len(operand))
        if len(operand) != slot.length:
            raise ArgumentError(f"got {len(operand)} values. Pass {slot.length}.")
        items = ", ".join(_value(each, slot, is_result) for each in operand)
        return f"{{{items}}}" if slot.length > 1 else items
    if slot.length > 1:
        raise ArgumentError(f"got one value. Pass a list of {slot.length}.")
    if isinstance(operand, Symbol) and instruction in ("mov", "cvta") and not is_result:
        return operand.text
    return _value(operand, slot, is_result)


def _value(operand: object, slot: Slot, is_result: bool) -> str:
    if isinstance(operand, Register):
        if not operand.type.fits(slot.type, slot.may_be_wider):
            raise ArgumentError(
                f"expected a .{slot.type.name}, but {operand.text} is a .{operand.type.name}. Convert it with cvt."
            )
        return operand.text
    if is_result and operand is SINK:
        return SINK.text
    if is_result or not isinstance(operand, int | float):
        raise ArgumentError(f"got {describe(operand)}. Pass a register{'' if is_result else ' or a number'}.")
    return literal(operand, slot.type)


def _text(operand: Operand) -> str:
    if isinstance(operand, Register | Symbol | Label):
        return operand.text
    if isinstance(operand, Address):
        base = operand.base
        if isinstance(base, Register) and (base.type.kind not in "bus" or base.type.bits < 32):
            raise ArgumentError(f"{base.text} is a .{base.type.name}. Hold an address in a 32- or 64-bit integer.")
        offset = f"+{operand.offset}" if operand.offset else ""
        coordinates = f", {_text(operand.coordinates)}" if operand.coordinates else ""
        return f"[{base.text}{offset}{coordinates}]"
    if isinstance(operand, int):
        return str(int(operand))
    if isinstance(operand, tuple | list):
        return f"{{{', '.join(map(_text, operand))}}}"
    raise ArgumentError(f"got {describe(operand)}, whose type is not known here. Put it in a register with constant().")
