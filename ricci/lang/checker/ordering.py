"""The built-in functions that go along one axis in order: running sums and sorting."""

from __future__ import annotations

from ricci.lang.checker import axes, indexing, notation, types
from ricci.lang.checker.context import Context, Value
from ricci.lang.checker.dims import Need
from ricci.lang.checker.types import Tensor, Tuple
from ricci.lang.frontend import syntax
from ricci.lang.frontend.source import Span
from ricci.lang.frontend.syntax import Node


def _along(context: Context, name: str, x: Node, axis: Node | None) -> tuple[Value, Tensor, int]:
    value, type = context.tensor(x, f"`{name}`")
    context.require(value, Need.NUMBERS, f"`{name}`", value.span)
    return value, type, axes.axis_of(context, axis or syntax.Number(x.span, -1), value, type.shape)


def cumsum(context: Context, name: str, span: Span, x: Node, axis: Node | None = None) -> Value:
    value, type, place = _along(context, name, x, axis)
    return context.emit("cumsum", [value], type, span, place)


def sort(
    context: Context, name: str, span: Span, x: Node, axis: Node | None = None, descending: Node | None = None
) -> Value:
    value, type, place = _along(context, name, x, axis)
    is_descending = bool(descending and axes.flag(descending))
    order = context.emit("argsort", [value], Tensor("i32", type.shape), span, place, is_descending)
    return order if name == "argsort" else context.emit("take_along", [value, order], type, span, place)


def top_k(context: Context, name: str, span: Span, x: Node, k: Node, axis: Node | None = None) -> Value:
    value, type, place = _along(context, name, x, axis)
    indexing.require_fit(count := notation.dimension_of(context, k), value, type.shape.dims[place], k.span)
    type = types.with_extent(type, place, count)
    order = context.emit("argsort", [value], Tensor("i32", type.shape), span, place, True)
    values = context.emit("take_along", [value, order], type, span, place)
    return context.emit("pack", [values, order], Tuple((type, order.type)), span)
