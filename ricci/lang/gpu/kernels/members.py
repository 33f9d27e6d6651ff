"""Computes a group's members at the positions that one thread holds, and stores those that other kernels read."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.gpu.fusion import Group
from ricci.lang.gpu.indices import Index, lanes, through
from ricci.lang.gpu.kernels import arithmetic
from ricci.lang.gpu.kernels.scope import Scope, Values, splat
from ricci.lang.gpu.operations import Op, Ref, identity
from ricci.ptx.builder import Builder, Register

WARP = 32
ALL_LANES = 0xFFFFFFFF
_MAX_PREFETCHED = 16  # registers


@dataclass(slots=True)
class Chunk:
    """Adjacent positions that one thread holds, or a row. Past the end, the index is clamped and nothing is stored."""

    index: Index
    is_inside: Register | None
    values: dict[Op, Values] = field(default_factory=dict)


class Row(NamedTuple):
    whole: Chunk
    parts: list[Chunk]


class RowThreads(NamedTuple):
    """The neighbouring threads that share a row."""

    thread: Index  # in the block
    size: int


def vector_width(group: Group, extent: int) -> int:
    """How many adjacent elements a thread takes along an axis of that extent.

    Eight wide ones would need two stores, which would each fill only half of a sector.
    """
    is_narrow = any(DTYPES[op.dtype].is_half and op.size >= group.size for op in (*group.members, *group.sources))
    return math.gcd(extent, 8 if is_narrow and not group.stores_wide else 4)


def chunk_at(
    scope: Scope, chunk: Index, chunks: int, width: int, start: Index, is_inside: Register | None = None
) -> Chunk:
    """Number `chunk` of the `chunks` vectors of `width` elements that begin at `start`."""
    index = start + chunk.clamped(chunks) * width + lanes(width)
    return Chunk(index, scope.both(is_inside, scope.is_below(chunk, chunks)))


def shuffle(code: Builder, mode: str, value: Register, lane: int) -> Register:
    """Another lane's value, of 32 or 64 bits."""
    if value.type.bits == 32:
        return code.compute(f"shfl.sync.{mode}.b32", value, lane, 0 if mode == "up" else WARP - 1, ALL_LANES)
    halves = [code.register("b32"), code.register("b32")]
    code.emit("mov.b64", halves, value)
    return code.compute("mov.b64", [shuffle(code, mode, half, lane) for half in halves])


def uniform(code: Builder, value: Register) -> Register:
    """Shows ptxas that the whole warp has this one value, so that it can use uniform registers."""
    return code.compute("shfl.sync.idx.b32", value, 0, WARP - 1, ALL_LANES)


def elected(code: Builder) -> Register:
    """True in one lane. Under any other test for one lane, ptxas puts each TMA instruction in a loop over lanes."""
    return code.compute("elect.sync", ALL_LANES)


def shuffled(code: Builder, reduction: str, value: Register, dtype: str, threads: int) -> Register:
    """A butterfly reduction over `threads` adjacent lanes of a warp, which all get the same bits."""
    for step in range(threads.bit_length() - 1):
        other = shuffle(code, "bfly", value, 1 << step)
        value = arithmetic.combine(code, reduction, value, other, dtype)
    return value


def run(
    scope: Scope, rows: Sequence[Row], row_threads: RowThreads, add_to_columns: Callable[[Op, Row], None] | None = None
) -> None:
    """All loads come before any store, so that they overlap, and so that a result may overwrite its argument."""
    for op in scope.group.members:
        for row in rows if op is not scope.group.anchor else ():
            if op.kind == "row":
                row.whole.values[op] = reduce_across_threads(scope, op, reduce_in_thread(scope, op, row), row_threads)
            elif op.kind == "column":
                assert add_to_columns
                add_to_columns(op, row)
            else:
                compute(scope, op, row)
    for op in scope.group.members:
        for row in rows if op.kind != "column" else ():
            store(scope, op, row, row_threads)
    scope.members, scope.is_inside = {}, None


def compute(scope: Scope, op: Op, row: Row) -> None:
    for each in row.parts if op.size == scope.group.size else [row.whole]:
        _enter(scope, row, each)
        each.values[op] = scope.compute(op, each.index)


def store(scope: Scope, op: Op, row: Row, row_threads: RowThreads) -> None:
    """Does nothing if no other kernel reads it."""
    if op in scope.storage.places and op.size == scope.group.size:
        for part in row.parts:
            scope.store(op, part.index, part.values[op], part.is_inside)
    elif op in scope.storage.places:
        is_first = scope.both(row.whole.is_inside, scope.is_below(row_threads.thread % row_threads.size, 1))
        scope.store(op, row.whole.index, row.whole.values[op], is_first)


