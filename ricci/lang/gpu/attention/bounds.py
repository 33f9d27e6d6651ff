"""Interval arithmetic on a mask, which shows whether a tile is wholly masked, or not masked at all.

The bounds are terms too. Their leaves are the extremes of the mask's own leaves within the tile.
"""

from __future__ import annotations

import functools

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.ir import attention_terms as terms
from ricci.lang.ir.attention_terms import FALSE, TRUE, Term, apply, cast, constant

Interval = tuple[Term, Term]  # the lowest and the highest value; integers are i64


def extreme(leaf: Term, reduction: str) -> Term:
    """A leaf whose value is the pair of these two. A bool's extreme is an i32."""
    return terms.make("extreme", "i64" if leaf.dtype == "i64" else "i32", value=(leaf, reduction))


def of_mask(is_seen: Term) -> Interval:
    """Whether all of the tile is sure to be seen, and whether any of it may be."""

    def applied(term: Term, xs: list[Interval | None]) -> Interval | None:
        known = [x for x in xs if x]
        if not term.varies or DTYPES[term.dtype].is_float:
            return _of_leaf(term)
        return (_applied(term, known) if len(known) == len(xs) else None) or _whole(term.dtype)

    interval: Interval = terms.evaluated(is_seen, _of_leaf, applied)
    return interval


def _widened(x: Term) -> Term:
    return x if x.dtype == "bool" else cast(x, "i64")


def _of_leaf(leaf: Term) -> Interval | None:
    if DTYPES[leaf.dtype].is_float:
        return None
    if not leaf.varies:
        return _widened(leaf), _widened(leaf)
    dtype = "bool" if leaf.dtype == "bool" else "i64"
    return cast(extreme(leaf, "min"), dtype), cast(extreme(leaf, "max"), dtype)


def _whole(dtype: str) -> Interval:
    if dtype == "bool":
        return FALSE, TRUE
    return constant(DTYPES[dtype].lowest, "i64"), constant(DTYPES[dtype].largest, "i64")


def _all(function: str, xs: list[Term]) -> Term:
    return functools.reduce(functools.partial(apply, function), xs)


def _applied(term: Term, xs: list[Interval]) -> Interval | None:
    function, (a, b), (c, d) = term.function, xs[0], xs[-1]
    if term.dtype == "bool":
        return _logic(function, xs[0], xs[-1])
    if function in ("minimum", "maximum"):
        return apply(function, a, c), apply(function, b, d)
    if function == "where":
        (e, f), either = xs[1], (apply("minimum", xs[1][0], c), apply("maximum", xs[1][1], d))
        return apply("where", a, e, apply("where", b, either[0], c)), apply(
            "where", a, f, apply("where", b, either[1], d)
        )
    if not (exact := _arithmetic(term, xs[0], xs[-1])):
        return None
    # A result that may have wrapped around can be anything. With operands of 32 bits, an i64 cannot have.
    (lowest, highest), whole = _whole("i32" if term.dtype == "i64" else term.dtype), _whole(term.dtype)
    tested = xs if term.dtype == "i64" else [exact]
    tests = [x for low, high in tested for x in (apply("less_equal", lowest, low), apply("less_equal", high, highest))]
    fits = TRUE if a.dtype == "bool" else _all("and", tests)
    return apply("where", fits, exact[0], whole[0]), apply("where", fits, exact[1], whole[1])


def _logic(function: str, left: Interval, right: Interval) -> Interval | None:
    (a, b), (c, d) = left, right
    if function in ("and", "or"):
        return apply(function, a, c), apply(function, b, d)
    if function == "not":
        return apply("not", b), apply("not", a)
    if a.dtype == "bool":
        return None
    if function in ("less", "less_equal"):
        return apply(function, b, c), apply(function, a, d)
    if function == "cast":
        function, c, d = "not_equal", constant(0, "i64"), constant(0, "i64")
    if function not in ("equal", "not_equal"):
        return None
    always, ever = (
        apply("and", apply("less_equal", w, x), apply("less_equal", y, z))
        for w, x, y, z in ((b, c, d, a), (a, d, c, b))
    )
    return (always, ever) if function == "equal" else (apply("not", ever), apply("not", always))


def _arithmetic(term: Term, left: Interval, right: Interval) -> Interval | None:
    (a, b), (c, d), divisor = left, right, term.operands[-1].number or 0
    match term.function:
        case "cast":
            return cast(a, "i64"), cast(b, "i64")
        case "add":
            return apply("add", a, c), apply("add", b, d)
        case "subtract":
            return apply("subtract", a, d), apply("subtract", b, c)
        case "negative":
            return apply("negative", b), apply("negative", a)
        case "abs":
            nearest = apply("maximum", apply("maximum", a, apply("negative", b)), 0)
            return nearest, apply("maximum", apply("negative", a), b)
        case "multiply":
            corners = [apply("multiply", x, y) for x in left for y in right]
            return _all("minimum", corners), _all("maximum", corners)
        case "divide" if divisor > 0:
            return apply("divide", a, divisor), apply("divide", b, divisor)
        case "remainder" if divisor > 0:
            rises = apply("equal", apply("divide", a, divisor), apply("divide", b, divisor))
            lowest = apply("where", apply("less", a, 0), 1 - divisor, constant(0, "i64"))
            low, high = (apply("remainder", x, divisor) for x in left)
            return apply("where", rises, low, lowest), apply("where", rises, high, divisor - 1)
    return None
