"""Sizes that are known only by name, and the little arithmetic that compares them."""

from __future__ import annotations

import enum
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ricci.lang.frontend.diagnostics import TooLarge
from ricci.lang.frontend.source import Span

_MAX_TERMS = _HIGHEST_DEGREE = 16
_MAX_PRODUCT_TERMS = 256
_serials = itertools.count()


class Kind(enum.Enum):
    DIMENSION = "a dimension"
    SHAPE = "a shape"
    ELEMENT = "an element type"
    TYPE = "a type"
    COUNTER = "a loop's counter"


class Need(enum.IntFlag):
    """What an element type must be. Each bit rules out one kind, so two needs combine with `|`."""

    ANYTHING = 0
    NUMBERS = 1  # no bool
    FLOATS = 1 | 2  # nor integers
    BITS = 4  # no floats
    INTEGERS = 1 | 4

    def __str__(self) -> str:
        words = {1: "numbers", 3: "floats", 4: "integers or bool", 5: "integers"}
        return words.get(self.value, "both floats and integers")

    def __format__(self, specification: str) -> str:
        return str(self)

    @property
    def remedy(self) -> str:
        return f"Cast it, as in `{'i32' if self & Need.BITS else 'f32'}(x)`."


class Variable:
    """A generic, or a loop's counter. Its kind, and what it must hold, follow from how it is used."""

    def __init__(self, name: str, span: Span, kind: Kind | None = None) -> None:
        self.name, self.span, self.kind = name, span, kind
        self.serial = next(_serials)
        self.need, self.needed_at = Need.ANYTHING, span
        self.extremes: tuple[Size, Size] | None = None  # of a counter

    def require(self, need: Need, span: Span) -> None:
        if need & ~self.need.value:
            self.need, self.needed_at = self.need | need, span

    def __lt__(self, other: Variable) -> bool:
        return self.serial < other.serial

    def __str__(self) -> str:
        return self.name


Monomial = tuple[Variable, ...]


class Term(NamedTuple):
    variables: Monomial
    factor: int


class Size:
    """A polynomial in normal form. A dimension is one that is 1 or more for all sizes."""

    __slots__ = ("terms", "variables")

    def __init__(self, terms: Iterable[tuple[Iterable[Variable], int]]) -> None:
        factors: dict[Monomial, int] = {}
        for variables, factor in terms:
            product = tuple(sorted(variables))
            factors[product] = factors.get(product, 0) + factor
        self.terms = tuple([Term(*each) for each in sorted(factors.items()) if each[1]])
        self.variables = [variable for term in self.terms for variable in term.variables]

    @staticmethod
    def of(value: int | Variable) -> Size:
        return Size([((), value) if isinstance(value, int) else ((value,), 1)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __add__(self, other: Size) -> Size:
        return Size(self.terms + other.terms)

    def __neg__(self) -> Size:
        return Size((variables, -factor) for variables, factor in self.terms)

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __mul__(self, other: Size) -> Size:
        return Size((a.variables + b.variables, a.factor * b.factor) for a in self.terms for b in other.terms)

    def over(self, divisor: Size) -> Size | None:
        """The quotient, if it is whole for all sizes."""
        if not divisor.terms:
            return None
        lead, quotient, rest = max(divisor.terms, key=_order), ZERO, self
        while rest.terms:  # long division
            variables, factor = max(rest.terms, key=_order)
            if (
                factor % lead.factor
                or Counter(lead.variables) - Counter(variables)
                or len(quotient.terms) > _MAX_PRODUCT_TERMS
            ):
                return None
            part = Size([((Counter(variables) - Counter(lead.variables)).elements(), factor // lead.factor)])
            quotient, rest = quotient + part, rest - part * divisor
        return quotient

    @property
    def constant(self) -> int | None:
        return None if self.variables else sum(term.factor for term in self.terms)

    @property
    def is_dimension(self) -> bool:
        if any(each.extremes for each in self.variables):
            return False
        return self.terms[0].factor > 0 if len(self.terms) == 1 else (self - ONE).is_never_negative

    @property
    def is_manageable(self) -> bool:
        return len(self.terms) <= _MAX_TERMS and all(
            len(variables) <= _HIGHEST_DEGREE and abs(factor) < 2**63 for variables, factor in self.terms
        )

    def substituted(self, values: Mapping[Variable, object]) -> Size:
        if values.keys().isdisjoint(self.variables):
            return self
        if self.terms == (((self.variables[0],), 1),) and isinstance(whole := values[self.variables[0]], Size):
            return whole
        terms = []
        for variables, factor in self.terms:
            parts: list[tuple[Monomial, int]] = [((), factor)]
            for variable in variables:
                value = values.get(variable)
                by = value.terms if isinstance(value, Size) else (((variable,), 1),)
                parts = [(first + second, a * b) for first, a in parts for second, b in by]
                if len(parts) > _MAX_PRODUCT_TERMS:
                    raise _too_many_terms()
            terms += parts
        return Size(terms)

    @property
    def is_never_negative(self) -> bool:
        """Whether it is provably 0 or more, given that every dimension is 1 or more."""
        least = self
        while counters := [each for each in least.variables if each.extremes]:
            counter = max(counters)  # an inner loop's range may depend on an outer loop's counter
            first, last = counter.extremes or (ZERO, ZERO)
            if not least.is_manageable or any(_has_other_counter(term, counter) for term in least.terms):
                return False
            parts = (Size([term]).substituted({counter: first if term.factor > 0 else last}) for term in least.terms)
            least = sum(parts, ZERO)
        spare = {variables: factor for variables, factor in least.terms if factor > 0}
        for variables, owed in sorted(least.terms, key=lambda term: -len(term.variables)):
            for larger in spare:
                if owed < 0 and not Counter(variables) - Counter(larger):
                    spare[larger], owed = max(spare[larger] + owed, 0), owed + spare[larger]
            if owed < 0:
                return False
        return True

    def __str__(self) -> str:
        def shown(term: Term) -> str:
            factor = [] if abs(term.factor) == 1 and term.variables else [abs(term.factor)]
            return (" - " if term.factor < 0 else " + ") + "*".join(map(str, [*factor, *term.variables]))

        text = "".join(map(shown, sorted(self.terms, key=lambda term: -len(term.variables))))
        sign = "-" if text.startswith(" -") else ""
        return sign + text[3:] or "0"


def _too_many_terms() -> TooLarge:
    return TooLarge(f"a size here has over {_MAX_PRODUCT_TERMS} terms", "Use fewer sums in its dimensions.")


def _order(term: Term) -> tuple[int, Monomial]:
    return len(term.variables), term.variables[::-1]


def _has_other_counter(term: Term, counter: Variable) -> bool:
    return counter in term.variables and sum(bool(each.extremes) for each in term.variables) > 1


ZERO, ONE = Size.of(0), Size.of(1)


def product(sizes: Iterable[Size]) -> Size:
    total = ONE
    for size in sizes:
        if len((total := total * size).terms) > _MAX_PRODUCT_TERMS:
            raise _too_many_terms()
    return total
