"""The form that fusion and the kernels read: flat values, with views on the edges between them.

| Kind | Details | Does |
|---|---|---|
| argument, number | a position | An array, or a scalar that is passed by value |
| constant, iota, map | as in `ssa` | `copy` is one more function. |
| checked | the limit; the node's position | Reports an index that is out of range. |
| gather | `Lookup` | |
| scatter | `Lookup`; add or max | Combines integers into its last input, which is zeros. |
| pad | a row's length; the new one; the filling | |
| row | the reduction; a count | Reduces each run of `count` elements, with threads that work together. |
| serial | the same | Reduces `count` slabs, in a loop of each thread. |
| matmul | `Matmul` | Gives one slab for each split. Masks are as in `ssa`. |
| concat | | Nothing, for its inputs are written straight into it. |
| attention | `Attention` | |
| row_max, logsumexp, unrounded | | From its kernel: each softmax's shift and denominator, and the result in f32 |
| query_gradient, key_gradient, value_gradient | the same | The last two come from one kernel. |
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from ricci.lang.frontend.source import Span
from ricci.lang.gpu.indices import Index, View, variable

ITEM_BYTES = {"f32": 4, "bf16": 2, "i32": 4, "bool": 1, "i64": 8}
FURTHER_RESULTS = ("row_max", "logsumexp", "unrounded", "value_gradient")  # written by the kernel of their one input
ATTENTIONS = ("attention", "query_gradient", "key_gradient")


class Matmul(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    splits: int = 1  # how many blocks share the k axis (split-K)
    k_per_split: int = 0


class Attention(NamedTuple):
    batch: int
    queries: int
    keys: int
    key_width: int
    value_width: int
    scale: float
    is_causal: bool
    skips_queries: bool = False  # those whose top score is given as infinity; a slope of 0 then takes no NaN either


class Lookup(NamedTuple):
    indices: int  # for each table
    rows: int
    width: int

    def parts(self, position: Index) -> tuple[Index, Index]:
        """For an element of the rows: the position of its index, and its own in the tables if that index were 0."""
        which = position // self.width
        return which, which // self.indices * (self.rows * self.width) + position % self.width


class Ref(NamedTuple):
    """An operation, as another reads it. The views lead from the reader's positions to its own."""

    op: Op
    views: tuple[View, ...] = ()


@dataclass(eq=False, slots=True, repr=False)
class Op:
    kind: str
    inputs: tuple[Ref, ...]
    attributes: tuple[Any, ...]
    dtype: str
    size: int
    span: Span
    position: int = 0
    is_kept: bool = False  # however cheap it is to work out again
    destination: Ref | None = None  # the concat or scatter that it is written into

    @property
    def function(self) -> str:
        return str(self.attributes[0]) if self.kind in ("map", "row", "serial") else self.kind

    @property
    def domain(self) -> int:
        """How many positions its threads go through."""
        if self.kind == "row":
            return int(self.size * self.attributes[1])
        if self.kind == "scatter":
            return int(self.size // self.attributes[0].rows * self.attributes[0].indices)
        return self.size

    def operands_at(self, position: Index) -> list[tuple[Ref, Index]]:
        """What it reads for one position of its domain. A new variable stands for whatever may be read."""
        if self.kind in ("map", "checked", "row"):
            return [(ref, position) for ref in self.inputs]
        if self.kind == "serial":
            return [(self.inputs[0], variable(self.attributes[1]) * self.size + position)]
        if self.kind == "pad":
            length, padded, _ = self.attributes
            return [(self.inputs[0], position // padded * length + (position % padded).clamped(length))]
        if self.kind == "gather":
            lookup: Lookup = self.attributes[0]
            which, start = lookup.parts(position)
            return [(self.inputs[0], start + variable(lookup.rows) * lookup.width), (self.inputs[1], which)]
        return [(ref, variable(1 << 31)) for ref in self.inputs]


class OpGraph(NamedTuple):
    ops: list[Op]  # the program's inputs first, and each after those that it reads
    results: list[Op]  # all different, and none an input
    index_checks: list[Op]  # which find whether any index is wrong
