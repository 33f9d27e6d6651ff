"""Works out generics from arguments, and finds where two types differ. Calls from Python use it too."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ricci.lang.checker.dims import ONE, Need, Size, Variable, product
from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.checker.types import (
    SCALAR,
    Bindings,
    Bound,
    Element,
    List,
    Literal,
    Opaque,
    Shape,
    Struct,
    Tensor,
    Type,
    labelled_parts,
    leaves,
    substituted,
)


def default(type: Type) -> Type:
    return Tensor("f32" if type.is_float else "i32") if isinstance(type, Literal) else type


def accepts(type: Type, literal: Literal) -> bool:
    if not isinstance(type, Tensor) or type.shape != SCALAR:
        return False
    return meets(type.element, Need.FLOATS if literal.is_float else Need.NUMBERS)


def meets(element: Element, need: Need) -> bool:
    """Whether an element type meets the need. A generic always does, and passes the need on to its callers."""
    if isinstance(element, Variable):
        return True
    return not need & {bool: 1, int: 2, float: 4}[DTYPES[element].python]


def elements_of(bound: Bound) -> list[Element]:
    if isinstance(bound, Type):
        return [leaf.element or leaf.variable if isinstance(leaf, Opaque) else leaf.element for leaf in leaves(bound)]
    return [bound] if isinstance(bound, str | Variable) else []


def guide(parameter: Type, generics: Mapping[str, Variable], given: Bindings | None = None) -> Type | None:
    """A parameter's type, which guides literals in its argument. None if its elements are still to be inferred."""
    type = substituted(parameter, given or {})
    variables = (each for each in elements_of(type) if isinstance(each, Variable))
    return None if any(generics.get(each.name) is each for each in variables) else type


def determines(variable: Variable, generics: Collection[Variable], parameters: Sequence[Type]) -> bool:
    """Whether arguments of the parameters' own types would show the generic's value."""
    return variable not in Inference(generics, {}, [(each, each) for each in parameters]).unknown


