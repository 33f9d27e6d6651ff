"""The primitives that go along the last axis in order."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from ricci.lang.ir.primitives.base import NumPyFunction, Primitive
from ricci.lang.ir.primitives.gradients import Gradient, varies
from ricci.lang.ir.primitives.layout import Flip
from ricci.lang.ir.ssa import Node, Type

if TYPE_CHECKING:
    from ricci.lang.ir.builder import Builder


class Cumsum(Primitive):
    name = "cumsum"

    def accepts(self, x: Node) -> bool:
        return bool(x.shape) and x.dtype != "bool"

    def shape_rule(self, x: Node) -> Type:
        return x.type

    def numpy(self, node: Node) -> NumPyFunction:
        return lambda x: np.cumsum(x, -1, np.float64 if node.is_float else x.dtype).astype(x.dtype, copy=False)

    def gradient(self, builder: Builder, node: Node, position: int, g: Gradient) -> Gradient:
        last, used, m = len(node.shape) - 1, g.used, builder.map
        if used and varies(used, [last]):
            places = builder.places(node.shape[last], last, last + 1)
            used = m("less_equal", places, builder.reduce("max", m("where", used, places, -1), [last]))
        return Gradient(builder.add(Flip(last), builder.add(self, builder.add(Flip(last), g.value))), used)


@dataclass(frozen=True)
class Argsort(Primitive):
    """Equal elements keep their order, and NaN counts as the largest. An i64 must be sorted by its halves."""

    is_descending: bool
    count: int = field(repr=False)  # of the first places, which are all that it gives
    name = "argsort"

    def accepts(self, x: Node) -> bool:
        return bool(x.shape) and x.dtype not in ("bool", "i64") and 0 < self.count <= x.shape[-1]

    def shape_rule(self, x: Node) -> Type:
        return Type("i32", (*x.shape[:-1], self.count))

    def numpy(self, node: Node) -> NumPyFunction:
        def order(x: Any) -> Any:
            if self.is_descending:
                return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
            return np.argsort(x, kind="stable")

        return lambda x: order(x)[..., : self.count].astype(np.int32)
