"""The primitives that tell the gradient pass what to do. None is left after `simplify`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ricci.lang.ir.primitives.base import NumPyFunction, Primitive
from ricci.lang.ir.primitives.gradients import (
    Gradient,
    viewed,
)
from ricci.lang.ir.primitives.masking import Masks
from ricci.lang.ir.ssa import Node, Type

if TYPE_CHECKING:
    from ricci.lang.ir.builder import Builder


class _Identity(Primitive):
    is_free = is_view = True

    def accepts(self, x: Node) -> bool:
        return True

    def shape_rule(self, x: Node) -> Type:
        return x.type

    def numpy(self, node: Node) -> NumPyFunction:
        return lambda x: x

    def simplified(self, builder: Builder, node: Node) -> Node:
        return node.inputs[0]


@dataclass(frozen=True)
class Variable(_Identity):
    """Marks an array that a `grad` differentiates for."""

    group: int  # shared by the variables of one `grad`
    name = "variable"

    def gradient(self, builder: Builder, node: Node, position: int, g: Gradient) -> Gradient:
        return viewed(builder, g, lambda each: each)

    def masked(self, masks: Masks, node: Node) -> Node:
        mask = masks.of(node.inputs[0])
        return masks.record(node, mask._replace(has_gradient=mask.is_weight) if mask else None)


class StopGrad(_Identity):
    """Its input, with no gradient through it."""

    name = "stop_grad"

    def masked(self, masks: Masks, node: Node) -> Node:
        return masks.record(node, masks.of(node.inputs[0]))


class Grad(Primitive):
    """The gradient of a scalar for one `Variable`. It has no NumPy meaning, since `differentiate` replaces it."""

    name = "gradient"
    is_free = True

    def accepts(self, loss: Node, variable: Node) -> bool:
        return loss.is_float and not loss.shape and variable.is_a(Variable)

    def shape_rule(self, loss: Node, variable: Node) -> Type:
        return variable.type
