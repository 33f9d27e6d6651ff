"""Replaces each `Grad` by one reverse sweep. The sweep is written in the same primitives, so gradients nest."""

from __future__ import annotations

import collections

from ricci.lang.frontend.source import Span
from ricci.lang.ir.builder import Pass
from ricci.lang.ir.primitives.autodiff import Grad, Variable
from ricci.lang.ir.primitives.gradients import Gradient
from ricci.lang.ir.ssa import Node, Program
from ricci.lang.ir.sweep import Sweep


class _Differentiator(Pass):
    removes = (Grad,)

    def __init__(self, span: Span) -> None:
        super().__init__(span)
        # All three are by `Variable.group`.
        self.starts: dict[int, int] = {}  # the position of the first variable
        self.variables: dict[int, list[Node]] = collections.defaultdict(list)
        self.sweeps: dict[int, Sweep] = {}

    def visit(self, node: Node) -> Node:
        if isinstance(node.primitive, Variable):
            self.starts.setdefault(node.primitive.group, len(self.nodes))
            self.variables[node.primitive.group].append(node)
        if not node.is_a(Grad):
            return self.append(node)
        loss, variable = node.inputs
        assert isinstance(variable.primitive, Variable)
        group = variable.primitive.group
        if group not in self.sweeps:
            self.sweeps[group] = sweep = Sweep(self, self.nodes[self.starts[group] :], self.variables[group])
            if loss in sweep.active:
                sweep.add(loss, Gradient(self.constant(1, loss.dtype)))
            sweep.run()
            self.span = node.span
        total = self.sweeps[group].total(variable)
        return total.value if total else self.constant(0, node.dtype, node.shape)


def differentiate(program: Program) -> Program:
    return _Differentiator.run(program)
