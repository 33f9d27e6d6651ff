"""Sliding windows, and the convolution, which is a matrix product of those. Images are `[B, H, W, C]`."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ricci.lang.ir.primitives.base import NumPyFunction, Primitive
from ricci.lang.ir.primitives.gradients import Gradient, added, any_along, mask_of
from ricci.lang.ir.primitives.layout import Flip
from ricci.lang.ir.ssa import Node, Shape, Type, with_extent

if TYPE_CHECKING:
    from ricci.lang.ir.builder import Builder

Pair = tuple[int, int]  # for the height, and for the width


@dataclass(frozen=True)
class Windows(Primitive):
    """A view of `[B, places down, places across, window's height, window's width, C]`."""

    size: Pair
    stride: Pair
    dilation: Pair = (1, 1)
    name = "windows"
    is_view = True

    def reach(self, at: int) -> int:
        return self.dilation[at] * (self.size[at] - 1) + 1

    def places(self, at: int, extent: int) -> int:
        return (extent - self.reach(at)) // self.stride[at] + 1

    def covers(self, at: int, extent: int, margin: int) -> bool:
        """Whether some window has each element of that axis, leaving out a margin at both ends."""
        count, stride, dilation = self.places(at, extent), self.stride[at], self.dilation[at]
        if stride == 1:
            return dilation <= count or self.size[at] == 1
        return dilation == 1 and stride <= self.size[at] and (count - 1) * stride + self.size[at] >= extent - margin

    def strides(self, own: Shape) -> Shape:
        """From those of the images."""
        moves = (step * own[1 + at] for steps in (self.stride, self.dilation) for at, step in enumerate(steps))
        return own[0], *moves, own[3]

    def accepts(self, x: Node) -> bool:
        return len(x.shape) == 4

    def shape_rule(self, x: Node) -> Type:
        batch, height, width, channels = x.shape
        return Type(x.dtype, (batch, self.places(0, height), self.places(1, width), *self.size, channels))

    def numpy(self, node: Node) -> NumPyFunction:
        def view(x: Any) -> Any:
            return np.lib.stride_tricks.as_strided(x, node.shape, self.strides(x.strides), writeable=False)

        return view

    def gradient(self, builder: Builder, node: Node, position: int, g: Gradient) -> Gradient:
        """Goes from `[B, down, across, height, width, C]` to `[B, H, across, width, C]`, and then to the images."""
        shape = node.inputs[0].shape
        for at in range(2):
            is_whole = not g.used and self.covers(at, shape[1 + at], 0)
            whole = Gradient(g.value, mask_of(builder, g) or builder.constant(True, "bool", g.value.shape))
            parts = (self._placed(builder, x, at, shape[1 + at]) for x in whole if x)
            g = functools.reduce(functools.partial(added, builder), map(Gradient, *parts))
            g = Gradient(g.value) if is_whole else g
        return g

    def _placed(self, builder: Builder, x: Node, at: int, extent: int) -> list[Node]:
        """Terms that add up to the images, along one axis. The places in a window are axis 3 of `x`."""
        axis, size, stride = 1 + at, self.size[at], self.stride[at]
        others = x.shape[:3] + x.shape[4:]
        if (stride, self.dilation[at]) == (size, 1):  # the windows lie side by side
            order = [0, 1, 2, *range(4, len(x.shape))]
            joined = builder.transpose(x, [*order[: axis + 1], 3, *order[axis + 1 :]])
            joined = builder.reshape(joined, with_extent(others, axis, others[axis] * size))
            return [_spread(builder, joined, axis, 1, 0, extent)]
        rows = (builder.reshape(builder.slice(x, 3, place, 1), others) for place in range(size))
        return [
            _spread(builder, row, axis, stride, place * self.dilation[at], extent) for place, row in enumerate(rows)
        ]


def _spread(builder: Builder, x: Node, axis: int, stride: int, start: int, extent: int) -> Node:
    """Zeros of that extent, with element `i` of `x` at `start + i * stride` if that is inside."""
    apart = builder.pad(builder.reshape(x, (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :])), axis + 1, 0, stride - 1)
    length = x.shape[axis] * stride
    return builder.pad(builder.reshape(apart, with_extent(x.shape, axis, length)), axis, start, extent - start - length)


def padded(builder: Builder, x: Node, padding: Pair, fill: float = 0) -> Node:
    for axis, amount in enumerate(padding, 1):
        x = builder.pad(x, axis, amount, amount, fill)
    return x


@dataclass(frozen=True)
class Convolution(Primitive):
    """The filters are `[O, height, width, C / groups]`. It has no NumPy meaning, since `simplify` makes it a product.

    It lasts that long for its gradient: that of the images is another convolution, so no windows are ever stored.
    """

    windows: Windows
    padding: Pair
    groups: int
    name = "convolution"

    def accepts(self, x: Node, w: Node) -> bool:
        fits = len(x.shape) == 4 and w.shape[1:] == (*self.windows.size, x.shape[3] // self.groups)
        return fits and x.is_float and x.dtype == w.dtype and not w.shape[0] % self.groups

    def shape_rule(self, x: Node, w: Node) -> Type:
        places = (self.windows.places(at, x.shape[1 + at] + 2 * self.padding[at]) for at in range(2))
        return Type(x.dtype, (x.shape[0], *places, w.shape[0]))

    def _by_group(self, builder: Builder, x: Node) -> Node:
        """`[groups, B * H * W, the rest]`, for images or for their windows."""
        rows, width = math.prod(x.shape[:3]), x.shape[-1] // self.groups
        split = builder.reshape(x, (rows, math.prod(x.shape[3:-1]), self.groups, width))
        if self.groups == 1:
            return builder.reshape(x, (rows, x.size // rows))
        return builder.reshape(
            builder.transpose(split, [2, 0, 1, 3]), (self.groups, rows, x.size // rows // self.groups)
        )

    def _product(self, builder: Builder, windows: Node, w: Node, mask: Node | None = None) -> Node:
        left, batch = self._by_group(builder, windows), () if self.groups == 1 else (self.groups,)
        right = builder.matrix_transpose(builder.reshape(w, (*batch, w.shape[0] // self.groups, left.shape[-1])))
        product = builder.matmul(left, right, mask and self._by_group(builder, mask))
        product = builder.transpose(product, [1, 0, 2]) if batch else product
        return builder.reshape(product, (*windows.shape[:3], w.shape[0]))

    def _windows_of(self, builder: Builder, x: Node) -> Node:
        return builder.add(self.windows, padded(builder, x, self.padding))

    def simplified(self, builder: Builder, node: Node) -> Node:
        return self._product(builder, self._windows_of(builder, node.inputs[0]), node.inputs[1])

    def gradient(self, builder: Builder, node: Node, position: int, g: Gradient) -> Gradient:
        (x, w), mask = node.inputs, mask_of(builder, g)
        if position == 0:
            return self._image_gradient(builder, x, w, g)
        left, left_mask = (each and builder.matrix_transpose(self._by_group(builder, each)) for each in (g.value, mask))
        assert left
        value = builder.matmul(left, self._by_group(builder, self._windows_of(builder, x)), left_mask)
        used = mask and builder.reshape(any_along(builder, mask, [0, 1, 2]), (w.shape[0], 1, 1, 1))
        return Gradient(builder.reshape(value, w.shape), used)

    def _image_gradient(self, builder: Builder, x: Node, w: Node, g: Gradient) -> Gradient:
        windows, groups, true = self.windows, self.groups, builder.constant(True, "bool")

        def windows_of(y: Node) -> Node:
            for at in range(2):
                extra = windows.reach(at) - 1
                y = _spread(builder, y, 1 + at, windows.stride[at], extra - self.padding[at], x.shape[1 + at] + extra)
            return builder.add(Windows(windows.size, (1, 1), windows.dilation), y)

        turned = builder.add(
            Flip(2), builder.reshape(w, (groups, w.shape[0] // groups, math.prod(windows.size), w.shape[3]))
        )
        turned = builder.reshape(
            builder.transpose(turned, [0, 3, 2, 1]), (x.shape[3], *windows.size, w.shape[0] // groups)
        )
        # The zeros that `_spread` adds are masked too, or they would take a NaN from the filters.
        mask = builder.broadcast(g.used or true, g.value.shape)
        value = self._product(builder, windows_of(g.value), turned, windows_of(mask))
        margins = enumerate(self.padding)
        if not g.used and all(windows.covers(at, x.shape[1 + at] + 2 * margin, margin) for at, margin in margins):
            return Gradient(value)
        by_group = any_along(builder, builder.reshape(mask, (*mask.shape[:3], groups, w.shape[0] // groups)), [4])
        used = any_along(builder, windows_of(builder.reshape(by_group, by_group.shape[:4])), [3, 4])
        used = builder.broadcast(builder.reshape(used, (*x.shape[:3], groups, 1)), (*x.shape[:3], groups, w.shape[3]))
        return Gradient(value, builder.reshape(used, x.shape))
