"""Describes a chain of views as a tensor map, so that TMA can read an operand where it lies."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ricci.lang.gpu.indices import ZERO, Index, View, through, variable
from ricci.lang.gpu.operations import Matmul
from ricci.lang.gpu.plan import WIDEST_ACCESS

MAX_RANK = 5
LINE_BYTES = 128  # that are swizzled together, which is also how much of k one stage holds
BATCH, LINE, K = range(3)  # the axes of a matmul's operand. A line is a row of the left one, or a column of the right.
_FEWEST_LINES = 64  # in a box


class Factor(NamedTuple):
    """A part of an axis that has one stride, as the head has in a merged axis of heads and channels."""

    axis: int
    extent: int
    step: int  # along the axis
    stride: int  # in memory, in elements

    def coordinate(self, place: Sequence[Index], extents: Sequence[int]) -> Index:
        """The outermost part of an axis does not wrap around, so that TMA gives zeros past the end."""
        quotient = place[self.axis] // self.step
        return quotient if self.extent * self.step == extents[self.axis] else quotient % self.extent


def factors(locate: Callable[..., Index], extents: Sequence[int]) -> tuple[list[Factor], int] | None:
    """Splits the axes until `locate` is linear in their parts. Gives those and an offset, or None if it never is."""
    parts = [Factor(axis, extent, 1, 0) for axis, extent in enumerate(extents) if extent > 1]
    while True:
        variables = [variable(part.extent) for part in parts]
        named = {each.terms[0][0]: part for each, part in zip(variables, parts, strict=True)}
        place = [ZERO] * len(extents)
        for each, part in zip(variables, parts, strict=True):
            place[part.axis] += each * part.step
        index = inner = locate(*place)
        divisor = 0
        while derived := next((atom for atom, _ in inner.terms if atom.operand), None):
            assert derived.operand
            inner, divisor = derived.operand, derived.number
        if not divisor:
            strides = dict(index.terms)
            return [part._replace(stride=strides.get(atom, 0)) for atom, part in named.items()], index.constant
        splits = [(named[atom], divisor // stride) for atom, stride in inner.terms if divisor % stride == 0]
        splits = [(part, at) for part, at in splits if 1 < at < part.extent and part.extent % at == 0]
        if not splits:
            return None
        part, at = splits[0]
        parts.remove(part)
        parts += [part._replace(extent=at), part._replace(extent=part.extent // at, step=part.step * at)]


def operand_index(views: Sequence[View], sizes: Matmul, side: int, batch: Index, line: Index, k: Index) -> Index:
    """Where an element of a matmul's operand is. `side` is 0 for the left one."""
    lines = sizes.lines(side)
    return through(views, batch * (lines * sizes.k) + (k * lines + line if side else line * sizes.k + k))


class OperandMap(NamedTuple):
    dimensions: list[Factor]  # innermost first. A box spans the first two: a line and k, in either order.
    offset: int

    @property
    def is_k_major(self) -> bool:
        return self.dimensions[0].axis == K

    def box_lines(self, lines: int, tile_lines: int) -> int:
        """A box must not run from one part of a merged axis into the next."""
        is_whole = self.dimensions[1].extent == lines or self.dimensions[1].extent % tile_lines == 0
        return tile_lines if self.is_k_major and is_whole else _FEWEST_LINES


def operand_map(views: Sequence[View], sizes: Matmul, side: int, itemsize: int) -> OperandMap | str:
    """How TMA loads an operand for `wgmma`, or the reason why it cannot."""
    extents = sizes.batch, sizes.lines(side), sizes.k
    found = factors(lambda *place: operand_index(views, sizes, side, *place), extents)
    parts, offset = found or ([], 0)
    parts = [part for part in parts if part.stride or part.axis != BATCH]
    tiled = sorted((part for part in parts if part.axis != BATCH and part.step == 1), key=lambda part: part.stride)
    if not found or len(parts) > MAX_RANK or tiled[0].stride != 1 or not all(part.stride for part in parts):
        return "has a layout that no tensor map describes"
    if itemsize == 4 and tiled[0].axis != K:
        return "is f32, and is not contiguous along the inner axis"
    runs = {LINE: _FEWEST_LINES, K: LINE_BYTES // itemsize}
    if short := [part for part in tiled if part.extent < extents[part.axis] and part.extent % runs[part.axis]]:
        return f"has a merged axis with runs of {short[0].extent}, which is no multiple of {runs[short[0].axis]}"
    dimensions = tiled + sorted((part for part in parts if part not in tiled), key=lambda part: part.stride)
    if math.gcd(offset, *(part.stride for part in dimensions[1:])) * itemsize % WIDEST_ACCESS:
        return f"has rows that are not aligned to {WIDEST_ACCESS} bytes"
    return OperandMap(dimensions, offset)
