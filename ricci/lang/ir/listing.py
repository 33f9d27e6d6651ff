"""A program as text, for `ricci emit` and for the key of the disk cache."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from ricci.lang.ir.primitives.base import WithBody
from ricci.lang.ir.ssa import Program


def listing(program: Program, indent: str = "") -> Iterator[str]:
    """One line for each node: its types, its primitive, its inputs and its attributes. A body follows, indented."""
    names = {node: f"%{index}" for index, node in enumerate(program.nodes)}
    for node in program.nodes:
        primitive = node.primitive
        values = (getattr(primitive, field.name) for field in dataclasses.fields(primitive) if field.repr)
        attributes = (str(list(value) if isinstance(value, tuple) else value) for value in values)
        words = " ".join([primitive.name, *map(names.__getitem__, node.inputs), *attributes])
        line = f"{indent}{names[node]}: {', '.join(map(str, node.results))} = {words}"
        yield f"{line:<64} // {node.span}"
        if isinstance(primitive, WithBody):
            yield from listing(primitive.body, indent + "    ")
    yield f"{indent}return {', '.join(map(names.__getitem__, program.outputs))}"
