"""Tiles in shared memory, and the pieces of them that `mma.sync` takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ricci.lang.gpu.indices import Index
from ricci.lang.gpu.kernels.scope import Scope
from ricci.ptx.builder import Address, Builder, Register

SLICE_BYTES = 32  # along k, in one mma instruction
# A fragment covers 16 lines and one slice of k. Each of its four registers holds (this half of the lines, this of k).
LEFT = ((0, 0), (1, 0), (0, 1), (1, 1))
RIGHT = ((0, 0), (0, 1), (1, 0), (1, 1))


class SharedTile(NamedTuple):
    """A tile in shared memory. A line is a row of a left operand, or a column of a right one."""

    start: Index  # in bytes
    pitch: int  # in elements
    itemsize: int
    is_k_major: bool  # whether elements are contiguous along k

    def address(self, scope: Scope, line: Index, k: Index) -> Address:
        outer, inner = (line, k) if self.is_k_major else (k, line)
        return scope.in_shared(self.start + (outer * self.pitch + inner) * self.itemsize)

    def fragment(
        self, scope: Scope, lane: Index, line: Index, k: Index, order: Sequence[tuple[int, int]]
    ) -> list[Register]:
        code, half = scope.code, SLICE_BYTES // 2 // self.itemsize
        if not self.is_k_major and self.itemsize == 4:  # ldmatrix transposes only 16-bit elements
            line, k = line + lane // 4, k + lane % 4
            return [code.compute("ld.shared.b32", self.address(scope, line + 8 * i, k + half * j)) for i, j in order]
        halves = (lane // 8 % 2, lane // 16) if order == LEFT else (lane // 16, lane // 8 % 2)
        line, k = line + halves[0] * 8, k + halves[1] * half
        registers = [code.register("b32") for _ in order]
        if self.is_k_major:
            code.emit("ldmatrix.sync.aligned.m8n8.x4.shared.b16", registers, self.address(scope, line + lane % 8, k))
        else:
            address = self.address(scope, line, k + lane % 8)
            code.emit("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16", registers, address)
        return registers


def zeros(code: Builder, columns: int) -> list[list[Register]]:
    """Accumulators for 16 rows. Of each 8 columns, a thread has two in row `lane // 4`, and two 8 rows below."""
    return [[code.constant("f32", 0) for _ in range(4)] for _ in range(0, columns, 8)]


def multiply(
    code: Builder, sums: list[Register], left: Sequence[Register], right: Sequence[Register], dtype: str
) -> None:
    k, type = (8, "tf32") if dtype == "f32" else (16, dtype)
    code.emit(f"mma.sync.aligned.m16n8k{k}.row.col.f32.{type}.{type}.f32", sums, left, right, sums)
