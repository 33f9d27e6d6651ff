"""The back end for the CPU, which runs a program through its primitives' NumPy meanings."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ricci.errors import RicciError
from ricci.lang.frontend.diagnostics import excerpt
from ricci.lang.ir.primitives.base import NumPyFunction, Result, numpy_function
from ricci.lang.ir.primitives.collectives import all_sums
from ricci.lang.ir.primitives.elementwise import Elementwise
from ricci.lang.ir.primitives.layout import Reshape
from ricci.lang.ir.primitives.sources import Input
from ricci.lang.ir.ssa import Node, Program

_MAX_PRECOMPUTED = 1 << 14  # elements


class _Task(NamedTuple):
    result: int
    function: NumPyFunction
    read: Callable[[list[Any]], Any]  # gives the operands, and after them any that a ufunc overwrites
    last_reads: list[int]


def _with_first_results(program: Program) -> Program:
    """A NumPy meaning gives several results as one sequence. So here the first is read through a `Result` too."""
    if not any(node.further_results for node in program.nodes):
        return program
    nodes: list[Node] = []
    sequences, values = dict[Node, Node](), dict[Node, Node]()
    for node in program.nodes:
        source = sequences if node.is_a(Result) else values
        nodes.append(dataclasses.replace(node, inputs=tuple(source[x] for x in node.inputs)))
        if node.further_results:
            sequences[node] = nodes[-1]
            nodes.append(Node(Result(0), (nodes[-1],), node.dtype, node.shape, node.span))
        values[node] = nodes[-1]
    return Program([values[x] for x in program.inputs], nodes, [values[x] for x in program.outputs])


def _reusable_operands(program: Program, kept: set[Node]) -> dict[Node, Node]:
    """For each ufunc that can write its result over an operand, that operand."""
    owner: dict[Node, Node] = {}  # of each node's memory
    last_reader: dict[Node, Node | None] = {}  # of each owner's memory
    for node in program.nodes:
        owner[node] = owner[node.inputs[0]] if node.primitive.is_view else node
        last_reader |= {owner[x]: node for x in node.inputs}
    last_reader |= {owner[x]: None for x in (*program.outputs, *kept)}
    return {
        node: x
        for node in program.nodes
        if node.is_a(Elementwise) and node.size > 1
        for x in node.inputs
        if last_reader[owner[x]] is node and (x.dtype, x.shape) == (node.dtype, node.shape)
        if x is owner[x] or (x.is_a(Reshape) and x.inputs[0] is owner[x])
        if isinstance(numpy_function(node), np.ufunc)
    }


def _in_place(ufunc: NumPyFunction) -> NumPyFunction:
    """The same function, with the array to overwrite as one more argument."""
    if ufunc in (np.maximum, np.minimum):  # NumPy deprecates a third positional argument for these
        return lambda a, b, out: ufunc(a, b, out=out)
    return ufunc


class Interpreter:
    """A program, ready to run. A temporary is freed after its last use, or overwritten by it."""

    def __init__(self, program: Program) -> None:
        program = _with_first_results(program)
        self.nodes = nodes = program.nodes
        place = {node: index for index, node in enumerate(nodes)}
        self.outputs = [place[node] for node in program.outputs]
        # Small values that depend on no input are computed once, here.
        fixed: dict[Node, Any] = {}
        for node in nodes:
            is_constant = not node.is_a(Input) and all(x in fixed for x in node.inputs) and not all_sums([node])
            if is_constant and node.size <= _MAX_PRECOMPUTED:
                fixed[node] = None
        kept = {*fixed, *program.inputs}
        last_reader = {x: node for node in nodes for x in node.inputs} | dict.fromkeys(program.outputs)
        needed = {*program.outputs, *(x for node in nodes if node not in fixed for x in node.inputs)}
        with np.errstate(all="ignore"):
            for node in fixed:
                fixed[node] = numpy_function(node)(*(fixed[x] for x in node.inputs))
                fixed |= {x: None for x in node.inputs if last_reader[x] is node and x not in needed}
        self.start = [fixed.get(node) for node in nodes]
        reusable, self.tasks = _reusable_operands(program, kept), []
        for node in nodes:
            if node not in kept:
                reads = [place[x] for x in (*node.inputs, reusable.get(node)) if x]
                last_reads = [place[x] for x in node.inputs if last_reader[x] is node]
                function = _in_place(numpy_function(node)) if node in reusable else numpy_function(node)
                self.tasks.append(_Task(place[node], function, _reader(reads), last_reads))

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """The results may be views, also of the inputs."""
        values = [*inputs, *self.start[len(inputs) :]]
        try:
            with np.errstate(all="ignore"):
                for result, function, read, last_reads in self.tasks:
                    values[result] = function(*read(values))
                    for index in last_reads:
                        values[index] = None
        except MemoryError:
            raise no_memory(self.nodes[result]) from None
        return [values[index] for index in self.outputs]


def no_memory(node: Node) -> RicciError:
    message = f"There is no memory for {node.dtype}{list(node.shape)}. Use smaller sizes."
    return RicciError(f"{message}\n{excerpt(node.span)}")


def _reader(places: list[int]) -> Callable[[list[Any]], Any]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
