"""The language's types."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from ricci.lang.checker.dims import Size, Variable
from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.frontend import limits
from ricci.lang.frontend.diagnostics import TooLarge
from ricci.lang.frontend.source import Span

ELEMENTS = tuple(name for name, dtype in DTYPES.items() if dtype.in_source)
RESERVED = ("f32", "bf16", "i32", "bool")  # a program may define the others' names itself
FLOATS = tuple(name for name in ELEMENTS if DTYPES[name].is_float)
Element: TypeAlias = str | Variable


class Shape(NamedTuple):
    pack: Variable | None  # stands for any number of leading axes
    dims: tuple[Size, ...]

    def __str__(self) -> str:
        return f"[{', '.join([*([f'..{self.pack}'] if self.pack else []), *map(str, self.dims)])}]"


SCALAR = Shape(None, ())


class Type:
    depth = weight = 1

    @property
    def parts(self) -> tuple[Type, ...]:
        return ()

    def __post_init__(self) -> None:
        self.depth = 1 + max((part.depth for part in self.parts), default=0)
        self.weight = 1 + sum(part.weight for part in self.parts)
        if isinstance(self, Struct):
            arguments = [each for each in self.arguments if isinstance(each, Type)]
            self.depth = max([self.depth, *(each.depth + 1 for each in arguments)])
            self.weight += sum(each.weight for each in arguments)
        if self.depth > limits.TYPE_NESTING:
            raise TooLarge(f"this type is nested more than {limits.TYPE_NESTING} deep", "Make it flatter.")
        if self.weight > limits.TYPE_PARTS:
            raise TooLarge(f"this type has over {limits.TYPE_PARTS:,} parts", "Use lists for parts that are alike.")


@dataclass
class Tensor(Type):
    element: Element
    shape: Shape = SCALAR

    def __post_init__(self) -> None:
        if len(self.shape.dims) > limits.AXES:
            raise TooLarge(f"this has more than {limits.AXES} axes", "Merge some with `reshape`.")
        for dim in self.shape.dims:
            check_extent(dim)

    def __str__(self) -> str:
        return f"{self.element}{self.shape if self.shape != SCALAR else ''}"


def check_extent(dim: Size) -> None:
    if not dim.is_manageable or max(term.factor for term in dim.terms) > limits.EXTENT:
        raise TooLarge(f"the dimension {dim} is too large", f"Keep it to {limits.EXTENT:,}, and to 16 variables.")


@dataclass
class Literal(Type):
    """A number that is known before the program runs, and takes the type beside it."""

    is_float: bool
    exact: Size | None = None

    def __str__(self) -> str:
        return "a float literal" if self.is_float else "an integer literal"


@dataclass
class Opaque(Type):
    """Whatever a type generic stands for, perhaps with every element cast."""

    variable: Variable
    element: Element | None = None

    def __str__(self) -> str:
        return f"{self.element}({self.variable})" if self.element else str(self.variable)


@dataclass
class Tuple(Type):
    items: tuple[Type, ...]
    is_python_list: bool = field(default=False, compare=False)

    @property
    def parts(self) -> tuple[Type, ...]:
        return self.items

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.items))}{',' if len(self.items) == 1 else ''})"


@dataclass
class List(Type):
    item: Type
    length: Size

    def __post_init__(self) -> None:
        check_extent(self.length)
        super().__post_init__()

    @property
    def parts(self) -> tuple[Type, ...]:
        return (self.item,)

    def __str__(self) -> str:
        return f"[{self.item}; {self.length}]"


Bound: TypeAlias = Size | Shape | Element | Type
Bindings: TypeAlias = Mapping[Variable, Bound]


@dataclass
class Struct(Type):
    """It keeps its generics' values too, since its fields may show only their product."""

    name: str  # empty for a Python dict that is given for a type generic
    declared_at: Span | None
    arguments: tuple[Bound, ...]
    names: tuple[str, ...]
    fields: tuple[Type, ...]
    spans: tuple[Span, ...] = field(default=(), compare=False)

    @property
    def parts(self) -> tuple[Type, ...]:
        return self.fields

    def __str__(self) -> str:
        if not self.name:
            return f"{{{', '.join(f'{name}: {type}' for name, type in zip(self.names, self.fields, strict=True))}}}"
        return self.name + (f"<{', '.join(map(str, self.arguments))}>" if self.arguments else "")


