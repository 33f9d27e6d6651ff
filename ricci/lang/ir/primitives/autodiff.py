"""The primitives that tell the gradient pass what to do. Only `Barrier` is left after `simplify`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ricci.lang.frontend.diagnostics import Problem
from ricci.lang.ir.primitives.base import NumPyFunction, Primitive
from ricci.lang.ir.primitives.gradients import (
    Gradient,
    viewed,
)
from ricci.lang.ir.primitives.masking import Masks
from ricci.lang.ir.primitives.sources import number_in
from ricci.lang.ir.ssa import Node, Program, Type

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

    def simplified(self, builder: Builder, node: Node) -> Node | None:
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


class Transparent(_Identity):
    """Changes neither values, gradients nor masks."""

    def gradient(self, builder: Builder, node: Node, position: int, g: Gradient) -> Gradient:
        return g

    def masked(self, masks: Masks, node: Node) -> Node:
        return masks.record(node, masks.of(node.inputs[0]))

    def keeps_constant(self, node: Node) -> bool:
        return True


@dataclass(frozen=True)
class Checkpoint(Transparent):
    """Marks an argument or a result of `checkpoint`. A sweep computes the nodes between those again."""

    region: object = field(repr=False)  # shared by the marks of one call
    is_result: bool
    name = "checkpoint"


@dataclass(frozen=True)
class Barrier(Transparent):
    """Starts a recomputation, and keeps it from being shared with the first computation, or run beside it."""

    number: int  # tells recomputations apart
    name = "barrier"

    def simplified(self, builder: Builder, node: Node) -> Node | None:
        return None if number_in(node) is None else node.inputs[0]


@dataclass(frozen=True)
class OwnGradient(Primitive):
    """Passes on the results of a function that names its gradient. The inputs are those, and then its arguments."""

    function: str
    count: int  # of the results
    # Gives the gradient's program, from the results' gradients, the results and the arguments. It is made only if it
    # is needed, since it may call the function again.
    backward: Callable[[], Program] = field(repr=False)
    labels: tuple[str, ...] = field(repr=False)  # of the arguments
    outputs: tuple[int, ...] = field(repr=False)  # the argument that each output of `backward` is the gradient of
    name = "own_gradient"
    is_free = True

    def accepts(self, *inputs: Node) -> bool:
        return len(inputs) == self.count + len(self.labels)

    def shape_rule(self, *inputs: Node) -> list[Type]:
        return [x.type for x in inputs[: self.count]]

    def masked(self, masks: Masks, node: Node) -> Node:
        return masks.record(node, masks.of(node.inputs[0]))

    def gradients(
        self, builder: Builder, node: Node, wanted: Sequence[int], gs: Sequence[Gradient | None]
    ) -> Iterator[tuple[int, Gradient]]:
        if missing := [self.labels[at - self.count] for at in wanted if at - self.count not in self.outputs]:
            hint = "Give one from its `with grad` function, or put that argument in `stop_grad`."
            raise Problem(f"`{self.function}` has no gradient for `{missing[0]}`", node.span, hint)
        values = [g.value if g else builder.constant(0, *type) for g, type in zip(gs, node.results, strict=True)]
        backward = self.backward()
        copies = builder.inlined(backward, [*values, *builder.results(node), *node.inputs[self.count :]])
        return ((at, Gradient(copies[backward.outputs[self.outputs.index(at - self.count)]])) for at in wanted)


class Grad(Primitive):
    """The gradient of a scalar for one `Variable`. It has no NumPy meaning, since `differentiate` replaces it."""

    name = "gradient"
    is_free = True

    def accepts(self, loss: Node, variable: Node) -> bool:
        return loss.is_float and not loss.shape and variable.is_a(Variable)

    def shape_rule(self, loss: Node, variable: Node) -> Type:
        return variable.type
