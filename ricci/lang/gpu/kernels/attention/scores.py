"""What all of attention's kernels do with a score: the formula, the mask and the running softmax.

Each row's maximum is subtracted before scaling, and is stored apart from `logsumexp`. Added together, the rounding of a
huge score would swallow the smaller part.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.gpu.attention.tiling import STATISTICS, Attention, Operand, padded
from ricci.lang.gpu.fusion import Group
from ricci.lang.gpu.indices import Index, lanes, through
from ricci.lang.gpu.kernels import arithmetic, members
from ricci.lang.gpu.kernels.emitter import Emitter
from ricci.lang.gpu.kernels.members import WARP
from ricci.lang.gpu.kernels.scope import Scope, splat
from ricci.lang.gpu.operations import Op
from ricci.lang.gpu.storage import Storage
from ricci.lang.ir import attention_terms as terms
from ricci.lang.ir.attention_formula import CAUSAL
from ricci.lang.ir.attention_terms import COLUMN, COLUMNS, ONE, PRODUCT, ROW, ROWS, SCORES, TRUE, Term
from ricci.lang.ir.primitives import attention as primitives
from ricci.ptx.builder import Register

LOWEST, TINIEST = -(2.0**128 - 2.0**104), 2.0**-149  # in f32

Accumulators = list[list[Register]]  # as in `fragments.zeros`


class Place(NamedTuple):
    """Of one score. The row and the column may be past the end."""

    batch: Index
    row: Index
    column: Index


Places = Callable[[int, int], Place]  # for a fragment, and a register in it


def each_score(scores: Accumulators) -> list[tuple[int, int]]:
    return [(at, n) for at, fragment in enumerate(scores) for n in range(len(fragment))]


def in_row(sums: Accumulators, half: int) -> list[Register]:
    """A thread's part of the upper or the lower of its two rows."""
    return [x for fragment in sums for x in fragment[2 * half :][:2]]


