"""What gradient rules are written with.

The gradient of an element that was not chosen is 0, and must stay 0 when it is multiplied by a NaN or an infinity. So
each gradient says which of its elements were used.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ricci.lang.ir.ssa import Node, Shape

if TYPE_CHECKING:
    from ricci.lang.ir.builder import Builder


Map = Callable[..., Node]  # `Builder.map`, which rules call `m`


class Used(enum.Enum):
    EVERYWHERE = enum.auto()
    UNLESS_ZERO = enum.auto()  # any 0 counts as unused; for where an exact mask would cost a pass over memory


class Gradient(NamedTuple):
    value: Node
    used: Node | Used = Used.EVERYWHERE  # a node is a mask that broadcasts to `value`, which is 0 where that is false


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
    if isinstance(g.used, Node):
        return builder.broadcast(g.used, g.value.shape)
    return builder.map("not_equal", g.value, 0) if g.used is Used.UNLESS_ZERO else None


def masked_to_used(builder: Builder, part: Node, g: Gradient) -> Node:
    """`part` is `g` times something that may not be finite. This makes it 0 again where `g` was not used."""
    if g.used is Used.UNLESS_ZERO:  # only NaNs are replaced, since another 0 may have a second gradient
        is_stray_nan = builder.map("and", builder.map("equal", g.value, 0), builder.map("not_equal", part, part))
        return builder.map("where", is_stray_nan, 0, part)
    return builder.map("where", g.used, part, 0) if isinstance(g.used, Node) else part


def narrowed(builder: Builder, used: Node | Used, is_chosen: Node) -> Node | Used:
    """What is both used and chosen."""
    if isinstance(used, Node):
        return builder.map("and", used, is_chosen)
    return is_chosen if used is Used.EVERYWHERE else used


def after_sum(used: Node | Used, axes: Sequence[int]) -> Node | Used:
    """What is used once the gradient has been summed along those axes."""
    varies = isinstance(used, Node) and used.shape and any(used.shape[axis] > 1 for axis in axes)
    return Used.UNLESS_ZERO if varies else used


def viewed(builder: Builder, g: Gradient, view: Callable[[Node], Node]) -> Gradient:
    """Rearranges the gradient, and its mask in the same way."""
    if isinstance(g.used, Node) and g.used.shape:
        return Gradient(view(g.value), view(builder.broadcast(g.used, g.value.shape)))
    return Gradient(view(g.value), g.used)


def summed_to(builder: Builder, g: Gradient, shape: Shape) -> Gradient:
    """Undoes a broadcast from `shape`."""
    axes = [axis for axis in range(len(g.value.shape)) if not shape or shape[axis] == 1]
    used = after_sum(g.used, axes)
    if isinstance(used, Node) and not shape:
        used = builder.reshape(used, ())
    return Gradient(builder.reshape(builder.reduce("sum", g.value, axes), shape), used)


def added(builder: Builder, first: Gradient, second: Gradient) -> Gradient:
    used: Node | Used = Used.EVERYWHERE if Used.EVERYWHERE in (first.used, second.used) else Used.UNLESS_ZERO
    if isinstance(first.used, Node) and isinstance(second.used, Node):
        used = first.used if first.used is second.used else builder.map("or", first.used, second.used)
    return Gradient(builder.map("add", first.value, second.value), used)


def unless_nan(m: Map, g: Node, x: Node) -> Node:
    """`g`, with NaN wherever `x` is NaN."""
    return m("where", m("equal", x, x), g, math.nan)
