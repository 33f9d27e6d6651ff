"""The parts of a PTX module, as `ricci.ptx.bodies` reads them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple


class Malformed(Exception):
    """A statement is not valid PTX. Whoever knows its line turns this into a `PtxError`."""


class Name(NamedTuple):
    """A register, variable, function or label, with the little that may be done to one in place."""

    name: str
    offset: int = 0
    negated: bool = False  # !p
    element: int = 0  # table[3]
    generic: bool = False  # generic(table)
    byte_mask: int = 0  # 0xFF00(table)


class Indexed(NamedTuple):
    """`table[%r1]`"""

    name: str
    position: Name


class Single(NamedTuple):
    """An exact 32-bit float, `0f3F800000`."""

    bits: int


class Double(NamedTuple):
    """Any other float."""

    bits: int


class Address(NamedTuple):
    base: Name | None
    offset: int
    coordinates: tuple[Operand, ...] = ()


class Vector(NamedTuple):
    """`{a, b}`"""

    items: tuple[Operand, ...]


class Group(NamedTuple):
    """`(a, b)` in a call."""

    items: tuple[Operand, ...]


class Pair(NamedTuple):
    """`a|b`"""

    first: Name
    second: Name


Operand = int | Name | Indexed | Single | Double | Address | Vector | Group | Pair


class Location(NamedTuple):
    """A place in the source that the PTX was compiled from."""

    file: int
    line: int
    inlined_at: Location | None = None


class Instruction(NamedTuple):
    name: str  # with its modifiers, such as "ld.global.f32"
    operands: tuple[Operand, ...]
    guard: Name | None
    line: int
    location: Location | None
    unreadable: str = ""  # what is wrong with its operands, which matters only if the instruction is known


class Label(NamedTuple):
    name: str
    line: int
    targets: tuple[str, ...] | None = None  # of .branchtargets; empty for a call prototype


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    space: str
    type: str
    element_bytes: int
    line: int
    width: int = 1  # of a vector
    extents: tuple[int, ...] = ()  # 0 where left open
    alignment: int = 1
    count: int | None = None  # of %r<count>
    external: bool = False
    initializer: Operand | None = None

    @property
    def nbytes(self) -> int:
        return self.element_bytes * self.width * math.prod(self.extents)


@dataclass
class Scope:
    statements: list[Instruction | Label | Variable | Scope] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    is_kernel: bool
    results: tuple[Variable, ...]
    parameters: tuple[Variable, ...]
    directives: dict[str, tuple[int, ...]]
    line: int
    body: tuple[int, int, int] | None  # its start and end in the text, and its first line
