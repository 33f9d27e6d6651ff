"""The intermediate form: a straight line of nodes in SSA form, with every size known.

A node applies a primitive to earlier nodes. `primitives/` defines each one, and `builder.py` makes nodes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.frontend.source import Span

if TYPE_CHECKING:
    from ricci.lang.ir.primitives.base import Primitive

Shape = tuple[int, ...]


class Type(NamedTuple):
    dtype: str
    shape: Shape

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape) or ''}"


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One use of a primitive. As an input it stands for its first result, and `Result` nodes read the others."""

    primitive: Primitive
    inputs: tuple[Node, ...]
    dtype: str
    shape: Shape
    span: Span
    further_results: tuple[Type, ...] = ()

    @property
    def type(self) -> Type:
        return Type(self.dtype, self.shape)

    @property
    def results(self) -> tuple[Type, ...]:
        return self.type, *self.further_results

    @property
    def is_float(self) -> bool:
        return DTYPES[self.dtype].is_float

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def is_a(self, *primitives: PrimitiveClass) -> bool:
        return isinstance(self.primitive, primitives)


PrimitiveClass = type["Primitive"]


@dataclass(eq=False, repr=False)
class Program:
    """A whole function, or the body of a node."""

    inputs: list[Node]
    nodes: list[Node]  # the inputs first, and then each node after those that it reads
    outputs: list[Node]


def with_extent(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes))
    return tuple(map(max, zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)))


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    """Whether it is a scalar's, or differs from the target only in axes of size 1."""
    return not shape or (len(shape) == len(target) and all(a in (1, b) for a, b in zip(shape, target, strict=True)))
