"""One reverse sweep, which asks each primitive for the gradients of its inputs."""

from __future__ import annotations

import collections
import dataclasses
import heapq
from collections.abc import Collection, Sequence

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.ir.builder import Builder
from ricci.lang.ir.primitives.autodiff import Barrier, Checkpoint, StopGrad
from ricci.lang.ir.primitives.base import Result
from ricci.lang.ir.primitives.gradients import Gradient, SliceGradient, added
from ricci.lang.ir.ssa import Node, Shape, broadcast_shapes, with_extent


def _without_overlaps(pieces: list[SliceGradient]) -> list[list[SliceGradient]]:
    """Sorts the gradients of slices along one axis into the fewest lists in which none overlap."""
    lists: list[list[SliceGradient]] = []
    ends: list[tuple[int, int]] = []  # a heap of where each list ends, with its number
    for piece in sorted(pieces, key=lambda each: each.start):
        number = heapq.heappop(ends)[1] if ends and ends[0][0] <= piece.start else len(lists)
        if number == len(lists):
            lists.append([])
        lists[number].append(piece)
        heapq.heappush(ends, (piece.stop, number))
    return lists


def _padded(builder: Builder, pieces: list[SliceGradient], node: Node) -> Gradient:
    """The gradient of `node` from those of its slices, which are in order, with zeros between them."""
    axis, m = pieces[0].axis, builder.map

    def joined(parts: list[Node], shape: Shape) -> Node:
        whole, end = [], 0
        for piece, part in zip(pieces, parts, strict=True):
            start, stop = piece.start, piece.stop
            if start > end:
                whole.append(builder.constant(0, part.dtype, with_extent(shape, axis, start - end)))
            whole.append(builder.broadcast(part, with_extent(shape, axis, stop - start)))
            end = stop
        if end < node.shape[axis]:
            whole.append(builder.constant(0, parts[0].dtype, with_extent(shape, axis, node.shape[axis] - end)))
        return builder.concat(whole, axis)

    value, first, end = joined([piece.gradient.value for piece in pieces], node.shape), pieces[0].start, pieces[-1].stop
    masks = [piece.gradient.used for piece in pieces]
    if any(masks) or end - first > sum(piece.stop - piece.start for piece in pieces):
        parts = [mask or builder.constant(True, "bool") for mask in masks]
        return Gradient(value, joined(parts, broadcast_shapes([(1,) * len(node.shape), *(x.shape for x in parts)])))
    if end - first == node.shape[axis]:
        return Gradient(value)
    places = builder.places(node.shape[axis], axis, len(node.shape))
    return Gradient(value, m("and", m("greater_equal", places, first), m("less", places, end)))


class Sweep:
    """One reverse sweep over `nodes`, which adds to `builder`. The gradient rule of a body makes one too.

    `add` the gradients of the outputs, `run`, and then ask for the `total` of each variable.
    """

    def __init__(self, builder: Builder, nodes: Sequence[Node], variables: Collection[Node]) -> None:
        self.builder, self.nodes, self.variables = builder, list(nodes), set(variables)
        self.active = set(variables)  # the nodes through which a variable can change a float
        for node in nodes:
            has_floats = node.is_float or any(DTYPES[dtype].is_float for dtype, _ in node.further_results)
            if has_floats and not node.is_a(StopGrad) and any(self.is_active(x, node) for x in node.inputs):
                self.active.add(node)
        self.gradients: dict[tuple[Node, int], Gradient] = {}  # by node, and by the index of its result
        # The gradients of slices, by axis. Padding them together saves an array of zeros for each.
        self.pieces: dict[Node, dict[int, list[SliceGradient]]] = collections.defaultdict(dict)
        self.recomputed: dict[Node, Node] = {}  # what gradient rules read in place of the nodes of a checkpoint
        self.regions: dict[object, int] = {}  # where each checkpoint starts, until it is recomputed
        for at, node in enumerate(nodes):
            if isinstance(node.primitive, Checkpoint) and not node.primitive.is_result:
                self.regions.setdefault(node.primitive.region, at)

    def is_active(self, x: Node, reader: Node) -> bool:
        """Whether a gradient goes from `reader` to its input `x`. A `Result` reads past an integer first result."""
        return x in self.active and (x.is_float or reader.is_a(Result))

    def add(self, node: Node, part: Gradient | SliceGradient, index: int = 0) -> None:
        if isinstance(part, SliceGradient):
            self.pieces[node].setdefault(part.axis, []).append(part)
        else:
            earlier = self.gradients.get((node, index))
            self.gradients[node, index] = added(self.builder, earlier, part) if earlier else part

    def total(self, node: Node) -> Gradient | None:
        """The gradient of the node's first result, or None where that is 0."""
        for pieces in self.pieces.pop(node, {}).values():
            for disjoint in _without_overlaps(pieces):
                self.add(node, _padded(self.builder, disjoint, node))
        return self.gradients.get((node, 0))

    def recompute(self, region: object, end: int) -> None:
        """Copies the checkpoint's nodes. Those that no gradient reads are dropped later."""
        builder, number = self.builder, len(self.builder.nodes)
        for node in self.nodes[self.regions.pop(region) : end + 1]:
            inputs, builder.span = tuple(self.recomputed.get(x, x) for x in node.inputs), node.span
            if not isinstance(mark := node.primitive, Checkpoint):
                self.recomputed[node] = builder.append(dataclasses.replace(node, inputs=inputs))
            elif mark.region is region and not mark.is_result:
                self.recomputed[node] = builder.add(Barrier(number), *inputs)
            else:
                self.recomputed[node] = inputs[0]

    def run(self) -> None:
        for at, node in reversed(list(enumerate(self.nodes))):
            self.builder.span = node.span
            further = (self.gradients.get((node, 1 + index)) for index in range(len(node.further_results)))
            gs = [self.total(node), *further]
            if not any(gs) or node in self.variables or node not in self.active:
                continue
            if isinstance(node.primitive, Result) and gs[0]:
                self.add(node.inputs[0], gs[0], node.primitive.index)
                continue
            if isinstance(mark := node.primitive, Checkpoint) and mark.is_result and mark.region in self.regions:
                self.recompute(mark.region, at)
            wanted = [position for position, x in enumerate(node.inputs) if self.is_active(x, node)]
            for position, part in node.primitive.gradients(self.builder, self.recomputed.get(node, node), wanted, gs):
                self.add(node.inputs[position], part)
