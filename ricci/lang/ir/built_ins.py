"""The built-in functions on arrays, in primitives.

A rule gets the result's shape, the operands and the attributes of the checker's step, whose axes count from the end.
Its result is then reshaped to that shape.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.ir.builder import Builder
from ricci.lang.ir.ssa import Node, Shape, broadcast_shapes

Attributes = tuple[Any, ...]


def _reduce(builder: Builder, shape: Shape, x: Node, attributes: Attributes) -> Node:
    kind, given = attributes
    rank = len(x.shape)
    axes = range(rank) if given is None else [rank + axis for axis in given]
    if kind == "mean":
        count = math.prod(x.shape[axis] for axis in axes)
        wide = builder.cast(x, DTYPES[x.dtype].accumulator)
        return builder.cast(builder.map("divide", builder.reduce("sum", wide, axes), count), x.dtype)
    if kind != "argmax":
        return builder.reduce(kind, x, axes)
    count = x.shape[axes[0]]
    places = builder.reshape(builder.iota(count), (count,) + (1,) * (rank - 1 - axes[0]))
    is_top = builder.map("or", builder.map("equal", x, builder.reduce("max", x, axes)), builder.map("not_equal", x, x))
    return builder.reduce("min", builder.map("where", is_top, places, count), axes)


def total(builder: Builder, parts: Sequence[Node], dtype: str) -> Node:
    sums = [builder.reshape(builder.reduce("sum", builder.cast(x, dtype), range(len(x.shape))), ()) for x in parts]
    return functools.reduce(functools.partial(builder.map, "add"), sums) if sums else builder.constant(0, dtype)


def _matmul(builder: Builder, shape: Shape, a: Node, b: Node, attributes: Attributes) -> Node:
    b = builder.reshape(b, (*b.shape, 1)) if len(b.shape) == 1 else b
    a, k = builder.with_rank(a, 2), a.shape[-1]
    # With one matrix for the whole batch, one large product is faster, and so is that matrix's gradient.
    if len(b.shape) == 2 or math.prod(b.shape[:-2]) == 1 < math.prod(a.shape[:-2]):
        return builder.matmul(builder.reshape(a, (a.size // k, k)), builder.reshape(b, b.shape[-2:]))
    if math.prod(a.shape[:-2]) == b.shape[-1] == 1 < math.prod(b.shape[:-2]):
        transposed = builder.matrix_transpose(builder.reshape(a, a.shape[-2:]))
        return builder.matmul(builder.reshape(b, (b.size // k, k)), transposed)
    batch = broadcast_shapes([a.shape[:-2], b.shape[:-2]])
    return builder.matmul(*(builder.broadcast(x, batch + x.shape[-2:]) for x in (a, b)))


def _transpose(builder: Builder, shape: Shape, x: Node, attributes: Attributes) -> Node:
    rank = len(x.shape)
    return builder.transpose(x, [*range(rank - len(attributes[0])), *(rank + axis for axis in attributes[0])])


def _slice(builder: Builder, shape: Shape, x: Node, attributes: Attributes) -> Node:
    for axis, (start, length) in enumerate(attributes, len(x.shape) - len(attributes)):
        x = builder.slice(x, axis, start, length)
    return x


def _stack(builder: Builder, shape: Shape, items: Sequence[Node], attributes: Attributes) -> Node:
    axis = len(shape) + attributes[0]
    return builder.concat([builder.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in items], axis)


def _gather(builder: Builder, shape: Shape, table: Node, indices: Node, attributes: Attributes) -> Node:
    rank, count = len(table.shape), len(indices.shape)
    axis = rank + attributes[0]
    rows = builder.gather(builder.transpose(table, [axis, *range(axis), *range(axis + 1, rank)]), indices, 0)
    return builder.transpose(rows, [*range(count, count + axis), *range(count), *range(count + axis, len(shape))])


RULES: dict[str, Callable[..., Node]] = {
    "reduce": _reduce,
    "matmul": _matmul,
    "reshape": lambda builder, shape, x, attributes: x,
    "transpose": _transpose,
    "slice": _slice,
    "stack": _stack,
    "concat": lambda builder, shape, *parts, attributes: builder.concat(parts, len(shape) + attributes[0]),
    "iota": lambda builder, shape, attributes: builder.iota(shape[0]),
    "gather": _gather,
    "pick": lambda builder, shape, x, indices, attributes: builder.gather(x, indices, len(shape)),
}
