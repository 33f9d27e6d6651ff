"""What attention does between its two products, and how the masks are found in that."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.frontend.source import Span
from ricci.lang.ir import attention_terms as terms
from ricci.lang.ir.attention_terms import COLUMN, FALSE, ONE, PRODUCT, ROW, SCORES, TRUE, Term, apply
from ricci.lang.ir.ssa import Node, Shape

CAUSAL = apply("less_equal", COLUMN, ROW)
_HIGHEST_SCALED_MASK = -500  # factors may shrink a finite mask this far, and its weight is still 0


class NotFusable(Exception):
    """Says why attention must be computed in the plain form, and what would avoid that."""


class Formula(NamedTuple):
    """The weights are `factor * softmax(where(is_seen, scale * score, -inf))`."""

    scale: float  # positive
    score: Term = PRODUCT
    is_seen: Term = TRUE
    factor: Term = ONE  # such as dropout's
    has_empty_rows: bool = False  # whether a query may see no key

    @property
    def terms(self) -> tuple[Term, Term, Term]:
        return self.score, self.is_seen, self.factor

    @property
    def is_masked(self) -> bool:
        return self.is_seen is not TRUE

    @property
    def is_chosen(self) -> Term:
        """Where the product has a gradient. In a row that a finite constant masks wholly, it is seen but not chosen."""
        return apply("and", self.is_seen, terms.chooses_product(self.score))

    @property
    def may_be_chosen(self) -> Term:
        """As much of that as is known without the product."""
        return apply("and", self.is_seen, terms.reads_product(self.score))

    @property
    def is_plain(self) -> bool:
        """Whether it has nothing but a scale and a mask."""
        return self.score is PRODUCT and self.factor is ONE

    def pruned(self, operands: Sequence[Node]) -> tuple[Formula, list[Node]]:
        """Keeps only the operands that it reads."""
        leaves = [x for x in terms.parts(*self.terms) if x.function == "operand"]
        kept = [operands[x.value] for x in leaves]
        new = {x: terms.operand(number, kept[number]) for number, x in enumerate(leaves)}
        score, is_seen, factor = (terms.replaced(x, new) for x in self.terms)
        return self._replace(score=score, is_seen=is_seen, factor=factor), kept


class Unmasked(NamedTuple):
    score: Term  # right wherever it is seen
    is_seen: Term
    fill: float  # roughly the highest score that is not seen


def unmasked(term: Term, highest: float) -> Unmasked:
    """Takes out each `where` that chooses a constant of `highest` or less. It follows the rules of `ir/masks.py`."""
    function, xs = term.function, term.operands
    if function == "where" and DTYPES[term.dtype].is_float:
        a, b = (
            Unmasked(x, FALSE, x.number) if x.number is not None and x.number <= highest else unmasked(x, highest)
            for x in xs[1:]
        )
        score = b.score if a.is_seen is FALSE else a.score
        if FALSE not in (a.is_seen, b.is_seen):
            score = apply("where", xs[0], a.score, b.score)
        return Unmasked(score, apply("where", xs[0], a.is_seen, b.is_seen), max(a.fill, b.fill))
    if function == "add":
        a, b = (unmasked(x, highest) for x in xs)
        return Unmasked(apply("add", a.score, b.score), apply("and", a.is_seen, b.is_seen), max(a.fill, b.fill))
    if function == "cast" and DTYPES[term.dtype].is_float:
        inner = unmasked(xs[0], highest)
        return inner._replace(score=terms.cast(inner.score, term.dtype))
    orders = {"subtract": [xs], "divide": [xs], "multiply": [xs, xs[::-1]]}.get(function, [])
    for inner, other in ((unmasked(x, highest), other) for x, other in orders):
        if inner.is_seen is not TRUE:
            fill = inner.fill if function == "subtract" else _scaled(inner.fill, function, other.number)
            return Unmasked(apply(function, inner.score, other), inner.is_seen, fill)
    return Unmasked(term, TRUE, -math.inf)


def _scaled(fill: float, function: str, number: float | None) -> float:
    if number is None and fill == -math.inf:  # a temperature
        return fill
    if number and (scaled := fill * number if function == "multiply" else fill / number) <= _HIGHEST_SCALED_MASK:
        return scaled
    raise NotFusable("a factor after its mask may undo the mask. Apply the mask last")


def meets_all(is_seen: Term, scores: Shape, span: Span, of_keys: bool = False) -> bool:
    """Whether each query is sure to see some key, or each key to be seen. It tries the edges and the diagonals."""
    if is_seen.varies & SCORES or any(x.function == "operand" for x in terms.parts(is_seen)):
        return False
    own, other = scores[:-3:-1] if of_keys else scores[-2:]
    lines = np.arange(own, dtype=np.int32)
    tried = np.stack([0 * lines, lines, lines + (other - own), 0 * lines + (other - 1)]).clip(0, other - 1)
    seen = terms.as_array(is_seen, span, *((tried, lines) if of_keys else (lines, tried)))
    return bool(np.broadcast_to(seen, tried.shape).any(0).all())
