"""The kernels that go along rows in order: running sums, the passes of a merge sort, and finding the least keys."""

from __future__ import annotations

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.gpu import operations
from ricci.lang.gpu.fusion import Group
from ricci.lang.gpu.indices import ZERO, Index
from ricci.lang.gpu.kernels import arithmetic, members
from ricci.lang.gpu.kernels.emitter import Emitter
from ricci.lang.gpu.kernels.members import WARP
from ricci.lang.gpu.kernels.scope import Scope
from ricci.lang.gpu.kernels.sweeps import THREADS
from ricci.lang.gpu.tiling import ceil_div

_LOADS = 8  # that a thread has under way at once


class Prefix(Emitter):
    """A warp takes one piece of a row, 32 elements at a time. Short rows share a warp."""

    threads = THREADS

    def __init__(self, group: Group) -> None:
        self.op = group.members[0]
        self.length, piece = self.op.attributes
        self.piece, self.pieces = min(piece, self.length), ceil_div(self.length, piece)
        self.lanes = min(1 << (self.piece - 1).bit_length(), WARP)
        self.count = self.op.size // self.length * self.pieces
        self.blocks = ceil_div(self.count * self.lanes, THREADS)

    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        code, op, held, lane = scope.code, self.op, DTYPES[self.op.dtype].register, thread % self.lanes
        own = members.chunk_at(scope, block * (THREADS // self.lanes) + thread // self.lanes, self.count, 1, ZERO)
        row, piece = own.index // self.pieces, own.index % self.pieces
        total = code.constant(held, 0)  # of all that comes before this turn
        if self.pieces > 1:
            with scope.when(code.compute("setp.ne.u32", scope.number(piece), 0)):
                previous = scope.variable(code.compute("sub.u32", scope.number(piece), 1), self.pieces - 1)
                code.emit(f"mov.{held}", total, scope.read(op.inputs[1], row * (self.pieces - 1) + previous)[0])
        with scope.repeat(ceil_div(self.piece, self.lanes)) as turn:
            place = piece * self.piece + turn * self.lanes + lane
            chunk = members.chunk_at(scope, place, self.length, 1, row * self.length, own.is_inside)
            scope.is_inside = chunk.is_inside
            (value,) = scope.read(op.inputs[0], chunk.index)  # past the end, it reaches only what is past the end too
            scope.comment_source(op)
            for step in range(self.lanes.bit_length() - 1):
                lower = members.shuffle(code, "up", value, 1 << step)
                has_lower = code.compute("setp.ge.u32", scope.number(lane), 1 << step)
                value = code.compute(
                    f"selp.{held}", arithmetic.combine(code, "sum", lower, value, op.dtype), value, has_lower
                )
            value = arithmetic.combine(code, "sum", total, value, op.dtype)
            scope.store(op, chunk.index, scope.rounded([value], op.dtype), chunk.is_inside)
            code.emit(f"mov.{held}", total, members.shuffle(code, "idx", value, WARP - 1))


class Merge(Emitter):
    """A thread takes one key. Its new place is the number of smaller keys, which a binary search finds in each run."""

    threads = THREADS

    def __init__(self, group: Group) -> None:
        self.op = group.members[0]
        self.blocks = ceil_div(self.op.size, THREADS)

    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        code, op, keys = scope.code, self.op, self.op.inputs[0]
        sizes: operations.Merge = op.attributes
        own = members.chunk_at(scope, block * THREADS + thread, op.size, 1, ZERO)
        (key,), merged = scope.read(keys, own.index), sizes.run * sizes.ways
        row, first = own.index // sizes.length * sizes.length, own.index % sizes.length // merged * merged
        scope.comment_source(op)
        place = code.compute("mov.u32", scope.number(first))
        with scope.repeat(sizes.ways) as way:
            start = scope.register(first + way * sizes.run)
            stop = code.compute("min.u32", code.compute("add.u32", start, sizes.run), sizes.length)
            found = start  # the keys from `start` to here are smaller
            for step in reversed(range(sizes.run.bit_length())):
                probe = code.compute("add.u32", found, (1 << step) - 1)
                inside = scope.variable(code.compute("min.u32", probe, sizes.length - 1), sizes.length)
                is_in_run = code.compute("setp.lt.u32", probe, stop)
                is_smaller = code.compute("setp.lt.and.s64", scope.read(keys, row + inside)[0], key, is_in_run)
                found = code.compute("selp.u32", code.compute("add.u32", probe, 1), found, is_smaller)
            code.emit("add.u32", place, place, code.compute("sub.u32", found, start))
        scope.store(op, row + scope.variable(place, sizes.length), [key], own.is_inside)


class Select(Emitter):
    """Neighbouring threads take one key, and count the smaller ones in its row. That is its place, if it has one."""

    threads = THREADS

    def __init__(self, group: Group) -> None:
        self.op = group.members[0]
        self.length, self.count = self.op.attributes
        self.lanes = min(1 << (self.length // 64).bit_length(), WARP)
        self.keys = self.op.size // self.count * self.length
        self.blocks = ceil_div(self.keys * self.lanes, THREADS)

    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        code, op, keys, lane = scope.code, self.op, self.op.inputs[0], thread % self.lanes
        own = members.chunk_at(scope, block * (THREADS // self.lanes) + thread // self.lanes, self.keys, 1, ZERO)
        (key,), row, smaller = scope.read(keys, own.index), own.index // self.length, code.constant("s32", 0)
        scope.comment_source(op)

        def compare(first: Index, loads: int) -> None:
            for at in range(loads):
                other = members.chunk_at(scope, (first + at) * self.lanes + lane, self.length, 1, row * self.length)
                is_smaller = code.compute("setp.lt.s64", scope.read(keys, other.index)[0], key)
                code.emit("add.s32", smaller, smaller, 1, when=scope.both(is_smaller, other.is_inside))

        turns = self.length // (self.lanes * _LOADS)
        if turns:
            with scope.repeat(turns) as turn:
                compare(turn * _LOADS, _LOADS)
        compare(ZERO + turns * _LOADS, ceil_div(self.length, self.lanes) - turns * _LOADS)
        place = members.shuffled(code, "sum", smaller, "i32", self.lanes)
        is_stored = scope.both(code.compute("setp.lt.s32", place, self.count), scope.is_below(lane, 1))
        inside = scope.variable(code.compute("min.u32", place, self.count - 1), self.count)
        scope.store(op, row * self.count + inside, [key], scope.both(is_stored, own.is_inside))
