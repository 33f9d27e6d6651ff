"""Attention and its gradients, without ever storing the scores.

A block owns 64 queries, or 64 keys, and each of its warps 16 of those. It loops over tiles of the other side, and
loads the next tile into registers while it multiplies this one. Each row's maximum is subtracted before scaling, and is
stored apart from `logsumexp`. Added together, the rounding of a huge score would swallow the smaller part.

A masked weight of 0 does not stop a NaN on the tensor cores. So a block whose sums are not all finite runs a second,
slower sweep, which keeps non-finite values out of the products.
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
from ricci.lang.gpu.kernels.emitter import Emitter
from ricci.lang.gpu.kernels.fragments import LEFT, RIGHT, SharedTile
from ricci.lang.gpu.kernels.members import WARP
from ricci.lang.gpu.kernels.scope import Scope, splat, vector
from ricci.lang.gpu.operations import Attention, Op, Ref
from ricci.lang.gpu.tiling import ceil_div
from ricci.lang.ir.primitives import attention as primitives
from ricci.ptx.builder import Register

_BLOCK_ROWS = 64
_LOWEST, _TINIEST = -(2.0**128 - 2.0**104), 2.0**-149  # in f32

Accumulators = list[list[Register]]  # as in `fragments.zeros`


class _Matrix(NamedTuple):
    """Some rows of an operand, and their place in shared memory."""

    ref: Ref
    length: int
    width: int
    rows: int
    padded: int
    tile: SharedTile


class _AttentionEmitter(Emitter):
    threads = _BLOCK_ROWS // 16 * WARP
    owns_keys = False
    handles_non_finite = False

    def __init__(self, group: Group) -> None:
        assert group.anchor
        self.op = group.anchor
        self.sizes: Attention = self.op.attributes
        queries, keys = self.sizes.queries, self.sizes.keys
        self.own, self.other = (keys, queries) if self.owns_keys else (queries, keys)
        self.blocks = self.sizes.batch * ceil_div(self.own, _BLOCK_ROWS)
        self.step = self.sizes.tile_rows

    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        self.start(scope, block, thread)
        with scope.branch():  # so that no register is held for the second sweep
            sums = self.sweep()
        if self.sizes.is_causal or self.sizes.skips_queries:
            with scope.exit_if_finite([x for fragment in sums for x in fragment]):
                pass
            self.handles_non_finite, scope.shared_bytes = True, 0
            self.sweep()

    @abc.abstractmethod
    def sweep(self) -> Accumulators:
        """Stores the results, and gives their sums."""

    def start(self, scope: Scope, block: Index, thread: Index) -> None:
        self.scope, self.code, self.thread, self.lane = scope, scope.code, thread, thread % WARP
        self.batch, part = block % self.sizes.batch, block // self.sizes.batch
        if self.sizes.is_causal and not self.owns_keys:  # the blocks with the most keys start first
            count = ceil_div(self.own, _BLOCK_ROWS)
            part = scope.variable(self.code.compute("sub.u32", count - 1, scope.number(part)), count)
        self.first = part * _BLOCK_ROWS
        self.lines = [self.first + thread // WARP * 16 + self.lane // 4 + 8 * half for half in range(2)]
        scope.comment_source(self.op)

    def matrix(self, position: int, is_own: bool) -> _Matrix:
        """Reserves a tile for one input: q, k, v, the output's gradient, or one of the three statistics of a query."""
        keys, values = self.sizes.key_width, self.sizes.value_width
        width = (keys, keys, values, values, 1, 1, 1)[position]
        length, rows = (self.own, _BLOCK_ROWS) if is_own else (self.other, self.step)
        padded = ceil_div(width, 8) * 8 if position < 4 else 1
        pitch = padded + 4 if position < 4 else padded  # against bank conflicts
        tile = SharedTile(ZERO + self.scope.reserve(rows * pitch * 4), pitch, 4, True)
        return _Matrix(self.op.inputs[position], length, width, rows, padded, tile)

    def chunks(self, matrix: _Matrix) -> Iterator[tuple[Index, Index, Register | None]]:
        """For each vector that this thread copies: its row, its columns, and a predicate for whether it exists."""
        width = math.gcd(matrix.width, 4)
        chunks_per_row = matrix.padded // width
        for start in range(0, matrix.rows * chunks_per_row, self.threads):
            chunk = self.thread + start
            yield (
                chunk // chunks_per_row,
                chunk % chunks_per_row * width + lanes(width),
                self.scope.is_below(chunk, matrix.rows * chunks_per_row),
            )

    def load(self, matrix: _Matrix, first: Index) -> list[Register]:
        values: list[Register] = []
        for row, column, _ in self.chunks(matrix):
            line = self.batch * matrix.length + (first + row).clamped(matrix.length)
            values += splat(
                self.scope.read(matrix.ref, line * matrix.width + column.clamped(matrix.width)), column.width
            )
        return values

    def store_shared(self, matrix: _Matrix, first: Index, values: Sequence[Register]) -> None:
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
                part = [arithmetic.round_for_truncation(self.code, x) for x in part]
            address = matrix.tile.address(scope, row, column.at(0))
            self.code.emit(f"st.shared{vector(len(part))}.b32", address, part, when=has_work)

    def rounded(self, x: Register) -> Register:
        return arithmetic.to_tf32(self.code, x, self.scope.machine.generation)

    @contextlib.contextmanager
    def each_tile(self, own: Sequence[_Matrix], others: Sequence[_Matrix]) -> Iterator[Index]:
        """Loops over the other side's unmasked tiles, and yields the first row of each, once it is loaded."""
        scope, code, count = self.scope, self.code, ceil_div(self.other, self.step)
        start: Index = ZERO
        stop: Register | int = count
        if self.sizes.is_causal and self.owns_keys:
            start = self.first // self.step
        elif self.sizes.is_causal:
            stop = code.compute("min.u32", scope.number((self.first + (_BLOCK_ROWS - 1)) // self.step + 1), count)
        loaded = [self.load(matrix, self.first) for matrix in own]
        coming = [[code.compute("mov.b32", x) for x in self.load(matrix, start * self.step)] for matrix in others]
        for matrix, values in zip(own, loaded, strict=True):
            self.store_shared(matrix, self.first, values)
        with scope.branch(), code.for_("u32", scope.number(start), stop) as counter:
            iteration = scope.variable(counter, count)
            code.emit("bar.sync", 0)
            for matrix, values in zip(others, coming, strict=True):
                self.store_shared(matrix, iteration * self.step, values)
            code.emit("bar.sync", 0)
            if count > 1:
                with scope.when(code.compute("setp.lt.u32", scope.number(iteration + 1), stop)):
                    following = scope.variable(scope.register(iteration + 1), count) * self.step
                    for matrix, values in zip(others, coming, strict=True):
                        for register, value in zip(values, self.load(matrix, following), strict=True):
                            code.emit("mov.b32", register, value)
            yield iteration * self.step

    def scores(self, own: _Matrix, other: _Matrix) -> Accumulators:
        """The dot products of the warp's 16 rows with each row of the other side's tile."""
        scores = fragments.zeros(self.code, self.step)
        for k in (ZERO + start for start in range(0, own.padded, 8)):
            left = own.tile.fragment(self.scope, self.lane, self.thread // WARP * 16, k, LEFT)
            for line in range(0, self.step, 16):
                right = other.tile.fragment(self.scope, self.lane, ZERO + line, k, RIGHT)
                fragments.multiply(self.code, scores[line // 8], left, right[:2], "f32")
                fragments.multiply(self.code, scores[line // 8 + 1], left, right[2:], "f32")
        return scores

    def seen(self, first: Index) -> Callable[[int, int], Register | None]:
        """Gives a function from a fragment and a register in it to a predicate: whether that score is unmasked."""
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

    def weight_of(self, score: Register, row_max: Register, shift: Register | float) -> Register:
        """exp(scale * (score - row_max)) * 2**shift."""
        code, excess = self.code, self.code.compute("sub.rn.f32", score, row_max)
        exponent = code.compute("fma.rn.f32", excess, self.sizes.scale * arithmetic.LOG2_E, shift)
        return code.compute("ex2.approx.ftz.f32", exponent)

    def by_row(self, values: Sequence[Register]) -> Accumulators:
        return [[values[n // 2] for n in range(4)]] * (self.step // 8)

    def add_non_finite(self, sums: Accumulators, other: _Matrix, first: Index, as_nan: bool = False) -> None:
        """Adds the tile's non-finite values to the rows that attend to them, and then zeroes them in the tile.

        `as_nan` is for keys, since the score of an infinite key has a gradient of 0 or NaN.
        """
        scope, code = self.scope, self.code
        if not (self.handles_non_finite and self.sizes.is_causal):
            return
        with scope.repeat(self.step) as row:
            comparison, place = f"setp.{'le' if self.owns_keys else 'ge'}.u32", scope.number(first + row)
            sees = [code.compute(comparison, scope.number(line), place) for line in self.lines]
            for at, n in itertools.product(range(len(sums)), range(2)):
                x = code.compute("ld.shared.f32", other.tile.address(scope, row, self.lane % 4 * 2 + 8 * at + n))
                x = code.compute("selp.f32", 0.0, math.nan if as_nan else x, arithmetic.is_finite(code, x))
                for total, is_seen in zip(sums[at][n::2], sees, strict=True):
                    code.emit("add.f32", total, total, x, when=is_seen)
        self.zero_non_finite(other)

    def zero_non_finite(self, other: _Matrix) -> None:
        """Zeroes the tile's non-finite values. Those of a query have already reached the scores' gradient."""
        scope, code = self.scope, self.code
        if not self.handles_non_finite:
            return
        code.emit("bar.sync", 0)
        with scope.repeat(self.step * other.padded // self.threads) as iteration:
            position = iteration * self.threads + self.thread
            address = other.tile.address(scope, position // other.padded, position % other.padded)
            is_finite = arithmetic.is_finite(code, code.compute("ld.shared.f32", address))
            code.emit("st.shared.f32", address, 0.0, when=~is_finite)
        code.emit("bar.sync", 0)

    def accumulate(
        self, sums: Accumulators, weights: Accumulators, other: _Matrix, totals: list[Register] | None = None
    ) -> None:
        """sums += weights @ other. The weights stay in accumulator layout, and the rows of `other` are read to match.

        `totals` sums the weights after their rounding to TF32, so that the normalized weights still add up to 1.
        """
        for at, fragment in enumerate(weights):
            left = [self.rounded(fragment[n]) for n in (0, 2, 1, 3)]
            for column, total in enumerate(sums):
                row, k = self.lane % 4 * 2 + 8 * at, self.lane // 4 + 8 * column
                right = [self.code.compute("ld.shared.b32", other.tile.address(self.scope, row + n, k)) for n in (0, 1)]
                fragments.multiply(self.code, total, left, right, "f32")
            if totals:
                fragments.multiply(
                    self.code, totals, left, [self.code.compute("mov.b32", self.scope.constant(1.0, "f32"))] * 2, "f32"
                )

    def score_gradients(
        self, scores: Accumulators, products: Accumulators, statistics: Sequence[Accumulators], first: Index
    ) -> tuple[Accumulators, Accumulators]:
        """The weights and the gradient of the scores, from that of the weights. Both are 0 where they are masked."""
        code, seen = self.code, self.seen(first)
        for at, n in itertools.product(range(len(scores)), range(4)):
            (row_max, logsumexp, mean), is_seen = (each[at][n] for each in statistics), seen(at, n)
            if self.handles_non_finite and self.sizes.skips_queries:
                is_seen = self.scope.both(is_seen, code.compute("setp.neu.f32", row_max, math.inf))
            weight = self.weight_of(scores[at][n], row_max, code.compute("neg.f32", logsumexp))
            weight = code.compute("selp.f32", weight, 0.0, is_seen) if is_seen else weight
            has_gradient = code.compute("selp.f32", 0.0, 1.0, code.compute("setp.eq.f32", logsumexp, 0.0))
            excess = code.compute("fma.rn.f32", products[at][n], has_gradient, code.compute("neg.f32", mean))
            score_gradient = code.compute("mul.f32", weight, excess)
            score_gradient = (
                code.compute("selp.f32", score_gradient, 0.0, is_seen)
                if is_seen and self.handles_non_finite
                else score_gradient
            )
            if self.handles_non_finite and self.sizes.skips_queries:
                weight = code.compute("max.f32", weight, 0.0)  # the result's gradient has its NaN where it is used
            scores[at][n], products[at][n] = weight, score_gradient
        return scores, products

    def store(self, op: Op | None, sums: Accumulators, factors: Sequence[Register | float], columns: int) -> None:
        scope, width = self.scope, math.gcd(columns, 2)
        if op is None or op not in scope.storage.places:
            return
        for half, line in enumerate(self.lines):
            row = members.chunk_at(scope, line, self.own, 1, self.batch * self.own)
            for at, fragment in enumerate(sums):
                values = [self.code.compute("mul.f32", x, factors[half]) for x in fragment[2 * half :][:2]]
                for n in range(0, 2, width):
                    chunk = (self.lane % 4 * 2 + 8 * at + n) // width
                    part = members.chunk_at(scope, chunk, columns // width, width, row.index * columns, row.is_inside)
                    scope.store(op, part.index, values[n:][:width], part.is_inside)

    def further_result(self, number: int) -> Op | None:
        """None if nothing reads it."""
        return next((op for op in self.scope.group.members[1:] if op.attributes.number == number), None)


class Forward(_AttentionEmitter):
    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self.resident_blocks = 4 if self.sizes.value_width <= 64 else 3  # or the second sweep would cost registers

    def sweep(self) -> Accumulators:
        scope = self.scope
        code, q, k, v = self.code, self.matrix(0, True), self.matrix(1, False), self.matrix(2, False)
        sums, (totals,) = fragments.zeros(code, v.padded), fragments.zeros(code, 8)
        row_maxes = [code.constant("f32", _LOWEST) for _ in range(2)]
        headroom = self.other.bit_length()  # so that the weights add up to less than 1, and no sum overflows
        with self.each_tile([q], [k, v]) as first:
            scores, seen = self.scores(q, k), self.seen(first)
            for at, n in itertools.product(range(len(scores)), range(4)):
                if is_seen := seen(at, n):
                    scores[at][n] = code.compute("selp.f32", scores[at][n], -math.inf, is_seen)
            for half, row_max in enumerate(row_maxes):
                new_max = row_max
                for score in (x for fragment in scores for x in fragment[2 * half :][:2]):
                    new_max = code.compute("max.f32", new_max, score)
                new_max = members.shuffled(code, "max", new_max, "f32", 4)
                factor = code.compute(
                    "max.f32", self.weight_of(row_max, new_max, 0.0), _TINIEST
                )  # an infinite sum stays so
                code.emit("mov.f32", row_max, new_max)
                for x in (x for fragment in (totals, *sums) for x in fragment[2 * half :][:2]):
                    code.emit("mul.f32", x, x, factor)
            self.add_non_finite(sums, v, first)
            weights = [
                [self.weight_of(x, row_maxes[n // 2], -headroom) for n, x in enumerate(fragment)] for fragment in scores
            ]
            self.accumulate(sums, weights, v, totals)
        factors = [code.compute("rcp.approx.f32", total) for total in totals[::2]]
        for op in (self.op, self.further_result(primitives.Attention.UNROUNDED)):
            self.store(op, sums, factors, v.width)
        for line, row_max, total in zip(self.lines, row_maxes, totals[::2], strict=True):
            row = members.chunk_at(scope, line, self.own, 1, self.batch * self.own, scope.is_below(self.lane % 4, 1))
            statistics = {
                primitives.Attention.ROW_MAX: code.compute(
                    "fma.rn.f32", row_max, 0.0, row_max
                ),  # NaN for infinity, which means "skip it"
                primitives.Attention.LOGSUMEXP: code.compute(
                    "lg2.approx.f32", code.compute("mul.rn.f32", total, 2.0**headroom)
                ),
            }
            for number, value in statistics.items():
                if (op := self.further_result(number)) and op in scope.storage.places:
                    scope.store(op, row.index, [value], row.is_inside)
        return sums


class QueryGradient(_AttentionEmitter):
    def sweep(self) -> Accumulators:
        q, k, v, g = (self.matrix(position, position in (0, 3)) for position in range(4))
        rows = [self.batch * self.own + line.clamped(self.own) for line in self.lines]
        statistics = [self.by_row([self.scope.read(ref, row)[0] for row in rows]) for ref in self.op.inputs[4:]]
        sums = fragments.zeros(self.code, k.padded)
        with self.each_tile([q, g], [k, v]) as first:
            _, score_gradients = self.score_gradients(self.scores(q, k), self.scores(g, v), statistics, first)
            self.add_non_finite(sums, k, first, as_nan=True)
            self.accumulate(sums, score_gradients, k)
        self.store(self.op, sums, [self.sizes.scale] * 2, k.width)
        return sums


class KeyGradient(_AttentionEmitter):
    """With the values' gradient. Everything is transposed, so that the keys are the rows."""

    owns_keys = True

    def sweep(self) -> Accumulators:
        q, k, v, g, *statistics = (self.matrix(position, position in (1, 2)) for position in range(7))
        keys, values = fragments.zeros(self.code, k.padded), fragments.zeros(self.code, v.padded)
        with self.each_tile([k, v], [q, g, *statistics]) as first:
            columns = list(map(self.by_column, statistics))
            weights, score_gradients = self.score_gradients(self.scores(k, q), self.scores(v, g), columns, first)
            self.add_non_finite(values, g, first)
            self.zero_non_finite(q)
            self.accumulate(values, weights, g)
            self.accumulate(keys, score_gradients, q)
        self.store(self.op, keys, [self.sizes.scale] * 2, k.width)
        self.store(self.further_result(primitives.KeyGradient.VALUES), values, [1.0] * 2, v.width)
        return keys + values

    def by_column(self, matrix: _Matrix) -> Accumulators:
        pairs = [[self.code.register("f32") for _ in range(2)] for _ in range(0, self.step, 8)]
        for at, pair in enumerate(pairs):
            self.code.emit("ld.shared.v2.f32", pair, matrix.tile.address(self.scope, self.lane % 4 * 2 + 8 * at, ZERO))
        return [pair * 2 for pair in pairs]
