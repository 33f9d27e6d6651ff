"""The built-in functions that reduce, rearrange or make arrays. In steps, axes count from the end."""

from __future__ import annotations

from collections.abc import Sequence

from ricci._base.wording import counted
from ricci.lang.checker import elementwise, hints, inference, notation, types
from ricci.lang.checker.context import Context, Value
from ricci.lang.checker.dims import ONE, Need, Size, product
from ricci.lang.checker.types import SCALAR, List, Shape, Tensor
from ricci.lang.frontend import syntax
from ricci.lang.frontend.diagnostics import Problem
from ricci.lang.frontend.source import Span
from ricci.lang.frontend.syntax import Node


def axis_of(context: Context, node: Node, value: Value, shape: Shape) -> int:
    number, rank = notation.integer_of(context, node, "an axis"), len(shape.dims)
    if -rank <= number < (0 if shape.pack else rank):
        return number - rank if number >= 0 else number
    hint = f"Use {-rank} to {-1 if shape.pack else rank - 1}." if rank else "It has no axis that can be named."
    hint = f"After `..{shape.pack}`, axes count from the end. {hint}" if shape.pack else hint
    raise Problem(f"{value.type} has no axis {number}", node.span, hint, [value.note("it")])


def _axes_of(context: Context, nodes: Sequence[Node], value: Value, shape: Shape) -> list[int]:
    axes: list[int] = []
    for node in nodes:
        if (axis := axis_of(context, node, value, shape)) in axes:
            raise Problem("this axis is named twice", node.span, "Name each once.")
        axes.append(axis)
    return axes


def _listed(node: Node) -> list[Node]:
    return node.items if isinstance(node, syntax.ListOf | syntax.TupleOf) else [node]


def flag(node: Node) -> bool:
    if not isinstance(node, syntax.Name) or node.name not in ("true", "false"):
        raise Problem("expected `true` or `false`", node.span)
    return node.name == "true"


def reduce(
    context: Context, name: str, span: Span, x: Node, axis: Node | None = None, keepdims: Node | None = None
) -> Value:
    value = context.settled(context.check(x))
    if not isinstance(value.type, Tensor) and name == "sum" and not axis and not keepdims:
        context.require(value, Need.FLOATS, "`sum` of all parts", value.span)
        return context.emit("total", [value], Tensor("f32"), span)
    value, type = context.tensor_value(value, f"`{name}`")
    context.require(value, Need.FLOATS if name == "mean" else Need.NUMBERS, f"`{name}`", value.span)
    keeps, (pack, dims) = bool(keepdims and flag(keepdims)), type.shape
    axes = _axes_of(context, _listed(axis), value, type.shape) if axis else None
    if name == "argmax" and (len(dims) != 1 or pack if axes is None else len(axes) != 1):
        raise Problem(f"`argmax` of {type} needs one axis", span, "Add `axis = -1`.")
    if axes is None:
        if keeps and pack:
            raise Problem(f"the axes of {type} are not known, so they cannot be kept", span, "Leave `keepdims` out.")
        shape = Shape(None, (ONE,) * len(dims)) if keeps else SCALAR
    else:
        kept = (ONE if at in axes else dim for at, dim in enumerate(dims, -len(dims)) if keeps or at not in axes)
        shape = Shape(pack, tuple(kept))
    result = Tensor("i32" if name == "argmax" else type.element, shape)
    return context.emit("reduce", [value], result, span, name, axes if axes is None else tuple(axes))


def matmul(context: Context, left: Value, right: Value, span: Span) -> Value:
    (left, a), (right, b) = context.tensor_value(left, "`@`"), context.tensor_value(right, "`@`")

    def refuse(why: str, hint: str) -> Problem:
        notes = [left.note("the left side"), right.note("the right side")]
        return Problem(f"`@` cannot multiply {a} by {b}: {why}", span, hint, notes)

    rows, columns = a.shape.dims, b.shape.dims
    if not rows or not columns:
        raise refuse("each side needs an axis", "Scale by a number with `*`.")
    is_matrix = len(columns) > 1
    if (b.shape.pack and not is_matrix) or (a.shape.pack and len(rows) == 1 and (len(columns) > 2 or b.shape.pack)):
        raise refuse("it is not known which axes are those of the matrices", "Name the last two in the signature.")
    inner = columns[-2 if is_matrix else -1]
    if rows[-1] != inner:
        hint = hints.for_sizes(rows[-1], inner)
        if rows[-1] == columns[-1]:
            hint = "The right side's last axis would fit. Use `transpose` on it, or declare it the other way round."
        elif rows[-2:-1] == (inner,):
            hint = "The left side would fit after a `transpose`."
        elif len(rows) == len(columns) == 1 or columns[-1] == rows[0]:
            hint += " Or are the sides swapped?" if is_matrix else ""
        raise refuse(f"the inner axes are {rows[-1]} and {inner}", hint)
    batches = Shape(a.shape.pack, rows[:-2]), Shape(b.shape.pack, columns[:-2])
    if hint := elementwise.why_not_broadcast(*batches):
        raise refuse(f"the batch axes are {batches[0]} and {batches[1]}", f"{hint} Is a `transpose` of heads missing?")
    if a.element != b.element:
        raise refuse("the element types differ", "Casts are explicit. Write `f32(x)` or `bf16(x)`.")
    context.require(left, Need.FLOATS, "`@`", left.span)
    pack, batch = elementwise.broadcast(batches)
    shape = Shape(pack, batch + rows[-2:-1] + (columns[-1:] if is_matrix else ()))
    return context.emit("matmul", [left, right], Tensor(a.element, shape), span)._replace(
        origin=left.span.to(right.span)
    )