def labelled_parts(type: Type) -> Iterator[tuple[str, Type]]:
    """Each part with its label, such as `.w` or `[0]`. A list has one part, its item."""
    for index, part in enumerate(type.parts):
        yield f".{type.names[index]}" if isinstance(type, Struct) else f"[{index}]", part


def leaves(type: Type) -> Iterator[Tensor | Opaque]:
    if isinstance(type, Tensor | Opaque):
        yield type
    for part in type.parts:
        yield from leaves(part)


def is_scalar(type: Type) -> bool:
    return isinstance(type, Literal) or (isinstance(type, Tensor) and type.shape == SCALAR)


def _rebuilt(type: Type, parts: list[Type], arguments: list[Bound]) -> Type:
    if isinstance(type, Struct):
        return dataclasses.replace(type, fields=tuple(parts), arguments=tuple(arguments))
    if isinstance(type, List):
        return List(parts[0], type.length)
    return Tuple(tuple(parts), type.is_python_list) if isinstance(type, Tuple) else type


def with_element(type: Type, element: Element) -> Type:
    if isinstance(type, Tensor | Opaque):
        return dataclasses.replace(type, element=element)
    arguments = [
        with_element(each, element) if isinstance(each, Type) else element if isinstance(each, str | Variable) else each
        for each in (type.arguments if isinstance(type, Struct) else ())
    ]
    return _rebuilt(type, [with_element(part, element) for part in type.parts], arguments)


def with_extent(type: Tensor, axis: int, extent: Size) -> Tensor:
    """`axis` counts from the end."""
    dims = (extent if at == axis else dim for at, dim in enumerate(type.shape.dims, -len(type.shape.dims)))
    return Tensor(type.element, Shape(type.shape.pack, tuple(dims)))


def _element(element: Element, bindings: Bindings) -> Element:
    bound = bindings.get(element) if isinstance(element, Variable) else None
    return bound if isinstance(bound, str | Variable) else element


def _shape(shape: Shape, bindings: Bindings) -> Shape:
    leading = bindings.get(shape.pack) if shape.pack else None
    leading = leading if isinstance(leading, Shape) else Shape(shape.pack, ())
    return Shape(leading.pack, leading.dims + tuple(dim.substituted(bindings) for dim in shape.dims))


def substituted(type: Type, bindings: Bindings) -> Type:
    if not bindings:
        return type
    if isinstance(type, Tensor):
        return Tensor(_element(type.element, bindings), _shape(type.shape, bindings))
    if isinstance(type, Opaque):
        bound = bindings.get(type.variable)
        whole = bound if isinstance(bound, Type) else Opaque(type.variable)
        return with_element(whole, _element(type.element, bindings)) if type.element else whole
    if isinstance(type, List):
        return List(substituted(type.item, bindings), type.length.substituted(bindings))
    arguments = [substituted_bound(each, bindings) for each in (type.arguments if isinstance(type, Struct) else ())]
    return _rebuilt(type, [substituted(part, bindings) for part in type.parts], arguments)


def substituted_bound(bound: Bound, bindings: Bindings) -> Bound:
    if isinstance(bound, Size):
        check_extent(size := bound.substituted(bindings))
        return size
    if isinstance(bound, Shape):
        return Tensor("f32", _shape(bound, bindings)).shape
    return substituted(bound, bindings) if isinstance(bound, Type) else _element(bound, bindings)
