"""Makes programs, and is the base of the passes that rewrite them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.frontend import limits
from ricci.lang.frontend.diagnostics import TooLarge, too_many_operations
from ricci.lang.frontend.source import Span
from ricci.lang.ir import verifier
from ricci.lang.ir.primitives.base import Primitive, Result, WithBody
from ricci.lang.ir.primitives.elementwise import ELEMENTWISE, Cast, Elementwise
from ricci.lang.ir.primitives.layout import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from ricci.lang.ir.primitives.lookups import Gather, Scatter
from ricci.lang.ir.primitives.matmul import Matmul
from ricci.lang.ir.primitives.reduce import Reduce
from ricci.lang.ir.primitives.sources import Constant, Input, Iota
from ricci.lang.ir.ssa import Node, PrimitiveClass, Program, Shape, Type, with_extent


class Builder:
    """`add` applies any primitive. The methods after it are short forms, which leave out what would change nothing."""

    removes: ClassVar[tuple[PrimitiveClass, ...]] = ()  # primitives that the verifier must not find in the result

    def __init__(self, span: Span) -> None:
        self.inputs: list[Node] = []
        self.nodes: list[Node] = []
        self.span = span  # of whatever is added next
        self.operations = 0

    def finish(self, outputs: Sequence[Node]) -> Program:
        """The program that gives these outputs, without the nodes that they do not need."""
        live = {*self.inputs, *outputs}
        for node in reversed(self.nodes):
            if node in live:
                live.update(node.inputs)
        program = Program(self.inputs, [node for node in self.nodes if node in live], list(outputs))
        if verifier.is_enabled:
            verifier.verify(program, self.removes)
        return program

    def append(self, node: Node) -> Node:
        """Every new node passes through here. A subclass may give an equivalent node instead."""
        self.operations += not node.primitive.is_free
        if self.operations > limits.OPERATIONS or len(self.nodes) >= limits.STEPS:
            raise too_many_operations()
        if len(node.shape) > limits.AXES + 1 or node.size > limits.ELEMENTS:
            most = f"Keep to {limits.AXES} axes and {limits.ELEMENTS:,} elements."
            raise TooLarge(f"{node.type} is too large", most)
        self.nodes.append(node)
        if isinstance(node.primitive, Input):
            self.inputs.append(node)
        return node

    def add(self, primitive: Primitive, *inputs: Node) -> Node:
        types = primitive.shape_rule(*inputs)
        first, *further = [types] if isinstance(types, Type) else types
        return self.append(Node(primitive, inputs, first.dtype, first.shape, self.span, tuple(further)))

    def result(self, node: Node, index: int) -> Node:
        return self.add(Result(index), node) if index else node

    def results(self, node: Node) -> list[Node]:
        return [self.result(node, index) for index in range(len(node.results))]

    def inlined(self, program: Program, inputs: Sequence[Node]) -> dict[Node, Node]:
        """Adds a copy of `program` that reads `inputs`, and gives the copy of each of its nodes."""
        copies = dict(zip(program.inputs, inputs, strict=True))
        for node in program.nodes[len(inputs) :]:
            copies[node] = self.append(dataclasses.replace(node, inputs=tuple(copies[x] for x in node.inputs)))
        return copies

    def input(self, label: str, dtype: str, shape: Shape) -> Node:
        """All inputs must be added before any other node."""
        return self.add(Input(label, len(self.inputs), dtype, shape))

    def constant(self, value: float, dtype: str, shape: Shape = ()) -> Node:
        return self.broadcast(self.add(Constant(DTYPES[dtype].python(value), dtype)), shape)

    def iota(self, count: int) -> Node:
        return self.add(Iota(count))

    def places(self, count: int, axis: int, rank: int) -> Node:
        """An iota along one axis, which broadcasts along the others."""
        return self.reshape(self.iota(count), with_extent((1,) * rank, axis, count))

    def map(self, function: str | Elementwise, *operands: Node | float) -> Node:
        """Applies an elementwise primitive, which may be given by name. A number takes the dtype of the last node."""
        dtype = next(each.dtype for each in reversed(operands) if isinstance(each, Node))
        nodes = [each if isinstance(each, Node) else self.constant(each, dtype) for each in operands]
        rank = max([len(each.shape) for each in nodes])
        primitive = ELEMENTWISE[function]() if isinstance(function, str) else function
        return self.add(primitive, *[self.with_rank(each, rank) for each in nodes])

    def cast(self, x: Node, dtype: str) -> Node:
        return x if x.dtype == dtype else self.add(Cast(dtype), x)

    def with_rank(self, x: Node, rank: int) -> Node:
        """Adds leading axes of size 1. A scalar stays one."""
        return self.reshape(x, (1,) * (rank - len(x.shape)) + x.shape) if x.shape else x

    def broadcast(self, x: Node, shape: Shape) -> Node:
        x = self.with_rank(x, len(shape))
        return x if x.shape == shape else self.add(Broadcast(shape), x)

    def reshape(self, x: Node, shape: Shape) -> Node:
        return x if x.shape == shape else self.add(Reshape(shape), x)

    def transpose(self, x: Node, order: Sequence[int]) -> Node:
        return x if list(order) == sorted(order) else self.add(Transpose(tuple(order)), x)

    def matrix_transpose(self, x: Node) -> Node:
        *batch, rows, columns = range(len(x.shape))
        return self.transpose(x, [*batch, columns, rows])

    def slice(self, x: Node, axis: int, start: int, length: int) -> Node:
        return x if length == x.shape[axis] else self.add(Slice(axis, start, length), x)

    def pad(self, x: Node, axis: int, before: int, after: int, fill: float = 0) -> Node:
        """A negative amount cuts that many elements off."""
        if max(before, after) > 0:
            x = self.add(Pad(axis, max(before, 0), max(after, 0), fill), x)
        return self.slice(x, axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))

    def concat(self, parts: Sequence[Node], axis: int) -> Node:
        return parts[0] if len(parts) == 1 else self.add(Concat(axis), *parts)

    def reduce(self, kind: str, x: Node, axes: Sequence[int]) -> Node:
        axes = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
        return self.add(Reduce(kind, axes), x) if axes else x

    def matmul(self, a: Node, b: Node, mask_a: Node | None = None, mask_b: Node | None = None) -> Node:
        pairs = ((a, mask_a), (b, mask_b)) if mask_a or mask_b else ()
        masks = [self.broadcast(mask or self.constant(True, "bool"), x.shape) for x, mask in pairs]
        return self.add(Matmul(), a, b, *masks)

    def gather(self, table: Node, indices: Node, batch_axes: int) -> Node:
        return self.add(Gather(batch_axes), table, indices)

    def scatter(self, rows: Node, indices: Node, batch_axes: int, shape: Shape) -> Node:
        return self.add(Scatter(batch_axes, shape), rows, indices)


class Pass(Builder):
    """Copies a program node by node. A subclass overrides `visit` to put something else in a node's place."""

    def visit(self, node: Node) -> Node:
        """`node` already reads the new program's nodes, but has not been added to it."""
        return self.append(node)

    def replacements(self, node: Node) -> Sequence[Node] | None:
        """Asked before `visit`: other nodes to stand for all the results of `node`, or None."""
        return None

    def rewritten(self, program: Program, inputs: Sequence[Node] = ()) -> list[Node]:
        """Adds the program's nodes, and gives its outputs. `inputs` stand for its own, if they are given."""
        new, replaced = dict(zip(program.inputs, inputs, strict=False)), dict[Node, Sequence[Node]]()
        for node in program.nodes[len(inputs) :]:
            self.span, primitive, operands = node.span, node.primitive, tuple([new[x] for x in node.inputs])
            if isinstance(primitive, Result) and node.inputs[0] in replaced:
                new[node] = replaced[node.inputs[0]][primitive.index]
                continue
            copy = Node(primitive, operands, node.dtype, node.shape, node.span, node.further_results)
            if others := self.replacements(copy):
                replaced[node] = others
            elif isinstance(primitive, WithBody):
                copy.primitive = dataclasses.replace(primitive, body=self.run(primitive.body))
            new[node] = others[0] if others else self.visit(copy)
        return [new[x] for x in program.outputs]

    @classmethod
    def run(cls, program: Program) -> Program:
        """A body is rewritten before its node is visited, by a pass of its own."""
        if not program.nodes:
            return program
        self = cls(program.nodes[0].span)
        try:
            return self.finish(self.rewritten(program))
        except TooLarge as error:
            raise error.at(self.span) from None
