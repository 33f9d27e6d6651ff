"""`mma` and `wmma`: matrix products of one warp."""

from __future__ import annotations

import re

from ricci.ptx.syntax import Malformed, Operand
from ricci.reference.decoder.forms import Form, Unsupported
from ricci.reference.decoder.routine import Routine
from ricci.reference.decoder.rules import rule
from ricci.reference.decoder.types import B32, IEEE_ROUNDINGS, ROUNDINGS, U32, Type
from ricci.reference.engine.enums import Accumulation, Format, Space, Sparsity
from ricci.reference.instructions.fragments import (
    Arithmetic,
    Fragment,
    accumulator,
    column_offsets,
    matmul_immediates,
    multiplicand,
    row_offsets,
    spread,
    usual_arithmetic,
)
from ricci.reference.instructions.memory import take_space

_WIDE_TILES = "m16n16k16 m8n32k16 m32n8k16"
# By the type of A and B: the accumulator's types, the shapes of mma, and the shapes of wmma.
_FAMILIES = {
    "f16": ("f16 f32", "m8n8k4 m16n8k8 m16n8k16", _WIDE_TILES),
    "bf16": ("f32", "m16n8k8 m16n8k16", _WIDE_TILES),
    "tf32": ("f32", "m16n8k4 m16n8k8", "m16n16k8"),
    "f64": ("f64", "m8n8k4 m16n8k4 m16n8k8 m16n8k16", "m8n8k4"),
    "e4m3 e5m2": ("f16 f32", "m16n8k16 m16n8k32", ""),
    "s8 u8": ("s32", "m8n8k16 m16n8k16 m16n8k32", _WIDE_TILES),
    "s4 u4": ("s32", "m8n8k32 m16n8k32 m16n8k64", "m8n8k32"),
    "b1": ("s32", "m8n8k128 m16n8k128 m16n8k256", "m8n8k128"),
}
_MULTIPLICANDS, _ACCUMULATORS = " ".join(_FAMILIES), "f16 f32 f64 s32"


def take_shape(form: Form, allowed: str, type: Type) -> tuple[int, int, int]:
    """(m, n, k). For `.b1`, k is in bytes."""
    form.need("sync")
    form.take("aligned")
    m, n, k = map(int, re.findall(r"\d+", form.need(*allowed.split())))
    return m, n, k // 8 if type.bits == 1 else k


def take_types(form: Form, has_c: bool) -> tuple[Type, Type, Type, Type, tuple[str, str, str]]:
    """The types of D, A, B and C, and their entry in `_FAMILIES`."""
    d, a = form.type(_ACCUMULATORS), form.type(_MULTIPLICANDS)
    factors = next(each for each in _FAMILIES if a.name in each.split())
    if d.name not in _FAMILIES[factors][0].split():
        raise Unsupported(form.name)
    return d, a, form.type(factors), form.type(_FAMILIES[factors][0]) if has_c else d, _FAMILIES[factors]


def take_arithmetic(form: Form, a: Fragment, c: Fragment, d: Fragment) -> Arithmetic:
    bit_operation = form.need("popc") and form.need("and", "xor") if a.type.bits == 1 else None
    arithmetic = usual_arithmetic(a, c, d, bit_operation)
    if arithmetic.format == Format.F64:
        return arithmetic._replace(rounding=ROUNDINGS[form.take(*IEEE_ROUNDINGS) or "rn"])
    return arithmetic._replace(
        saturates=arithmetic.accumulation == Accumulation.INTEGER_SUM and bool(form.take("satfinite"))
    )


def take_sparsity(form: Form, a_type: Type) -> Sparsity:
    word = form.take("sp", "sp::ordered_metadata")
    if word and a_type.bits in (1, 64):
        raise Unsupported(form.name)
    return Sparsity.DENSE if word is None else Sparsity.SPARSE if word == "sp" else Sparsity.ORDERED


def with_selector(arithmetic: Arithmetic, a: Fragment, selector: Operand) -> Arithmetic:
    """The metadata has four bits for each chunk of a row, so it fills one, two or all four lanes of a quad."""
    choices = 16 * {32: 1, 4: 4}.get(a.bits, 2) // a.columns
    if not isinstance(selector, int) or not 0 <= selector < choices:
        raise Malformed(f"the sparsity selector of this shape is a constant below {choices}.")
    return arithmetic._replace(selector=selector)


def _emit(
    code: Routine, form: Form, arithmetic: Arithmetic, a: Fragment, b: Fragment, c: Fragment, d: Fragment
) -> None:
    operands = form.operands(6 if arithmetic.sparsity else 4)
    slots = [
        slot
        for position, (fragment, operand) in enumerate(zip((d, a, b, c), operands, strict=False))
        for slot in fragment.slots(code, operand, written=not position)
    ]
    if arithmetic.sparsity:
        slots.append(code.read(operands[4], B32))
        arithmetic = with_selector(arithmetic, a, operands[5])
    code.emit("mma", code.constant(-1), *slots, immediates=matmul_immediates(arithmetic, a, b, c, d))