class Inference:
    """Binds what it can, and ignores what does not fit: comparing the types afterwards finds that."""

    def __init__(self, variables: Collection[Variable], given: Bindings, pairs: Sequence[tuple[Type, Type]]) -> None:
        self.unknown = {variable for variable in variables if variable not in given}
        self.bindings = dict(given)
        self.sources: dict[Variable, int] = {}  # the pair that fixed each
        self._equations: list[tuple[Size, Size, int]] = []
        self._casts: list[tuple[Variable, Bound, int]] = []
        # A literal decides a type only where nothing else does, and a float does so before an integer.
        order = [1 + (not actual.is_float) if isinstance(actual, Literal) else 0 for _, actual in pairs]
        for source in sorted(range(len(pairs)), key=order.__getitem__):
            self._match(pairs[source][0], default(pairs[source][1]), source)
        for cast in self._casts:  # `f32(P)` hides P's elements, so it decides P only where nothing else does
            self._bind(*cast)
        while sum(self._solve(*equation) for equation in self._equations):
            pass

    def _bind(self, variable: object, bound: Bound, source: int) -> bool:
        if not isinstance(variable, Variable) or variable not in self.unknown:
            return False
        self.unknown.remove(variable)
        self.bindings[variable], self.sources[variable] = bound, source
        return True

    def _match(self, pattern: Bound, actual: Bound, source: int) -> None:
        pairs: Iterable[tuple[Bound, Bound]] = ()
        if isinstance(pattern, Size) and isinstance(actual, Size):
            self._equations.append((pattern, actual, source))
        elif isinstance(pattern, Opaque) and pattern.element:
            self._casts.append((pattern.variable, actual, source))
        elif isinstance(pattern, Variable | Opaque):
            self._bind(pattern.variable if isinstance(pattern, Opaque) else pattern, actual, source)
        elif isinstance(pattern, Shape) and isinstance(actual, Shape):
            extra = len(actual.dims) - len(pattern.dims)
            if extra >= 0 and (pattern.pack or not (extra or actual.pack)):
                self._bind(pattern.pack, Shape(actual.pack, actual.dims[:extra]), source)
                pairs = zip(pattern.dims, actual.dims[extra:], strict=True)
        elif isinstance(pattern, Tensor) and isinstance(actual, Tensor):
            pairs = (pattern.element, actual.element), (pattern.shape, actual.shape)
        elif isinstance(pattern, Type) and isinstance(actual, Type) and _are_alike(pattern, actual):
            pairs = zip((*_arguments(pattern), *pattern.parts), (*_arguments(actual), *actual.parts), strict=True)
        for pair in pairs:
            self._match(*pair, source)

    def _solve(self, pattern: Size, actual: Size, source: int) -> bool:
        open = [variable for variable in pattern.variables if variable in self.unknown]
        if len(set(open)) != 1:
            return False
        # The pattern must be `factor * unknown**degree + rest`, for one degree.
        unknown, degrees = open[0], {term.variables.count(open[0]) for term in pattern.terms} - {0}
        own = Size(term for term in pattern.terms if unknown in term.variables)
        factor, rest = own.substituted({**self.bindings, unknown: ONE}), (pattern - own).substituted(self.bindings)
        power, degree = (actual - rest).over(factor), max(degrees)
        if power is None or len(degrees) > 1 or not power.is_dimension:
            return False
        if degree == 1:
            return self._bind(unknown, power, source)
        variables, number = power.terms[0]
        root = Size([(variables[::degree], round(abs(number) ** (1 / degree)))])
        return product([root] * degree) == power and self._bind(unknown, root, source)

    def difference(self, pattern: Type, actual: Type) -> Difference | None:
        expected = substituted(pattern, self.bindings)
        if isinstance(actual, Literal) and accepts(expected, actual):
            return None
        return difference(expected, default(actual), self.unknown)

    def behind(self, pattern: Type, found: Difference) -> list[Variable]:
        """The generics whose values made `found` what is expected."""
        for index in found.indices:
            pattern = pattern.parts[index] if pattern.parts else pattern
        mentioned: list[object] = [pattern.variable] if isinstance(pattern, Opaque) else []
        sizes = [each for each in _arguments(pattern) if isinstance(each, Size)]
        if isinstance(pattern, Tensor) and isinstance(found.actual, Tensor) and isinstance(found.expected, Tensor):
            mentioned += [pattern.element] if found.expected.element != found.actual.element else []
            theirs = itertools.chain(reversed(found.actual.shape.dims), itertools.repeat(None))
            pairs = zip(reversed(pattern.shape.dims), theirs, strict=False)
            sizes = [dim for dim, other in pairs if dim.substituted(self.bindings) != other]
            mentioned += [pattern.shape.pack] if not sizes and found.expected.shape != found.actual.shape else []
        mentioned += [variable for size in sizes for variable in size.variables]
        return [each for each in dict.fromkeys(mentioned) if isinstance(each, Variable) and each in self.bindings]


def _arguments(type: Type) -> tuple[Bound, ...]:
    return type.arguments if isinstance(type, Struct) else (type.length,) if isinstance(type, List) else ()


def _are_alike(first: Type, second: Type) -> bool:
    if isinstance(first, Struct) and isinstance(second, Struct):
        return (first.declared_at, first.names) == (second.declared_at, second.names)
    return type(first) is type(second) and len(first.parts) == len(second.parts)


class Difference(NamedTuple):
    path: str
    indices: tuple[int, ...]
    expected: Type
    actual: Type

    def __str__(self) -> str:
        return f"expected {self.expected}{f' for `{self.path}`' if self.path else ''}, found {self.actual}"


def difference(expected: Type, actual: Type, unknown: Collection[Variable] = ()) -> Difference | None:
    """The innermost parts that differ. A product of several `unknown` dimensions matches anything."""

    def agree(first: Bound, second: Bound) -> bool:
        if isinstance(first, Shape) and isinstance(second, Shape):
            pairs = itertools.zip_longest(first.dims, second.dims, fillvalue="")
            return first.pack is second.pack and all(agree(*pair) for pair in pairs)
        if isinstance(first, Size) and isinstance(second, Size):
            return first == second or sum(each in unknown for each in set(first.variables)) > 1
        return first == second

    here = Difference("", (), expected, actual)
    if isinstance(expected, Tensor) and isinstance(actual, Tensor):
        return None if expected.element == actual.element and agree(expected.shape, actual.shape) else here
    if not _are_alike(expected, actual) or (isinstance(expected, Opaque) and expected != actual):
        return here
    for index, ((label, part), other) in enumerate(zip(labelled_parts(expected), actual.parts, strict=True)):
        if inner := difference(part, other, unknown):
            return inner._replace(path=label + inner.path, indices=(index, *inner.indices))
    return None if all(map(agree, _arguments(expected), _arguments(actual))) else here
