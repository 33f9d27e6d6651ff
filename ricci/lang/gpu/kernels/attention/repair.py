"""Computes one row of a result again, term by term, with a whole warp.

A masked weight of 0 does not stop a NaN on the tensor cores. So a row that comes out infinite or NaN is done again
here, where what is not seen is left out.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

from ricci.lang.gpu.attention.tiling import KEYS, QUERIES, UPSTREAM, VALUES
from ricci.lang.gpu.indices import Index, lanes
from ricci.lang.gpu.kernels import arithmetic, members
from ricci.lang.gpu.kernels.attention.scores import LOWEST, AttentionEmitter, Place
from ricci.lang.gpu.kernels.members import ALL_LANES, WARP
from ricci.lang.gpu.kernels.scope import splat
from ricci.lang.gpu.operations import Op
from ricci.lang.gpu.tiling import ceil_div
from ricci.ptx.builder import Register


@contextlib.contextmanager
def each_bit(emitter: AttentionEmitter, condition: Register) -> Iterator[Index]:
    """Loops over the lanes in which the condition holds."""
    scope, code = emitter.scope, emitter.code
    bits = code.compute("vote.sync.ballot.b32", condition, ALL_LANES)
    with scope.branch(), code.loop("lanes") as end:
        code.emit("bra.uni", end, when=code.compute("setp.eq.b32", bits, 0))
        yield scope.variable(code.compute("clz.b32", code.compute("brev.b32", bits)), WARP)
        code.emit("and.b32", bits, bits, code.compute("sub.u32", bits, 1))


class Repair:
    """Each lane takes one row of the streamed side for the scores, and then some columns for the sums."""

    def __init__(self, emitter: AttentionEmitter, line: Index) -> None:
        self.emitter, self.line = emitter, line
        self.scope, self.code, self.sizes, self.lane = emitter.scope, emitter.code, emitter.sizes, emitter.lane

    def start_of(self, position: int, row: Index) -> Index:
        length = self.sizes.length(position)
        return (self.emitter.batch * length + row.clamped(length)) * self.sizes.width(position)

    def dot(self, left: int, right: int, place: Place) -> Register:
        scope, code, total = self.scope, self.code, self.code.constant("f32", 0)
        with scope.branch(), scope.repeat(self.sizes.width(left) // 8) as part:
            xs, ys = (
                splat(scope.read(self.emitter.op.inputs[at], self.start_of(at, row) + part * 8 + lanes(8)), 8)
                for at, row in ((left, place.row), (right, place.column))
            )
            for x, y in zip(xs, ys, strict=True):
                if right == VALUES and self.sizes.skips_queries:
                    y = code.compute("selp.f32", y, 0.0, arithmetic.is_finite(code, y))
                code.emit("fma.rn.f32", total, x, y, total)
        return total

    def zeros(self, position: int) -> list[Register]:
        return [self.code.constant("f32", 0) for _ in range(0, self.sizes.width(position), WARP)]

    @contextlib.contextmanager
    def each_chunk(self, sums: Sequence[Register]) -> Iterator[tuple[Index, Place, Register]]:
        """Yields the first of 32 rows, the lane's place, and whether that is seen. It ends once `sums` are all NaN."""
        scope, code, count = self.scope, self.code, ceil_div(self.sizes.streamed, WARP)
        end = code.label("all_nan")
        with scope.branch(), scope.repeat(count) as chunk:
            place = self.emitter.place(self.line, chunk * WARP + self.lane)
            is_seen = self.emitter.is_seen(place) or scope.constant(True, "bool")
            if self.sizes.skips_queries:
                is_used = code.compute("setp.neu.f32", self.emitter.statistics(place.row)[0], math.inf)
                is_seen = code.compute("and.pred", is_seen, is_used)
            with scope.when(code.compute("vote.sync.any.pred", is_seen, ALL_LANES)):
                yield chunk * WARP, place, is_seen
                if sums:
                    tests = [code.compute("setp.nan.f32", x, x) for x in sums]
                    are_nan = functools.reduce(functools.partial(code.compute, "and.pred"), tests)
                    code.emit("bra.uni", end, when=code.compute("vote.sync.all.pred", are_nan, ALL_LANES))
        code.place(end)

    def accumulate(
        self, sums: list[Register], weight: Register, position: int, first: Index, counts: Register | None
    ) -> None:
        """Adds each lane's weight times its row of an input, for the lanes in which `counts` holds."""
        scope, code, ref = self.scope, self.code, self.emitter.op.inputs[position]
        assert counts
        with each_bit(self.emitter, counts) as lane:
            weight = code.compute("shfl.sync.idx.b32", weight, scope.number(lane), WARP - 1, ALL_LANES)
            for at, total in enumerate(sums):
                column = (self.lane + at * WARP).clamped(self.sizes.width(position))
                (x,) = scope.read(ref, self.start_of(position, first + lane) + column)
                code.emit("fma.rn.f32", total, weight, x, total)

    def store(self, op: Op | None, values: list[Register], position: int, factor: float = 1.0) -> None:
        width, row = self.sizes.width(position), self.emitter.batch * self.sizes.own + self.line.clamped(self.sizes.own)
        if op:
            for at, x in enumerate(values):
                part = members.chunk_at(self.scope, self.lane + at * WARP, width, 1, row * width)
                self.scope.store(op, part.index, [self.code.compute("mul.f32", x, factor)], part.is_inside)

    def store_result(self, sums: list[Register], total: Register) -> None:
        for op, values in self.emitter.outputs(sums, self.emitter.reciprocal(total)):
            self.store(op, values, VALUES)

    def forward(self) -> None:
        emitter, code, formula = self.emitter, self.code, self.emitter.formula
        row_max, total, sums = code.constant("f32", LOWEST), code.constant("f32", 0), self.zeros(VALUES)
        with self.each_chunk(()) as (_, place, is_seen):
            score = emitter.value(formula.score, place, self.dot(QUERIES, KEYS, place))
            code.emit("max.f32", row_max, row_max, score, when=is_seen)
        row_max = members.shuffled(code, "max", row_max, "f32", WARP)
        with self.each_chunk(sums) as (first, place, is_seen):
            score = emitter.value(formula.score, place, self.dot(QUERIES, KEYS, place))
            weight = emitter.weight_of(score, row_max, -emitter.headroom)
            code.emit("add.f32", total, total, weight, when=is_seen)
            self.accumulate(sums, emitter.times(weight, formula.factor, place), VALUES, first, is_seen)
        self.store_result(sums, members.shuffled(code, "sum", total, "f32", WARP))

    def gradients(self, place: Place, product: Register, of_score: bool = True) -> tuple[Register, Register]:
        """The weight, and the gradient of the product without its gain."""
        emitter, code = self.emitter, self.code
        row_max, logsumexp, delta = emitter.statistics(place.row)
        # The tensor cores round in their own way, so the largest score here may be above `row_max`.
        score = code.compute("min.NaN.f32", emitter.value(emitter.formula.score, place, product), row_max)
        gradient = weight = emitter.weight_of(score, row_max, code.compute("neg.f32", logsumexp))
        if of_score:
            excess = emitter.excess(self.dot(UPSTREAM, VALUES, place), logsumexp, delta, place)
            gradient = code.compute("mul.f32", emitter.times(weight, emitter.slope, place, product), excess)
        if self.sizes.skips_queries:
            weight = code.compute("max.f32", weight, 0.0)  # the result's gradient has its NaN where it is used
        return emitter.times(weight, emitter.formula.factor, place), gradient

    def query_gradient(self) -> None:
        sums = self.zeros(KEYS)
        with self.each_chunk(sums) as (first, place, is_seen):
            _, gradient = self.gradients(place, product := self.dot(QUERIES, KEYS, place))
            self.accumulate(sums, gradient, KEYS, first, self.emitter.is_chosen(place, is_seen, product))
        self.store(self.emitter.result(0), sums, KEYS, self.emitter.gain)

    def key_gradient(self) -> None:
        of_keys, of_values = self.emitter.key_results()
        keys, values = self.zeros(QUERIES) if of_keys else [], self.zeros(UPSTREAM) if of_values else []
        with self.each_chunk(keys + values) as (first, place, is_seen):
            weight, gradient = self.gradients(place, product := self.dot(QUERIES, KEYS, place), bool(of_keys))
            self.accumulate(keys, gradient, QUERIES, first, self.emitter.is_chosen(place, is_seen, product))
            self.accumulate(values, weight, UPSTREAM, first, is_seen)
        self.store(of_keys, keys, KEYS, self.emitter.gain)
        self.store(of_values, values, VALUES)
