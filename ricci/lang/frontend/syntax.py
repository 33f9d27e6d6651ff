"""The tree that the parser builds. Types are written like expressions, so they share its nodes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from ricci.lang.frontend.source import Span


@dataclass(eq=False)
class Node:
    span: Span


@dataclass(eq=False)
class Number(Node):
    value: int | float


@dataclass(eq=False)
class Argument(Node):
    name: str | None
    value: Node


@dataclass(eq=False)
class Name(Node):
    name: str
    generics: list[Argument]


@dataclass(eq=False)
class Unary(Node):
    operator: str
    operand: Node


@dataclass(eq=False)
class Operation(Node):
    """An operator, at `span`, with its right side."""

    operator: str
    operand: Node


@dataclass(eq=False)
class Chain(Node):
    """Operators applied from the left. It is flat, so that a long sum is not deep."""

    first: Node
    operations: list[Operation]


@dataclass(eq=False)
class Call(Node):
    callee: Node
    arguments: list[Argument]


@dataclass(eq=False)
class Field(Node):
    base: Node
    field: Name


@dataclass(eq=False)
class Index(Node):
    base: Node
    items: list[Node]


@dataclass(eq=False)
class Range(Node):
    """`a:b`, or with dots `a..b`, which also spells `..` in an index and `..S` in a shape."""

    start: Node | None
    stop: Node | None
    has_dots: bool


@dataclass(eq=False)
class TupleOf(Node):
    items: list[Node]


@dataclass(eq=False)
class ListOf(Node):
    items: list[Node]


@dataclass(eq=False)
class Repeat(Node):
    item: Node
    count: Node


@dataclass(eq=False)
class StructOf(Node):
    struct: Name
    fields: list[Argument]


@dataclass(eq=False)
class Binding(Node):
    """A `let`, a parameter, a field or what a loop carries. The pattern is a name, or a tuple of patterns."""

    pattern: Node
    type: Node | None
    value: Node | None


@dataclass(eq=False)
class Block(Node):
    lets: list[Binding]
    result: Node


@dataclass(eq=False)
class For(Node):
    pattern: Node
    over: Node
    carried: Binding | None
    body: Block


@dataclass(eq=False)
class Import(Node):
    path: str


@dataclass(eq=False)
class Definition(Node):
    """A `fn`, a `struct`, a `type` or a `const`, with the span of its name. An `extern fn` has no body."""

    keyword: str
    name: str
    generics: list[Name | Range]
    members: list[Binding]
    type: Node | None
    body: Node | None
    gradient: Name | None = None  # the function after `with grad`


def children(node: Node) -> Iterator[Node]:
    for value in vars(node).values():
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, Node):
                yield each


def names_in(*nodes: Node | None) -> Iterator[Name]:
    unvisited = [node for node in reversed(nodes) if node]
    while unvisited:
        node = unvisited.pop()
        if isinstance(node, Name):
            yield node
        unvisited += [node.base] if isinstance(node, Field) else [*children(node)][::-1]


def outline(node: Node, depth: int = 0) -> Iterator[str]:
    values = [getattr(node, field.name) for field in dataclasses.fields(node)]
    words = [str(value) for value in values if type(value) in (str, int, float)]
    yield "  " * depth + " ".join([type(node).__name__, *words])
    for child in children(node):
        yield from outline(child, depth + 1)