def _regroups(before: list[Size], after: list[Size]) -> tuple[list[Size], list[Size]] | None:
    """The axes that a reshape would mix, before and after. None if it only splits and merges."""
    while before:
        for whole, parts in ((before, after), (after, before)):
            count = next((n for n in range(1, len(parts) + 1) if product(parts[:n]) == whole[0]), 0)
            if count:
                del whole[0], parts[:count]
                break
        else:
            while before[-1] == after[-1]:
                del before[-1], after[-1]
            return before, after
    return None


def reshape(context: Context, name: str, span: Span, x: Node, shape: Node) -> Value:
    value, type = context.tensor(x, "`reshape`")
    pack, items = notation.pack_and_rest(context, notation.shape_items(shape))
    sizes = [notation.size_of(context, item, "a dimension") for item in items]
    rest = sizes.index(-ONE) if -ONE in sizes else None
    dims = [ONE if at == rest else notation.as_dimension(size, items[at]) for at, size in enumerate(sizes)]
    Tensor(type.element, Shape(pack, tuple(dims)))  # which checks the limits
    if rest is not None:
        whole, others = product(type.shape.dims), product(dims)
        if (quotient := whole.over(others)) is None:
            message = f"cannot reshape {type} to [{', '.join(map(str, sizes))}]: {whole} is not a multiple of {others}"
            raise Problem(message, shape.span, "It must be one for all sizes.", [value.note("it")])
        dims[rest] = quotient
    result = Tensor(type.element, Shape(pack, tuple(dims)))
    message, notes = f"cannot reshape {type} to {result}", [value.note("it")]
    if pack is not type.shape.pack:
        raise Problem(message, shape.span, hints.for_shapes(result.shape, type.shape), notes)
    if product(dims) != product(type.shape.dims):
        message += f": the number of elements is {product(type.shape.dims)} in one and {product(dims)} in the other"
        raise Problem(message, shape.span, "Split an axis into its factors, or merge neighbours.", notes)
    if mixed := _regroups(hints.without_ones(type.shape), hints.without_ones(result.shape)):
        before, after = (Shape(None, tuple(each)) for each in mixed)
        hint = "`reshape` only splits an axis or merges neighbours. To move axes, use `transpose`."
        hint += " To keep the elements' order, reshape in two steps."
        raise Problem(f"{message}: {before} would be mixed into {after}", shape.span, hint, notes)
    return context.emit("reshape", [value], result, span)


def transpose(
    context: Context, name: str, span: Span, x: Node, axes: Node | None = None, other: Node | None = None
) -> Value:
    value, type = context.tensor(x, "`transpose`")
    pack, dims = type.shape
    order = list(range(-len(dims), 0))
    if other and not axes:
        raise Problem("`transpose` needs both axes to swap", other.span, "Write `transpose(x, 1, 2)`.")
    if axes and not other:
        order = _axes_of(context, _listed(axes), value, type.shape)
    elif len(dims) >= 2:
        first, second = _axes_of(context, (axes, other), value, type.shape) if axes and other else (-2, -1)
        order[first], order[second] = second, first
    if len(order) != len(dims) or len(dims) < 2:
        message = f"{type} has {counted(len(dims), 'axis', 'axes')}, but this orders {len(order) if axes else 2}"
        hint = "`transpose(x)` swaps the last two, `transpose(x, 1, 2)` those two, and a list orders them all."
        raise Problem(message, (axes or x).span, hint, [value.note("it")])
    result = Tensor(type.element, Shape(pack, tuple(dims[axis] for axis in order)))
    return context.emit("transpose", [value], result, span, tuple(order))


def stack(context: Context, name: str, span: Span, items: Node, axis: Node | None = None) -> Value:
    value = context.check(items)
    if not isinstance(value.type, List) or not isinstance(item := value.type.item, Tensor):
        raise Problem(
            f"`stack` needs a list of tensors, but this is {value.type}", value.span, "Write `stack([a, b])`."
        )
    pack, dims = item.shape
    widened = Shape(pack, (*dims, ONE))
    place = axis_of(
        context, axis or syntax.Number(span, 0), value._replace(type=Tensor(item.element, widened)), widened
    )
    shape = Shape(pack, (*dims[: len(dims) + 1 + place], value.type.length, *dims[len(dims) + 1 + place :]))
    return context.emit("stack", [value], Tensor(item.element, shape), span, place)


def concat(context: Context, name: str, span: Span, items: Node, axis: Node | None = None) -> Value:
    if not isinstance(items, syntax.ListOf) or not items.items:
        raise Problem("`concat` needs its tensors in brackets", items.span, "Write `concat([a, b], axis = 1)`.")
    parts = [context.tensor(item, "`concat`") for item in items.items]
    first, type = parts[0]
    place = axis_of(context, axis or syntax.Number(span, 0), first, type.shape)

    total = type.shape.dims[place]
    for value, other in parts[1:]:
        message, notes = f"cannot join {type} and {other}", [first.note("the first"), value.note("this one")]
        if found := inference.difference(types.with_extent(type, place, ONE), types.with_extent(other, place, ONE)):
            raise Problem(message, value.span, hints.for_types(found.expected, found.actual), notes)
        total += other.shape.dims[place]
    return context.emit("concat", [value for value, _ in parts], types.with_extent(type, place, total), span, place)


def iota(context: Context, name: str, span: Span, n: Node) -> Value:
    return context.emit("iota", [], Tensor("i32", Shape(None, (notation.dimension_of(context, n),))), span)


def zeros(context: Context, name: str, span: Span, type: Node) -> Value:
    if isinstance(type, syntax.ListOf):
        return context.emit("zeros", [], types.Tensor("f32", notation.shape_of(context, type.items)), span)
    return context.emit("zeros", [], notation.type_of(context, type), span)
