"""Checks that a program is well formed. The tests turn this on for the result of every pass."""

from __future__ import annotations

import inspect

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.ir.primitives.base import WithBody
from ricci.lang.ir.primitives.sources import Input
from ricci.lang.ir.ssa import Node, PrimitiveClass, Program, Type

is_enabled = False


class InvalidProgram(Exception):
    """A bug in the compiler, and never in the program that it was given."""


def verify(program: Program, forbidden: tuple[PrimitiveClass, ...] = ()) -> None:
    """Checks bodies too."""
    defined: set[Node] = set()
    for position, node in enumerate(program.nodes):
        if fault := _placement_fault(program, position, defined) or _type_fault(node):
            raise _invalid(position, node, fault)
        if node.is_a(*forbidden):
            raise _invalid(position, node, "should have been removed")
        if isinstance(node.primitive, WithBody):
            verify(node.primitive.body, forbidden)
        defined.add(node)
    if not defined.issuperset([*program.inputs, *program.outputs]):
        raise InvalidProgram("An input or an output is not among the program's nodes.")


def _invalid(position: int, node: Node, fault: str) -> InvalidProgram:
    inputs = ", ".join(str(x.type) for x in node.inputs)
    return InvalidProgram(f"%{position} = {node.primitive!r} of ({inputs}), from {node.span}, {fault}.")


def _placement_fault(program: Program, position: int, defined: set[Node]) -> str | None:
    node = program.nodes[position]
    if node in defined:
        return "is in the program twice"
    if not defined.issuperset(node.inputs):
        return "reads a node that is not before it in the same program"
    if isinstance(node.primitive, Input):
        is_placed = node.primitive.position == position and program.inputs[position : position + 1] == [node]
        return None if is_placed else "is not in its place among the inputs"
    return None


def _type_fault(node: Node) -> str | None:
    try:
        is_accepted = node.primitive.accepts(*node.inputs)
    except TypeError:
        return f"does not match the signature {inspect.signature(node.primitive.accepts)}"
    if not is_accepted:
        return "does not accept those inputs"
    types = node.primitive.shape_rule(*node.inputs)
    expected = (types,) if isinstance(types, Type) else tuple(types)
    if node.results != expected:
        found, wanted = (", ".join(map(str, each)) for each in (node.results, expected))
        return f"gives {found}, but its shape rule says {wanted}"
    if any(dtype not in DTYPES or min(shape, default=1) < 1 for dtype, shape in expected):
        return "has an unknown dtype or an empty axis"
    return None
