"""Reduces rows that are too long for a block's registers, such as a vocabulary's logits.

A block goes through its row once for each reduction that needs an earlier one, and once more to store. Only the first
pass reads from memory, since the row then stays in L2.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.gpu.flatten import LONGEST_ROW
from ricci.lang.gpu.fusion import Group
from ricci.lang.gpu.indices import ZERO, Index
from ricci.lang.gpu.kernels import arithmetic, members
from ricci.lang.gpu.kernels.emitter import Emitter
from ricci.lang.gpu.kernels.members import Row, RowThreads
from ricci.lang.gpu.kernels.scope import Scope
from ricci.lang.gpu.machine import Machine
from ricci.lang.gpu.operations import Op, identity
from ricci.lang.gpu.tiling import ceil_div

# Two blocks share an SM, so that one reads memory while the other computes, if L2 holds the rows of all of them.
_MOST_BYTES_TO_SHARE = 100 << 10  # of a row


def suits(group: Group, machine: Machine) -> bool:
    """From half the longest row that fits, a loss's work beside it would spill registers."""
    return group.columns > LONGEST_ROW // 2 and group.size // group.columns >= machine.sm_count


class LongRows(Emitter):
    def __init__(self, group: Group) -> None:
        self.group, self.blocks = group, group.size // group.columns
        self.width = members.vector_width(group, group.columns)
        self.chunks = group.columns // self.width
        row_bytes = group.columns * sum(DTYPES[op.dtype].itemsize for op in group.sources if op.size >= group.size)
        self.threads, self.resident_blocks, at_once = (
            (512, 2, 16) if row_bytes <= _MOST_BYTES_TO_SHARE else (1024, 1, 32)
        )
        self.turns = ceil_div(self.chunks, self.threads * min(at_once // self.width, 8))
        self.each = ceil_div(self.chunks, self.threads * self.turns)

    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        self.scope, self.row_threads, group = scope, RowThreads(thread, self.threads), self.group
        self.whole = members.chunk_at(scope, block, self.blocks, 1, ZERO)
        once = Row(self.whole, [])
        passes: dict[Op, int] = {}  # how many must be over before each member is known
        for op in group.members:
            passes[op] = max((passes.get(x, 0) for x in self.sources(op)), default=0) + (op.kind == "row")
        for number in range(max(passes.values()) + 1):
            if reductions := [op for op in group.members if op.kind == "row" and passes[op] == number]:
                self.reduce(reductions)
            for op in group.members:
                if passes[op] == number and op.kind != "row" and op.size < group.size:
                    members.compute(scope, op, once)
        if stored := [op for op in group.members if op.size == group.size and op in scope.storage.places]:
            scope.is_streaming = True  # which leaves L2 to the rows that other blocks will read again
            with self.each_turn(stored) as row:
                for op in stored:
                    members.store(scope, op, row, self.row_threads)
            scope.is_streaming = False
        for op in (op for op in group.members if op.size < group.size):
            members.store(scope, op, once, self.row_threads)

    def sources(self, op: Op) -> dict[Op, int]:
        return self.scope.storage.fusion.kept[op].sources

    @contextlib.contextmanager
    def each_turn(self, wanted: Sequence[Op]) -> Iterator[Row]:
        """Loops over the row, and computes the members of its full length that `wanted` are or need."""
        scope, needed, start = self.scope, set(wanted), self.whole.index * self.group.columns
        for op in reversed(self.group.members):
            if op in needed:
                needed.update(x for x in self.sources(op) if x.size == self.group.size)
        with scope.repeat(self.turns) as turn, scope.branch():
            numbers = [(turn * self.each + n) * self.threads + self.row_threads.thread for n in range(self.each)]
            row = Row(self.whole, [members.chunk_at(scope, n, self.chunks, self.width, start) for n in numbers])
            for op in self.group.members:
                if op in needed and op.size == self.group.size:
                    members.compute(scope, op, row)
            yield row

    def reduce(self, reductions: Sequence[Op]) -> None:
        scope, code = self.scope, self.scope.code
        totals = {op: code.constant(DTYPES[op.dtype].register, identity(op.function, op.dtype)) for op in reductions}
        with self.each_turn(reductions) as row:
            for op, total in totals.items():
                more = arithmetic.combine(code, op.function, total, members.reduce_in_thread(scope, op, row), op.dtype)
                code.emit(f"mov.{total.type.name}", total, more)
        for op, total in totals.items():
            self.whole.values[op] = members.reduce_across_threads(scope, op, total, self.row_threads)
