"""Taking parts: fields, constant indices and slices, and `gather`."""

from __future__ import annotations

from ricci._base.wording import counted
from ricci.lang.checker import axes, hints, inference, notation, types
from ricci.lang.checker.context import Context, Value
from ricci.lang.checker.dims import ONE, ZERO, Need, Size
from ricci.lang.checker.types import List, Shape, Struct, Tensor, Tuple, Type
from ricci.lang.frontend import syntax
from ricci.lang.frontend.diagnostics import Problem
from ricci.lang.frontend.source import Span
from ricci.lang.frontend.syntax import Node

_METHODS = {"T": "Write `transpose(x)`.", "shape": "Name the dimensions in the signature, and use those names."}


def part(context: Context, whole: Value, index: int, span: Span) -> Value:
    type = whole.type
    origin = type.spans[index] if isinstance(type, Struct) else whole.origin
    taken = type.item if isinstance(type, List) else type.parts[index]
    return context.emit("part", [whole], taken, span, Size.of(index))._replace(origin=origin)


def field(context: Context, node: syntax.Field) -> Value:
    whole, name = context.check(node.base), node.field.name
    type = whole.type
    count = len(type.items) if isinstance(type, Tuple) else 0
    names = type.names if isinstance(type, Struct) else tuple(map(str, range(count)))
    if name in names:
        return part(context, whole, names.index(name), node.span)
    hint = context.nearest(name, names, otherwise=f"It has {', '.join(names[:200])}.") if names else _METHODS.get(name)
    hint = hint or f"Only structs and tuples have fields. A function is called as `{name}(x)`."
    raise Problem(f"{type} has no field `{name}`", node.field.span, hint, [whole.note("it")])


def _position(context: Context, node: Node, extent: Size) -> Size:
    size = notation.size_of(context, node, "an index")
    return size + extent if (-size - ONE).is_never_negative else size


def _window(context: Context, node: Node, extent: Size, whole: Value) -> tuple[Size, Size]:
    """The start and the length."""
    if isinstance(node, syntax.Range):
        start = _position(context, node.start, extent) if node.start else ZERO
        stop = _position(context, node.stop, extent) if node.stop else extent
    else:
        start = _position(context, node, extent)
        stop = start + ONE
    notes, is_slice = [whole.note("it")], isinstance(node, syntax.Range)
    what = f"the slice {start}:{stop}" if is_slice else "this index"
    if not start.is_never_negative or not (extent - stop).is_never_negative:
        if start.variables or stop.variables or extent.variables:
            hint = "It must fit for all sizes. `gather(x, iota(n))` is checked when it runs instead."
            raise Problem(f"{what} may lie outside {whole.type}, whose axis has {extent}", node.span, hint, notes)
        hint = f"Indices go from 0 to {extent - ONE}."
        raise Problem(f"{what} lies outside {whole.type}, whose axis has {extent}", node.span, hint, notes)
    if not (stop - start).is_dimension:
        message = f"{what} of {whole.type} has the length {stop - start}, which is not a dimension"
        raise Problem(
            message,
            node.span,
            "It must be 1 or more for all sizes. To drop one of several, declare the axis as `T + 1`.",
            notes,
        )
    return start, stop - start


def _is_new_axis(node: Node) -> bool:
    return isinstance(node, syntax.Name) and node.name == "None"


def _is_ellipsis(node: Node) -> bool:
    return isinstance(node, syntax.Range) and node.has_dots and not node.start and not node.stop


def index(context: Context, node: syntax.Index) -> Value:
    whole = context.check(node.base)
    if isinstance(whole.type, List) and len(node.items) == 1:
        start, length = _window(context, node.items[0], whole.type.length, whole)
        if isinstance(node.items[0], syntax.Range):
            return context.emit("sublist", [whole], List(whole.type.item, length), node.span, start, length)
        return context.emit("part", [whole], whole.type.item, node.span, start)._replace(origin=whole.origin)
    if isinstance(whole.type, Tuple):
        raise Problem(
            f"a tuple cannot be indexed, and this is {whole.type}", node.span, "Write `t.0`, or `let (a, b) = t;`."
        )
    whole, type = context.tensor_value(whole, "indexing")
    pack, dims = type.shape
    items, skips = list(node.items), [item for item in node.items if _is_ellipsis(item)]
    spare = len(dims) - sum(not _is_new_axis(item) and not _is_ellipsis(item) for item in items)
    if len(skips) > 1:
        raise Problem("an index can have `..` only once", skips[1].span, "Write `:` for one whole axis.")
    if pack and not (skips and items[0] is skips[0]):
        raise Problem(f"the leading axes of {type} are not known", node.span, "Start the index with `..`.")
    if spare < 0:
        message = f"{type} has {counted(len(dims), 'axis', 'axes')}, but this indexes {len(dims) - spare}"
        raise Problem(message, node.span, "Remove an index.", [whole.note("it")])
    at = items.index(skips[0]) if skips else len(items)
    items[at : at + 1] = [syntax.Range(node.span, None, None, False)] * spare
    axis, kept, windows = -len(dims), [], []
    for item in items:
        if _is_new_axis(item):
            kept.append(ONE)
            continue
        windows.append(_window(context, item, dims[axis], whole))
        kept += [windows[-1][1]] if isinstance(item, syntax.Range) else []
        axis += 1
    return context.emit("slice", [whole], Tensor(type.element, Shape(pack, tuple(kept))), node.span, *windows)


