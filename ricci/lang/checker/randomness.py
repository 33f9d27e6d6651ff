"""The built-in functions for random numbers. A key is an `i64`."""

from __future__ import annotations

from ricci.lang.checker import notation, types
from ricci.lang.checker.context import Context, Value
from ricci.lang.checker.dims import Need
from ricci.lang.checker.types import Tensor
from ricci.lang.frontend.diagnostics import Problem
from ricci.lang.frontend.source import Span
from ricci.lang.frontend.syntax import Node

_KEY = Tensor("i64")


def _key(context: Context, name: str, node: Node) -> Value:
    value = context.check(node)
    if value.type != _KEY:
        hint = "Make one with `key(seed)`. It comes first."
        raise Problem(f"`{name}` needs a key, but this is {value.type}", value.span, hint, [value.note("it")])
    return value


def fold(context: Context, name: str, span: Span, number: Node, key: Node | None = None) -> Value:
    """Serves `key(seed)` too, which folds the seed into a key of 0."""
    base = _key(context, name, key) if key else context.emit("zeros", [], _KEY, span)
    value = context.settled(context.check(number), _KEY)
    context.require(value, Need.INTEGERS, f"`{name}`", value.span)
    if not types.is_scalar(value.type):
        raise Problem(f"`{name}` needs one integer, but this is {value.type}", value.span, "Index it, or `sum` it.")
    return context.emit("fold_key", [base, value], _KEY, span)


def key(context: Context, name: str, span: Span, seed: Node) -> Value:
    return fold(context, name, span, seed)


def draw(context: Context, name: str, span: Span, key: Node, shape: Node) -> Value:
    value = _key(context, name, key)
    return context.emit(name, [value], Tensor("f32", notation.shape_of(context, notation.shape_items(shape))), span)
