"""The kernels that go through their domain once: over elements, over rows, and adding rows into a table."""

from __future__ import annotations

from ricci.lang.gpu.fusion import Group
from ricci.lang.gpu.indices import ZERO, Index
from ricci.lang.gpu.kernels import members
from ricci.lang.gpu.kernels.body import Body
from ricci.lang.gpu.kernels.members import Row, Spot, Team
from ricci.lang.gpu.kernels.scope import Scope, spread
from ricci.lang.gpu.machine import Machine
from ricci.lang.gpu.operations import Lookup
from ricci.lang.gpu.tiling import ceiling

THREADS = 256
_MOST_THREADS = 1024
_CHUNKS_OF_ROW = 4  # for each thread, until a block has no more threads
_BLOCKS_TO_FILL = 16  # an SM, twice over


class Elements(Body):
    def __init__(self, group: Group, machine: Machine) -> None:
        self.width = members.vector_width(group, group.size)
        while self.width > 1 and 2 * group.size < self.width * THREADS * machine.sm_count:
            self.width //= 2  # more SMs pull more bytes
        self.chunks = group.size // self.width
        is_large = self.chunks >= _BLOCKS_TO_FILL * THREADS * machine.sm_count
        self.each = max(4 // self.width, 2 if len(group.sources) < 2 else 1) if is_large else 1
        self.threads, self.blocks = THREADS, ceiling(self.chunks, self.each * THREADS)

    def spots(self, scope: Scope, block: Index, thread: Index) -> list[Spot]:
        chunks = [(block * self.each + turn) * THREADS + thread for turn in range(self.each)]
        return [members.spot(scope, chunk, self.chunks, self.width, ZERO) for chunk in chunks]

    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        members.run(scope, [Row(Spot(ZERO, None), self.spots(scope, block, thread))], Team(thread, 1))


class Scatter(Elements):
    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        code, op = scope.code, scope.group.members[0]
        lookup: Lookup = op.details[0]
        opcode = {"max": "red.global.max.s32", "add": "red.global.add.u64"}[op.details[1]]
        for spot in self.spots(scope, block, thread):
            scope.is_inside = spot.is_inside
            which, start = lookup.parts(spot.index)
            values, rows = scope.read(op.inputs[0], spot.index), scope.read(op.inputs[1], which)
            scope.mention(op)
            for lane, row in enumerate(spread(rows, self.width)):
                buffer, index = scope.locate(op, start.at(lane) + scope.variable(row, lookup.rows) * lookup.width)
                is_right = scope.both(code.compute("setp.lt.u32", row, lookup.rows), spot.is_inside)
                address = scope.access(buffer, index, op.dtype, 1)
                code.emit(opcode, address, spread(values, self.width)[lane], when=is_right)


class Rows(Body):
    """A team of threads holds a whole row in registers, so that memory is read once however many reductions follow."""

    def __init__(self, group: Group) -> None:
        self.width = members.vector_width(group, group.columns)
        self.chunks, self.rows = group.columns // self.width, group.size // group.columns
        wanted = max(min(self.chunks, members.WARP), ceiling(self.chunks, _CHUNKS_OF_ROW))
        self.team = min(1 << (wanted - 1).bit_length(), _MOST_THREADS)
        self.threads = max(self.team, THREADS)
        self.blocks = ceiling(self.rows * self.team, self.threads)

    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        whole = members.spot(scope, block * (self.threads // self.team) + thread // self.team, self.rows, 1, ZERO)
        start = whole.index * scope.group.columns
        parts = [
            members.spot(scope, thread % self.team + first, self.chunks, self.width, start, whole.is_inside)
            for first in range(0, self.chunks, self.team)
        ]
        members.run(scope, [Row(whole, parts)], Team(thread, self.team))
