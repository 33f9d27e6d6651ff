"""The primitives that have no inputs."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.ir.primitives.base import NumPyFunction, Primitive
from ricci.lang.ir.ssa import Node, Shape, Type

if TYPE_CHECKING:
    pass


@dataclass(frozen=True)
class Input(Primitive):
    """An argument of the program, or of a body. It has no NumPy meaning, since the caller gives its value."""

    label: str  # for messages; two may be equal, as those of the keys "a.b" and "a", "b" are
    position: int = field(repr=False)
    dtype: str = field(repr=False)
    shape: Shape = field(repr=False)
    name = "input"
    is_free = True

    def accepts(self) -> bool:
        return True

    def shape_rule(self) -> Type:
        return Type(self.dtype, self.shape)


@dataclass(frozen=True, eq=False)
class Constant(Primitive):
    """A scalar."""

    value: float
    dtype: str = field(repr=False)
    name = "constant"
    is_free = True

    def accepts(self) -> bool:
        return type(self.value) is DTYPES[self.dtype].python

    def shape_rule(self) -> Type:
        return Type(self.dtype, ())

    def numpy(self, node: Node) -> NumPyFunction:
        return functools.partial(np.array, self.value, DTYPES[self.dtype].held_as)

    # Values are compared as text, which tells -0.0 from 0.0 and makes NaN equal itself.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and (self.dtype, repr(self.value)) == (other.dtype, repr(other.value))

    def __hash__(self) -> int:
        return hash(repr(self.value))


@dataclass(frozen=True)
class Iota(Primitive):
    """0, 1, ..., count - 1."""

    count: int = field(repr=False)
    name = "iota"

    def accepts(self) -> bool:
        return True

    def shape_rule(self) -> Type:
        return Type("i32", (self.count,))

    def numpy(self, node: Node) -> NumPyFunction:
        return functools.partial(np.arange, self.count, dtype=np.int32)


def number_in(node: Node) -> float | None:
    """The value of a constant, also behind broadcasts, reshapes and casts to a float."""
    while node.primitive.keeps_constant(node):
        node = node.inputs[0]
    return float(node.primitive.value) if isinstance(node.primitive, Constant) else None


def label_of(node: Node) -> str:
    """How a message names an input."""
    assert isinstance(node.primitive, Input)
    return node.primitive.label
