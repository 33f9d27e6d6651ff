"""The straight-line form that every pass after the checker reads and writes. `evaluate` defines what it means.

| Primitive | Details | Does |
|---|---|---|
| input, constant, iota | a name; a scalar; none | |
| map | a function | Operands are scalars or have the result's rank, and axes of size 1 stretch. |
| broadcast | | Stretches a scalar, or axes of size 1. |
| reshape, transpose | none; the order | |
| slice, concat | axis and start; axis | |
| reduce | sum, max or min; axes | Keeps the axes, with size 1. |
| matmul | | Both sides have the same batch axes. Masks may follow, whose false elements drop their terms. |
| gather | the number of batch axes | `[B.., N, R..]` at the indices `[B.., I..]` gives `[B.., I.., R..]`. |
| scatter | the same | Adds the rows that gather would give into zeros. |

Until the gradient pass has run, there are also `variable`, `gradient` and `stop_grad`. A program for a GPU may
have `attention` and its gradients too, which gpu/operations.py describes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ricci.lang.frontend import limits
from ricci.lang.frontend.diagnostics import TooLarge, too_many_operations
from ricci.lang.frontend.source import Span

Shape = tuple[int, ...]
COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
# These compute nothing, and do not count as operations.
_FREE = frozenset(("input", "constant", "reshape", "broadcast", "variable", "gradient", "stop_grad"))


@dataclass(eq=False, slots=True, repr=False)
class Node:
    primitive: str
    inputs: tuple[Node, ...]
    attributes: tuple[Any, ...]
    dtype: str
    shape: Shape
    span: Span

    @property
    def is_float(self) -> bool:
        return self.dtype not in ("i32", "bool")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def function(self) -> str:
        """What it does, with a map's function for its name."""
        return str(self.attributes[0]) if self.primitive == "map" else self.primitive


class Program(NamedTuple):
    nodes: list[Node]  # inputs first, and each after those that it reads
    outputs: list[Node]

    def pruned(self) -> Program:
        live = set(self.outputs)
        for node in reversed(self.nodes):
            if node in live:
                live.update(node.inputs)
        return Program([node for node in self.nodes if node in live or node.primitive == "input"], self.outputs)

    def listing(self) -> Iterator[str]:
        names = {node: f"%{index}" for index, node in enumerate(self.nodes)}
        for node in self.nodes:
            attributes = (
                list(each) if isinstance(each, tuple) else each for each in node.attributes[node.primitive == "map" :]
            )
            words = " ".join([node.function, *map(names.__getitem__, node.inputs), *map(str, attributes)])
            line = f"{names[node]}: {node.dtype}{list(node.shape) or ''} = {words}"
            yield f"{line:<64} // {node.span}"
        yield f"return {', '.join(map(names.__getitem__, self.outputs))}"


class Builder:
    """Adds nodes, and works out their shapes. What would change nothing is left out."""

    def __init__(self, span: Span) -> None:
        self.nodes: list[Node] = []
        self.span = span  # of whatever is added next
        self.operations = 0

    def add(self, primitive: str, inputs: Sequence[Node], dtype: str, shape: Shape, *attributes: Any) -> Node:
        self.operations += primitive not in _FREE
        if self.operations > limits.OPERATIONS or len(self.nodes) >= limits.STEPS:
            raise too_many_operations()
        if len(shape) > limits.AXES + 1 or math.prod(shape) > limits.ELEMENTS:
            most = f"Keep to {limits.AXES} axes and {limits.ELEMENTS:,} elements."
            raise TooLarge(f"{dtype}{list(shape)} is too large", most)
        self.nodes.append(Node(primitive, tuple(inputs), attributes, dtype, shape, self.span))
        return self.nodes[-1]

    def copy(self, node: Node, inputs: Sequence[Node]) -> Node:
        return self.add(node.primitive, inputs, node.dtype, node.shape, *node.attributes)

    def constant(self, value: float, dtype: str, shape: Shape = ()) -> Node:
        exact = bool(value) if dtype == "bool" else int(value) if dtype == "i32" else float(value)
        return self.broadcast(self.add("constant", [], dtype, (), exact), shape)

    def iota(self, count: int) -> Node:
        return self.add("iota", [], "i32", (count,))

    def with_rank(self, x: Node, rank: int) -> Node:
        return self.reshape(x, (1,) * (rank - len(x.shape)) + x.shape) if x.shape else x

    def map(self, function: str, *operands: Node | float) -> Node:
        """A number takes the type of the last node."""
        dtype = next(each.dtype for each in reversed(operands) if isinstance(each, Node))
        nodes = [each if isinstance(each, Node) else self.constant(each, dtype) for each in operands]
        shape = broadcast_shapes([each.shape for each in nodes])
        inputs = [self.with_rank(each, len(shape)) for each in nodes]
        return self.add("map", inputs, "bool" if function in COMPARISONS else dtype, shape, function)

    def cast(self, x: Node, dtype: str) -> Node:
        return x if x.dtype == dtype else self.add("map", [x], dtype, x.shape, "cast")

    def broadcast(self, x: Node, shape: Shape) -> Node:
        x = self.with_rank(x, len(shape))
        return x if x.shape == shape else self.add("broadcast", [x], x.dtype, shape)

    def reshape(self, x: Node, shape: Shape) -> Node:
        return x if x.shape == shape else self.add("reshape", [x], x.dtype, shape)

    def transpose(self, x: Node, order: Sequence[int]) -> Node:
        if list(order) == sorted(order):
            return x
        return self.add("transpose", [x], x.dtype, tuple(x.shape[axis] for axis in order), tuple(order))

    def matrix_transpose(self, x: Node) -> Node:
        *batch, rows, columns = range(len(x.shape))
        return self.transpose(x, [*batch, columns, rows])

    def slice(self, x: Node, axis: int, start: int, length: int) -> Node:
        if length == x.shape[axis]:
            return x
        return self.add("slice", [x], x.dtype, with_extent(x.shape, axis, length), axis, start)

    def concat(self, parts: Sequence[Node], axis: int) -> Node:
        shape = with_extent(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return parts[0] if len(parts) == 1 else self.add("concat", parts, parts[0].dtype, shape, axis)

    def reduce(self, kind: str, x: Node, axes: Sequence[int]) -> Node:
        axes = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
        shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
        return self.add("reduce", [x], x.dtype, shape, kind, axes) if axes else x

    def matmul(self, a: Node, b: Node, uses_a: Node | None = None, uses_b: Node | None = None) -> Node:
        inputs = [a, b]
        for x, uses in ((a, uses_a), (b, uses_b)) if uses_a or uses_b else ():
            inputs.append(self.broadcast(uses or self.constant(True, "bool"), x.shape))
        return self.add("matmul", inputs, a.dtype, (*a.shape[:-1], b.shape[-1]))

    def gather(self, table: Node, indices: Node, batch: int) -> Node:
        return self.add("gather", [table, indices], table.dtype, indices.shape + table.shape[batch + 1 :], batch)

    def scatter(self, rows: Node, indices: Node, batch: int, shape: Shape) -> Node:
        return self.add("scatter", [rows, indices], rows.dtype, shape, batch)


def number_in(node: Node) -> float | None:
    """The value of a constant, however it is stretched."""
    while node.primitive in ("broadcast", "reshape") or (node.function == "cast" and node.is_float):
        node = node.inputs[0]
    return float(node.attributes[0]) if node.primitive == "constant" else None


def with_extent(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    return tuple(map(max, zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)))
