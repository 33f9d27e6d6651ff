"""Takes a convolution's pixels in another order, so that TMA can read its windows where they lie.

A box cannot run from one row of an image into the next, and few widths are multiples of a box. But a batch often is,
and neither the rows of a product nor the terms of its sums need any particular order. So the batch goes innermost.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.gpu import tma
from ricci.lang.gpu.flatten import Flattener
from ricci.lang.gpu.indices import strides_of
from ricci.lang.gpu.operations import Matmul, Ref

Axes = list[tuple[int, int]]  # extents and strides, outermost first


def reordered(flat: Flattener, inputs: Sequence[Ref], sizes: Matmul) -> tuple[list[Ref], Axes]:
    """The operands and their masks, and the view that puts the product's rows back in order.

    The pixels are the left operand's rows in a convolution, and the right one's k in the gradient of its filters.
    """
    _, m, n, k, *_ = sizes
    in_order = [(sizes.batch * m * sizes.pitch, 1)]
    for side, axis in ((0, tma.LINE), (1, tma.K)):
        if sizes.batch > 1 or inputs[side].op.size >= sizes.lines(side) * k or _is_readable(inputs[side], sizes, side):
            continue
        locate = functools.partial(tma.operand_index, inputs[side].views, sizes, side)
        found, _ = tma.factors(locate, (1, sizes.lines(side), k)) or ([], 0)
        parts = sorted(((part.extent, part.step) for part in found if part.axis == axis), key=lambda part: -part[1])
        order = parts[1:] + parts[:1]
        views = ([(m, k), *order], [*_times(order, n), (n, 1)]) if side else ([*_times(order, k), (k, 1)], [(k * n, 1)])
        turned = [flat.viewed(x, views[at % 2]) for at, x in enumerate(inputs)]
        if parts and all(_is_readable(turned[each], sizes, each) for each in {0, side}):
            *others, first = zip((extent for extent, _ in order), strides_of([x for x, _ in order]), strict=True)
            return turned, in_order if side else [*_times([first, *others], sizes.pitch), (sizes.pitch, 1)]
    return list(inputs), in_order


def _times(axes: Axes, factor: int) -> Axes:
    return [(extent, stride * factor) for extent, stride in axes]


def _is_readable(operand: Ref, sizes: Matmul, side: int) -> bool:
    return not isinstance(tma.operand_map(operand.views, sizes, side, DTYPES[operand.op.dtype].itemsize), str)
