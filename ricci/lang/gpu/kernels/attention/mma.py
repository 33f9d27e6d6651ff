"""Attention and its gradients with `mma.sync`, in TF32: for f32, for short sequences, and before Hopper.

Each warp of a block owns 16 queries, or 16 keys. The block loops over tiles of the other side, and loads the next tile
into registers while it multiplies this one.

A masked weight of 0 does not stop a NaN on the tensor cores. So a block whose sums are not all finite runs a second,
slower sweep, which keeps non-finite values out of the products.
"""

from __future__ import annotations

import abc
import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ricci.lang.gpu.attention.tiling import KEYS, STATISTICS, UPSTREAM, VALUES
from ricci.lang.gpu.fusion import Group
from ricci.lang.gpu.indices import ZERO, Index, lanes
from ricci.lang.gpu.kernels import arithmetic, fragments
from ricci.lang.gpu.kernels.attention.scores import LOWEST, Accumulators, AttentionEmitter, each_score, in_row
from ricci.lang.gpu.kernels.attention.walk import CausalWalk, Walk
from ricci.lang.gpu.kernels.fragments import LEFT, RIGHT, SharedTile
from ricci.lang.gpu.kernels.members import WARP
from ricci.lang.gpu.kernels.scope import Scope, splat, vector
from ricci.lang.gpu.operations import Ref
from ricci.lang.gpu.storage import Storage
from ricci.lang.gpu.tiling import ceil_div
from ricci.lang.ir.attention_formula import CAUSAL
from ricci.lang.ir.attention_terms import SCORES, TRUE
from ricci.ptx.builder import Register


class _Matrix(NamedTuple):
    """Some rows of an operand, and their place in shared memory."""

    ref: Ref
    length: int
    width: int
    rows: int
    padded: int
    tile: SharedTile


