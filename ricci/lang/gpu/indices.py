"""Positions in arrays, as formulas of a thread's variables.

Every value is flat, and a view maps its positions to those of another. Knowing each variable's range removes most of
the divisions in that, and shows when a thread's lanes lie side by side, so that one instruction can move them.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_serials = itertools.count()
_shared = functools.lru_cache(maxsize=1 << 14)  # equal atoms are one object, unless one was forgotten


@dataclass(eq=False, frozen=True, slots=True, repr=False)
class Atom:
    kind: str  # variable or lane; or the quotient, remainder or minimum of `operand` and `number`
    upper_bound: int
    operand: Index | None = None
    number: int = 0
    width: int = 1  # the vector width, if it depends on the lane
    age: int = field(default_factory=_serials.__next__)  # when its newest variable was made
    serial: int = field(default_factory=_serials.__next__)


@dataclass(frozen=True, slots=True)
class Index:
    """A constant and multiples of atoms, none negative. Older atoms come first, so that loops can hoist their sum."""

    terms: tuple[tuple[Atom, int], ...] = ()
    constant: int = 0

    @property
    def upper_bound(self) -> int:
        return self.constant + sum(atom.upper_bound * factor for atom, factor in self.terms)

    @property
    def width(self) -> int:
        """The vector width: how many positions it stands for."""
        return max([atom.width for atom, _ in self.terms], default=1)

    @property
    def run(self) -> int:
        """The widest aligned vector access: how many lanes at a time have consecutive positions."""
        moving = [(atom.kind, factor) for atom, factor in self.terms if atom.width > 1]
        if moving != [("lane", 1)]:
            return 1
        return math.gcd(self.width, self.constant, *(factor for atom, factor in self.terms if atom.width == 1))

    def at(self, lane: int) -> Index:
        return _at(self, lane) if self.width > 1 else self

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.constant + other)
        if not (self.terms and other.terms):
            return Index(self.terms or other.terms, self.constant + other.constant)
        factors = dict(self.terms)
        for atom, factor in other.terms:
            factors[atom] = factors.get(atom, 0) + factor
        terms = sorted(factors.items(), key=lambda term: (term[0].age, term[0].serial))
        return Index(tuple(terms), self.constant + other.constant)

    def __mul__(self, number: int) -> Index:
        terms = tuple([(atom, factor * number) for atom, factor in self.terms]) if number else ()
        return Index(terms, self.constant * number)

    def __floordiv__(self, number: int) -> Index:
        return _divided(self, number)[0]

    def __mod__(self, number: int) -> Index:
        return _divided(self, number)[1]

    def clamped(self, limit: int) -> Index:
        """An index that equals this one wherever that is below `limit`, and is always below `limit`."""
        if self.upper_bound < limit:
            return self
        if (width := self.run) > 1 and limit % width == 0:
            return (self // width).clamped(limit // width) * width + self % width
        if self.constant >= limit - 1:
            return Index((), limit - 1)
        return _derived("minimum", self, limit - 1)


ZERO = Index()


def _of(atom: Atom) -> Index:
    return Index(((atom, 1),)) if atom.upper_bound else ZERO


def variable(extent: int) -> Index:
    return _of(Atom("variable", extent - 1))


@functools.cache
def lanes(width: int) -> Index:
    """The place of each of the elements that one thread holds side by side."""
    return _of(Atom("lane", width - 1, width=width, age=-1))


@_shared
def _derived(kind: str, operand: Index, number: int) -> Index:
    upper_bound = {"quotient": operand.upper_bound // number, "remainder": number - 1, "minimum": number}[kind]
    return _of(Atom(kind, upper_bound, operand, number, operand.width, operand.terms[-1][0].age))


def _split(index: Index, number: int) -> tuple[Index, Index]:
    """`a` and `b` such that `index == a * number + b`."""
    whole = tuple([(atom, factor // number) for atom, factor in index.terms if factor % number == 0])
    rest = tuple([term for term in index.terms if term[1] % number])
    return Index(whole, index.constant // number), Index(rest, index.constant % number)


@_shared
def _divided(index: Index, number: int) -> tuple[Index, Index]:
    whole, rest = _split(index, number)
    if rest.upper_bound < number:
        return whole, rest
    # Small terms that cannot carry stay outside the division.
    for step in sorted({math.gcd(factor, number) for _, factor in rest.terms} - {1}, reverse=True):
        high, low = _split(rest, step)
        if low.upper_bound < step:
            quotient, remainder = _divided(high, number // step)
            return whole + quotient, remainder * step + low
    return whole + _derived("quotient", rest, number), _derived("remainder", rest, number)


@_shared
def _at(index: Index, lane: int) -> Index:
    result = Index(tuple([term for term in index.terms if term[0].width == 1]), index.constant)
    for atom, factor in index.terms:
        if atom.kind == "lane":
            result += lane * factor
        elif atom.width > 1 and atom.operand:
            operand = _at(atom.operand, lane)
            if atom.kind == "minimum":
                result += operand.clamped(atom.number + 1) * factor
            else:
                result += _divided(operand, atom.number)[atom.kind == "remainder"] * factor
    return result


class View(NamedTuple):
    """Takes a position apart along the extents of `axes`, and puts it together with their strides."""

    axes: tuple[tuple[int, int], ...]
    offset: int = 0

    @property
    def repeats(self) -> bool:
        return any(not stride for _, stride in self.axes)


def views(axes: Iterable[tuple[int, int]], offset: int = 0) -> tuple[View, ...]:
    """The view with the fewest axes, or none if it would change nothing."""
    merged: list[tuple[int, int]] = []
    for extent, stride in axes:
        if extent > 1:
            joins = merged and merged[-1][1] == extent * stride
            merged.append((merged.pop()[0] * extent if joins else extent, stride))
    is_plain = not offset and [stride for _, stride in merged] in ([], [1])
    return () if is_plain else (View(tuple(merged), offset),)


def strides_of(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def through(chain: Sequence[View], index: Index) -> Index:
    for view in chain:
        index = _viewed(view, index)
    return index


@_shared
def _viewed(view: View, index: Index) -> Index:
    result, inner = Index((), view.offset), 1
    for axis, (extent, stride) in reversed(list(enumerate(view.axes))):
        coordinate = index // inner
        result += (coordinate % extent if axis else coordinate) * stride
        inner *= extent
    return result