def _indices(context: Context, node: Node, user: str) -> tuple[Value, Shape]:
    value, type = context.tensor(node, user)
    if not inference.meets(type.element, Need.INTEGERS):
        message = f"{user} needs integer indices, but these are {type}"
        raise Problem(message, value.span, "The indices come second. Cast them with `i32(x)`.", [value.note("this")])
    context.require(value, Need.INTEGERS, user, value.span)
    return value, type.shape


def gather(context: Context, name: str, span: Span, table: Node, indices: Node, axis: Node | None = None) -> Value:
    source, type = context.tensor(table, "`gather`")
    chosen, shape = _indices(context, indices, "`gather`")
    place = axes.axis_of(context, axis or syntax.Number(table.span, 0), source, type.shape)
    pack, dims = type.shape
    if shape.pack and (pack or place != -len(dims)):
        raise Problem(f"indices of {chosen.type} can only choose along the first axis", chosen.span, "Use `pick`.")
    result: Type = Tensor(
        type.element, Shape(pack or shape.pack, dims[:place] + shape.dims + dims[len(dims) + place + 1 :])
    )
    return context.emit("gather", [source, chosen], result, span, place)


def pick(context: Context, name: str, span: Span, x: Node, indices: Node) -> Value:
    source, type = context.tensor(x, "`pick`")
    chosen, shape = _indices(context, indices, "`pick`")
    rows = Shape(type.shape.pack, type.shape.dims[:-1])
    if not type.shape.dims or rows != shape:
        hint = hints.for_shapes(rows, shape) if rows != shape else "It chooses along the last axis, so one is needed."
        notes = [source.note("the first"), chosen.note("the second")]
        raise Problem(f"`pick` needs one index for each row of {type}, but has {chosen.type}", chosen.span, hint, notes)
    return context.emit("pick", [source, chosen], Tensor(type.element, rows), span)


def _offset(context: Context, node: Node, name: str) -> Value:
    value, type = context.integers(node, f"`{name}`", "the offset")
    if type.shape != types.SCALAR:
        choose = "`gather`" if name == "slice" else "`where`, and compare the offsets with an `iota`"
        hint = f"For several, use {choose}."
        raise Problem(f"`{name}` needs one offset, but this is {type}", value.span, hint, [value.note("it")])
    return value


def require_fit(length: Size, whole: Value, extent: Size, span: Span) -> None:
    """Refuses what fits for no sizes. The rest is checked once the sizes are known."""
    if (length - extent - ONE).is_never_negative:
        message = f"{length} elements do not fit in {whole.type}, whose axis has {extent}"
        raise Problem(message, span, f"Take at most {extent}.", [whole.note("it")])


def slice_at(
    context: Context, name: str, span: Span, x: Node, at: Node, length: Node, axis: Node | None = None
) -> Value:
    (source, type), offset = context.tensor(x, "`slice`"), _offset(context, at, name)
    place = axes.axis_of(context, axis or syntax.Number(x.span, 0), source, type.shape)
    require_fit(count := notation.dimension_of(context, length), source, type.shape.dims[place], length.span)
    return context.emit("slice_at", [source, offset], types.with_extent(type, place, count), span, place)


def update(context: Context, name: str, span: Span, x: Node, part: Node, at: Node, axis: Node | None = None) -> Value:
    (target, type), (rows, given) = context.tensor(x, "`update`"), context.tensor(part, "`update`")
    place = axes.axis_of(context, axis or syntax.Number(x.span, 0), target, type.shape)
    length = given.shape.dims[place] if len(given.shape.dims) == len(type.shape.dims) else ONE
    if found := inference.difference(types.with_extent(type, place, length), given):
        notes, hint = [target.note("the whole"), rows.note("the part")], hints.for_types(found.expected, found.actual)
        raise Problem(f"`update` cannot write {given} into {type}", rows.span, hint, notes)
    require_fit(length, target, type.shape.dims[place], rows.span)
    return context.emit("update", [target, rows, _offset(context, at, name)], type, span, place)