def preload(scope: Scope, rows: Sequence[Row]) -> list[Values]:
    """Starts the plain loads that `run` will need."""
    loaded = []
    for (op, index), is_inside in plain_loads(scope, rows).items():
        scope.is_inside = is_inside
        loaded.append(scope.read(Ref(op), index))
    scope.is_inside = None
    return loaded


def plain_loads(scope: Scope, rows: Sequence[Row]) -> dict[tuple[Op, Index], Register | None]:
    """What `run` reads from memory at positions that are known beforehand, each with its chunk's `is_inside`."""
    group, visited = scope.group, dict[tuple[Op, Index], Register | None]()

    def visit(op: Op, position: Index, is_inside: Register | None) -> None:
        for ref in op.inputs:
            if ref.op not in group.members and (key := (ref.op, through(ref.views, position))) not in visited:
                visited[key] = is_inside
                if ref.op.kind == "map" and ref.op not in scope.storage.fusion.kept:
                    visit(*key, is_inside)

    for op in (op for op in group.members if op.kind in ("map", "row", "column")):
        for row in rows:
            for each in row.parts if op.domain == group.size else [row.whole]:
                visit(op, each.index, each.is_inside)
    return {key: is_inside for key, is_inside in visited.items() if key[0] in scope.storage.fusion.kept}


class Prefetch:
    """Loads the operands of a loop's next turn during this one, since ptxas would wait for each load in turn.

    Making it starts the loads of the first turn. It does nothing if they would take many registers.
    """

    def __init__(self, scope: Scope, turns: int, rows_at: Callable[[Index], Sequence[Row]]) -> None:
        self.scope, self.turns, self.rows_at = scope, turns, rows_at
        rows = rows_at(scope.variable(scope.code.constant("u32", 0), turns))  # a variable, so that all turns look alike
        is_small = sum(index.width for _, index in plain_loads(scope, rows)) <= _MAX_PREFETCHED
        self.coming = [self._copied(values) for values in preload(scope, rows)] if is_small else []

    def advance(self, turn: Index, rows: Sequence[Row]) -> None:
        scope = self.scope
        if not self.coming:
            return
        scope.known.update(zip(plain_loads(scope, rows), map(self._copied, self.coming), strict=True))
        with scope.when(scope.is_below(turn + 1, self.turns)):
            following = self.rows_at(scope.variable(scope.register(turn + 1), self.turns))
            for registers, values in zip(self.coming, preload(scope, following), strict=True):
                for register, value in zip(registers, values, strict=True):
                    scope.code.emit(f"mov.{value.type.name}", register, value)

    def _copied(self, values: Values) -> Values:
        return [self.scope.code.compute(f"mov.{value.type.name}", value) for value in values]


def _enter(scope: Scope, row: Row, at: Chunk) -> None:
    scope.members, scope.is_inside = row.whole.values | at.values, at.is_inside


def operand(scope: Scope, reduction: Op, row: Row, part: Chunk) -> Values:
    _enter(scope, row, part)
    values = splat(scope.read(reduction.inputs[0], part.index), part.index.width)
    scope.comment_source(reduction)
    return values


def reduce_in_thread(scope: Scope, op: Op, row: Row) -> Register:
    code, reduction, held = scope.code, op.function, DTYPES[op.dtype].register

    def combine(a: Register, b: Register) -> Register:
        return arithmetic.combine(code, reduction, a, b, op.dtype)

    totals = []
    for part in row.parts:
        totals.append(functools.reduce(combine, operand(scope, op, row, part)))
        if part.is_inside != row.whole.is_inside and part.is_inside:
            totals[-1] = code.compute(f"selp.{held}", totals[-1], identity(reduction, op.dtype), part.is_inside)
    return functools.reduce(combine, totals)


def reduce_across_threads(scope: Scope, op: Op, own: Register, row_threads: RowThreads) -> Values:
    code, reduction, held = scope.code, op.function, DTYPES[op.dtype].register
    total = shuffled(code, reduction, own, op.dtype, min(row_threads.size, WARP))
    if row_threads.size > WARP:
        warps, warp, lane = row_threads.size // WARP, row_threads.thread // WARP, row_threads.thread % WARP
        nbytes = total.type.bits // 8
        start = scope.reserve(nbytes * WARP)
        code.emit(f"st.shared.{held}", scope.in_shared(warp * nbytes + start), total, when=scope.is_below(lane, 1))
        code.emit("bar.sync", 0)
        total = code.compute(
            f"ld.shared.{held}", scope.in_shared((warp // warps * warps + lane % warps) * nbytes + start)
        )
        total = shuffled(code, reduction, total, op.dtype, warps)
    return scope.rounded([total], op.dtype)
