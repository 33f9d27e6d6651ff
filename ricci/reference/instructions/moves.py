"""Moves between registers, and addresses between spaces."""

from __future__ import annotations

from ricci.ptx.syntax import Malformed, Name, Operand, Vector
from ricci.reference.decoder import special_registers
from ricci.reference.decoder.forms import Form
from ricci.reference.decoder.routine import Routine
from ricci.reference.decoder.rules import rule
from ricci.reference.decoder.symbols import MemoryVariable, Register
from ricci.reference.decoder.types import BITS, INTEGERS, PRED, TYPES, U64, Type
from ricci.reference.engine.enums import WINDOW_SHIFT, Space
from ricci.reference.instructions.memory import take_space, take_width


@rule("mov")
def move(code: Routine, form: Form) -> None:
    width, type = take_width(form), form.type(f"pred {BITS} b128 {INTEGERS} f32 f64")
    target, source = form.operands(2)
    if width == 4 and isinstance(source, Name) and special_registers.exists(f"{source.name}.x"):
        source = Vector((*(Name(f"{source.name}.{axis}") for axis in "xyz"), 0))
    if width == 1 and (parts := _part_count(code, source)) > 1:
        _pack(code, target, source, type, parts)
    elif width == 1 and (parts := _part_count(code, target)) > 1:
        _unpack(code, target, source, type, parts)
    elif width > 1 or type.bits == 128:
        copies = [code.compute("move", each) for each in code.elements(source, width, type, written=False)]
        for slot, copy in zip(code.elements(target, width, type, written=True), copies, strict=True):
            code.emit("move", slot, copy)
    else:
        code.emit("move", code.write(target, type), code.read_any(source, type))


def _part_count(code: Routine, operand: Operand) -> int:
    if isinstance(operand, Vector):
        return len(operand.items)
    symbol = code.symbols.find(operand.name) if isinstance(operand, Name) else None
    return symbol.width if isinstance(symbol, Register) else 1


def _part_type(type: Type, parts: int) -> Type:
    if parts not in (2, 4) or f"b{type.bits // parts}" not in TYPES:
        raise Malformed(f"a .{type.name} cannot be split in {parts}. Use two or four parts of 8 bits or more.")
    return TYPES[f"b{type.bits // parts}"]


def _pack(code: Routine, target: Operand, source: Operand, type: Type, parts: int) -> None:
    part = _part_type(type, parts)
    values, words = code.elements(source, parts, part, written=False), code.elements(target, 1, type, written=True)
    per_word = parts // len(words)
    for index, word in enumerate(words):
        packed, *rest = values[index * per_word : (index + 1) * per_word]
        if not rest:
            code.emit("move", word, packed)
        for position, value in enumerate(rest, 1):
            joined = word if position == len(rest) else code.temporary()
            code.emit("deposit", joined, value, packed, code.constant(position * part.bits), code.constant(part.bits))
            packed = joined


def _unpack(code: Routine, target: Operand, source: Operand, type: Type, parts: int) -> None:
    part = _part_type(type, parts)
    words = code.elements(source, 1, type, written=False)
    for position, slot in enumerate(code.elements(target, parts, part, written=True)):
        word, shift = divmod(position * part.bits, 64)
        code.emit("shr", slot, words[word], code.constant(shift), immediates=U64.integer)


@rule("cvta")
def convert_address(code: Routine, form: Form) -> None:
    to_space, space, type = form.take("to"), take_space(form), form.type("u32 u64")
    result, source = form.operands(2)
    symbol = code.find(source.name) if isinstance(source, Name) else None
    space = symbol.space if isinstance(symbol, MemoryVariable) else space
    address = code.read_any(source, type)
    if to_space:
        code.emit("sub", code.write(result, type), address, code.constant(space.window))
    elif space.window:
        code.emit("deposit", code.write(result, type), address, *map(code.constant, (space.window, 0, 32)))
    else:
        code.emit("move", code.write(result, type), address)


@rule("isspacep")
def is_in_space(code: Routine, form: Form) -> None:
    space = take_space(form)
    result, address = form.operands(2)
    value = code.read(address, U64)
    window = code.compute("shr", value, code.constant(WINDOW_SHIFT), immediates=U64.integer)
    if space == Space.SHARED:
        window = code.compute("select", window, code.constant(Space.GENERIC), code.compute("is_in_own_block", value))
    # Parameters count as global too.
    windows = 1 << (space.window >> WINDOW_SHIFT) if space > Space.GLOBAL else 1 | 1 << Space.PARAM
    code.emit("shr", code.write(result, PRED), code.constant(windows), window, immediates=U64.integer)
