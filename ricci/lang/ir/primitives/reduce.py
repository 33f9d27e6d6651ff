"""Sums, maxima and minima."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ricci.lang.ir import sums
from ricci.lang.ir.primitives.base import NumPyFunction, Primitive
from ricci.lang.ir.primitives.gradients import (
    Gradient,
    any_along,
    masked_to_used,
    narrowed,
    unless_nan,
)
from ricci.lang.ir.primitives.layout import Broadcast
from ricci.lang.ir.primitives.masking import Masks
from ricci.lang.ir.ssa import Node, Type

if TYPE_CHECKING:
    from ricci.lang.ir.builder import Builder


_EXTREMES = {"max": np.maximum, "min": np.minimum}


@dataclass(frozen=True)
class Reduce(Primitive):
    """The reduced axes stay, with size 1."""

    kind: str  # sum, max or min
    axes: tuple[int, ...]  # in ascending order
    name = "reduce"

    def accepts(self, x: Node) -> bool:
        has_axes = list(self.axes) == [axis for axis in range(len(x.shape)) if axis in self.axes]
        return self.kind in ("sum", *_EXTREMES) and has_axes and x.dtype != "bool"

    def shape_rule(self, x: Node) -> Type:
        return Type(x.dtype, tuple(1 if axis in self.axes else extent for axis, extent in enumerate(x.shape)))

    def numpy(self, node: Node) -> NumPyFunction:
        if self.kind == "sum":
            return functools.partial(sums.total, axes=self.axes)
        return functools.partial(_EXTREMES[self.kind].reduce, axis=self.axes, keepdims=True)

    def gradient(self, builder: Builder, node: Node, position: int, g: Gradient) -> Gradient:
        """The elements that tie for a maximum or a minimum share equally."""
        x, m = node.inputs[0], builder.map
        if self.kind == "sum":
            return Gradient(builder.broadcast(g.value, x.shape), g.used)
        is_equal = m("equal", x, node)
        ties = builder.reduce("sum", builder.cast(is_equal, x.dtype), self.axes)
        is_chosen = m("or", is_equal, m("not_equal", x, x))
        part = m("where", is_chosen, unless_nan(m, m("divide", g.value, ties), node), 0)
        return Gradient(masked_to_used(builder, part, g), narrowed(builder, g.used, is_chosen))

    def simplified(self, builder: Builder, node: Node) -> Node | None:
        """An extreme need not go through the repeats of a broadcast."""
        (x,) = node.inputs
        if self.kind == "sum" or not x.is_a(Broadcast):
            return None
        (source,) = x.inputs
        return builder.broadcast(builder.reduce(self.kind, source, self.axes if source.shape else ()), node.shape)

    def masked(self, masks: Masks, node: Node) -> Node:
        """Weights that are reduced over heads, say, are still weights. Reduced over keys, they are not."""
        x, builder = node.inputs[0], masks.builder
        if not (mask := masks.of_weight(x)) or len(x.shape) - 1 in self.axes:
            return node
        is_unmasked = any_along(builder, builder.broadcast(mask.is_unmasked, x.shape), self.axes)
        return masks.record(node, mask._replace(is_unmasked=is_unmasked))
