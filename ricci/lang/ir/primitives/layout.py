"""The primitives that only move elements."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from ricci.lang.ir.primitives.base import NumPyFunction, Primitive
from ricci.lang.ir.primitives.gradients import (
    Gradient,
    SliceGradient,
    summed_to,
    viewed,
)
from ricci.lang.ir.primitives.masking import Mask, Masks
from ricci.lang.ir.ssa import Node, Shape, Type, broadcasts_to, with_extent

if TYPE_CHECKING:
    from ricci.lang.ir.builder import Builder


class _View(Primitive):
    is_view = True

    def masked(self, masks: Masks, node: Node) -> Node:
        return masks.moved(node)

    def simplified(self, builder: Builder, node: Node) -> Node | None:
        """Any view of a broadcast scalar is another broadcast. So is a mask's, which is then cheaper to reduce."""
        (x,) = node.inputs
        if not x.is_a(Broadcast) or (x.inputs[0].shape and x.dtype != "bool"):
            return None
        source = self.before_broadcast(builder, x.inputs[0], x.shape) if x.inputs[0].shape else x.inputs[0]
        return source and builder.broadcast(source, node.shape)

    def before_broadcast(self, builder: Builder, source: Node, shape: Shape) -> Node | None:
        """What broadcasts to this view of `source`, once that is broadcast to `shape`. None if nothing does."""
        return None


@dataclass(frozen=True)
class Broadcast(_View):
    """Repeats a scalar, or axes of size 1."""

    shape: Shape = field(repr=False)
    name = "broadcast"
    is_free = True

    def accepts(self, x: Node) -> bool:
        return broadcasts_to(x.shape, self.shape)

    def shape_rule(self, x: Node) -> Type:
        return Type(x.dtype, self.shape)

    def numpy(self, node: Node) -> NumPyFunction:
        return functools.partial(np.broadcast_to, shape=self.shape)

    def gradient(self, builder: Builder, node: Node, position: int, g: Gradient) -> Gradient:
        return summed_to(builder, g, node.inputs[0].shape)

    def simplified(self, builder: Builder, node: Node) -> Node | None:
        (x,) = node.inputs
        return builder.broadcast(x.inputs[0], self.shape) if x.is_a(Broadcast) else None

    def keeps_constant(self, node: Node) -> bool:
        return True


@dataclass(frozen=True)
class Reshape(_View):
    shape: Shape = field(repr=False)
    name = "reshape"
    is_free = True

    def accepts(self, x: Node) -> bool:
        return x.size == math.prod(self.shape)

    def shape_rule(self, x: Node) -> Type:
        return Type(x.dtype, self.shape)

    def numpy(self, node: Node) -> NumPyFunction:
        return operator.methodcaller("reshape", self.shape)

    def gradient(self, builder: Builder, node: Node, position: int, g: Gradient) -> Gradient:
        return viewed(builder, g, lambda each: builder.reshape(each, node.inputs[0].shape))

    def simplified(self, builder: Builder, node: Node) -> Node | None:
        (x,) = node.inputs
        if not x.shape:
            return builder.broadcast(x, self.shape)
        return builder.reshape(x.inputs[0], self.shape) if x.is_a(Reshape) else super().simplified(builder, node)

    def before_broadcast(self, builder: Builder, source: Node, shape: Shape) -> Node | None:
        """Each new axis must lie within one run of axes that are all repeated, or all not."""
        axes = [(extent, own == 1) for extent, own in zip(shape, source.shape, strict=True) if extent > 1]
        runs = itertools.groupby(axes, operator.itemgetter(1))
        left, is_repeated, extents = 1, False, []
        for extent in self.shape:
            if left == 1 < extent:
                is_repeated, run = next(runs)
                left = math.prod(each for each, _ in run)
            if left % extent:
                return None
            left //= extent
            extents.append(1 if is_repeated else extent)
        return builder.reshape(source, tuple(extents))

    def keeps_constant(self, node: Node) -> bool:
        return True


@dataclass(frozen=True)
class Transpose(_View):
    order: tuple[int, ...]  # the input's axis for each of the result's
    name = "transpose"

    def accepts(self, x: Node) -> bool:
        return sorted(self.order) == list(range(len(x.shape)))

    def shape_rule(self, x: Node) -> Type:
        return Type(x.dtype, tuple(x.shape[axis] for axis in self.order))

    def numpy(self, node: Node) -> NumPyFunction:
        return operator.methodcaller("transpose", self.order)

    def gradient(self, builder: Builder, node: Node, position: int, g: Gradient) -> Gradient:
        inverse = [self.order.index(axis) for axis in range(len(self.order))]
        return viewed(builder, g, lambda each: builder.transpose(each, inverse))

    def simplified(self, builder: Builder, node: Node) -> Node | None:
        (x,) = node.inputs
        if isinstance(x.primitive, Transpose):
            return builder.transpose(x.inputs[0], [x.primitive.order[axis] for axis in self.order])
        return super().simplified(builder, node)

    def before_broadcast(self, builder: Builder, source: Node, shape: Shape) -> Node:
        return builder.add(self, source)


