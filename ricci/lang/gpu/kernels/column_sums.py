"""A kernel over rows that also reduces their columns. Each block gives one row of partial results."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from ricci.lang.gpu.fusion import Group
from ricci.lang.gpu.indices import Index
from ricci.lang.gpu.kernels import arithmetic, members
from ricci.lang.gpu.kernels.members import Chunk, Row, RowThreads
from ricci.lang.gpu.kernels.scope import Scope, Values, splat, vector
from ricci.lang.gpu.kernels.sweeps import Rows
from ricci.lang.gpu.operations import Op, identity
from ricci.lang.gpu.tiling import ceil_div
from ricci.ptx.builder import Address, Register


class RowsAndColumns(Rows):
    """Each thread keeps its running totals in shared memory, since a row already fills its registers."""

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self.sums = group.column_sums
        self.blocks, self.abreast = self.sums[0].size // group.columns, self.threads // self.row_threads
        self.part_count, self.piece = ceil_div(self.chunks, self.row_threads), math.gcd(self.width, 4)

    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        self.scope, code = scope, scope.code
        self.starts = {op: scope.reserve(4 * self.threads * self.part_count * self.width) for op in self.sums}
        for op in self.sums:
            for part in range(self.part_count):
                nothing = splat([scope.constant(identity(op.function, op.dtype), "f32")], self.width)
                self.store(op, Index() + part, thread, nothing)
        with scope.repeat(ceil_div(self.rows // self.blocks, self.abreast)) as turn, scope.branch():
            row = self.row_at(scope, (turn * self.abreast + thread // self.row_threads) * self.blocks + block, thread)
            members.run(scope, [row], RowThreads(thread, self.row_threads), functools.partial(self.add, thread))
            if self.row_threads > members.WARP:  # the next turn reuses the memory through which warps reduce
                code.emit("bar.sync", 0)
        code.emit("bar.sync", 0)
        for first in range(0, self.chunks, self.threads):
            chunk = members.chunk_at(scope, thread + first, self.chunks, self.width, block * scope.group.columns)
            with scope.when(chunk.is_inside):
                for op in self.sums:
                    self.finish(op, (thread + first).clamped(self.chunks), chunk)

    def add(self, thread: Index, op: Op, row: Row) -> None:
        for number, part in enumerate(row.parts):
            terms = members.operand(self.scope, op, row, part)
            totals = self.combined(op, self.load(op, Index() + number, thread), terms)
            self.store(op, Index() + number, thread, totals, part.is_inside)

    def finish(self, op: Op, number: Index, chunk: Chunk) -> None:
        threads = (number % self.row_threads + first for first in range(0, self.threads, self.row_threads))
        totals = [self.load(op, number // self.row_threads, thread) for thread in threads]
        total = functools.reduce(functools.partial(self.combined, op), totals)
        self.scope.store(op, chunk.index, self.scope.rounded(total, op.dtype), None)

    def combined(self, op: Op, first: Values, second: Values) -> Values:
        return [
            arithmetic.combine(self.scope.code, op.function, *pair, op.dtype)
            for pair in zip(first, second, strict=True)
        ]

    def pieces(self, op: Op, part: Index, thread: Index) -> Iterator[tuple[slice, Address]]:
        """Where a thread's totals for one part of a row lie. Threads are adjacent, against bank conflicts."""
        for lane in range(0, self.width, self.piece):
            place = (part * self.width + lane) * self.threads + thread * self.piece
            yield slice(lane, lane + self.piece), self.scope.in_shared(place * 4 + self.starts[op])

    def load(self, op: Op, part: Index, thread: Index) -> Values:
        values = [self.scope.code.register("f32") for _ in range(self.width)]
        for lanes, address in self.pieces(op, part, thread):
            self.scope.code.emit(f"ld.shared{vector(self.piece)}.f32", values[lanes], address)
        return values

    def store(self, op: Op, part: Index, thread: Index, values: Values, when: Register | None = None) -> None:
        for lanes, address in self.pieces(op, part, thread):
            self.scope.code.emit(f"st.shared{vector(self.piece)}.f32", address, list(values[lanes]), when=when)
