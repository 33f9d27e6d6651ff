"""Makes the flat operations that lowering rules ask for, and splits reductions that are too long for one pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.frontend.source import Span
from ricci.lang.gpu import operations, tiling
from ricci.lang.gpu.indices import strides_of, views
from ricci.lang.gpu.machine import Machine, Unsupported
from ricci.lang.gpu.operations import Check, Map, Op, OpGraph, Padding, Reduction, Ref
from ricci.lang.gpu.plan import Plan
from ricci.lang.ir.primitives.autodiff import Barrier
from ricci.lang.ir.primitives.elementwise import Elementwise
from ricci.lang.ir.primitives.layout import Broadcast, Concat, Reshape, Transpose
from ricci.lang.ir.primitives.lookups import Lookup, Scatter, Update
from ricci.lang.ir.primitives.matmul import Matmul
from ricci.lang.ir.primitives.reduce import Reduce
from ricci.lang.ir.ssa import Node, Program

# Some kernels count in 32 bits, and their last block's positions go past the end.
MAX_COUNT = 2**31 - 2**20
_COUNTING = {"checked": "a lookup", "prefix": "`cumsum`", "merge": "a sort", "select": "`top_k`"}
LONGEST_ROW = 32768  # that a block holds in its registers
_LONGEST_CACHED_ROW = 1 << 18  # that a block goes through several times, while it stays in L2
_PIECE_OF_ROW = 4096
_LONGEST_SERIAL, _SERIAL_LENGTHS, _MANY_TERMS = 32, (32, 16, 8), 1 << 22
_MAX_PARTS = 256  # of a concat that is read in place, since each reader waits for each part
_MAX_VIEWS = 4  # in a row, and concats inside each other


def _piece(count: int, longest: int) -> int:
    """A length for the pieces of `count` elements: one that needs no padding, if there is a long one."""
    return next((length for length in range(longest, longest // 2 - 1, -1) if count % length == 0), longest)


def _always_checked(program: Program) -> set[Node]:
    """The lookups whose every element is read. Any other needs its indices checked by an operation that is kept."""
    whole = set(program.outputs)
    for node in reversed(program.nodes):
        if node.is_a(Matmul, Reduce, Scatter, Update):
            whole.update([node, *node.inputs[:2]])
        elif node in whole and node.is_a(Elementwise, Reshape, Transpose, Broadcast, Concat):
            whole.update(node.inputs)
    return {node for node in whole if node.is_a(Lookup)}


class Target(NamedTuple):
    """What a function shares with its bodies."""

    machine: Machine
    sites: dict[Node, int]  # each node's position in `with_bodies`
    finds_wrong_indices: bool  # whether the kernels themselves must know of one
    plan: Callable[[OpGraph], Plan]  # compiles a body
    note: Callable[[Span, str], None]


class Flattener:
    """The operations so far. `flat[node]` is the value of a node that has been lowered."""

    def __init__(self, program: Program, target: Target, numbers: Collection[int]) -> None:
        self.target, self.machine, self.numbers = target, target.machine, numbers
        self.results: dict[Node, list[Ref]] = {}  # of the nodes whose operation is none of their results
        self.wrong_in_bodies: list[
            tuple[Ref, int]
        ] = []  # whether each turn of a scan met a wrong index, and their count
        self.in_place: dict[Node, Callable[[Ref], Ref] | None] = {}  # updates of donated arrays, with what undoes each
        self.shared: dict[Hashable, Ref] = {}  # what several nodes' rules may each ask for, by keys of their own
        self.twins: dict[Node, Node] = {}  # the same values in padded rows; see odd_rows.py
        self._barriers: dict[Node, int] = {}
        self._whole: set[Op] = set()  # these must not become part of another's memory
        self.ops: list[Op] = []
        self.index_checks: list[Op] = []
        self._refs: dict[Node, Ref] = {}
        self._checked: dict[tuple[Node, int], Ref] = {}
        self._nesting: dict[Op, int] = {}
        self._claimed: set[Op] = set()
        self._always_checked = _always_checked(program)

    def __getitem__(self, node: Node) -> Ref:
        return self._refs[node]

    def __setitem__(self, node: Node, ref: Ref) -> None:
        self._refs[node] = ref

    def begin(self, node: Node) -> None:
        """Says which node of the program the next operations come from."""
        self._node, self.site = node, self.target.sites[node]
        latest = len(self.ops) if node.is_a(Barrier) else max((self._barriers[x] for x in node.inputs), default=0)
        self._barriers.setdefault(node, latest)

    def add(self, kind: str, inputs: Sequence[Ref], dtype: str, size: int, attributes: object = None) -> Ref:
        op = Op(
            kind, tuple(inputs), attributes, dtype, size, self._node.span, len(self.ops), self._barriers[self._node]
        )
        if kind in _COUNTING:
            self.require_countable(max(size, inputs[0].op.size if kind == "select" else 0), _COUNTING[kind])
        self.ops.append(op)
        return Ref(op)

    def note(self, text: str) -> None:
        """Tells the user, in `explain`, that the current node misses a fast path, and why."""
        self.target.note(self._node.span, text)

    def require_countable(self, count: int, what: str) -> None:
        if count > MAX_COUNT:
            raise Unsupported(f"{what} at {self._node.span} has more than {MAX_COUNT:,} elements")

    def map(self, function: str, inputs: Sequence[Ref], dtype: str, size: int) -> Ref:
        """`function` is one of kernels/arithmetic.py. Every input is read at `size` positions."""
        return self.add("map", inputs, dtype, size, Map(function))

    def copy(self, ref: Ref, size: int) -> Ref:
        return self.map("copy", [ref], ref.op.dtype, size)

    def constant(self, value: float, dtype: str, size: int) -> Ref:
        return self.viewed(self.add("constant", [], dtype, 1, operations.Constant(value)), [(size, 0)])

    def viewed(self, ref: Ref, axes: Iterable[tuple[int, int]], offset: int = 0) -> Ref:
        """Reads `ref` through (extent, stride) pairs, outermost first. Strides count elements, and are 0 or more."""
        if ref.op.size == 1:  # whatever the views, there is only that one element
            return Ref(ref.op, views([(math.prod(extent for extent, _ in axes), 0)]))
        return Ref(ref.op, views(axes, offset) + ref.views)

    def strided(self, x: Node, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Ref:
        """`x` as a view of that shape. A long chain of views is copied, to keep the index arithmetic short."""
        ref = self.viewed(self[x], zip(shape, strides, strict=True), offset)
        return ref if len(ref.views) < _MAX_VIEWS else self.copy(ref, math.prod(shape))

    def claim(self, ref: Ref, size: int, is_result: bool = False) -> Op:
        """An operation that gives exactly these elements, and whose place in memory is still free to choose."""
        op = ref.op
        is_free = op.inputs and op not in self._claimed and self._nesting.get(op, 0) < _MAX_VIEWS
        if not is_free or ref.views or op.size != size or (op in self._whole and not is_result):
            op = self.copy(ref, size).op
        self._claimed.add(op)
        return op

    def stored(self, ref: Ref, size: int) -> Ref:
        """The same elements in a buffer of their own, which may be an argument or a result."""
        if ref.views or ref.op.size != size or ref.op.destination or ref.op.kind in ("number", "constant", "iota"):
            ref = self.copy(ref, size)
        ref.op.is_kept = True
        self._whole.add(ref.op)
        return ref

    def pin(self, ref: Ref) -> None:
        """Keeps a later concat from moving it, since a kernel was chosen for its layout."""
        self._whole.add(ref.op)

    def in_arena(self, ref: Ref, size: int) -> Ref:
        """The same elements in a scratch buffer of their own, whose parts can be passed by their addresses."""
        ref = self.stored(self.copy(ref, size) if ref.op.kind == "argument" else ref, size)
        self._claimed.add(ref.op)
        return ref

    def overwrite(self, old: Ref, new: Ref) -> None:
        new.op.overwrites = old.op
        self._claimed.add(new.op)

    def further_result(self, source: Ref, number: int, dtype: str, size: int) -> Ref:
        return self.add("further_result", [source], dtype, size, operations.FurtherResult(number))

    def concat(self, node: Node, axis: int) -> Ref:
        """Has each input of `node` written straight into its part of the whole."""
        strides, start = strides_of(node.shape), 0
        parts = [self.claim(self[x], x.size) for x in node.inputs]
        whole = self.add("concat", list(map(Ref, parts)), node.dtype, node.size)
        for part, x in zip(parts, node.inputs, strict=True):
            part.destination = Ref(whole.op, views(zip(x.shape, strides, strict=True), start * strides[axis]))
            start += x.shape[axis]
        self._nesting[whole.op] = 1 + max(self._nesting.get(part, 0) for part in parts)
        if len(parts) > _MAX_PARTS:
            whole = self.copy(whole, node.size)
            whole.op.is_kept = True
        return whole

    def reduce(self, ref: Ref, shape: Sequence[int], reduced: Sequence[int], reduction: str, dtype: str) -> Ref:
        """Reduces rows if the contiguous axis is among the `reduced`, and otherwise loops in each thread."""
        axes = list(enumerate(zip(shape, strides_of(shape), strict=True)))
        gone, kept = ([each for axis, each in axes if (axis in reduced) == wanted] for wanted in (True, False))
        count, size = (math.prod(extent for extent, _ in each) for each in (gone, kept))
        is_row = any(extent > 1 and stride == 1 for extent, stride in gone)
        ref = self.viewed(ref, kept + gone if is_row else gone + kept)
        kind, longest = ("row", LONGEST_ROW) if is_row else ("serial", _LONGEST_SERIAL)
        if is_row and size >= self.machine.sm_count and count <= _LONGEST_CACHED_ROW:
            longest = count
        while count > longest:
            length = _piece(count, _PIECE_OF_ROW if is_row else self._serial_length(count, size))
            pieces = -(-count // length)
            if count % length:
                stride = 1 if is_row else size
                padding = Padding(count * stride, pieces * length * stride, operations.identity(reduction, dtype))
                ref = self.add("pad", [ref], ref.op.dtype, size * pieces * length, padding)
            ref = self.add(kind, [ref], DTYPES[dtype].accumulator, size * pieces, Reduction(reduction, length))
            count = pieces
        return self.add(kind, [ref], dtype, size, Reduction(reduction, count))

    def _serial_length(self, count: int, size: int) -> int:
        """Shorter than usual, if the reduction can then join a kernel over its rows."""
        lengths = (n for n in _SERIAL_LENGTHS if tiling.suits_column_sums(count // n, size, self.machine))
        return next(lengths, _LONGEST_SERIAL) if count * size >= _MANY_TERMS else _LONGEST_SERIAL

    def checked_indices(self, lookup: Node, rows: int) -> Ref:
        """The lookup's indices, read through an operation that reports any that are not below `rows`."""
        indices = lookup.inputs[1]
        if (indices, rows) not in self._checked:
            checked = self.add("checked", [self[indices]], "i32", indices.size, Check(rows, self.site))
            self._checked[indices, rows], checked.op.is_kept = checked, True
        checked = self._checked[indices, rows]
        checked.op.is_kept &= lookup not in self._always_checked
        return checked

    def any_wrong_index(self) -> Ref | None:
        """One bool for all lookups, or None if there are none."""
        by_size: dict[int, Ref] = {}
        for (indices, rows), checked in self._checked.items():
            size = indices.size
            is_outside = self.map("is_outside", [checked, self.constant(rows, "i32", size)], "i32", size)
            earlier = by_size.get(size)
            by_size[size] = self.map("maximum", [earlier, is_outside], "i32", size) if earlier else is_outside
        for turns, size in self.wrong_in_bodies:
            is_outside, earlier = self.map("cast", [turns], "i32", size), by_size.get(size)
            by_size[size] = self.map("maximum", [earlier, is_outside], "i32", size) if earlier else is_outside
        total = None
        for size, ref in by_size.items():
            if size > 1:
                ref = self.reduce(ref, [size], [0], "max", "i32")
                self.index_checks.append(ref.op)
            total = self.map("maximum", [total, ref], "i32", 1) if total else ref
        return total and self.map("cast", [total], "bool", 1)
