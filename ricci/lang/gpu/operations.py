"""The form that fusion and the kernels read: flat values, with views on the edges between them.

| Kind | Attributes | Does |
|---|---|---|
| argument, number | `Argument` | An array, or a scalar that is passed by value |
| constant, iota | `Constant`; none | |
| map | `Map` | One function of kernels/arithmetic.py, at each position |
| checked | `Check` | Passes indices on, and reports any that is out of range. |
| gather | `Lookup` | |
| scatter | `Scatter` | Combines integers into its last input, which is zeros. |
| segment_sum | `Lookup` | Adds up the rows that each index names, for a small table. |
| update | `Lookup` | Writes rows into its third input, unless a fourth is false. May also give the old rows. |
| pad | `Padding` | |
| prefix | `Prefix` | Running sums of each piece of a row. A second input has those of the pieces' totals. |
| merge | `Merge` | One pass of a merge sort, whose keys are all different |
| select | `Select` | The least keys of each row, in order |
| row | `Reduction` | Reduces each run of `length` elements, with threads that work together. |
| serial | `Reduction` | Reduces `length` arrays that lie one after another, in a loop of each thread. |
| column | `Reduction` | A serial reduction that has joined a kernel over rows; see column_sums.py. |
| matmul | `tiling.Tiling` | Gives one partial result for each split of k. Masks may follow the operands. |
| concat | none | Nothing, for its inputs are written straight into it. |
| attention, query_gradient, key_gradient | `attention.tiling.Attention` | Those primitives. Prefixes name kernels. |
| scan | `plan.Loop` | Launches a body's kernels for each turn. Its own value is their memory. |
| extern | `Extern` | Launches other people's kernels. |
| all_sum | `Extern` | Adds up a bucket over the ranks, in place. Each input is written into a further result. |
| further_result | `FurtherResult` | Nothing, for the kernel of its one input writes it. |
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.frontend.source import Span
from ricci.lang.gpu.indices import Index, View, variable

ATTENTIONS = ("attention", "query_gradient", "key_gradient")  # how the names of its kinds end
LAUNCHES = ("scan", "extern", "all_sum")  # these have no kernel of their own


class Argument(NamedTuple):
    position: int


class Constant(NamedTuple):
    value: float


class Map(NamedTuple):
    function: str


class FurtherResult(NamedTuple):
    number: int  # among the node's results


class Extern(NamedTuple):
    node: int  # see `Flattener.site`


class Check(NamedTuple):
    limit: int
    node: int  # the lookup's `Flattener.site`, for the error


class Padding(NamedTuple):
    length: int  # of each run of the input
    padded: int
    fill: float
    before: int = 0  # how much of the padding comes first

    def inside(self, position: Index) -> Index:
        """The place in the input's run, which is `length` or more for padding."""
        return (position + -self.before % self.padded) % self.padded


class Prefix(NamedTuple):
    length: int  # of each row
    piece: int  # the part of a row that one warp adds up


class Merge(NamedTuple):
    length: int  # of each row
    run: int  # the length of the runs that are sorted already, a power of two
    ways: int  # how many of those become one


class Select(NamedTuple):
    length: int  # of each row
    wanted: int


class Reduction(NamedTuple):
    function: str  # sum, max or min
    length: int


def identity(reduction: str, dtype: str) -> float:
    """The value that changes no reduction of that kind."""
    if reduction == "sum":
        return 0
    lowest, highest = (-math.inf, math.inf) if DTYPES[dtype].is_float else (DTYPES[dtype].lowest, DTYPES[dtype].largest)
    return lowest if reduction == "max" else highest


class Matmul(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    splits: int = 1  # how many blocks share the k axis (split-K)
    k_per_split: int = 0
    padding: int = 0  # further columns of the result, which hold nothing

    @property
    def pitch(self) -> int:
        return self.n + self.padding

    def lines(self, side: int) -> int:
        """The rows of the left operand, which is side 0, or the columns of the right one."""
        return self.n if side else self.m


class Lookup(NamedTuple):
    indices: int  # for each table
    rows: int
    width: int

    def parts(self, position: Index) -> tuple[Index, Index]:
        """For an element of the rows: the position of its index, and its own in the tables if that index were 0."""
        which = position // self.width
        return which, which // self.indices * (self.rows * self.width) + position % self.width


class Scatter(NamedTuple):
    lookup: Lookup
    atomic: str  # add or max


class Ref(NamedTuple):
    """An operation, as another reads it. The views lead from the reader's positions to its own."""

    op: Op
    views: tuple[View, ...] = ()


@dataclass(eq=False, slots=True, repr=False)
class Op:
    kind: str
    inputs: tuple[Ref, ...]
    attributes: Any  # the table above has the class for each kind
    dtype: str
    size: int
    span: Span
    position: int = 0
    barrier: int = 0  # the position of the latest barrier that it depends on, before which it must not run
    is_kept: bool = False  # however cheap it is to recompute
    destination: Ref | None = None  # the concat, scatter or update that it is written into
    overwrites: Op | None = None  # for an update of a donated argument: the value whose memory it takes

    @property
    def function(self) -> str:
        return str(self.attributes.function) if self.kind in ("map", "row", "serial", "column") else self.kind

    @property
    def domain(self) -> int:
        """How many positions its threads go through."""
        if self.kind in ("row", "column"):
            return int(self.size * self.attributes.length)
        if self.kind in ("scatter", "update"):
            lookup: Lookup = self.attributes.lookup if self.kind == "scatter" else self.attributes
            return self.size // lookup.rows * lookup.indices
        return self.size

    def operands_at(self, position: Index) -> list[tuple[Ref, Index]]:
        """What it reads for one position of its domain. A new variable stands for whatever may be read."""
        if self.kind in ("map", "checked", "row", "column"):
            return [(ref, position) for ref in self.inputs]
        if self.kind == "serial":
            return [(self.inputs[0], variable(self.attributes.length) * self.size + position)]
        if self.kind == "pad":
            length, padded, *_ = self.attributes
            return [(self.inputs[0], position // padded * length + self.attributes.inside(position).clamped(length))]
        if self.kind == "gather":
            lookup: Lookup = self.attributes
            which, start = lookup.parts(position)
            return [(self.inputs[0], start + variable(lookup.rows) * lookup.width), (self.inputs[1], which)]
        return [(ref, variable(1 << 31)) for ref in self.inputs]


class OpGraph(NamedTuple):
    ops: list[Op]  # the program's inputs first, and each after those that it reads
    results: list[Op]  # all different, and none an input
    index_checks: list[Op]  # the reductions that find whether any index is wrong