@rule("mma")
def multiply(code: Routine, form: Form) -> None:
    d_type, a_type, b_type, c_type, (_, shapes, _) = take_types(form, has_c=True)
    if sparsity := take_sparsity(form, a_type):
        shapes = " ".join(f"m16n8k{bits // a_type.bits}" for bits in (256, 512))
    m, n, k = take_shape(form, shapes, a_type)
    layouts = form.need("row", "col"), form.need("row", "col")
    if a_type.format == Format.F16 and k == 4:
        return _multiply_in_quad_pairs(code, form, layouts, a_type, c_type, d_type)
    if layouts != ("row", "col"):
        raise Unsupported(form.name)
    a, b = multiplicand(a_type, m, k // 2 if sparsity else k, is_tall=True), multiplicand(b_type, n, k, is_tall=False)
    c, d = accumulator(c_type, m, n), accumulator(d_type, m, n)
    arithmetic = take_arithmetic(form, a, c, d)._replace(sparsity=sparsity)
    if a_type.format in (Format.E4M3, Format.E5M2):
        # An H100 widens to f16, and multiplies the low halves of the registers and then the high ones.
        a, b = _halves_apart(a), b if sparsity else _halves_apart(b)  # The metadata picks from B.
        arithmetic = arithmetic._replace(k_block=a.columns // 2, widens=True, adds_c_last=True)
    _emit(code, form, arithmetic, a, b, c, d)


def _halves_apart(fragment: Fragment) -> Fragment:
    """Reorders K so that the low halves of all registers come before the high halves."""
    by_lane, by_index = (
        [(row, fragment.columns // 2 if column == 2 else column // 2 if column > 2 else column) for row, column in each]
        for each in (fragment.by_lane, fragment.by_index)
    )
    return fragment._replace(by_lane=by_lane, by_index=by_index)


def _multiply_in_quad_pairs(
    code: Routine, form: Form, layouts: tuple[str, str], a_type: Type, c_type: Type, d_type: Type
) -> None:
    """Volta's form: four products of 8 rows, here one below the other. An H100 does them in plain f32."""
    rest = [*row_offsets(8, 32), (4, 0)]

    def side(along_k: bool) -> Fragment:
        first, second = (
            (row_offsets(1, 4), column_offsets(1, 4)) if along_k else (column_offsets(1, 4), row_offsets(1, 4))
        )
        return spread(a_type, 32, 4, [*first, *rest], second)

    def sums(type: Type) -> Fragment:
        if type.format == Format.F16:
            return spread(type, 32, 8, [*row_offsets(1, 4), *rest], column_offsets(1, 8))
        return spread(type, 32, 8, [(1, 0), (0, 2), *rest], [(0, 1), (2, 0), (0, 4)])

    arithmetic = Arithmetic(
        Accumulation.FUSED_CHAIN, k_block=4 if d_type.bits == 32 else 2, format=Format.F32, rows_per_b=8
    )
    _emit(code, form, arithmetic, side(layouts[0] == "row"), side(layouts[1] == "col"), sums(c_type), sums(d_type))


def _tile(which: str, type: Type, m: int, n: int, k: int) -> Fragment:
    """PTX leaves these layouts open, but kernels rely on them, so they are an H100's."""
    is_swapped = n == 32  # the hardware's product is taller than it is wide, so it computes the transpose
    if which in "cd":
        return accumulator(type, n, m).transposed() if is_swapped else accumulator(type, m, n)
    tile = multiplicand(type, m if which == "a" else n, k, is_tall=(which == "a") != is_swapped)
    return (
        tile._replace(registers=8) if type.format == Format.F16 else tile
    )  # f16 fragments repeat elements to fill 8 registers


@rule("wmma")
def use_tile(code: Routine, form: Form) -> None:
    action = form.need("load", "store", "mma")
    if action != "mma":
        return _move_tile(code, form, form.need("d") if action == "store" else form.need("a", "b", "c"))
    if len(form.types) == 2:
        form.types[1:1] = "f16", "f16"
    d_type, a_type, b_type, c_type, (_, _, shapes) = take_types(form, has_c=True)
    shape = take_shape(form, shapes, a_type)
    for _ in "ab":
        form.need("row", "col")  # loading has already put either layout in the same registers
    a, b, c, d = (
        _tile(which, type, *shape) for which, type in zip("abcd", (a_type, b_type, c_type, d_type), strict=True)
    )
    arithmetic = take_arithmetic(form, a, c, d)
    _emit(code, form, arithmetic._replace(k_block=4) if a_type.format == Format.TF32 else arithmetic, a, b, c, d)


def _move_tile(code: Routine, form: Form, which: str) -> None:
    type = form.type(_MULTIPLICANDS if which in "ab" else _ACCUMULATORS)
    shapes = [
        shapes
        for factors, (accumulators, _, shapes) in _FAMILIES.items()
        if type.name in (factors if which in "ab" else accumulators).split()
    ]
    m, n, k = take_shape(form, " ".join(shapes), type)
    tile, space, writes = _tile(which, type, m, n, k), take_space(form), which == "d"
    if (form.need("row", "col") == "col") != (which == "b"):
        if type.bits < 8:
            raise Unsupported(form.name)
        tile = tile.transposed()
    first, second, *stride = form.operands(2, 3)
    data, address = (second, first) if writes else (first, second)
    stride_shift = max(8 // type.bits, 1).bit_length() - 1
    if type.bits == 4:
        tile = multiplicand(type._replace(bits=8), tile.rows, tile.columns // 2, is_tall=False)
    base, immediates = code.address(address, space)
    run = 1 << next(bit for bit, offset in enumerate([*tile.by_index, None]) if offset != (0, 1 << bit))
    # From shared memory, a GPU loads a 16-bit A or B a row at a time.
    alignment = 16 if which in "ab" and type.bits == 16 and immediates[0] == Space.SHARED else run * tile.bits // 8
    stride_slot = code.read(stride[0], U32) if stride else code.constant(tile.columns << stride_shift)
    slots = code.constant(-1), base, stride_slot, *tile.slots(code, data, written=not writes)
    code.emit(
        "wmma.move",
        *slots,
        immediates=[*immediates, 1, writes, tile.columns, alignment, stride_shift, *tile.immediates],
    )
