"""Attention and its gradients, without ever storing the scores.

A block owns 64 queries, or 64 keys, and each of its warps 16 of those. It goes through tiles of the other side, and
loads the next tile into registers while it multiplies this one. The top score is taken off before any
scaling, and is kept apart from the denominator, since either would otherwise be lost in the rounding of a huge score.

A masked weight of 0 does not stop a NaN. So a block whose sums are not all finite starts again, with more care.
"""

from __future__ import annotations

import abc
import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ricci.lang.gpu.fusion import Group
from ricci.lang.gpu.indices import ZERO, Index, lanes
from ricci.lang.gpu.kernels import arithmetic, fragments, members
from ricci.lang.gpu.kernels.body import Body
from ricci.lang.gpu.kernels.fragments import LEFT, RIGHT, SharedTile
from ricci.lang.gpu.kernels.members import WARP
from ricci.lang.gpu.kernels.scope import Scope, spread, vector
from ricci.lang.gpu.operations import Attention, Op, Ref
from ricci.lang.gpu.tiling import ceiling
from ricci.ptx.builder import Register

_OWN = 64
_TILE_ELEMENTS = 2048
_LOWEST, _TINIEST = -(2.0**128 - 2.0**104), 2.0**-149  # in f32

Band = list[list[Register]]  # as in `fragments.zeros`


class _Matrix(NamedTuple):
    """Some rows of an operand, and their place in shared memory."""

    ref: Ref
    length: int
    width: int
    rows: int
    padded: int
    tile: SharedTile


