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
from ricci.lang.frontend.diagnostics import TooLarge
from ricci.lang.ir import randomness
from ricci.lang.ir.builder import Builder
from ricci.lang.ir.primitives.images import Convolution, Windows, padded
from ricci.lang.ir.primitives.lookups import Update
from ricci.lang.ir.primitives.ordering import Argsort, Cumsum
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


def stacked(builder: Builder, items: Sequence[Node], axis: int) -> Node:
    return builder.concat([builder.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in items], axis)


def row(builder: Builder, at: int, x: Node) -> Node:
    return builder.reshape(builder.slice(x, 0, at, 1), x.shape[1:])


def _gather(builder: Builder, shape: Shape, table: Node, indices: Node, attributes: Attributes) -> Node:
    rank, count = len(table.shape), len(indices.shape)
    axis = rank + attributes[0]
    rows = builder.gather(
        builder.transpose(table, [axis, *range(axis), *range(axis + 1, rank)]), _narrow(builder, indices), 0
    )
    return builder.transpose(rows, [*range(count, count + axis), *range(count), *range(count + axis, len(shape))])


def _narrow(builder: Builder, indices: Node) -> Node:
    """As i32. An i64 is clamped, so that a wrong one stays wrong."""
    if indices.dtype == "i64":
        indices = builder.map("minimum", builder.map("maximum", indices, DTYPES["i32"].lowest), DTYPES["i32"].largest)
    return builder.cast(indices, "i32")


def _require_fit(length: int, x: Node, axis: int) -> None:
    if length > x.shape[axis]:
        message = f"{length} elements do not fit in {x.type}, whose axis has {x.shape[axis]}"
        raise TooLarge(message, f"Take at most {x.shape[axis]}.")


def _run_at(builder: Builder, at: Node, length: int, x: Node, axis: int) -> Node:
    _require_fit(length, x, axis)
    return builder.map("add", _narrow(builder, at), builder.iota(length))


def _slice_at(builder: Builder, shape: Shape, x: Node, at: Node, attributes: Attributes) -> Node:
    return _gather(builder, shape, x, _run_at(builder, at, shape[attributes[0]], x, attributes[0]), attributes)


def _update(builder: Builder, shape: Shape, x: Node, rows: Node, at: Node, attributes: Attributes) -> Node:
    axis = len(shape) + attributes[0]
    return builder.add(Update(axis), rows, _run_at(builder, at, rows.shape[axis], x, axis), x)


def _along(builder: Builder, axis: int, function: Callable[..., Node], *arrays: Node) -> Node:
    """Applies a function for the last axis to another one."""
    order = list(range(len(arrays[0].shape)))
    order[axis], order[-1] = order[-1], order[axis]
    return builder.transpose(function(*(builder.transpose(x, order) for x in arrays)), order)


def _argsort(builder: Builder, shape: Shape, x: Node, attributes: Attributes) -> Node:
    """Gives as many places as the result's shape has."""
    (axis, is_descending), last, m = attributes, len(shape) - 1, builder.map
    _require_fit(shape[axis], x, axis)

    def order(x: Node, count: int) -> Node:
        if x.dtype != "i64":
            return builder.add(Argsort(is_descending, count), x)
        by_low = order(m("xor", builder.cast(x, "i32"), DTYPES["i32"].lowest), x.shape[last])
        by_high = order(builder.gather(builder.cast(m("shift_right", x, 32), "i32"), by_low, last), count)
        return builder.gather(by_low, by_high, last)

    return _along(builder, axis, lambda x: order(x, shape[axis]), x)


def _conv2d(builder: Builder, shape: Shape, x: Node, w: Node, attributes: Attributes) -> Node:
    stride, padding, dilation, groups = attributes
    return builder.add(Convolution(Windows((w.shape[1], w.shape[2]), stride, dilation), padding, groups), x, w)


def _pool(builder: Builder, shape: Shape, x: Node, attributes: Attributes) -> Node:
    name, size, stride, padding = attributes
    kind, fill = ("max", -math.inf) if name == "max_pool" else ("mean", 0)
    windows = builder.add(Windows(size, stride), padded(builder, x, padding, fill))
    return _reduce(builder, shape, windows, (kind, (-3, -2)))


RULES: dict[str, Callable[..., Node]] = {
    "reduce": _reduce,
    "matmul": _matmul,
    "reshape": lambda builder, shape, x, attributes: x,
    "transpose": _transpose,
    "slice": _slice,
    "stack": lambda builder, shape, items, attributes: stacked(builder, items, len(shape) + attributes[0]),
    "concat": lambda builder, shape, *parts, attributes: builder.concat(parts, len(shape) + attributes[0]),
    "iota": lambda builder, shape, attributes: builder.iota(shape[0]),
    "gather": _gather,
    "pick": lambda builder, shape, x, indices, attributes: builder.gather(x, _narrow(builder, indices), len(shape)),
    "slice_at": _slice_at,
    "update": _update,
    "cumsum": lambda builder, shape, x, attributes: _along(
        builder, attributes[0], functools.partial(builder.add, Cumsum()), x
    ),
    "argsort": _argsort,
    "take_along": lambda builder, shape, x, indices, attributes: _along(
        builder, attributes[0], functools.partial(builder.gather, batch_axes=len(shape) - 1), x, indices
    ),
    "fold_key": lambda builder, shape, key, number, attributes: randomness.fold(builder, key, number),
    "uniform": lambda builder, shape, key, attributes: randomness.uniform(builder, key, shape),
    "normal": lambda builder, shape, key, attributes: randomness.normal(builder, key, shape),
    "gumbel": lambda builder, shape, key, attributes: randomness.gumbel(builder, key, shape),
    "conv2d": _conv2d,
    "pool": _pool,
}
