"""Attention for a few queries, as in generation, which is bound by reading the keys and values.

Tiles of keys are dealt out to the warps of one or more blocks in turn, so they share the work evenly however much of a
cache is filled. Operands go from global memory straight into `mma.sync`, 16 bytes at a time. That permutes the columns
of both sides of a dot product alike, which changes nothing.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.gpu.attention.tiling import KEYS, QUERIES, VALUES, padded
from ricci.lang.gpu.fusion import Group
from ricci.lang.gpu.indices import ZERO, Index, lanes, through
from ricci.lang.gpu.kernels import arithmetic, fragments, members
from ricci.lang.gpu.kernels.attention.repair import Repair
from ricci.lang.gpu.kernels.attention.scores import LOWEST, Accumulators, AttentionEmitter, Place, Places
from ricci.lang.gpu.kernels.attention.walk import Walk
from ricci.lang.gpu.kernels.members import ALL_LANES, WARP
from ricci.lang.gpu.kernels.scope import Scope, splat
from ricci.lang.gpu.storage import Storage
from ricci.lang.gpu.tiling import ceil_div
from ricci.lang.ir.attention_terms import ROWS
from ricci.ptx.builder import Register

_COMBINE_WARPS = 4
_QUAD_LEADERS = 0x11111111
_MAX_PREFETCHED = 64  # registers
_LINE_BYTES, _MAX_IN_L2 = 128, 24 << 20

Words = list[list[Register]]


class _Merger(AttentionEmitter):
    """A *part* is a row of unnormalized sums, followed by its maximum and its total."""

    def merged(self, count: int, read: Callable[[int, Index], Register]) -> tuple[list[Register], Register, Register]:
        """A warp merges the parts of one row. Each lane gets some of the columns."""
        code, width = self.code, self.sizes.value_width
        maxima = [read(part, ZERO + width) for part in range(count)]
        row_max = self.combined("max.f32", maxima)
        decays = [self.decay(x, row_max) for x in maxima]
        columns = [(self.lane + first).clamped(width) for first in range(0, width, WARP)]
        *sums, total = (
            self.combined("add.f32", [code.compute("mul.f32", read(part, column), x) for part, x in enumerate(decays)])
            for column in (*columns, ZERO + width + 1)
        )
        return sums, row_max, total

    def finish(self, row: Index, sums: list[Register], total: Register) -> None:
        """`row` counts through all heads. It needs repair only if the queries see different keys."""
        scope, code, self.batch = self.scope, self.code, row // self.sizes.queries
        repair = Repair(self, row % self.sizes.queries)
        repair.store_result(sums, total)
        if self.formula.is_seen.varies & ROWS:
            is_non_finite = arithmetic.any_non_finite(code, [x for x in sums for _ in range(2)])
            with scope.when(code.compute("vote.sync.any.pred", is_non_finite, ALL_LANES)):
                repair.forward()


class Combine(_Merger):
    threads = _COMBINE_WARPS * WARP

    def __init__(self, group: Group, storage: Storage) -> None:
        super().__init__(group, storage)
        self.rows = self.sizes.batch * self.sizes.queries
        self.blocks = ceil_div(self.rows, _COMBINE_WARPS)

    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        self.enter(scope, thread)
        row, count, pitch = block * _COMBINE_WARPS + thread // WARP, self.sizes.split.blocks, self.sizes.value_width + 2
        with scope.when(scope.is_below(row, self.rows)):
            row, parts = row.clamped(self.rows), self.op.inputs[-1]
            sums, _, total = self.merged(
                count, lambda at, column: scope.read(parts, (row * count + at) * pitch + column)[0]
            )
            self.finish(row, sums, total)


class SplitKeys(_Merger):
    """The rows of its products are the queries of all heads that have the same keys, 16 at a time."""

    resident_blocks = 1

    def __init__(self, group: Group, storage: Storage) -> None:
        super().__init__(group, storage)
        sizes, self.split = self.sizes, self.sizes.split
        self.rows = self.split.heads * sizes.queries
        self.halves, self.row_tiles = 1 + (self.rows > 8), ceil_div(self.rows, 16)
        self.threads = self.split.warps * WARP
        self.blocks = sizes.batch // self.split.heads * self.row_tiles * self.split.blocks
        dtype, *others = {ref.op.dtype for ref in self.op.inputs[:3]}
        self.dtype = "f32" if others else dtype  # of the products' operands
        self.is_half = DTYPES[self.dtype].is_half
        self.starts_early = storage.has_dependent_launches and self.can_prefetch(storage)

    def can_prefetch(self, storage: Storage) -> bool:
        """Whether the mask is known before earlier kernels end, and the cache is in memory and fits in L2."""
        unvisited, cache = [ref.op for ref in self.op.inputs[3:]], [ref.op for ref in self.op.inputs[1:3]]
        while unvisited:
            if (op := unvisited.pop()) not in storage.fusion.kept:
                unvisited += [ref.op for ref in op.inputs]
            elif op.kind != "number" and not storage.is_constant(storage.places[op].buffer):
                return False
        nbytes = sum(op.size * DTYPES[op.dtype].itemsize for op in cache)
        return nbytes <= _MAX_IN_L2 and all(op in storage.fusion.kept for op in cache)

    def prefetch(self, walk: Walk) -> None:
        """Brings the warp's tiles into L2, which stays right when an earlier kernel then adds a row to them."""
        scope = self.scope
        with walk.remaining() as (first, _):
            for position in (KEYS, VALUES):
                ref, width = self.op.inputs[position], self.sizes.width(position)
                for column in range(0, width, _LINE_BYTES // DTYPES[ref.op.dtype].itemsize):
                    index = through(ref.views, self.key(first + self.lane % self.step) * width + column)
                    self.code.emit("prefetch.global.L2", scope.access(*scope.locate(ref.op, index), ref.op.dtype, 1))

    def write(self, scope: Scope, block: Index, thread: Index) -> None:
        self.enter(scope, thread)
        code, sizes, split, lane, warp = self.code, self.sizes, self.split, self.lane, thread // WARP
        part, unit = block % split.blocks, block // split.blocks
        self.batch, top = unit // self.row_tiles * split.heads, unit % self.row_tiles * 16
        walk = functools.partial(Walk, self, ZERO, part * split.warps + warp, split.blocks * split.warps)
        if self.starts_early:
            self.prefetch(walk())
            scope.wait_for_earlier_kernels()
        rows = [(top + lane // 4 + 8 * half).clamped(self.rows) for half in range(self.halves)]
        queries = [self.along_keys(QUERIES, self.batch * sizes.queries + row) for row in rows]
        sums = fragments.zeros(code, padded(sizes.value_width, 64))
        row_maxes, totals = ([code.constant("f32", start) for _ in rows] for start in (LOWEST, 0))
        with self.each_tile(walk()) as (first, is_partial, words_of):

            def places(at: int, n: int) -> Place:
                head, query = rows[n // 2] // sizes.queries, rows[n // 2] % sizes.queries
                return Place(self.batch + head, query, first + lane % 4 * 2 + (8 * at + n % 2))

            weights, decays = self.softmax_step(self.scores(queries, words_of(KEYS)), places, is_partial, row_maxes)
            self.add_up(totals, weights, decays)
            self.rescale(sums, decays)
            self.zero_unseen(values := words_of(VALUES), places, is_partial)
            self.accumulate(sums, self.with_factor(weights, places), values)
        totals = [members.shuffled(code, "sum", total, "f32", 4) for total in totals]
        self.merge_warps(part, self.batch * sizes.queries, top, sums, row_maxes, totals)

    @contextlib.contextmanager
    def each_tile(self, walk: Walk) -> Iterator[tuple[Index, Register | None, Callable[[int], Words]]]:
        """Also yields a function that gives the tile's keys or values. Where registers allow, it loads a tile ahead."""
        scope, code, sizes = self.scope, self.code, self.sizes
        elements = self.step * (padded(sizes.key_width, 32) + padded(sizes.value_width, 64))
        if elements * DTYPES[self.dtype].itemsize > _MAX_PREFETCHED * 4 * WARP:
            with walk.remaining() as (first, is_partial):
                yield first, is_partial, functools.partial(self.load, first)
            return
        coming: dict[int, Words] = {}

        def load_next() -> None:
            walk.advance()
            with scope.when(walk.is_valid):
                first = walk.current()[0]
                for position in (KEYS, VALUES):
                    loaded = self.load(first, position)
                    coming.setdefault(position, [[code.register("b32") for _ in words] for words in loaded])
                    for pair in zip(itertools.chain(*coming[position]), itertools.chain(*loaded), strict=True):
                        code.emit("mov.b32", *pair)

        load_next()
        with scope.branch(), code.loop("tiles") as end:
            code.emit("bra.uni", end, when=~walk.is_valid)
            first, is_partial = walk.current()
            held = {at: [[code.compute("mov.b32", x) for x in xs] for xs in words] for at, words in coming.items()}
            load_next()
            yield first, is_partial, held.__getitem__

    def load(self, first: Index, position: int) -> Words:
        """A thread has parts of one key for each fragment of scores, and of two values."""
        starts = range(0, self.step, 8)
        if position == KEYS:
            return [self.along_keys(KEYS, self.key(first + self.lane // 4 + at)) for at in starts]
        return [self.along_values(first + self.lane % 4 * 2 + (at + n)) for at in starts for n in range(2)]

    def key(self, number: Index) -> Index:
        return self.batch * self.sizes.keys + number.clamped(self.sizes.keys)

    def words(self, position: int, row: Index, chunk: Index) -> list[Register]:
        """Eight neighbouring elements of an input, as the tensor cores take them."""
        scope, code, ref, width = self.scope, self.code, self.op.inputs[position], self.sizes.width(position)
        index = row * width + chunk.clamped(width // 8) * 8 + lanes(8)
        if self.is_half and ref.op in scope.storage.fusion.kept:
            buffer, stored = scope.locate(ref.op, through(ref.views, index))
            if stored.run == 8:
                words = [code.register("b32") for _ in range(4)]
                code.emit(
                    f"{scope.load_opcode(buffer)}.v4.b32", words, scope.access(buffer, stored.at(0), self.dtype, 8)
                )
                return words
        return self.rounded(list(splat(scope.read(ref, index), 8)))

    def rounded(self, xs: list[Register]) -> list[Register]:
        if self.is_half:
            return [arithmetic.packed(self.code, self.dtype, xs[n + 1], xs[n]) for n in range(0, len(xs), 2)]
        return [arithmetic.to_tf32(self.code, x, self.scope.machine.generation) for x in xs]

    def along_keys(self, position: int, row: Index) -> list[Register]:
        """A quarter of a query or a key."""
        words, chunks = [], self.sizes.key_width // 8
        for chunk in (self.lane % 4 + first for first in range(0, chunks, 4)):
            is_inside = self.scope.is_below(chunk, chunks)
            words += [
                self.code.compute("selp.b32", x, 0, is_inside) if is_inside else x
                for x in self.words(position, row, chunk)
            ]
        return words

    def along_values(self, key: Index) -> list[Register]:
        """An eighth of a value. Fragment 8 * i + j of the sums has column 64 * i + 8 * n + j as its column n."""
        chunks = (self.lane // 4 + first for first in range(0, self.sizes.value_width // 8, 8))
        return [x for chunk in chunks for x in self.words(VALUES, self.key(key), chunk)]

    def left(self, rows: Words) -> list[Register]:
        """A left operand from two registers of each half."""
        upper, lower = rows if rows[1:] else (rows[0], [self.code.constant("b32", 0)] * 2)
        return [upper[0], lower[0], upper[1], lower[1]]

    def scores(self, queries: Words, keys: Words) -> Accumulators:
        scores = fragments.zeros(self.code, self.step)
        for n, (total, key) in itertools.product(range(0, len(keys[0]), 2), zip(scores, keys, strict=True)):
            fragments.multiply(self.code, total, self.left([x[n : n + 2] for x in queries]), key[n : n + 2], self.dtype)
        return [fragment[: 2 * self.halves] for fragment in scores]

    def zero_unseen(self, values: Words, places: Places, is_partial: Register | None) -> None:
        """The rows of a cache that no query sees may hold anything."""
        if not is_partial:
            return
        scope, code = self.scope, self.code
        with scope.when(is_partial):
            for at, n in itertools.product(range(self.step // 8), range(2)):
                tests = [self.is_seen(places(at, 2 * half + n)) for half in range(self.halves)]
                if not (is_seen := tests[0]):
                    continue
                if self.formula.is_seen.varies & ROWS:
                    either = code.compute("or.pred", is_seen, tests[-1] or is_seen)
                    bits = code.compute(
                        "shr.u32", code.compute("vote.sync.ballot.b32", either, ALL_LANES), scope.number(self.lane % 4)
                    )
                    is_seen = code.compute("setp.ne.b32", code.compute("and.b32", bits, _QUAD_LEADERS), 0)
                for word in values[2 * at + n]:
                    code.emit("selp.b32", word, word, 0, is_seen)

    def accumulate(self, sums: Accumulators, weights: Accumulators, values: Words) -> None:
        code, span = self.code, 1 + self.is_half  # the fragments of weights in one product
        for at in range(0, len(weights), span):
            halves = ([x for xs in weights[at : at + span] for x in xs[2 * half :][:2]] for half in range(self.halves))
            left = self.left(list(map(self.rounded, halves)))
            for column, total in enumerate(sums):
                if self.is_half:
                    selector = 0x7632 if column % 2 else 0x5410
                    right = [
                        code.compute("prmt.b32", a[column // 2], b[column // 2], selector)
                        for a, b in (values[2 * at :][:2], values[2 * at + 2 :][:2])
                    ]
                else:
                    right = [each[column] for each in values[2 * at :][:2]]
                fragments.multiply(code, total, left, right, self.dtype)

    def merge_warps(
        self,
        part: Index,
        base: Index,
        top: Index,
        sums: Accumulators,
        row_maxes: list[Register],
        totals: list[Register],
    ) -> None:
        scope, code, lane, warp, width = self.scope, self.code, self.lane, self.thread // WARP, self.sizes.value_width
        warps, count, pitch = self.split.warps, min(self.rows, 16), width + 4
        start = scope.reserve(count * warps * pitch * 4)
        for half, statistics in enumerate(zip(row_maxes, totals, strict=True)):
            line = lane // 4 + 8 * half
            with scope.when(scope.is_below(line, count)):
                own = (warp * count + line) * pitch
                for at, n in itertools.product(range(0, len(sums), 4), range(2)):
                    column = (lane % 4 * 2 + n) * 8 + (at // 8 * 64 + at % 8)
                    xs, address = (
                        [x[2 * half + n] for x in sums[at : at + 4]],
                        scope.in_shared((own + column) * 4 + start),
                    )
                    code.emit("st.shared.v4.f32", address, xs, when=scope.is_below(column, width))
                code.emit(
                    "st.shared.v2.f32",
                    scope.in_shared((own + width) * 4 + start),
                    statistics,
                    when=scope.is_below(lane % 4, 1),
                )
        code.emit("bar.sync", 0)
        with scope.repeat(ceil_div(count, warps)) as turn:
            line = turn * warps + warp
            with scope.when(scope.both(scope.is_below(line, count), scope.is_below(top + line, self.rows))):

                def read(at: int, column: Index) -> Register:
                    return code.compute(
                        "ld.shared.f32", scope.in_shared(((line + at * count) * pitch + column) * 4 + start)
                    )

                row, (merged, row_max, total) = base + (top + line).clamped(self.rows), self.merged(warps, read)
                if self.split.blocks == 1:
                    self.finish(row, merged, total)
                    return
                first = (row * self.split.blocks + part) * (width + 2)
                for at, x in enumerate(merged):
                    chunk = members.chunk_at(scope, lane + at * WARP, width, 1, first)
                    scope.store(self.op, chunk.index, [x], chunk.is_inside)
                for at, x in enumerate((row_max, total)):
                    scope.store(self.op, first + width + at, [x], scope.is_below(lane, 1))
