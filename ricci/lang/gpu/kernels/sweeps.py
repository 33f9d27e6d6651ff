"""The kernels that go through their domain once: over elements, over rows, and writing rows into a table."""

from __future__ import annotations

from ricci.lang.gpu.fusion import Group
from ricci.lang.gpu.indices import ZERO, Index
from ricci.lang.gpu.kernels import members
from ricci.lang.gpu.kernels.emitter import Emitter
from ricci.lang.gpu.kernels.members import Chunk, Row, RowThreads
from ricci.lang.gpu.kernels.scope import Scope, splat
from ricci.lang.gpu.machine import Machine
from ricci.lang.gpu.operations import Lookup
from ricci.lang.gpu.tiling import ceil_div

THREADS = 256
_MAX_THREADS = 1024
_CHUNKS_OF_ROW = 4  # for each thread; more only if the row needs over 1024 threads
_BLOCKS_TO_FILL = 16  # an SM holds 8 blocks, so these are two waves


class Elements(Emitter):
    def __init__(self, group: Group, machine: Machine, row: int = 0) -> None:
        """A thread's adjacent elements stay within one row, if that is given."""
        self.width = members.vector_width(group, row or group.size)
        while self.width > 1 and 2 * group.size < self.width * THREADS * machine.sm_count:
            self.width //= 2  # narrower vectors spread a small tensor over more SMs
        self.chunks = group.size // self.width
        is_large = self.chunks >= _BLOCKS_TO_FILL * THREADS * machine.sm_count
        self.each = max(4 // self.width, 2 if len(group.sources) < 2 else 1) if is_large else 1
        self.threads, self.blocks = THREADS, ceil_div(self.chunks, self.each * THREADS)

    def chunks_of(self, scope: Scope, block: Index, thread: Index) -> list[Chunk]:
        chunks = [(block * self.each + iteration) * THREADS + thread for iteration in range(self.each)]
        return [members.chunk_at(scope, chunk, self.chunks, self.width, ZERO) for chunk in chunks]

    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        members.run(scope, [Row(Chunk(ZERO, None), self.chunks_of(scope, block, thread))], RowThreads(thread, 1))


class Scatter(Elements):
    def __init__(self, group: Group, machine: Machine) -> None:
        super().__init__(group, machine, 1)  # atomics move one element each, so only this way do they coalesce

    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        code, op = scope.code, scope.group.members[0]
        lookup: Lookup = op.attributes.lookup
        opcode = {"max": "red.global.max.s32", "add": "red.global.add.u64"}[op.attributes.atomic]
        for chunk in self.chunks_of(scope, block, thread):
            scope.is_inside = chunk.is_inside
            which, start = lookup.parts(chunk.index)
            values, rows = scope.read(op.inputs[0], chunk.index), scope.read(op.inputs[1], which)
            scope.comment_source(op)
            for lane, row in enumerate(splat(rows, self.width)):
                buffer, index = scope.locate(op, start.at(lane) + scope.variable(row, lookup.rows) * lookup.width)
                is_right = scope.both(code.compute("setp.lt.u32", row, lookup.rows), chunk.is_inside)
                address = scope.access(buffer, index, op.dtype, 1)
                code.emit(opcode, address, splat(values, self.width)[lane], when=is_right)


class Update(Elements):
    def __init__(self, group: Group, machine: Machine) -> None:
        super().__init__(group, machine, group.members[0].attributes.width)

    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        op, *saved = scope.group.members
        lookup: Lookup = op.attributes
        with scope.when(scope.read(op.inputs[3], ZERO)[0] if op.inputs[3:] else None):
            for chunk in self.chunks_of(scope, block, thread):
                scope.is_inside = chunk.is_inside
                which, start = lookup.parts(chunk.index)
                (row,) = scope.read(op.inputs[1], which)
                with scope.when(scope.both(scope.code.compute("setp.lt.u32", row, lookup.rows), chunk.is_inside)):
                    values, target = (
                        scope.read(op.inputs[0], chunk.index),
                        start + scope.variable(row, lookup.rows) * lookup.width,
                    )
                    scope.comment_source(op)
                    for old in saved:
                        scope.store(old, chunk.index, scope.load(op, target), None)
                    scope.store(op, target, values, None)


class Rows(Emitter):
    """A set of threads holds a whole row in registers, so that memory is read once however many reductions follow."""

    def __init__(self, group: Group) -> None:
        self.width = members.vector_width(group, group.columns)
        self.chunks, self.rows = group.columns // self.width, group.size // group.columns
        wanted = max(min(self.chunks, members.WARP), ceil_div(self.chunks, _CHUNKS_OF_ROW))
        self.row_threads = min(1 << (wanted - 1).bit_length(), _MAX_THREADS)
        self.threads = max(self.row_threads, THREADS)
        self.blocks = ceil_div(self.rows * self.row_threads, self.threads)

    def row_at(self, scope: Scope, number: Index, thread: Index) -> Row:
        whole = members.chunk_at(scope, number, self.rows, 1, ZERO)
        start = whole.index * scope.group.columns
        parts = [
            members.chunk_at(scope, thread % self.row_threads + first, self.chunks, self.width, start, whole.is_inside)
            for first in range(0, self.chunks, self.row_threads)
        ]
        return Row(whole, parts)

    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        row = self.row_at(scope, block * (self.threads // self.row_threads) + thread // self.row_threads, thread)
        members.run(scope, [row], RowThreads(thread, self.row_threads))