class _Sweep(Body):
    threads = _OWN // 16 * WARP
    owns_keys = False
    is_careful = False

    def __init__(self, group: Group) -> None:
        assert group.anchor
        self.op = group.anchor
        self.sizes: Attention = self.op.details[0]
        queries, keys = self.sizes.queries, self.sizes.keys
        self.own, self.other = (keys, queries) if self.owns_keys else (queries, keys)
        self.blocks = self.sizes.batch * ceiling(self.own, _OWN)
        widest = max(self.sizes.key_width, self.sizes.value_width)
        self.step = min(_TILE_ELEMENTS >> max(widest - 1, 31).bit_length(), ceiling(self.other, 16) * 16)

    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        self.start(scope, block, thread)
        with scope.branch():  # so that no register is held for the second sweep
            sums = self.sweep()
        if self.sizes.is_causal or self.sizes.skips_queries:
            with scope.usual_ending([x for patch in sums for x in patch]):
                pass
            self.is_careful, scope.shared_bytes = True, 0
            self.sweep()

    @abc.abstractmethod
    def sweep(self) -> Band:
        """Stores the results, and gives their sums."""

    def start(self, scope: Scope, block: Index, thread: Index) -> None:
        self.scope, self.code, self.thread, self.lane = scope, scope.code, thread, thread % WARP
        self.batch, part = block % self.sizes.batch, block // self.sizes.batch
        if self.sizes.is_causal and not self.owns_keys:  # the longest go first
            count = ceiling(self.own, _OWN)
            part = scope.variable(self.code.compute("sub.u32", count - 1, scope.number(part)), count)
        self.first = part * _OWN
        self.lines = [self.first + thread // WARP * 16 + self.lane // 4 + 8 * half for half in range(2)]
        scope.mention(self.op)

    def matrix(self, position: int, is_own: bool) -> _Matrix:
        """Of the inputs q, k, v and the result's gradient, or of the three that have one value for each query."""
        keys, values = self.sizes.key_width, self.sizes.value_width
        width = (keys, keys, values, values, 1, 1, 1)[position]
        length, rows = (self.own, _OWN) if is_own else (self.other, self.step)
        padded = ceiling(width, 8) * 8 if position < 4 else 1
        pitch = padded + 4 * (position < 4)
        tile = SharedTile(ZERO + self.scope.reserve(rows * pitch * 4), pitch, 4, True)
        return _Matrix(self.op.inputs[position], length, width, rows, padded, tile)

    def chunks(self, matrix: _Matrix) -> Iterator[tuple[Index, Index, Register | None]]:
        """The row and the columns of each run that this thread moves, and whether it has one."""
        width = math.gcd(matrix.width, 4)
        across = matrix.padded // width
        for start in range(0, matrix.rows * across, self.threads):
            chunk = self.thread + start
            yield (
                chunk // across,
                chunk % across * width + lanes(width),
                self.scope.is_below(chunk, matrix.rows * across),
            )

    def load(self, matrix: _Matrix, first: Index) -> list[Register]:
        values: list[Register] = []
        for row, column, _ in self.chunks(matrix):
            line = self.batch * matrix.length + (first + row).clamped(matrix.length)
            values += spread(
                self.scope.read(matrix.ref, line * matrix.width + column.clamped(matrix.width)), column.width
            )
        return values

    def keep(self, matrix: _Matrix, first: Index, values: Sequence[Register]) -> None:
        """Puts what `load` gave in shared memory, with zeros past the ends."""
        scope, remaining = self.scope, iter(values)
        for row, column, has_work in self.chunks(matrix):
            part = [next(remaining) for _ in range(column.width)]
            is_inside = scope.both(
                scope.is_below(column.at(0), matrix.width), scope.is_below(first + row, matrix.length)
            )
            if is_inside:
                part = [self.code.compute("selp.f32", x, 0.0, is_inside) for x in part]
            if matrix.padded > 1 and matrix.ref.op.dtype == "f32":
                part = [arithmetic.before_cut(self.code, x) for x in part]
            address = matrix.tile.address(scope, row, column.at(0))
            self.code.emit(f"st.shared{vector(len(part))}.b32", address, part, when=has_work)

    def rounded(self, x: Register) -> Register:
        return arithmetic.to_tf32(self.code, x, self.scope.machine.generation)

    @contextlib.contextmanager
    def each_tile(self, own: Sequence[_Matrix], others: Sequence[_Matrix]) -> Iterator[Index]:
        """Yields the first row of each, once it is in shared memory. A causal mask spares those that it hides."""
        scope, code, count = self.scope, self.code, ceiling(self.other, self.step)
        start: Index = ZERO
        stop: Register | int = count
        if self.sizes.is_causal and self.owns_keys:
            start = self.first // self.step
        elif self.sizes.is_causal:
            stop = code.compute("min.u32", scope.number((self.first + (_OWN - 1)) // self.step + 1), count)
        loaded = [self.load(matrix, self.first) for matrix in own]
        coming = [[code.compute("mov.b32", x) for x in self.load(matrix, start * self.step)] for matrix in others]
        for matrix, values in zip(own, loaded, strict=True):
            self.keep(matrix, self.first, values)
        with scope.branch(), code.for_("u32", scope.number(start), stop) as counter:
            turn = scope.variable(counter, count)
            code.emit("bar.sync", 0)
            for matrix, values in zip(others, coming, strict=True):
                self.keep(matrix, turn * self.step, values)
            code.emit("bar.sync", 0)
            if count > 1:
                with scope.when(code.compute("setp.lt.u32", scope.number(turn + 1), stop)):
                    following = scope.variable(scope.register(turn + 1), count) * self.step
                    for matrix, values in zip(others, coming, strict=True):
                        for register, value in zip(values, self.load(matrix, following), strict=True):
                            code.emit("mov.b32", register, value)
            yield turn * self.step

    def scores(self, own: _Matrix, other: _Matrix) -> Band:
        """The products of the warp's rows with each of the other's."""
        band = fragments.zeros(self.code, self.step)
        for depth in (ZERO + start for start in range(0, own.padded, 8)):
            left = own.tile.fragment(self.scope, self.lane, self.thread // WARP * 16, depth, LEFT)
            for line in range(0, self.step, 16):
                right = other.tile.fragment(self.scope, self.lane, ZERO + line, depth, RIGHT)
                fragments.multiply(self.code, band[line // 8], left, right[:2], 4)
                fragments.multiply(self.code, band[line // 8 + 1], left, right[2:], 4)
        return band

    def seen(self, first: Index) -> Callable[[int, int], Register | None]:
        """Gives the test for a patch of a band, and a place in that."""
        scope, code = self.scope, self.code
        start = scope.number(first + self.lane % 4 * 2)
        # Each is compared with a column's distance from `start`, which is a constant.
        end = code.compute("sub.s32", self.other, start)
        diagonals = [code.compute("sub.s32", scope.number(line), start) for line in self.lines]

        def is_seen(at: int, n: int) -> Register | None:
            column, test = 8 * at + n % 2, None
            if self.sizes.is_causal:
                test = code.compute(f"setp.{'le' if self.owns_keys else 'ge'}.s32", diagonals[n // 2], column)
            return scope.both(test, code.compute("setp.gt.s32", end, column)) if self.other % self.step else test

        return is_seen

    def power(self, score: Register, top: Register, shift: Register | float) -> Register:
        """`shift` is in units of log 2."""
        code, excess = self.code, self.code.compute("sub.rn.f32", score, top)
        exponent = code.compute("fma.rn.f32", excess, self.sizes.scale * arithmetic.LOG2_E, shift)
        return code.compute("ex2.approx.ftz.f32", exponent)

    def by_row(self, values: Sequence[Register]) -> Band:
        return [[values[n // 2] for n in range(4)]] * (self.step // 8)

    def set_aside(self, sums: Band, other: _Matrix, first: Index) -> None:
        """Adds what is not finite to the rows that see it, and leaves 0, which the others' weights of 0 can take."""
        scope, code = self.scope, self.code
        if not (self.is_careful and self.sizes.is_causal):
            return
        with scope.repeat(self.step) as row:
            comparison, place = f"setp.{'le' if self.owns_keys else 'ge'}.u32", scope.number(first + row)
            sees = [code.compute(comparison, scope.number(line), place) for line in self.lines]
            for at, n in itertools.product(range(len(sums)), range(2)):
                x = code.compute("ld.shared.f32", other.tile.address(scope, row, self.lane % 4 * 2 + 8 * at + n))
                x = code.compute("selp.f32", 0.0, x, arithmetic.is_finite(code, x))
                for total, is_seen in zip(sums[at][n::2], sees, strict=True):
                    code.emit("add.f32", total, total, x, when=is_seen)
        self.clear(other)

    def clear(self, other: _Matrix) -> None:
        """Leaves 0 for what is not finite. A query or a key has by now made each of its slopes NaN or 0."""
        scope, code = self.scope, self.code
        if not self.is_careful:
            return
        code.emit("bar.sync", 0)
        with scope.repeat(self.step * other.padded // self.threads) as turn:
            position = turn * self.threads + self.thread
            address = other.tile.address(scope, position // other.padded, position % other.padded)
            is_finite = arithmetic.is_finite(code, code.compute("ld.shared.f32", address))
            code.emit("st.shared.f32", address, 0.0, when=~is_finite)
        code.emit("bar.sync", 0)

    def accumulate(self, sums: Band, weights: Band, other: _Matrix, totals: list[Register] | None = None) -> None:
        """The depth may be in any order, so the weights go in as they are, and the other's rows are taken to suit.

        `totals` add up the weights as they were rounded, so that what all rows have in common comes through unchanged.
        """
        for at, patch in enumerate(weights):
            left = [self.rounded(patch[n]) for n in (0, 2, 1, 3)]
            for column, total in enumerate(sums):
                row, depth = self.lane % 4 * 2 + 8 * at, self.lane // 4 + 8 * column
                right = [
                    self.code.compute("ld.shared.b32", other.tile.address(self.scope, row + n, depth)) for n in (0, 1)
                ]
                fragments.multiply(self.code, total, left, right, 4)
            if totals:
                fragments.multiply(
                    self.code, totals, left, [self.code.compute("mov.b32", self.scope.constant(1.0, "f32"))] * 2, 4
                )

    def slopes(self, scores: Band, products: Band, statistics: Sequence[Band], first: Index) -> tuple[Band, Band]:
        """The weights and the gradient of the scores, from that of the weights. Both are 0 where they are masked."""
        code, seen = self.code, self.seen(first)
        for at, n in itertools.product(range(len(scores)), range(4)):
            (top, log_total, mean), is_seen = (band[at][n] for band in statistics), seen(at, n)
            if self.is_careful and self.sizes.skips_queries:
                is_seen = self.scope.both(is_seen, code.compute("setp.neu.f32", top, math.inf))
            weight = self.power(scores[at][n], top, code.compute("neg.f32", log_total))
            weight = code.compute("selp.f32", weight, 0.0, is_seen) if is_seen else weight
            has_slope = code.compute("selp.f32", 0.0, 1.0, code.compute("setp.eq.f32", log_total, 0.0))
            excess = code.compute("fma.rn.f32", products[at][n], has_slope, code.compute("neg.f32", mean))
            slope = code.compute("mul.f32", weight, excess)
            slope = code.compute("selp.f32", slope, 0.0, is_seen) if is_seen and self.is_careful else slope
            if self.is_careful and self.sizes.skips_queries:
                weight = code.compute("max.f32", weight, 0.0)  # the result's gradient has its NaN where it is used
            scores[at][n], products[at][n] = weight, slope
        return scores, products

    def store(self, op: Op | None, sums: Band, factors: Sequence[Register | float], columns: int) -> None:
        scope, width = self.scope, math.gcd(columns, 2)
        if op is None or op not in scope.storage.places:
            return
        for half, line in enumerate(self.lines):
            row = members.spot(scope, line, self.own, 1, self.batch * self.own)
            for at, patch in enumerate(sums):
                values = [self.code.compute("mul.f32", x, factors[half]) for x in patch[2 * half :][:2]]
                for n in range(0, 2, width):
                    chunk = (self.lane % 4 * 2 + 8 * at + n) // width
                    part = members.spot(scope, chunk, columns // width, width, row.index * columns, row.is_inside)
                    scope.store(op, part.index, values[n:][:width], part.is_inside)

    def companion(self, kind: str) -> Op | None:
        return next((op for op in self.scope.group.members if op.kind == kind), None)


class Forward(_Sweep):
    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self.resident_blocks = 4 if self.sizes.value_width <= 64 else 3  # or the second sweep would cost registers

    def sweep(self) -> Band:
        scope = self.scope
        code, q, k, v = self.code, self.matrix(0, True), self.matrix(1, False), self.matrix(2, False)
        sums, (totals,) = fragments.zeros(code, v.padded), fragments.zeros(code, 8)
        tops = [code.constant("f32", _LOWEST) for _ in range(2)]
        headroom = self.other.bit_length()  # so that the weights add up to less than 1, and no sum overflows
        with self.each_tile([q], [k, v]) as first:
            band, seen = self.scores(q, k), self.seen(first)
            for at, n in itertools.product(range(len(band)), range(4)):
                if is_seen := seen(at, n):
                    band[at][n] = code.compute("selp.f32", band[at][n], -math.inf, is_seen)
            for half, top in enumerate(tops):
                higher = top
                for score in (x for patch in band for x in patch[2 * half :][:2]):
                    higher = code.compute("max.f32", higher, score)
                higher = members.shuffled(code, "max", higher, "f32", 4)
                factor = code.compute("max.f32", self.power(top, higher, 0.0), _TINIEST)  # an infinite sum stays so
                code.emit("mov.f32", top, higher)
                for x in (x for patch in (totals, *sums) for x in patch[2 * half :][:2]):
                    code.emit("mul.f32", x, x, factor)
            self.set_aside(sums, v, first)
            weights = [[self.power(x, tops[n // 2], -headroom) for n, x in enumerate(patch)] for patch in band]
            self.accumulate(sums, weights, v, totals)
        factors = [code.compute("rcp.approx.f32", total) for total in totals[::2]]
        for op in (self.op, self.companion("unrounded")):
            self.store(op, sums, factors, v.width)
        for line, top, total in zip(self.lines, tops, totals[::2], strict=True):
            row = members.spot(scope, line, self.own, 1, self.batch * self.own, scope.is_below(self.lane % 4, 1))
            statistics = {
                "top_scores": code.compute("fma.rn.f32", top, 0.0, top),  # NaN for infinity, which means "skip it"
                "log_totals": code.compute("lg2.approx.f32", code.compute("mul.rn.f32", total, 2.0**headroom)),
            }
            for kind, value in statistics.items():
                if (op := self.companion(kind)) and op in scope.storage.places:
                    scope.store(op, row.index, [value], row.is_inside)
        return sums


class QueryGradient(_Sweep):
    def sweep(self) -> Band:
        q, k, v, g = (self.matrix(position, position in (0, 3)) for position in range(4))
        rows = [self.batch * self.own + line.clamped(self.own) for line in self.lines]
        statistics = [self.by_row([self.scope.read(ref, row)[0] for row in rows]) for ref in self.op.inputs[4:]]
        sums = fragments.zeros(self.code, k.padded)
        with self.each_tile([q, g], [k, v]) as first:
            _, slopes = self.slopes(self.scores(q, k), self.scores(g, v), statistics, first)
            self.clear(k)
            self.accumulate(sums, slopes, k)
        self.store(self.op, sums, [self.sizes.scale] * 2, k.width)
        return sums


class KeyGradient(_Sweep):
    """With the values' gradient. Everything is transposed, so that the keys are the rows."""

    owns_keys = True

    def sweep(self) -> Band:
        q, k, v, g, *statistics = (self.matrix(position, position in (1, 2)) for position in range(7))
        keys, values = fragments.zeros(self.code, k.padded), fragments.zeros(self.code, v.padded)
        with self.each_tile([k, v], [q, g, *statistics]) as first:
            columns = list(map(self.by_column, statistics))
            weights, slopes = self.slopes(self.scores(k, q), self.scores(v, g), columns, first)
            self.set_aside(values, g, first)
            self.clear(q)
            self.accumulate(values, weights, g)
            self.accumulate(keys, slopes, q)
        self.store(self.op, keys, [self.sizes.scale] * 2, k.width)
        self.store(self.companion("value_gradient"), values, [1.0] * 2, v.width)
        return keys + values

    def by_column(self, matrix: _Matrix) -> Band:
        pairs = [[self.code.register("f32") for _ in range(2)] for _ in range(0, self.step, 8)]
        for at, pair in enumerate(pairs):
            self.code.emit("ld.shared.v2.f32", pair, matrix.tile.address(self.scope, self.lane % 4 * 2 + 8 * at, ZERO))
        return [pair * 2 for pair in pairs]
