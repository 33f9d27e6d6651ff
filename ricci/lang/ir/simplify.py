"""Applies each primitive's `simplified` rule, shares what is computed twice, and drops what is not needed."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from ricci.lang.frontend.source import Span
from ricci.lang.ir.builder import Pass
from ricci.lang.ir.primitives.autodiff import Checkpoint, Grad, OwnGradient, StopGrad, Variable
from ricci.lang.ir.primitives.images import Convolution
from ricci.lang.ir.prune import pruned
from ricci.lang.ir.ssa import Node, Program


class _Simplifier(Pass):
    """It overrides `append`, so that the nodes that a rule adds are simplified too."""

    removes = (Grad, StopGrad, Variable, Checkpoint, OwnGradient, Convolution)

    def __init__(self, span: Span) -> None:
        super().__init__(span)
        self.known: dict[Hashable, Node] = {}

    def replacements(self, node: Node) -> Sequence[Node] | None:
        return node.inputs[: len(node.results)] if node.is_a(OwnGradient) else None

    def append(self, node: Node) -> Node:
        if simpler := node.primitive.simplified(self, node):
            return simpler
        if (key := (node.primitive, node.inputs)) not in self.known:
            self.known[key] = super().append(node)
        return self.known[key]


def simplify(program: Program) -> Program:
    return pruned(_Simplifier.run(program))
