"""Where the elements of a matrix lie in a warp's registers, and how an H100 adds their products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ricci.ptx.syntax import Operand
from ricci.reference.decoder.ops import Slot
from ricci.reference.decoder.routine import Routine
from ricci.reference.decoder.types import B32, B64, Type
from ricci.reference.engine.enums import INDEX_BITS, LANE_BITS, NOT_A_FLOAT, Accumulation, Format, Rounding, Sparsity

Offset = tuple[int, int]  # in rows and in columns


def _doublings(first: int, limit: int) -> list[int]:
    return [first << bit for bit in range(INDEX_BITS + 1) if first << bit < limit]


def row_offsets(first: int, limit: int) -> list[Offset]:
    return [(stride, 0) for stride in _doublings(first, limit)]


def column_offsets(first: int, limit: int) -> list[Offset]:
    return [(0, stride) for stride in _doublings(first, limit)]


class Fragment(NamedTuple):
    """Each bit of a lane's number, and of an element's index in the lane, adds an offset to its place.

    B is transposed, so that its rows run along K as those of A do. A `.b1` matrix is measured in bytes.
    """

    type: Type
    rows: int
    columns: int
    by_lane: list[Offset]
    by_index: list[Offset]
    registers: int

    @property
    def bits(self) -> int:
        return element_bits(self.type)

    @property
    def immediates(self) -> list[int]:
        strides = [row * self.columns + column for row, column in (*self.by_lane, *self.by_index)]
        format = NOT_A_FLOAT if self.type.format is None else self.type.format
        return [
            self.bits,
            format,
            self.type.kind == "s",
            self.registers,
            *strides,
            *[0] * (LANE_BITS + INDEX_BITS - len(strides)),
        ]

    def transposed(self) -> Fragment:
        by_lane, by_index = ([(column, row) for row, column in each] for each in (self.by_lane, self.by_index))
        return Fragment(self.type, self.columns, self.rows, by_lane, by_index, self.registers)

    def slots(self, code: Routine, operand: Operand, written: bool) -> list[Slot]:
        type = self.type if self.type.name == "f32" else B64 if self.bits == 64 else B32  # so that `0.` is an f32
        return code.elements(operand, self.registers, type, written)


def element_bits(type: Type) -> int:
    return 8 if type.bits == 1 else type.bits


def spread(type: Type, rows: int, columns: int, by_lane: list[Offset], by_index: list[Offset]) -> Fragment:
    """A matrix of which each lane holds an equal part."""
    return Fragment(type, rows, columns, by_lane, by_index, rows * columns * min(element_bits(type), 32) // 1024)


def multiplicand(type: Type, rows: int, k: int, is_tall: bool) -> Fragment:
    """A or B. In the hardware's first operand (`is_tall`), registers advance eight rows before they advance in K."""
    run = max(32 // element_bits(type), 1)
    outer = (
        [*row_offsets(8, min(rows, 16)), *column_offsets(4 * run, k), *row_offsets(16, rows)]
        if is_tall
        else [*column_offsets(4 * run, k), *row_offsets(8, rows)]
    )
    return spread(type, rows, k, [*column_offsets(run, 4 * run), *row_offsets(1, 8)], [*column_offsets(1, run), *outer])


def accumulator(type: Type, m: int, n: int) -> Fragment:
    by_index = [(0, 1), *row_offsets(8, min(m, 16)), *column_offsets(8, n), *row_offsets(16, m)]
    return spread(type, m, n, [*column_offsets(2, 8), *row_offsets(1, 8)], by_index)


class Arithmetic(NamedTuple):
    """The fields of the engine's `Matmul` that say how products are accumulated; see matmul.h."""

    accumulation: Accumulation
    k_block: int = 0
    kept_bits: int = 25
    result_bits: int = 23
    format: int = NOT_A_FLOAT
    widens: bool = False
    adds_c_last: bool = False
    rounding: Rounding = Rounding.RN
    saturates: bool = False
    negates: bool = False
    rows_per_b: int = 0
    sparsity: Sparsity = Sparsity.DENSE
    selector: int = 0  # of the lanes that hold the metadata


def usual_arithmetic(a: Fragment, c: Fragment, d: Fragment, bit_operation: str | None = None) -> Arithmetic:
    if a.type.format is None:
        return Arithmetic(
            {None: Accumulation.INTEGER_SUM, "and": Accumulation.POPC_AND, "xor": Accumulation.POPC_XOR}[bit_operation]
        )
    if a.type.format == Format.F64:
        return Arithmetic(Accumulation.FUSED_CHAIN, format=Format.F64)
    format = Format.F16 if c.type.format == d.type.format == Format.F16 else Format.F32
    return Arithmetic(Accumulation.ALIGNED_SUM, a.columns, format=format)


def matmul_immediates(arithmetic: Arithmetic, a: Fragment, b: Fragment, c: Fragment, d: Fragment) -> list[int]:
    return [d.rows, d.columns, a.columns, *arithmetic, *a.immediates, *b.immediates, *c.immediates, *d.immediates]


def result_registers(immediates: Sequence[object]) -> int:
    """How many registers D has, read from immediates that end with those of `matmul_immediates`."""
    count = immediates[-1 - LANE_BITS - INDEX_BITS]
    assert isinstance(count, int)
    return count