@dataclass(frozen=True)
class Slice(_View):
    axis: int
    start: int
    length: int = field(repr=False)
    name = "slice"

    def accepts(self, x: Node) -> bool:
        return 0 <= self.axis < len(x.shape) and 0 <= self.start <= x.shape[self.axis] - self.length

    def shape_rule(self, x: Node) -> Type:
        return Type(x.dtype, with_extent(x.shape, self.axis, self.length))

    def numpy(self, node: Node) -> NumPyFunction:
        return operator.itemgetter((*[slice(None)] * self.axis, slice(self.start, self.start + self.length)))

    def gradient(self, builder: Builder, node: Node, position: int, g: Gradient) -> SliceGradient:
        return SliceGradient(self.axis, self.start, g)

    def before_broadcast(self, builder: Builder, source: Node, shape: Shape) -> Node:
        return builder.add(self, source) if source.shape[self.axis] > 1 else source


@dataclass(frozen=True)
class Flip(_View):
    axis: int
    name = "flip"

    def accepts(self, x: Node) -> bool:
        return 0 <= self.axis < len(x.shape)

    def shape_rule(self, x: Node) -> Type:
        return x.type

    def numpy(self, node: Node) -> NumPyFunction:
        return functools.partial(np.flip, axis=self.axis)

    def gradient(self, builder: Builder, node: Node, position: int, g: Gradient) -> Gradient:
        return viewed(builder, g, lambda each: builder.add(self, each))


@dataclass(frozen=True)
class Pad(Primitive):
    axis: int
    before: int
    after: int
    fill: float
    name = "pad"

    def accepts(self, x: Node) -> bool:
        return 0 <= self.axis < len(x.shape) and min(self.before, self.after) >= 0

    def shape_rule(self, x: Node) -> Type:
        return Type(x.dtype, with_extent(x.shape, self.axis, self.before + x.shape[self.axis] + self.after))

    def numpy(self, node: Node) -> NumPyFunction:
        inside = *[slice(None)] * self.axis, slice(self.before, node.shape[self.axis] - self.after)

        def pad(x: Any) -> Any:
            whole = np.full(node.shape, self.fill, x.dtype)
            whole[inside] = x
            return whole

        return pad

    def gradient(self, builder: Builder, node: Node, position: int, g: Gradient) -> Gradient:
        length = node.inputs[0].shape[self.axis]
        return viewed(builder, g, lambda each: builder.slice(each, self.axis, self.before, length))


@dataclass(frozen=True)
class Concat(Primitive):
    axis: int
    name = "concat"

    def accepts(self, *parts: Node) -> bool:
        others = {Type(x.dtype, with_extent(x.shape, self.axis, 1)) for x in parts}
        return len(others) == 1 and all(0 <= self.axis < len(x.shape) for x in parts)

    def shape_rule(self, *parts: Node) -> Type:
        return Type(parts[0].dtype, with_extent(parts[0].shape, self.axis, sum(x.shape[self.axis] for x in parts)))

    def numpy(self, node: Node) -> NumPyFunction:
        return lambda *parts: np.concatenate(parts, self.axis)

    def gradients(
        self, builder: Builder, node: Node, wanted: Sequence[int], gs: Sequence[Gradient | None]
    ) -> Iterator[tuple[int, Gradient]]:
        (g,), lengths = gs, [x.shape[self.axis] for x in node.inputs]
        assert g
        starts = list(itertools.accumulate(lengths, initial=0))
        for position in wanted:
            view = functools.partial(builder.slice, axis=self.axis, start=starts[position], length=lengths[position])
            yield position, viewed(builder, g, view)

    def masked(self, masks: Masks, node: Node) -> Node:
        found = [mask for mask in map(masks.of, node.inputs) if mask]
        if len({mask.fill for mask in found}) != 1:
            return node
        builder = masks.builder
        no_mask = Mask(builder.constant(True, "bool"), 0)
        parts = [builder.broadcast((masks.of(x) or no_mask).is_unmasked, x.shape) for x in node.inputs]
        return masks.record(node, found[0]._replace(is_unmasked=builder.concat(parts, self.axis)))
