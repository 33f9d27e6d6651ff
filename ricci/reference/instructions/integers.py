"""Integer arithmetic, with carries and packed values."""

from __future__ import annotations

from ricci.ptx.syntax import Name, Operand
from ricci.reference.decoder.forms import Form, Unsupported
from ricci.reference.decoder.ops import Slot
from ricci.reference.decoder.routine import Routine
from ricci.reference.decoder.rules import rule
from ricci.reference.decoder.types import B32, INTEGERS, S32, SIGNED, U64, Type
from ricci.reference.engine.enums import SimdOp, SimdResult
from ricci.reference.instructions.comparisons import COMPARISONS

_PAIRS = "u16x2 s16x2"
_SIMD_OPERATIONS = {each.name.lower(): each for each in SimdOp}


@rule("div rem", INTEGERS)
def divide(code: Routine, form: Form) -> None:
    type = form.type(INTEGERS)
    code.apply(form.opcode, form.operands(3), [type] * 3, type.integer)


@rule("abs neg", SIGNED)
def change_sign(code: Routine, form: Form) -> None:
    type = form.type(SIGNED)
    code.apply(form.opcode, form.operands(2), [type] * 2, type.integer)


@rule("sad")
def add_absolute_difference(code: Routine, form: Form) -> None:
    type = form.type(INTEGERS)
    code.apply("sad", form.operands(4), [type] * 4, type.integer)


@rule("add sub addc subc", INTEGERS)
def add(code: Routine, form: Form) -> None:
    type, opcode, carries = form.type(INTEGERS), form.opcode[:3], bool(form.take("cc"))
    if not carries and form.opcode == opcode:
        name = f"{opcode}.sat" if type is S32 and form.take("sat") else opcode
        return code.apply(name, form.operands(3), [type] * 3, type.integer)
    result, a, b = form.operands(3)
    # A GPU subtracts by adding the complement, so its flag is set when there is no borrow.
    term = code.compute("not", code.read(b, type)) if opcode == "sub" else code.read(b, type)
    carry_in = code.pool.carry if form.opcode != opcode else code.constant(opcode == "sub")
    _add_with_carry(code, result, type, (code.read(a, type), term, carry_in), carries)


def _add_with_carry(code: Routine, result: Operand, type: Type, terms: tuple[Slot, ...], carries: bool) -> None:
    carry_out = code.pool.carry if carries else code.pool.sink
    code.emit("add_with_carry", code.write(result, type), carry_out, *terms, immediates=type.integer)


@rule("mul mad madc", INTEGERS)
def multiply(code: Routine, form: Form) -> None:
    half, adds = form.take("lo", "hi", "wide"), form.opcode != "mul"
    type = form.type("u16 u32 s16 s32" if half == "wide" else INTEGERS)
    if half is None and form.opcode != "madc" and "cc" not in form.modifiers:
        form.need("lo", "hi", "wide")
    carries = adds and half != "wide" and bool(form.take("cc"))
    saturates = form.opcode == "mad" and half == "hi" and type is S32 and not carries and form.take("sat")
    result, a, b, *addend = form.operands(3 + adds)
    wide, name = type.doubled if half == "wide" else type, f"mad.{half}" if half in ("hi", "wide") else "mad"
    factors, zero = (code.read(a, type), code.read(b, type)), code.constant(0)
    term = code.read(addend[0], wide) if adds else zero
    if not (carries or saturates or form.opcode == "madc"):
        code.emit(name, code.write(result, wide), *factors, term, immediates=type.integer)
        return
    product = code.compute(name, *factors, zero, immediates=type.integer)
    if saturates:
        code.emit("add.sat", code.write(result, type), product, term, immediates=type.integer)
    else:
        _add_with_carry(
            code, result, wide, (product, term, code.pool.carry if form.opcode == "madc" else zero), carries
        )


@rule("clmad")
def multiply_without_carries(code: Routine, form: Form) -> None:
    type, high = form.type("u64"), form.mode("lo", "hi")
    code.apply("clmad", form.operands(4), [type] * 4, [high])


@rule("mul24 mad24")
def multiply_24_bits(code: Routine, form: Form) -> None:
    type, high, adds = form.type("u32 s32"), form.mode("lo", "hi"), form.opcode == "mad24"
    saturates = adds and high and type is S32 and form.take("sat")
    result, a, b, *addend = form.operands(3 + adds)
    zero = code.constant(0)
    product = code.compute("mad.wide", code.read(a, type), code.read(b, type), zero, immediates=(24, type is S32))
    part = code.compute("shr", product, code.constant(16 if high else 0), immediates=U64.integer)
    term = code.read(addend[0], type) if adds else zero
    code.emit("add.sat" if saturates else "add", code.write(result, type), part, term, immediates=type.integer)


@rule("min max", f"{INTEGERS} {_PAIRS}")
@rule("add", _PAIRS)
def min_max_or_packed_add(code: Routine, form: Form) -> None:
    type = form.type(f"{INTEGERS} {_PAIRS}")
    relu = form.opcode != "add" and type.name in ("s32", "s16x2") and form.take("relu")
    result, a, b = form.operands(3)

    def emit(opcode: str, target: Slot, left: Slot, right: Slot) -> None:
        if type.is_pair:
            immediates = (*type.integer * 3, _SIMD_OPERATIONS[opcode], SimdResult.WRAP)
            code.emit("simd", target, left, right, right, immediates=immediates)
        else:
            code.emit(opcode, target, left, right, immediates=type.integer)

    target = code.write(result, type)
    emit(form.opcode, target, code.read(a, type), code.read(b, type))
    if relu:
        emit("max", target, target, code.constant(0))


@rule("dp4a dp2a")
def dot_product(code: Routine, form: Form) -> None:
    left, right = form.type("u32 s32"), form.type("u32 s32")
    bits, first = (8, 0) if form.opcode == "dp4a" else (16, 2 if form.mode("lo", "hi") else 0)
    code.apply("dot", form.operands(4), [B32] * 4, (bits, left is S32, 8, right is S32, first))


@rule(" ".join(f"v{operation}{parts}" for operation in _SIMD_OPERATIONS for parts in (2, 4)))
def simd_video(code: Routine, form: Form) -> None:
    operation, bits = form.opcode[1:-1], 32 // int(form.opcode[-1])
    result_is_signed = operation != "set" and form.type("u32 s32") is S32
    signs = [result_is_signed, form.type("u32 s32") is S32, form.type("u32 s32") is S32]
    outcomes = COMPARISONS[form.need(*COMPARISONS)] if operation == "set" else 0
    result = SimdResult.WRAP
    if form.take("add"):
        result = SimdResult.ACCUMULATE
    elif operation != "set" and form.take("sat"):
        result = SimdResult.SATURATE
    operands = form.operands(4)
    if any(isinstance(each, Name) and "." in each.name for each in operands):
        raise Unsupported(f"{form.name} with part selectors")
    types = [immediate for signed in signs for immediate in (bits, signed)]
    code.apply("simd", operands, [B32] * 4, (*types, _SIMD_OPERATIONS[operation], result, outcomes))
