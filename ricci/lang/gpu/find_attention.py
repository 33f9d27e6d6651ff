"""Finds `softmax(q @ transpose(k)) @ v` before gradients are taken, and makes it the primitive `attention`.

It goes by what is computed, not by a function's name. Whatever is elementwise between the two products becomes the
primitive's formula. Attention that cannot be fused is marked with the reason.

The kernels skip what a finite constant such as -1e9 masks. So that every back end agrees, attention that is not fused
has such a mask replaced by -inf.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.frontend.diagnostics import Problem, TooLarge
from ricci.lang.frontend.source import Span
from ricci.lang.ir import attention_terms as terms
from ricci.lang.ir.attention_formula import Formula, NotFusable, meets_all, unmasked
from ricci.lang.ir.attention_terms import COLUMN, COLUMNS, ONE, PRODUCT, ROW, ROWS, SCORES, TRUE, Term, apply
from ricci.lang.ir.builder import Pass
from ricci.lang.ir.primitives.attention import Attention, Unfused
from ricci.lang.ir.primitives.autodiff import Checkpoint, StopGrad
from ricci.lang.ir.primitives.base import with_bodies
from ricci.lang.ir.primitives.elementwise import Cast, Divide, Elementwise, Exp, Multiply, Pow, Subtract, Where
from ricci.lang.ir.primitives.gradients import any_along
from ricci.lang.ir.primitives.layout import Broadcast, Reshape, Slice, Transpose
from ricci.lang.ir.primitives.masking import HIGHEST_MASK
from ricci.lang.ir.primitives.matmul import Matmul
from ricci.lang.ir.primitives.reduce import Reduce
from ricci.lang.ir.primitives.sources import Constant, Iota, number_in
from ricci.lang.ir.ssa import Node, Program, Shape

WIDEST_HEAD, WIDEST_F32_HEAD = 256, 128
_MAX_DEPTH, _MAX_TERMS = 48, 200  # of a formula


def _unscaled(node: Node, keeps_rounding: bool = False) -> tuple[Node, float]:
    """Takes off constant factors, and casts between floats: with `keeps_rounding`, only those to f32."""
    scale = 1.0
    while node.is_a(Elementwise) and any(x.shape == node.shape and number_in(x) is None for x in node.inputs):
        numbers = [number_in(x) for x in node.inputs]
        match node.primitive, *numbers:
            case (Cast(dtype), _) if node.inputs[0].is_float and (dtype == "f32" or not keeps_rounding):
                node = node.inputs[0]
            case (Multiply(), None, float(factor)) | (Multiply(), float(factor), None) if 1e-9 < factor < 1e9:
                node, scale = node.inputs[numbers.index(None)], scale * factor
            case (Divide(), None, float(divisor)) if 1e-9 < divisor < 1e9:
                node, scale = node.inputs[0], scale / divisor
            case _:
                break
    return node, scale


def _plain(node: Node) -> Node:
    inner, scale = _unscaled(node)
    return inner if scale == 1 else node


def _over_last_axis(node: Node, reduction: str) -> Node | None:
    return node.inputs[0] if node.primitive == Reduce(reduction, (len(node.shape) - 1,)) else None


def _softmax_input(node: Node) -> Node | None:
    if not node.is_a(Divide):
        return None
    powers, total = node.inputs
    if not powers.is_a(Exp) or _over_last_axis(total, "sum") is not powers:
        return None
    if not powers.inputs[0].is_a(Subtract):
        return None
    scores, shift = powers.inputs[0].inputs
    top = _over_last_axis(_plain(shift.inputs[0] if shift.is_a(StopGrad) else shift), "max")
    return scores if top and _unscaled(top) == _unscaled(scores) else None


def _paths(start: Node, is_loose: bool = False) -> Iterator[list[Node]]:
    """The ways back from `start` through floats that are at least as large, the shortest first. A product ends one.

    A loose way also passes through matrices of more than half the size, as when scores get one more column.
    """
    seen, paths, matrix = {start}, [[start]], math.prod(start.shape[-2:])
    for path in paths:
        yield path
        for x in path[-1].inputs if len(path) < _MAX_DEPTH and not path[-1].is_a(Matmul, Attention) else ():
            is_large = x.size >= start.size or (is_loose and 2 * math.prod(x.shape[-2:]) > matrix)
            if x not in seen and x.is_float and is_large:
                seen.add(x)
                paths.append([*path, x])


def _resembles_weights(operand: Node) -> bool:
    """Whether it comes from the `exp` of a product, shifted or divided by rows, as in any spelling of a softmax."""
    nodes = [path[-1] for path in _paths(operand)]
    steps = [x.inputs[0] for x in nodes if x.is_a(Exp) and x.inputs[0].is_a(Subtract)]
    steps += [x for x in nodes if x.is_a(Divide) and x.inputs[0].is_a(Exp)]
    rows = (x.inputs[0] for x in steps if x.size > x.inputs[1].size and x.inputs[1].shape == (*x.shape[:-1], 1))
    return any(way[-1].is_a(Matmul) for x in rows for way in _paths(x, is_loose=True))


def _keeps_rows(node: Node, x: Node) -> bool:
    """Whether `node` has each row of its input `x` in the same place."""
    return node.is_a(Elementwise, Reshape) and (x.size, x.shape[-1:]) == (node.size, node.shape[-1:])


class _Reader:
    """Makes terms of the nodes around one softmax."""

    def __init__(self, finder: _Finder, product: Node, scale: float, shape: Shape) -> None:
        self.finder, self.shape = finder, shape
        self.operands: list[Node] = []
        self.has_finite_mask = False
        self.scores = {product}  # the nodes that depend on it
        for node in finder.nodes[finder.positions[product] :]:
            if not self.scores.isdisjoint(node.inputs):
                self.scores.add(node)
        self.product = product, apply("multiply", PRODUCT, scale)
        self.known: dict[tuple[Node, tuple[Node, ...]], Term] = {}

    def term(self, node: Node, views: tuple[Node, ...] = (), depth: int = 0) -> Term:
        """`views` lead from the node to something that broadcasts to the scores."""
        if (node, views) not in self.known:
            self.known[node, views] = (self.score if node in self.scores else self.side)(node, views, depth + 1)
        return self.known[node, views]

    def score(self, node: Node, views: tuple[Node, ...], depth: int) -> Term:
        """Scores stay in f32, whatever they are cast to."""
        if node is self.product[0]:
            return self.product[1]
        if not all(_keeps_rows(node, x) for x in node.inputs if x in self.scores) or node.is_a(Pow):
            raise NotFusable(f"its scores pass through `{node.primitive.name}` at {node.span}, which it cannot take in")
        if depth > _MAX_DEPTH:
            raise NotFusable("too much is done to its scores")
        xs = [self.term(x, (node, *views) if node.is_a(Reshape) else views, depth) for x in node.inputs]
        xs = [terms.cast(x, "f32") if DTYPES[x.dtype].is_float else x for x in xs]
        if node.is_a(Reshape, Cast):
            return terms.cast(xs[0], "f32" if node.is_float else node.dtype)
        if node.is_a(Divide) and node.is_float and 1e-9 < abs(xs[1].number or 0) < 1e9:
            return apply("multiply", xs[0], 1 / xs[1].number)
        return apply(node.primitive.name, *xs)

    def side(self, node: Node, views: tuple[Node, ...], depth: int) -> Term:
        """What is as large as the scores is computed at each of them. So are masks, to show which tiles are empty."""
        if (number := number_in(node)) is not None:
            overflows = node.dtype == "f16" and abs(number) > DTYPES["f16"].largest
            return terms.constant(number * math.inf if overflows else number, node.dtype)
        if depth < _MAX_DEPTH and node.size > 1 and node.is_a(Reshape, Broadcast, Transpose, Slice):
            return self.term(node.inputs[0], (node, *views), depth)
        if depth < _MAX_DEPTH and node.is_a(Checkpoint):
            return self.term(node.inputs[0], views, depth)
        moved = self.moved(node, views)
        if depth < _MAX_DEPTH and node.is_a(Elementwise):
            xs = [self.term(x, views, depth) for x in node.inputs]
            term = terms.cast(xs[0], node.dtype) if node.is_a(Cast) else apply(node.primitive.name, *xs)
            if term.size <= _MAX_TERMS and _belongs_in_formula(term):
                return term
        source = moved
        while source.is_a(Reshape):
            source = source.inputs[0]
        if source.is_a(Iota) and source.size > 1 and source.size in moved.shape[-2:]:
            return COLUMN if moved.shape[-1] > 1 else ROW
        return self.operand(moved)

    def operand(self, node: Node) -> Term:
        if node not in self.operands:
            self.operands.append(node)
        return terms.operand(self.operands.index(node), node)

    def moved(self, x: Node, views: tuple[Node, ...]) -> Node:
        """`x` as seen through the views, without the repeats of any broadcast."""
        builder = self.finder
        for view in views if x.shape else ():
            if isinstance(primitive := view.primitive, Reshape | Transpose | Slice):
                whole = view.inputs[0].shape
                x = primitive.before_broadcast(builder, x, whole) or builder.add(primitive, builder.broadcast(x, whole))
        return builder.with_rank(x, len(self.shape))

    def factor(self, path: list[Node]) -> tuple[Term, Term]:
        """What multiplies the weights along `path`, which leads back to the softmax, and where they are not dropped."""
        factor, is_kept = ONE, TRUE
        for node, weights in reversed(list(itertools.pairwise(path))):
            at = node.inputs.index(weights)
            others = [x for x in node.inputs if x is not weights]
            is_dropped = node.is_a(Where) and number_in(others[-1]) == 0
            is_linear = node.is_a(Reshape, Cast, Multiply) or is_dropped or (node.is_a(Divide) and at == 0)
            is_square = len(others) < len(node.inputs) - 1
            if not (is_linear and _keeps_rows(node, weights)) or is_square or not self.scores.isdisjoint(others):
                raise NotFusable(f"its weights pass through `{node.primitive.name}` at {node.span}, and not a factor")
            if others:
                views = () if node.shape == self.shape else (self.finder.add(Reshape(self.shape), node),)
                xs = [factor if x is weights else self.term(x, views) for x in node.inputs]
                factor = apply(node.primitive.name, *(x if x.dtype == "bool" else terms.cast(x, "f32") for x in xs))
                if node.is_a(Where):
                    is_kept = apply("and", is_kept, xs[0] if at == 1 else apply("not", xs[0]))
        return factor, is_kept

    def anywhere_in_row(self, condition: Term) -> Term:
        whole = terms.as_node(condition, self.finder, self.shape, self.operands)
        return self.operand(any_along(self.finder, whole, [len(self.shape) - 1]))

    def formula(self, scores: Node, path: list[Node]) -> Formula:
        raw, (factor, is_kept) = self.term(scores), self.factor(path)
        if raw.size + factor.size > 2 * _MAX_TERMS:
            raise NotFusable("too much is done to its scores")
        hard = unmasked(raw, -math.inf)
        soft = unmasked(hard.score, HIGHEST_MASK)
        score, is_seen = soft.score, apply("and", hard.is_seen, soft.is_seen)
        if is_seen.varies & SCORES:
            raise NotFusable("its mask depends on its scores")
        has_empty_rows, self.has_finite_mask = not meets_all(is_seen, self.shape, scores.span), soft.is_seen is not TRUE
        if has_empty_rows and self.has_finite_mask:  # a row that a finite constant masks wholly has equal weights
            is_empty = apply("not", self.anywhere_in_row(is_seen))
            score, is_seen = hard.score, apply("and", hard.is_seen, apply("or", soft.is_seen, is_empty))
            has_empty_rows = not meets_all(hard.is_seen, self.shape, scores.span)
        score, scale = terms.without_factor(score)
        # A row whose weights are all dropped gets scores of 0, since the factor would not remove a NaN.
        if is_kept.varies & COLUMNS and not meets_all(
            counts := apply("and", is_seen, is_kept), self.shape, scores.span
        ):
            score = apply("where", self.anywhere_in_row(counts), score, 0)
        elif not is_kept.varies & COLUMNS:
            score = apply("where", is_kept, score, 0)
        return Formula(scale, score, is_seen, factor, has_empty_rows)


def _belongs_in_formula(term: Term) -> bool:
    parts = list(terms.parts(term))
    is_positional = not DTYPES[term.dtype].is_float and not any(x.function == "operand" and x.varies for x in parts)
    holds_mask = any(x.number is not None and x.number <= HIGHEST_MASK for x in parts)
    return term.varies == ROWS | COLUMNS or holds_mask or (is_positional and term.varies > 0)


class _Finder(Pass):
    def __init__(self, span: Span) -> None:
        super().__init__(span)
        self.positions: dict[Node, int] = {}

    def append(self, node: Node) -> Node:
        self.positions[node] = len(self.nodes)
        return super().append(node)

    def visit(self, node: Node) -> Node:
        self.append(node)
        try:
            return (self.attention(node) if node.is_a(Matmul) else None) or node
        except NotFusable as reason:
            return self.unfused(node, str(reason))

    def unfused(self, node: Node, reason: str) -> Node:
        return self.add(Unfused(reason), node)

    def misfit(self, q: Node, node: Node, scores: Shape) -> str:
        """Why no kernel takes these shapes, if none does."""
        v = node.inputs[1]
        widest = WIDEST_HEAD if DTYPES[v.dtype].is_half else WIDEST_F32_HEAD
        if max(q.shape[-1], v.shape[-1]) > widest:
            return f"its heads are wider than {widest}, which is the most for {v.dtype}"
        if q.shape[-2] % scores[-2] or node.shape[-2] % scores[-2]:
            return "a row of its softmax's matrices has keys of several heads"
        return ""

    def attention(self, node: Node) -> Node | None:
        path = next((path for path in _paths(node.inputs[0]) if _softmax_input(path[-1])), None)
        scores = path and _softmax_input(path[-1])
        product = scores and next((way[-1] for way in _paths(scores) if way[-1].is_a(Matmul)), None)
        if not (path and scores and product):
            if any(map(_resembles_weights, node.inputs)):
                raise NotFusable("it is not written as `softmax(scores) @ v`, with scores of the product's shape")
            return None
        shape = (1, *scores.shape)[-max(len(scores.shape), 2) :]
        (q, scale), keys, v = _unscaled(product.inputs[0], True), product.inputs[1], node.inputs[1]
        reader = _Reader(self, product, scale, shape)
        formula, operands = reader.formula(scores, path).pruned(reader.operands)
        if reason := self.misfit(q, node, shape):
            if reader.has_finite_mask:
                is_seen = terms.as_node(formula.is_seen, self, shape, operands)
                node = self.masked_again([node, *path], scores, is_seen, shape)
            return self.unfused(node, reason)
        q, k = self.reshape(q, (*shape[:-1], q.shape[-1])), self.matrix_transpose(keys)
        fused = self.add(Attention(formula), q, self.for_each_head(k, shape), self.for_each_head(v, shape), *operands)
        return self.reshape(fused, node.shape)

    def masked_again(self, path: list[Node], scores: Node, is_seen: Node, shape: Shape) -> Node:
        """Copies a path from the last product back to a softmax, whose scores become -inf where they are not seen."""
        softmax, last, m = path[-1], [len(shape) - 1], self.map
        # No mask passes through a negation, so only the new one counts. Simplifying removes the pair.
        scores = m("where", is_seen, m("negative", m("negative", self.reshape(scores, shape))), -math.inf)
        powers = m("exp", m("subtract", scores, self.add(StopGrad(), self.reduce("max", scores, last))))
        new = self.reshape(m("divide", powers, self.reduce("sum", powers, last)), softmax.shape)
        for node, old in reversed(list(itertools.pairwise(path))):
            new = self.add(node.primitive, *(new if x is old else x for x in node.inputs))
        return new

    def for_each_head(self, x: Node, scores: Shape) -> Node:
        """Keys or values with the scores' leading axes. A product may have had several heads' queries as its rows."""
        if x.shape[:-2] == scores[:-2]:
            return x
        own, matrix = math.prod(x.shape[:-2]), x.shape[-2:]
        repeated = self.broadcast(self.reshape(x, (own, 1, *matrix)), (own, math.prod(scores[:-2]) // own, *matrix))
        return self.reshape(repeated, (*scores[:-2], *matrix))


def with_attention(program: Program) -> Program:
    return _Finder.run(program)


def why_not_fused(failure: Problem | TooLarge) -> str:
    message = failure.message if isinstance(failure, Problem) else str(failure.args[0])
    return "a second gradient needs them" if message.endswith("has no gradient") else message


def with_plain_attention(program: Program, why: str = "") -> Program:
    """Fuses nothing. Given a reason, it marks each attention with it, for the plan's notes."""

    class Plain(_Finder):
        def misfit(self, q: Node, node: Node, scores: Shape) -> str:
            return why or "fusion is off"

        def unfused(self, node: Node, reason: str) -> Node:
            return super().unfused(node, reason) if why else node

    numbers = (x.primitive.value for x in with_bodies(program) if isinstance(x.primitive, Constant))
    return Plain.run(program) if why or any(-math.inf < x <= HIGHEST_MASK for x in numbers) else program
