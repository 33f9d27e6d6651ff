"""Reading and adding rows of a table, at indices that are known only when the program runs."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from ricci.errors import OutOfRange
from ricci.lang.frontend.diagnostics import excerpt
from ricci.lang.ir.primitives.base import NumPyFunction, Primitive
from ricci.lang.ir.primitives.elementwise import Add, Cast
from ricci.lang.ir.primitives.gradients import (
    Gradient,
    narrowed,
    varies,
    viewed,
)
from ricci.lang.ir.primitives.layout import Concat, Reshape, Transpose
from ricci.lang.ir.primitives.masking import Masks
from ricci.lang.ir.primitives.sources import Iota
from ricci.lang.ir.ssa import Node, Shape, Type, with_extent

if TYPE_CHECKING:
    from ricci.lang.ir.builder import Builder


@dataclass(frozen=True)
class Lookup(Primitive):
    """The table is `[B.., N, R..]`, the indices are `[B.., I..]`, and the rows that they name are `[B.., I.., R..]`."""

    batch_axes: int  # how many axes B has

    def table_shape(self, node: Node) -> Shape:
        raise NotImplementedError

    def _rows_shape(self, table: Shape, indices: Node) -> Shape:
        return indices.shape + table[self.batch_axes + 1 :]

    def _fits(self, table: Shape, indices: Node) -> bool:
        batch = self.batch_axes
        return indices.dtype == "i32" and batch < len(table) and table[:batch] == indices.shape[:batch]

    def _as_matrix(self, node: Node) -> tuple[NumPyFunction, int]:
        """With the table seen as one matrix: a function from the indices to its row numbers, and its width."""
        table, batch = self.table_shape(node), self.batch_axes
        firsts = np.arange(0, math.prod(table[: batch + 1]), table[batch])[:, None]

        def row_numbers(indices: Any) -> Any:
            check_indices(node, indices)
            return (indices.reshape(len(firsts), -1) + firsts).ravel()

        return row_numbers, math.prod(table[batch + 1 :])


class Gather(Lookup):
    """Reads the rows."""

    name = "gather"

    def table_shape(self, node: Node) -> Shape:
        return node.inputs[0].shape

    def accepts(self, table: Node, indices: Node) -> bool:
        return self._fits(table.shape, indices)

    def shape_rule(self, table: Node, indices: Node) -> Type:
        return Type(table.dtype, self._rows_shape(table.shape, indices))

    def numpy(self, node: Node) -> NumPyFunction:
        row_numbers, width = self._as_matrix(node)
        return lambda table, indices: table.reshape(-1, width).take(row_numbers(indices), 0).reshape(node.shape)

    def gradient(self, builder: Builder, node: Node, position: int, g: Gradient) -> Gradient:
        table, indices = node.inputs
        batch, count = self.batch_axes, len(indices.shape)
        # Counts the uses of each row, or of each element if they differ within a row.
        mask = g.used or builder.constant(True, "bool")
        row = mask.shape[count:] if mask.shape else (1,) * (len(node.shape) - count)
        is_by_table = not varies(mask, range(batch, len(node.shape)))
        uses = builder.constant(1, "f32") if is_by_table else builder.cast(mask, "f32")
        uses = builder.broadcast(uses, indices.shape + row)
        used = builder.cast(builder.scatter(uses, indices, batch, table.shape[: batch + 1] + row), "bool")
        if g.used and is_by_table:
            used = builder.map("and", builder.reshape(mask, mask.shape and (*mask.shape[:batch], 1, *row)), used)
        return Gradient(builder.scatter(g.value, indices, batch, table.shape), used)

    def masked(self, masks: Masks, node: Node) -> Node:
        return masks.moved(node)


@dataclass(frozen=True)
class Scatter(Lookup):
    """Adds the rows into a table of zeros."""

    shape: Shape = field(repr=False)
    name = "scatter"

    def table_shape(self, node: Node) -> Shape:
        return self.shape

    def accepts(self, rows: Node, indices: Node) -> bool:
        return rows.is_float and self._fits(self.shape, indices) and rows.shape == self._rows_shape(self.shape, indices)

    def shape_rule(self, rows: Node, indices: Node) -> Type:
        return Type(rows.dtype, self.shape)

    def numpy(self, node: Node) -> NumPyFunction:
        row_numbers, width = self._as_matrix(node)

        def scatter(rows: Any, indices: Any) -> Any:
            table = np.zeros(self.shape, rows.dtype)
            used, places = np.unique(row_numbers(indices), return_inverse=True)
            if width > 1:
                places = (places[:, None] * width + np.arange(width)).ravel()
            table.reshape(-1, width)[used] = np.bincount(places, rows.ravel()).reshape(-1, width)  # adds in float64
            return table

        return scatter

    def gradient(self, builder: Builder, node: Node, position: int, g: Gradient) -> Gradient:
        return viewed(builder, g, lambda each: builder.gather(each, node.inputs[1], self.batch_axes))


class Update(Lookup):
    """The last input, with some rows replaced. The indices are `[I]`, all different, and the same for every table."""

    name = "update"

    def table_shape(self, node: Node) -> Shape:
        return node.shape

    def accepts(self, rows: Node, indices: Node, table: Node) -> bool:
        shape = with_extent(table.shape, self.batch_axes, indices.size)
        return indices.type == ("i32", (indices.size,)) and rows.type == (table.dtype, shape)

    def shape_rule(self, rows: Node, indices: Node, table: Node) -> Type:
        return table.type

    def numpy(self, node: Node) -> NumPyFunction:
        def update(rows: Any, indices: Any, table: Any) -> Any:
            check_indices(node, indices)
            table = table.copy()
            table[(*[slice(None)] * self.batch_axes, indices)] = rows
            return table

        return update

    def simplified(self, builder: Builder, node: Node) -> Node | None:
        rows = _without_concat(builder, node.inputs[0])
        return rows and builder.add(self, rows, *node.inputs[1:])

    def gradient(self, builder: Builder, node: Node, position: int, g: Gradient) -> Gradient:
        (rows, indices, _), axis, m = node.inputs, self.batch_axes, builder.map
        if position == 0:
            return viewed(
                builder, g, lambda x: builder.gather(x, builder.broadcast(indices, rows.shape[: axis + 1]), axis)
            )
        shape = with_extent((1,) * len(node.shape), axis, node.shape[axis])
        is_kept = builder.add(
            self,
            builder.constant(False, "bool", with_extent(shape, axis, indices.size)),
            indices,
            builder.constant(True, "bool", shape),
        )
        return Gradient(m("where", is_kept, g.value, 0), narrowed(builder, g.used, is_kept))


def _without_concat(builder: Builder, x: Node, depth: int = 4) -> Node | None:
    """Two joined halves, as from `rotary`, as a choice between them. Unlike a concat, that fuses into an update."""
    if depth and x.is_a(Cast, Reshape, Transpose):
        source = _without_concat(builder, x.inputs[0], depth - 1)
        return source and builder.add(x.primitive, source)
    if not isinstance(x.primitive, Concat) or len(x.inputs) != 2 or x.inputs[0].shape != x.inputs[1].shape:
        return None
    outer = math.prod(x.shape[: x.primitive.axis])
    halves = [builder.reshape(half, (outer, 1, half.size // outer)) for half in x.inputs]
    return builder.reshape(builder.map("where", builder.map("equal", builder.places(2, 1, 3), 0), *halves), x.shape)


def row_count(lookup: Node) -> int:
    assert isinstance(lookup.primitive, Lookup)
    return lookup.primitive.table_shape(lookup)[lookup.primitive.batch_axes]


def check_indices(lookup: Node, indices: Any) -> None:
    if np.maximum.reduce(indices.view(np.uint32), None) >= (count := row_count(lookup)):
        place = [int(each) for each in np.argwhere((indices < 0) | (indices >= count))[0]]
        raise out_of_range(lookup, indices[tuple(place)], place)


def out_of_range(lookup: Node, index: int, place: list[int], more: str = "") -> OutOfRange:
    count, indices = row_count(lookup), lookup.inputs[1]
    which, last = f"The index {index}" + (f", at {place} of the indices," if indices.size > 1 else ""), count - 1
    if _is_run(indices) and indices.size <= count:
        index = (int(index) - place[0] + 2**31) % 2**32 - 2**31  # the sum may have wrapped
        which, last = f"With the offset {index}, part of a slice of {indices.size}", count - indices.size
    clamped = " An i64 beyond the range of i32 is shown as the nearest i32." if index in (-(2**31), 2**31 - 1) else ""
    return OutOfRange(f"{which} is outside an axis of {count}. Use 0 to {last}.{clamped}\n{excerpt(lookup.span)}{more}")


def _is_run(indices: Node) -> bool:
    """Whether they count up from an offset, as those of `slice` and `update` do."""
    if not indices.is_a(Add):
        return False
    offset, steps = sorted(indices.inputs, key=lambda x: x.size)
    return offset.size == 1 and steps.is_a(Iota) and steps.shape == indices.shape != (1,)
