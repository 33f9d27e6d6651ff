"""The primitive that combines values over several processes."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.ir.primitives.base import NumPyFunction, Primitive, WithBody, one_or_several
from ricci.lang.ir.primitives.gradients import Gradient
from ricci.lang.ir.primitives.sources import label_of
from ricci.lang.ir.ssa import Node, Program, Type

if TYPE_CHECKING:
    from ricci.lang.ir.builder import Builder
    from ricci.lang.ir.ranks import Claims, Ranks


@dataclass(frozen=True)
class AllSum(Primitive):
    """Adds each input up over the ranks, in its accumulator's type. It has several only after `buckets.py`."""

    ranks: Ranks = field(repr=False)
    name = "all_sum"

    def accepts(self, *inputs: Node) -> bool:
        return len({DTYPES[x.dtype].accumulator for x in inputs}) == 1 and inputs[0].dtype != "bool"

    def shape_rule(self, *inputs: Node) -> list[Type]:
        return [Type(DTYPES[x.dtype].accumulator, x.shape) for x in inputs]

    def numpy(self, node: Node) -> NumPyFunction:
        starts = list(itertools.accumulate(x.size for x in node.inputs[:-1]))

        def all_sum(*values: Any) -> list[Any]:
            self.ranks.add_up(bucket := np.concatenate(values, axis=None))
            return [part.reshape(x.shape) for part, x in zip(np.split(bucket, starts), node.inputs, strict=True)]

        return one_or_several(node, all_sum)

    def gradient(self, builder: Builder, node: Node, position: int, g: Gradient) -> Gradient:
        """Every rank's loss depends on this rank's input, and an element is used if any of them uses it."""
        used = g.used and builder.cast(builder.add(self, builder.cast(g.used, "i32")), "bool")
        return Gradient(builder.cast(builder.add(self, g.value), node.inputs[0].dtype), used)


def all_sums(nodes: list[Node]) -> list[Node]:
    """Those among the nodes, and in their bodies."""
    bodies = [node.primitive.body for node in nodes if isinstance(node.primitive, WithBody)]
    return [node for node in nodes if node.is_a(AllSum)] + [x for body in bodies for x in all_sums(body.nodes)]


def ranks_of(program: Program) -> Ranks | None:
    """None if it needs no other rank."""
    return next((x.primitive.ranks for x in all_sums(program.nodes) if isinstance(x.primitive, AllSum)), None)


def claims_of(name: str, program: Program, back_end: str) -> Claims:
    """What must be the same on all ranks, from the likeliest difference on."""
    return (
        f"calls `{name}`",
        *(f"passes {x.type} for `{label_of(x)}`" for x in program.inputs),
        f"runs it with {back_end}",
        *(f"adds up {x.type}" for node in all_sums(program.nodes) for x in node.inputs),
    )