class _Mma(AttentionEmitter):
    handles_non_finite = False

    def __init__(self, group: Group, storage: Storage) -> None:
        super().__init__(group, storage)
        self.own, self.other, self.rows = self.sizes.own, self.sizes.streamed, self.sizes.tile.rows
        self.threads, self.blocks = self.rows // 16 * WARP, self.sizes.batch * ceil_div(self.own, self.rows)
        if self.formula.is_plain and max(self.sizes.key_width, self.sizes.value_width) <= 32:
            self.resident_blocks = 3  # or the second sweep would cost registers

    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        self.start(scope, block, thread)
        with scope.branch():  # so that no register is held for the second sweep
            sums = self.sweep()
        if self.leaves_out_terms:
            with scope.exit_if_finite([x for fragment in sums for x in fragment]):
                pass
            self.handles_non_finite, scope.shared_bytes = True, 0
            self.sweep()

    @abc.abstractmethod
    def sweep(self) -> Accumulators:
        """Stores the results, and gives their sums."""

    def start(self, scope: Scope, block: Index, thread: Index) -> None:
        self.enter(scope, thread)
        self.batch, self.own_tile = block % self.sizes.batch, block // self.sizes.batch
        if self.formula.is_masked and not self.sizes.owns_keys:  # under a causal mask, the last have the most keys
            count = ceil_div(self.own, self.rows)
            self.own_tile = scope.variable(self.code.compute("sub.u32", count - 1, scope.number(self.own_tile)), count)
        self.first = self.own_tile * self.rows
        self.lines = [self.first + thread // WARP * 16 + self.lane // 4 + 8 * half for half in range(2)]

    def matrix(self, position: int) -> _Matrix:
        """Reserves a tile for one input: q, k, v, the output's gradient, or one of the three statistics of a query."""
        width = self.sizes.width(position) if (is_matrix := position <= UPSTREAM) else 1
        is_own = (position in (KEYS, VALUES)) == self.sizes.owns_keys
        length, rows = (self.own, self.rows) if is_own else (self.other, self.step)
        padded = ceil_div(width, 8) * 8 if is_matrix else 1
        pitch = padded + 4 if is_matrix else padded  # against bank conflicts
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
    def each_tile(self, own: Sequence[_Matrix], others: Sequence[_Matrix]) -> Iterator[tuple[Index, Register | None]]:
        """Loops over the other side's tiles as a `Walk` does, and yields each once it is loaded."""
        scope, code = self.scope, self.code
        loaded = [self.load(matrix, self.first) for matrix in own]
        walk = (CausalWalk if self.formula.is_seen in (TRUE, CAUSAL) else Walk)(self, self.own_tile)
        walk.advance()
        first = walk.current()[0]
        coming = [[code.compute("mov.b32", x) for x in self.load(matrix, first)] for matrix in others]
        for matrix, values in zip(own, loaded, strict=True):
            self.store_shared(matrix, self.first, values)
        with scope.branch(), code.loop("tiles") as end:
            code.emit("bra.uni", end, when=~walk.is_valid)
            first, is_partial = walk.current()
            code.emit("bar.sync", 0)
            for matrix, values in zip(others, coming, strict=True):
                self.store_shared(matrix, first, values)
            code.emit("bar.sync", 0)
            walk.advance()
            if walk.tiles > 1:
                with scope.when(walk.is_valid):
                    following = walk.current()[0]
                    for matrix, values in zip(others, coming, strict=True):
                        for register, value in zip(values, self.load(matrix, following), strict=True):
                            code.emit("mov.b32", register, value)
            yield first, is_partial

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

    def by_row(self, values: Sequence[Register]) -> Accumulators:
        return [[values[n // 2] for n in range(4)]] * (self.step // 8)

    def dot(self, own: _Matrix, half: int, other: _Matrix, row: Index) -> Register:
        """Of one of the thread's two rows with a row of the other side's tile."""
        scope, code, total = self.scope, self.code, self.code.constant("f32", 0)
        line = self.thread // WARP * 16 + self.lane // 4 + 8 * half
        with scope.repeat(own.width) as k:
            pair = [
                code.compute("ld.shared.f32", x.tile.address(scope, at, k)) for x, at in ((own, line), (other, row))
            ]
            code.emit("fma.rn.f32", total, *pair, total)
        return total

    def add_non_finite(self, sums: Accumulators, other: _Matrix, first: Index, queries: _Matrix | None = None) -> None:
        """Adds the tile's non-finite values to the rows that attend to them, and then zeroes them in the tile.

        With `queries`, the tile has keys. They add NaN, since the score of an infinite key has a gradient of 0 or NaN.
        """
        scope, code = self.scope, self.code
        if not (self.handles_non_finite and self.formula.is_chosen is not TRUE):
            return
        with scope.repeat(self.step) as row:
            places = [self.place(line, first + row) for line in self.lines]
            sees = list(map(self.is_seen, places))
            for half, place in enumerate(places):
                if queries:
                    product = self.dot(queries, half, other, row) if self.formula.is_chosen.varies & SCORES else None
                    sees[half] = self.is_chosen(place, sees[half], product)
            for at, n in itertools.product(range(len(sums)), range(2)):
                x = code.compute("ld.shared.f32", other.tile.address(scope, row, self.lane % 4 * 2 + 8 * at + n))
                x = code.compute("selp.f32", 0.0, math.nan if queries else x, arithmetic.is_finite(code, x))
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

    def accumulate(self, sums: Accumulators, weights: Accumulators, other: _Matrix) -> None:
        """sums += weights @ other. The weights stay in accumulator layout, and `other` is read to match."""
        for at, fragment in enumerate(weights):
            left = self.left(fragment)
            for column, total in enumerate(sums):
                row, k = self.lane % 4 * 2 + 8 * at, self.lane // 4 + 8 * column
                right = [self.code.compute("ld.shared.b32", other.tile.address(self.scope, row + n, k)) for n in (0, 1)]
                fragments.multiply(self.code, total, left, right, "f32")

    def left(self, fragment: Sequence[Register]) -> list[Register]:
        return [self.rounded(fragment[n]) for n in (0, 2, 1, 3)]

    def score_gradients(
        self, scores: Accumulators, upstream: Accumulators, statistics: Sequence[Accumulators], first: Index
    ) -> tuple[Accumulators, Accumulators]:
        """The weights and the gradient of the scores, from that of the weights. Both are 0 where they are masked."""
        code, places = self.code, self.places(first)
        for at, n in each_score(scores):
            row_max, logsumexp, delta = (each[at][n] for each in statistics)
            place, product = places(at, n), scores[at][n]
            is_seen = self.is_seen(place)
            if self.handles_non_finite and self.sizes.skips_queries:
                is_seen = self.scope.both(is_seen, code.compute("setp.neu.f32", row_max, math.inf))
            score = self.value(self.formula.score, place, product)
            weight = self.weight_of(score, row_max, code.compute("neg.f32", logsumexp))
            weight = code.compute("selp.f32", weight, 0.0, is_seen) if is_seen else weight
            excess = self.excess(upstream[at][n], logsumexp, delta, place)
            gradient = code.compute("mul.f32", self.times(weight, self.slope, place, product), excess)
            if self.handles_non_finite and (is_chosen := self.is_chosen(place, is_seen, product)):
                gradient = code.compute("selp.f32", gradient, 0.0, is_chosen)
            if self.handles_non_finite and self.sizes.skips_queries:
                weight = code.compute("max.f32", weight, 0.0)  # the result's gradient has its NaN where it is used
            scores[at][n], upstream[at][n] = self.times(weight, self.formula.factor, place), gradient
        return scores, upstream


class Forward(_Mma):
    def __init__(self, group: Group, storage: Storage) -> None:
        super().__init__(group, storage)
        if self.formula.is_plain and self.rows == 64:
            self.resident_blocks = 4 if self.sizes.value_width <= 64 else 3

    def sweep(self) -> Accumulators:
        code, (q, k, v) = self.code, map(self.matrix, range(3))
        sums, (totals,) = fragments.zeros(code, v.padded), fragments.zeros(code, 8)
        row_maxes = [code.constant("f32", LOWEST) for _ in range(2)]
        with self.each_tile([q], [k, v]) as (first, is_partial):
            weights, decays = self.softmax_step(self.scores(q, k), self.places(first), is_partial, row_maxes)
            self.rescale([totals, *sums], decays)
            self.add_non_finite(sums, v, first)
            self.accumulate(sums, self.with_factor(weights, self.places(first)), v)
            ones = [code.compute("mov.b32", self.scope.constant(1.0, "f32"))] * 2
            for fragment in weights:  # adds them up after their rounding, so that they still add up to 1
                fragments.multiply(code, totals, self.left(fragment), ones, "f32")
        self.store_result(sums, totals[::2])
        self.store_statistics(row_maxes, totals[::2])
        return sums


class QueryGradient(_Mma):
    def sweep(self) -> Accumulators:
        code, (q, k, v, g) = self.code, map(self.matrix, range(4))
        rows = list(map(self.statistics, self.lines))
        statistics, sums = list(map(self.by_row, zip(*rows, strict=True))), fragments.zeros(code, k.padded)
        with self.each_tile([q, g], [k, v]) as (first, _):
            _, score_gradients = self.score_gradients(self.scores(q, k), self.scores(g, v), statistics, first)
            self.add_non_finite(sums, k, first, queries=q)
            self.accumulate(sums, score_gradients, k)
        for half, (row_max, *_) in enumerate(rows) if self.handles_non_finite and self.sizes.skips_queries else ():
            for x in in_row(sums, half):
                code.emit("mov.f32", x, 0.0, when=code.compute("setp.eq.f32", row_max, math.inf))
        self.store(self.result(0), sums, self.gain, k.width)
        return sums


class KeyGradient(_Mma):
    """With the values' gradient. Everything is transposed, so that the keys are the rows."""

    def sweep(self) -> Accumulators:
        q, k, v, g, *statistics = map(self.matrix, range(STATISTICS.stop))
        keys = fragments.zeros(self.code, k.padded * self.sizes.gives_keys)
        values = fragments.zeros(self.code, v.padded * self.sizes.gives_values)
        with self.each_tile([k, v], [q, g, *statistics]) as (first, _):
            columns = list(map(self.by_column, statistics))
            weights, score_gradients = self.score_gradients(self.scores(k, q), self.scores(v, g), columns, first)
            self.add_non_finite(values, g, first)
            self.zero_non_finite(q)
            self.accumulate(values, weights, g)
            self.accumulate(keys, score_gradients, q)
        of_keys, of_values = self.key_results()
        self.store(of_keys, keys, self.gain, k.width)
        self.store(of_values, values, 1.0, v.width)
        return keys + values

    def by_column(self, matrix: _Matrix) -> Accumulators:
        pairs = [[self.code.register("f32") for _ in range(2)] for _ in range(0, self.step, 8)]
        for at, pair in enumerate(pairs):
            self.code.emit("ld.shared.v2.f32", pair, matrix.tile.address(self.scope, self.lane % 4 * 2 + 8 * at, ZERO))
        return [pair * 2 for pair in pairs]
