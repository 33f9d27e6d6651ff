"""What gradient rules are written with.

The gradient of an element that was not chosen is 0, and must stay 0 when it is multiplied by a NaN or an infinity. So
each gradient says which of its elements were used.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ricci.lang.ir.ssa import Node, Shape

if TYPE_CHECKING:
    from ricci.lang.ir.builder import Builder


Map = Callable[..., Node]  # `Builder.map`, which rules call `m`


class Gradient(NamedTuple):
    value: Node
    used: Node | None = None  # a mask that broadcasts to `value`, which is 0 where that is false; None if all are used


class SliceGradient(NamedTuple):
    """The gradient of one slice of an input. The sweep pads it with zeros, together with those of other slices."""

    axis: int
    start: int
    gradient: Gradient

    @property
    def stop(self) -> int:
        return self.start + self.gradient.value.shape[self.axis]


def mask_of(builder: Builder, g: Gradient) -> Node | None:
    """Which elements were used, in the gradient's own shape. None if all were."""
    return g.used and builder.broadcast(g.used, g.value.shape)


def masked_to_used(builder: Builder, part: Node, g: Gradient) -> Node:
    """`part` is `g` times something that may not be finite. This makes it 0 again where `g` was not used."""
    return builder.map("where", g.used, part, 0) if g.used else part


def narrowed(builder: Builder, used: Node | None, is_chosen: Node | None) -> Node | None:
    """What is both used and chosen."""
    return builder.map("and", used, is_chosen) if used and is_chosen else used or is_chosen


def varies(mask: Node, axes: Iterable[int]) -> bool:
    return bool(mask.shape) and any(mask.shape[axis] > 1 for axis in axes)


def any_along(builder: Builder, mask: Node, axes: Sequence[int]) -> Node:
    if not varies(mask, axes):
        return mask
    return builder.cast(builder.reduce("max", builder.cast(mask, "i32"), axes), "bool")


def after_sum(builder: Builder, used: Node | None, axes: Sequence[int]) -> Node | None:
    """What is used once the gradient has been summed along those axes."""
    return used and any_along(builder, used, axes)


def viewed(builder: Builder, g: Gradient, view: Callable[[Node], Node]) -> Gradient:
    """Rearranges the gradient, and its mask in the same way."""
    if g.used and g.used.shape:
        return Gradient(view(g.value), view(builder.broadcast(g.used, g.value.shape)))
    return Gradient(view(g.value), g.used)


def summed_to(builder: Builder, g: Gradient, shape: Shape) -> Gradient:
    """Undoes a broadcast from `shape`."""
    axes = [axis for axis in range(len(g.value.shape)) if not shape or shape[axis] == 1]
    used = after_sum(builder, g.used, axes)
    if used and not shape:
        used = builder.reshape(used, ())
    return Gradient(builder.reshape(builder.reduce("sum", g.value, axes), shape), used)


def added(builder: Builder, first: Gradient, second: Gradient) -> Gradient:
    used = None
    if first.used and second.used:
        used = first.used if first.used is second.used else builder.map("or", first.used, second.used)
    return Gradient(builder.map("add", first.value, second.value), used)


def unless_nan(m: Map, g: Node, x: Node) -> Node:
    """`g`, with NaN wherever `x` is NaN."""
    return m("where", m("equal", x, x), g, math.nan)
