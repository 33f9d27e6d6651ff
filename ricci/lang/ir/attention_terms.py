"""Terms: elementwise expressions at one score of attention, which a kernel computes without storing anything.

A leaf is the `product` of a query and a key, their `row` and `column`, a `constant`, or an `operand`, which is an
array that broadcasts to the scores. Any other term applies the elementwise primitive of its name.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ricci._base.locks import Lock
from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.frontend.source import Span
from ricci.lang.ir.primitives.base import numpy_function
from ricci.lang.ir.primitives.elementwise import ELEMENTWISE, Cast, Elementwise
from ricci.lang.ir.ssa import Node, Shape

if TYPE_CHECKING:
    from ricci.lang.ir.builder import Builder

ROWS, COLUMNS, SCORES = 1, 2, 4  # the bits of `Term.varies`
_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}
_NEGATED = {"less": "less_equal", "less_equal": "less"}  # with the operands exchanged


@dataclass(frozen=True, eq=False, repr=False)
class Term:
    """Equal terms are one object."""

    function: str
    dtype: str
    operands: tuple[Term, ...]
    value: Any  # of a constant, or an operand's number
    varies: int  # with the row, the column and the product
    size: int  # as a tree

    def __repr__(self) -> str:
        return f"{self.function}.{self.dtype}({', '.join(map(repr, self.operands or [self.value]))})"

    @property
    def number(self) -> Any:
        return self.value if self.function == "constant" else None

    @property
    def primitive(self) -> Elementwise:
        return Cast(self.dtype) if self.function == "cast" else ELEMENTWISE[self.function]()


_terms: weakref.WeakValueDictionary[Hashable, Term] = weakref.WeakValueDictionary()
_lock = Lock()  # its `setdefault` is not atomic


def make(function: str, dtype: str, operands: Sequence[Term] = (), value: Any = None, varies: int = 0) -> Term:
    for x in operands:
        varies |= x.varies
    new = Term(function, dtype, tuple(operands), value, varies, 1 + sum(x.size for x in operands))
    with _lock:
        return _terms.setdefault((function, dtype, new.operands, repr(value), varies), new)


def constant(value: float, dtype: str) -> Term:
    return make("constant", dtype, value=DTYPES[dtype].python(value))


def operand(number: int, node: Node) -> Term:
    rows, columns = node.shape[-2:] or (1, 1)
    return make("operand", node.dtype, value=number, varies=ROWS * (rows > 1) | COLUMNS * (columns > 1))


PRODUCT = make("product", "f32", varies=ROWS | COLUMNS | SCORES)
ROW, COLUMN = make("row", "i32", varies=ROWS), make("column", "i32", varies=COLUMNS)
TRUE, FALSE, ONE = constant(True, "bool"), constant(False, "bool"), constant(1, "f32")


def cast(x: Term, dtype: str) -> Term:
    if x.dtype == dtype:
        return x
    is_exact = x.number == 0 or (x.number is not None and dtype == "f32" and DTYPES[x.dtype].is_float)
    return constant(x.number, dtype) if is_exact else make("cast", dtype, [x])


def apply(function: str, *operands: Term | float) -> Term:
    """As `Builder.map` does. It folds what masks are made of, so that each mask has few spellings."""
    dtype = next(x.dtype for x in reversed(operands) if isinstance(x, Term))
    xs = [x if isinstance(x, Term) else constant(x, dtype) for x in operands]
    if function in _MIRRORED:
        function, xs = _MIRRORED[function], xs[::-1]
    return _folded(function, xs, dtype) or make(function, ELEMENTWISE[function]().result_dtype(dtype), xs)


def _folded(function: str, xs: list[Term], dtype: str) -> Term | None:
    if function == "where":
        test, a, b = xs
        if test.number is not None or a is b:
            return a if test.number else b
        if dtype == "bool":
            return apply("or", apply("and", test, a), b if a is TRUE else apply("and", apply("not", test), b))
    if function == "not" and dtype == "bool":
        (x,) = xs
        if x.function in _NEGATED and DTYPES[x.operands[0].dtype].is_integer:
            return apply(_NEGATED[x.function], *x.operands[::-1])
        return x.operands[0] if x.function == "not" else {TRUE: FALSE, FALSE: TRUE}.get(x)
    for a, b in (xs, xs[::-1]) if len(xs) == 2 else ():
        if dtype == "bool" and function in ("and", "or") and (b.number is not None or a is b):
            return a if b.number == (function == "and") else b
        if (function, b.number) in (("add", 0), ("multiply", 1)):
            return a
        if function == "multiply" and a.number == 0 and b.number is not None and np.isfinite(b.number):
            return a
    return None


def parts(*terms: Term) -> Iterator[Term]:
    """Each term within these, once."""
    seen, unvisited = set[Term](), list(terms)
    while unvisited:
        if (term := unvisited.pop()) not in seen:
            seen.add(term)
            unvisited += term.operands
            yield term


def conjuncts(term: Term) -> list[Term]:
    return [x for side in term.operands for x in conjuncts(side)] if term.function == "and" else [term]


def without_factor(term: Term) -> tuple[Term, float]:
    """Takes off positive constant factors."""
    if term.number is not None and 1e-9 < term.number < 1e9:
        return ONE, term.number
    for x, factor in (term.operands, term.operands[::-1]) if term.function == "multiply" else ():
        if factor.number is not None and 1e-9 < factor.number < 1e9:
            rest, scale = without_factor(x)
            return rest, scale * factor.number
    return term, 1.0


def slope(term: Term) -> Term:
    """The derivative for the product."""
    total = ONE if term is PRODUCT else constant(0, "f32")
    for position, x in enumerate(term.operands):
        if x.varies & SCORES and DTYPES[x.dtype].is_float:
            part = slope(x)
            if term.function != "cast":
                part = term.primitive.chain_rule(apply, position, part, term, term.operands)  # type: ignore[arg-type, assignment]
            total = apply("subtract" if position == term.primitive.negated_operand else "add", total, part)
    return total


def reads_product(term: Term) -> Term:
    """False where a `where` chooses something else, by a condition that is known without the product."""
    if term is PRODUCT or not term.varies & SCORES:
        return TRUE if term is PRODUCT else FALSE
    xs = list(map(reads_product, term.operands))
    if term.function == "where" and xs[0] is FALSE:
        return apply("where", term.operands[0], *xs[1:])
    return functools.reduce(functools.partial(apply, "or"), xs)


def chooses_product(term: Term) -> Term:
    """Where the product has a gradient. Unlike `reads_product`, this may depend on the product, as after `maximum`."""
    total = TRUE if term is PRODUCT else FALSE
    for position, x in enumerate(term.operands):
        if x.varies & SCORES and DTYPES[x.dtype].is_float:
            is_chosen: Any = term.primitive.is_chosen(apply, position, term.operands)  # type: ignore[arg-type]
            total = apply("or", total, apply("and", is_chosen or TRUE, chooses_product(x)))
    return total


def evaluated(term: Term, leaf: Callable[[Term], Any], applied: Callable[[Term, list[Any]], Any]) -> Any:
    known: dict[Term, Any] = {}

    def value(x: Term) -> Any:
        if x not in known:
            known[x] = applied(x, list(map(value, x.operands))) if x.operands else leaf(x)
        return known[x]

    return value(term)


def replaced(term: Term, leaves: dict[Term, Term]) -> Term:
    result: Term = evaluated(term, lambda x: leaves.get(x, x), lambda x, xs: make(x.function, x.dtype, xs))
    return result


def as_node(
    term: Term, builder: Builder, scores: Shape, operands: Sequence[Node], products: Node | None = None
) -> Node:
    """The node broadcasts to the shape of the scores."""

    def leaf(x: Term) -> Node:
        if x is PRODUCT:
            assert products
            return products
        if x in (ROW, COLUMN):
            axis = len(scores) - 1 - (x is ROW)
            return builder.places(scores[axis], axis, len(scores))
        return operands[x.value] if x.function == "operand" else builder.constant(x.value, x.dtype)

    node: Node = evaluated(term, leaf, lambda x, xs: builder.map(x.primitive, *xs))
    return node


def as_array(term: Term, span: Span, row: Any, column: Any, product: Any = None, operands: Sequence[Any] = ()) -> Any:
    def leaf(x: Term) -> Any:
        if x.function == "constant":
            return np.array(x.value, DTYPES[x.dtype].held_as)
        return operands[x.value] if x.function == "operand" else {ROW: row, COLUMN: column, PRODUCT: product}[x]

    def applied(x: Term, arrays: list[Any]) -> Any:
        inputs = tuple(Node(x.primitive, (), each.dtype, (), span) for each in x.operands)  # only their dtypes count
        return numpy_function(Node(x.primitive, inputs, x.dtype, (), span))(*arrays)

    with np.errstate(all="ignore"):
        return evaluated(term, leaf, applied)
