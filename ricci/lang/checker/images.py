"""The built-in functions on images, which are `[batch, height, width, channel]`."""

from __future__ import annotations

from ricci.lang.checker import hints, notation
from ricci.lang.checker.context import Context, Value
from ricci.lang.checker.dims import ONE, ZERO, Need, Size
from ricci.lang.checker.types import Shape, Tensor
from ricci.lang.frontend.diagnostics import Problem
from ricci.lang.frontend.source import Span
from ricci.lang.frontend.syntax import Node

Pair = tuple[Size, Size]
_IMAGES, _FILTERS = "images of [batch, height, width, channel]", "filters of [out, height, width, in]"


def _four_axes(context: Context, name: str, node: Node, what: str) -> tuple[Value, Tensor]:
    value, type = context.tensor(node, f"`{name}`")
    context.require(value, Need.FLOATS, f"`{name}`", value.span)
    if type.shape.pack or len(type.shape.dims) != 4:
        hint = "Add an axis with `x[None]`, or merge some with `reshape`."
        raise Problem(f"`{name}` needs {what}, but this is {type}", value.span, hint, [value.note("it")])
    return value, type


def _pair(context: Context, node: Node | None, what: str, default: Pair) -> Pair:
    return notation.pair_of(context, node, what, int(default[0] != ZERO)) if node else default


def _positions(images: Value, window: Pair, stride: Pair, padding: Pair, dilation: Pair, span: Span) -> list[Size]:
    """How many places the window has along the height, and along the width."""
    assert isinstance(images.type, Tensor)
    counts, notes = [], [images.note("the image")]
    for at, axis in enumerate(("height", "width")):
        padded, reach = (
            images.type.shape.dims[1 + at] + padding[at] + padding[at],
            dilation[at] * (window[at] - ONE) + ONE,
        )
        room, step = padded - reach, stride[at].constant
        if not room.is_never_negative:
            verb = "may not" if room.variables else "does not"
            message = (
                f"a window of {reach} {verb} fit in the {axis} of {images.type}, which is {padded} with its padding"
            )
            raise Problem(
                message, span, "It must fit for all sizes. Pad more, or declare the axis like `H + 2`.", notes
            )
        if step:  # rounds down
            room -= Size.of(sum(term.factor for term in room.terms if not term.variables) % step)
        if (quotient := room.over(stride[at])) is None:
            message = f"the {axis} of {images.type} has no one formula after a stride of {stride[at]}"
            raise Problem(message, span, f"Declare it as a multiple of the stride, like `{stride[at]}*H`.", notes)
        counts.append(quotient + ONE)
    return counts


def conv2d(
    context: Context,
    name: str,
    span: Span,
    x: Node,
    w: Node,
    stride: Node | None = None,
    padding: Node | None = None,
    dilation: Node | None = None,
    groups: Node | None = None,
) -> Value:
    (images, type), (filters, other) = _four_axes(context, name, x, _IMAGES), _four_axes(context, name, w, _FILTERS)
    (batch, _, _, channels), (outputs, height, width, inputs) = type.shape.dims, other.shape.dims
    count = notation.dimension_of(context, groups) if groups else ONE

    def refuse(why: str, hint: str) -> Problem:
        notes = [images.note("the image"), filters.note("the filter")]
        return Problem(f"`conv2d` cannot apply {other} to {type}: {why}", span, hint, notes)

    if type.element != other.element:
        raise refuse("the element types differ", "Casts are explicit. Write `f32(x)` or `bf16(x)`.")
    if channels != count * inputs:
        is_turned = type.shape.dims[1] == count * height or channels == count * height
        hint = "Channels come last. Use `transpose(x, [0, 2, 3, 1])` on PyTorch's images and filters."
        why = f"the image has {channels} channels, and the filters take {count * inputs}"
        raise refuse(why, hint if is_turned else hints.for_sizes(channels, count * inputs))
    if outputs.over(count) is None:
        raise refuse(f"{outputs} filters do not make {count} equal groups", f"Use a multiple of {count}.")
    steps, pads = _pair(context, stride, "a stride", (ONE, ONE)), _pair(context, padding, "padding", (ZERO, ZERO))
    gaps = _pair(context, dilation, "a dilation", (ONE, ONE))
    shape = Shape(None, (batch, *_positions(images, (height, width), steps, pads, gaps, span), outputs))
    return context.emit("conv2d", [images, filters], Tensor(type.element, shape), span, steps, pads, gaps, count)


def pool(
    context: Context,
    name: str,
    span: Span,
    x: Node,
    size: Node,
    stride: Node | None = None,
    padding: Node | None = None,
) -> Value:
    images, type = _four_axes(context, name, x, _IMAGES)
    window = notation.pair_of(context, size, "a window", 1)
    steps, pads = _pair(context, stride, "a stride", window), _pair(context, padding, "padding", (ZERO, ZERO))
    if padding and not all((length - pad - ONE).is_never_negative for length, pad in zip(window, pads, strict=True)):
        raise Problem("a window could hold only padding", padding.span, "Pad by less than the window's size.")
    dims = type.shape.dims[0], *_positions(images, window, steps, pads, (ONE, ONE), span), type.shape.dims[3]
    return context.emit("pool", [images], Tensor(type.element, Shape(None, dims)), span, name, window, steps, pads)