class AttentionEmitter(Emitter):
    batch: Index
    lines: list[Index]  # the two rows of the own side that a thread has scores of

    def __init__(self, group: Group, storage: Storage) -> None:
        assert group.anchor
        self.op = group.anchor
        self.sizes: Attention = self.op.attributes
        self.formula, self.step = self.sizes.formula, self.sizes.tile.step
        self.slope, factor = terms.without_factor(terms.slope(self.formula.score))
        self.gain = self.formula.scale * factor  # of the queries' and the keys' gradients, applied last
        # Weights are scaled down so that they add up to less than 1, and no sum overflows. f16 has no room for that.
        self.headroom = 0 if any(x.op.dtype == "f16" for x in self.op.inputs[:3]) else self.sizes.keys.bit_length()

    def enter(self, scope: Scope, thread: Index) -> None:
        self.scope, self.code, self.thread, self.lane = scope, scope.code, thread, thread % WARP
        scope.comment_source(self.op)

    def place(self, line: Index, other: Index) -> Place:
        return Place(self.batch, other, line) if self.sizes.owns_keys else Place(self.batch, line, other)

    def places(self, first: Index) -> Places:
        """In the tile of the streamed side that starts at `first`."""
        return lambda at, n: self.place(self.lines[n // 2], first + self.lane % 4 * 2 + (8 * at + n % 2))

    def operand_at(self, operand: Operand, place: Place) -> Register:
        """A thread has scores in pairs along the streamed side, and one load serves both if the operand allows."""
        sizes, ref = self.sizes, self.op.inputs[operand.position]
        sides = [(place.row, sizes.queries, operand.row), (place.column, sizes.keys, operand.column)]
        (line, own, line_stride), (other, streamed, stride) = sides[::-1] if sizes.owns_keys else sides
        start = through(operand.batch, place.batch) + line.clamped(own) * line_stride
        if stride != 1 or streamed % 2 or (other % 2).terms:
            return self.scope.read(ref, start + other.clamped(streamed) * stride)[0]
        pair = self.scope.read(ref, start + (other // 2).clamped(streamed // 2) * 2 + lanes(2))
        return splat(pair, 2)[other.constant % 2]

    def applied(self, term: Term, operands: list[Register]) -> Register:
        result = arithmetic.apply(self.code, term.function, operands, term.operands[-1].dtype, term.dtype)
        is_exact = term.function in arithmetic.EXACT and DTYPES[term.dtype].is_float
        return result if is_exact else self.scope.rounded([result], term.dtype)[0]

    def value(self, term: Term, place: Place, product: Register | None = None) -> Register:
        """Whatever scores have in common is computed once."""
        scope, (batch, row, column) = self.scope, place
        if term is PRODUCT:
            assert product
            return product
        if term in (ROW, COLUMN):
            return scope.register(row if term is ROW else column)
        if term is CAUSAL:
            return self.is_on_or_below_diagonal(row, column)
        if term.function == "constant":
            return scope.constant(term.value, term.dtype)
        if term.function == "operand":
            return self.operand_at(self.sizes.operands[term.value], place)
        key = (
            term,
            batch,
            term.varies & ROWS and row,
            term.varies & COLUMNS and column,
            term.varies & SCORES and product,
        )
        if key not in scope.known:
            scope.known[key] = self.applied(term, [self.value(x, place, product) for x in term.operands])
        result: Register = scope.known[key]
        return result

    def is_on_or_below_diagonal(self, row: Index, column: Index) -> Register:
        """A thread's scores lie at constant distances, so each needs only a comparison with an immediate."""
        scope, starts = self.scope, (Index(column.terms), Index(row.terms))
        if (key := ("-", *starts)) not in scope.known:
            scope.known[key] = self.code.compute("sub.s32", *map(scope.register, starts))
        return self.code.compute("setp.le.s32", scope.known[key], row.constant - column.constant)

    def is_seen(self, place: Place) -> Register | None:
        """False also past the end of the streamed side. None if it is always true."""
        is_inside = self.scope.is_below(place.row if self.sizes.owns_keys else place.column, self.sizes.streamed)
        return self.scope.both(self.value(self.formula.is_seen, place) if self.formula.is_masked else None, is_inside)

    def is_chosen(self, place: Place, is_seen: Register | None, product: Register | None) -> Register | None:
        """Whether a product that is seen has a gradient."""
        term = terms.chooses_product(self.formula.score)
        return is_seen if term is TRUE else self.scope.both(is_seen, self.value(term, place, product))

    @property
    def leaves_out_terms(self) -> bool:
        """If so, the tensor cores may spread a NaN that should have no effect."""
        return self.formula.is_chosen is not TRUE or self.sizes.skips_queries

    def mask(self, is_partial: Register | None, places: Places, fill: float, *tiles: Accumulators) -> None:
        """Overwrites what is not seen. `is_partial` says whether the tile has any such, and is None if none can."""
        if is_partial:
            with self.scope.when(is_partial):
                for at, n in each_score(tiles[0]):
                    if is_seen := self.is_seen(places(at, n)):
                        for x in (tile[at][n] for tile in tiles):
                            self.code.emit("selp.f32", x, x, fill, is_seen)

    def times(self, x: Register, term: Term, place: Place, product: Register | None = None) -> Register:
        return x if term is ONE else self.code.compute("mul.f32", x, self.value(term, place, product))

    def weight_of(self, score: Register, row_max: Register, shift: Register | float) -> Register:
        """exp(scale * (score - row_max)) * 2**shift."""
        code, excess = self.code, self.code.compute("sub.rn.f32", score, row_max)
        exponent = code.compute("fma.rn.f32", excess, self.formula.scale * arithmetic.LOG2_E, shift)
        return code.compute("ex2.approx.ftz.f32", exponent)

    def decay(self, old_max: Register, new_max: Register) -> Register:
        """What a running sum is multiplied by. It is never 0, so an infinite sum stays so."""
        return self.code.compute("max.f32", self.weight_of(old_max, new_max, 0.0), TINIEST)

    def softmax_step(
        self, products: Accumulators, places: Places, is_partial: Register | None, row_maxes: Sequence[Register]
    ) -> tuple[Accumulators, list[Register]]:
        """Updates each row's maximum. Gives the tile's weights without the formula's factor, and each row's decay."""
        code, decays = self.code, []
        scores = [
            [self.value(self.formula.score, places(at, n), x) for n, x in enumerate(fragment)]
            for at, fragment in enumerate(products)
        ]
        if self.formula.score is not PRODUCT:  # these may be shared with other terms
            scores = [[code.compute("mov.f32", x) for x in fragment] for fragment in scores]
        self.mask(is_partial, places, -math.inf, scores)
        for half, row_max in enumerate(row_maxes):
            new_max = members.shuffled(
                code, "max", self.combined("max.f32", [row_max, *in_row(scores, half)]), "f32", 4
            )
            decays.append(self.decay(row_max, new_max))
            code.emit("mov.f32", row_max, new_max)
        weights = [[self.weight_of(x, row_maxes[n // 2], -self.headroom) for n, x in enumerate(xs)] for xs in scores]
        return weights, decays

    def combined(self, opcode: str, values: Sequence[Register]) -> Register:
        """In a few chains, which hide each other's latency."""
        combine = functools.partial(self.code.compute, opcode)
        return functools.reduce(
            combine, [functools.reduce(combine, values[at::2]) for at in range(min(len(values), 2))]
        )

    def with_factor(self, weights: Accumulators, places: Places) -> Accumulators:
        factor = self.formula.factor
        return [[self.times(x, factor, places(at, n)) for n, x in enumerate(xs)] for at, xs in enumerate(weights)]

    def rescale(self, sums: Accumulators, decays: Sequence[Register]) -> None:
        for half, decay in enumerate(decays):
            for x in in_row(sums, half):
                self.code.emit("mul.f32", x, x, decay)

    def add_up(self, totals: Sequence[Register], weights: Accumulators, decays: Sequence[Register]) -> None:
        """Each thread keeps its own part of a row's total."""
        for half, (total, decay) in enumerate(zip(totals, decays, strict=True)):
            self.code.emit("fma.rn.f32", total, total, decay, self.combined("add.f32", in_row(weights, half)))

    def excess(self, upstream: Register, logsumexp: Register, delta: Register, place: Place) -> Register:
        """The gradient of a weight, less the row's mean of those. It is 0 in a row with all its weight on one key."""
        code, upstream = self.code, self.times(upstream, self.formula.factor, place)
        is_spread = code.compute("selp.f32", 0.0, 1.0, code.compute("setp.eq.f32", logsumexp, 0.0))
        return code.compute("fma.rn.f32", upstream, is_spread, code.compute("neg.f32", delta))

    def reciprocal(self, total: Register) -> Register:
        """Of a row's total, or 0 for a query that sees no key."""
        code, inverse = self.code, self.code.compute("rcp.approx.f32", total)
        if not self.formula.has_empty_rows:
            return inverse
        return code.compute("selp.f32", 0.0, inverse, code.compute("setp.eq.f32", total, 0.0))

    def result(self, number: int) -> Op | None:
        """None if nothing reads it."""
        further = (op for op in self.scope.group.members[1:] if op.attributes.number == number)
        op = next(further, None) if number else self.op
        return op if op in self.scope.storage.places else None

    def outputs(self, sums: Sequence[Register], factor: Register) -> list[tuple[Op | None, list[Register]]]:
        """The result for some sums of one row, and its residue if the gradient needs that."""
        code, residue = self.code, self.result(primitives.Attention.RESIDUE)
        exact = [code.compute("mul.rn.f32", x, factor) for x in sums]
        pairs = zip(exact, self.scope.rounded(exact, self.op.dtype), strict=True) if residue else ()
        return [(self.result(0), exact), (residue, [code.compute("sub.rn.f32", *pair) for pair in pairs])]

    def store_result(self, sums: Accumulators, totals: Sequence[Register]) -> None:
        for half, (line, total) in enumerate(zip(self.lines, totals, strict=True)):
            for op, values in self.outputs(in_row(sums, half), self.reciprocal(total)):
                if op:
                    self.store_row(op, line, values, self.sizes.value_width)

    def store_statistics(self, row_maxes: Sequence[Register], totals: Sequence[Register]) -> None:
        scope, code, queries = self.scope, self.code, self.sizes.queries
        ops = [self.result(number) for number in (primitives.Attention.ROW_MAX, primitives.Attention.LOGSUMEXP)]
        for line, row_max, total in zip(self.lines, row_maxes, totals, strict=True) if any(ops) else ():
            row = members.chunk_at(scope, line, queries, 1, self.batch * queries, scope.is_below(self.lane % 4, 1))
            values = [
                code.compute("fma.rn.f32", row_max, 0.0, row_max),  # NaN for infinity, which means "skip it"
                code.compute("lg2.approx.f32", code.compute("mul.rn.f32", total, 2.0**self.headroom)),
            ]
            if self.formula.has_empty_rows:
                is_empty = code.compute("setp.eq.f32", total, 0.0)
                values = [
                    code.compute("selp.f32", *each, is_empty) for each in zip((math.inf, 0.0), values, strict=True)
                ]
            for op, value in zip(ops, values, strict=True):
                if op:
                    scope.store(op, row.index, [value], row.is_inside)

    def store(self, op: Op | None, sums: Accumulators, factor: float, columns: int) -> None:
        if op:
            for half, line in enumerate(self.lines):
                self.store_row(op, line, [self.code.compute("mul.f32", x, factor) for x in in_row(sums, half)], columns)

    def store_row(self, op: Op, line: Index, values: Sequence[Register], columns: int) -> None:
        """`values` are as `in_row` gives them."""
        scope, width, length = self.scope, math.gcd(columns, 2), self.sizes.own
        row = members.chunk_at(scope, line, length, 1, self.batch * length)
        for at, n in itertools.product(range(0, columns, 8), range(0, 2, width)):
            chunk = (self.lane % 4 * 2 + at + n) // width
            part = members.chunk_at(scope, chunk, columns // width, width, row.index * columns, row.is_inside)
            scope.store(op, part.index, values[at // 4 + n :][:width], part.is_inside)

    def key_results(self) -> tuple[Op | None, Op | None]:
        """The keys' and the values' gradients, where a key owner gives them."""
        values = self.result(primitives.KeyGradient.VALUES * self.sizes.gives_keys) if self.sizes.gives_values else None
        return self.result(0) if self.sizes.gives_keys else None, values

    def statistics(self, query: Index) -> list[Register]:
        """`row_max`, `logsumexp` and delta, from global memory."""
        length = padded(self.sizes.queries, self.step) if self.pads_statistics else self.sizes.queries
        index = self.batch * length + query.clamped(self.sizes.queries)
        return [self.scope.read(ref, index)[0] for ref in self.op.inputs[STATISTICS]]

    @property
    def pads_statistics(self) -> bool:
        """Whether they come in whole tiles, which are copied to shared memory."""
        return self.op.kind == "wgmma_key_gradient"
