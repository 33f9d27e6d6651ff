"""Adds rows into a small table without atomics: a block owns a strip of one table row, and finds that row's indices.

Each warp lists the matches among its share of the indices, and then adds their rows in f64. The order depends only on
the indices, so the result repeats exactly.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ricci.lang.gpu.fusion import Group
from ricci.lang.gpu.indices import ZERO, Index, lanes
from ricci.lang.gpu.kernels import members
from ricci.lang.gpu.kernels.emitter import Emitter
from ricci.lang.gpu.kernels.members import ALL_LANES, WARP, Row, RowThreads
from ricci.lang.gpu.kernels.scope import Scope, splat
from ricci.lang.gpu.operations import Lookup
from ricci.lang.gpu.tiling import SEGMENT_ROUND, ceil_div, strips_of
from ricci.ptx.builder import Builder, Register

_WARPS = 8
_CHEAP = 32  # a group that costs more has fewer rows in flight, since each repeats the code for its operand


class SegmentSum(Emitter):
    resident_blocks = 2  # or ptxas saves registers by waiting for each row before it loads the next

    def __init__(self, group: Group) -> None:
        assert group.anchor
        self.op = group.anchor
        self.lookup: Lookup = self.op.attributes
        self.width, self.row_threads, self.strips = strips_of(self.lookup.width)
        self.threads, self.blocks = _WARPS * WARP, group.size // self.lookup.width * self.strips
        self.ballots = ceil_div(min(self.lookup.indices, SEGMENT_ROUND), self.threads)  # of a warp, in each round

    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        code, lookup = scope.code, self.lookup
        row, strip, columns = block // self.strips, block % self.strips, self.row_threads * self.width
        column = strip * columns + thread % columns
        result = members.chunk_at(scope, column, lookup.width, 1, row * lookup.width)
        rows = [Row(members.Chunk(ZERO, None), [result])]
        members.preload(scope, rows)

        first = row // lookup.rows * lookup.indices  # of this table's indices
        chunk = (strip * self.row_threads + thread % self.row_threads).clamped(lookup.width // self.width)
        start = first * lookup.width + chunk * self.width + lanes(self.width)
        matches = thread // WARP * (4 * WARP * self.ballots) + scope.reserve(4 * self.threads * self.ballots)
        totals = [code.constant("f64", 0.0) for _ in range(self.width)]
        with scope.repeat(ceil_div(lookup.indices, SEGMENT_ROUND)) as turn:
            count = self._list_matches(scope, thread, first, turn * SEGMENT_ROUND, row % lookup.rows, matches)
            code.emit("bar.warp.sync", ALL_LANES)
            self._add_rows(scope, thread, start, matches, count, totals)
            code.emit("bar.warp.sync", ALL_LANES)  # the next round overwrites the list

        partials = scope.reserve(8 * _WARPS * columns)
        own = (thread // WARP * columns + thread % self.row_threads * self.width) * 8 + partials
        is_first = scope.is_below(thread % WARP, self.row_threads)
        for lane, total in enumerate(totals):
            code.emit("st.shared.f64", scope.in_shared(own + lane * 8), self._of_warp(code, total), when=is_first)
        code.emit("bar.sync", 0)
        with scope.when(scope.is_below(thread, columns)):
            places = [(thread % columns + warp * columns) * 8 + partials for warp in range(_WARPS)]
            parts = [code.compute("ld.shared.f64", scope.in_shared(place)) for place in places]
            total = functools.reduce(functools.partial(code.compute, "add.rn.f64"), parts)
            result.values[self.op] = scope.rounded([code.compute("cvt.rn.f32.f64", total)], self.op.dtype)
            members.run(scope, rows, RowThreads(thread, 1))

    def _list_matches(
        self, scope: Scope, thread: Index, first: Index, done: Index, row: Index, matches: Index
    ) -> Register:
        """Lists the places in this round at which the warp finds `row`, and gives their count.

        The warps take turns every 32 indices, so that they share a run of equal ones, such as padding.
        """
        code, limit = scope.code, self.lookup.indices
        places = [done + thread + ballot * self.threads for ballot in range(self.ballots)]
        found = [scope.read(self.op.inputs[1], first + place.clamped(limit))[0] for place in places]
        scope.comment_source(self.op)
        count = code.constant("u32", 0)
        lower_lanes = code.compute("not.b32", code.compute("shl.b32", ALL_LANES, scope.number(thread % WARP)))
        for place, index in zip(places, found, strict=True):
            is_match = code.compute("setp.eq.u32", index, scope.number(row))
            is_match = scope.both(is_match, scope.is_below(place, limit)) or is_match
            votes = code.compute("vote.sync.ballot.b32", is_match, ALL_LANES)
            rank = code.compute("add.u32", count, code.compute("popc.b32", code.compute("and.b32", votes, lower_lanes)))
            entry = scope.in_shared(matches + scope.variable(rank, WARP * self.ballots) * 4)
            code.emit("st.shared.u32", entry, scope.register(place), when=is_match)
            count = code.compute("add.u32", count, code.compute("popc.b32", votes))
        return count

    def _add_rows(
        self, scope: Scope, thread: Index, start: Index, matches: Index, count: Register, totals: Sequence[Register]
    ) -> None:
        """If rows are narrow, the warp takes several side by side. Past the list's end, it rereads the last."""
        code, abreast = scope.code, WARP // self.row_threads
        in_flight = min(8 if scope.storage.fusion.kept[self.op].cost <= _CHEAP else 2, self.row_threads * self.ballots)
        last, slot = code.compute("sub.u32", count, 1), thread % WARP // self.row_threads
        with scope.branch(), code.for_("u32", 0, count, in_flight * abreast) as done:
            ranks = [code.compute("add.u32", done, scope.number(slot + n * abreast)) for n in range(in_flight)]
            loaded = []
            for rank in ranks:
                entry = scope.variable(code.compute("min.u32", rank, last), WARP * self.ballots)
                place = code.compute("ld.shared.u32", scope.in_shared(matches + entry * 4))
                position = start + scope.variable(place, self.lookup.indices) * self.lookup.width
                loaded.append(splat(scope.read(self.op.inputs[0], position), self.width))
            scope.comment_source(self.op)
            for rank, values in zip(ranks, loaded, strict=True):
                is_listed = code.compute("setp.lt.u32", rank, count)
                for total, value in zip(totals, values, strict=True):
                    term = code.compute("cvt.f64.f32", code.compute("selp.f32", value, 0.0, is_listed))
                    code.emit("add.rn.f64", total, total, term)

    def _of_warp(self, code: Builder, total: Register) -> Register:
        """Adds up the lanes that hold the same column."""
        for step in range(self.row_threads.bit_length() - 1, WARP.bit_length() - 1):
            total = code.compute("add.rn.f64", total, members.shuffle(code, "bfly", total, 1 << step))
        return total
