"""Tiles in shared memory, and the pieces of them that `mma.sync` takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ricci.lang.gpu.indices import Index
from ricci.lang.gpu.kernels.scope import Scope
from ricci.ptx.builder import Address, Builder, Register

SLICE_BYTES = 32  # of the depth, in one instruction
# Of 16 lines and one slice: the half of the lines and the half of the slice that each register comes from.
LEFT = ((0, 0), (1, 0), (0, 1), (1, 1))
RIGHT = ((0, 0), (0, 1), (1, 0), (1, 1))
_INSTRUCTIONS = {4: "m16n8k8.row.col.f32.tf32.tf32.f32", 2: "m16n8k16.row.col.f32.bf16.bf16.f32"}


class SharedTile(NamedTuple):
    """Its lines are the rows of a left operand, or the columns of a right one."""

    start: Index  # in bytes
    pitch: int  # in elements
    itemsize: int
    is_along_depth: bool  # which way its elements lie side by side

    def address(self, scope: Scope, line: Index, depth: Index) -> Address:
        outer, inner = (line, depth) if self.is_along_depth else (depth, line)
        return scope.in_shared(self.start + (outer * self.pitch + inner) * self.itemsize)

    def fragment(
        self, scope: Scope, lane: Index, line: Index, depth: Index, order: Sequence[tuple[int, int]]
    ) -> list[Register]:
        code, half = scope.code, SLICE_BYTES // 2 // self.itemsize
        if not self.is_along_depth and self.itemsize == 4:  # which ldmatrix cannot turn
            line, depth = line + lane // 4, depth + lane % 4
            return [
                code.compute("ld.shared.b32", self.address(scope, line + 8 * i, depth + half * j)) for i, j in order
            ]
        halves = (lane // 8 % 2, lane // 16) if order == LEFT else (lane // 16, lane // 8 % 2)
        line, depth = line + halves[0] * 8, depth + halves[1] * half
        registers = [code.register("b32") for _ in order]
        if self.is_along_depth:
            code.emit(
                "ldmatrix.sync.aligned.m8n8.x4.shared.b16", registers, self.address(scope, line + lane % 8, depth)
            )
        else:
            address = self.address(scope, line, depth + lane % 8)
            code.emit("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16", registers, address)
        return registers


def zeros(code: Builder, columns: int) -> list[list[Register]]:
    """Sums for 16 rows. Of each 8 columns, a thread has two in row `lane // 4`, and two in the row 8 below."""
    return [[code.constant("f32", 0) for _ in range(4)] for _ in range(0, columns, 8)]


def multiply(
    code: Builder, sums: list[Register], left: Sequence[Register], right: Sequence[Register], itemsize: int
) -> None:
    code.emit(f"mma.sync.aligned.{_INSTRUCTIONS[itemsize]}", sums, left, right, sums)
