"""Attention and its gradients, whose GPU kernels never store the scores.

No source names them: gpu/find_attention.py puts `Attention` in the place of the plain form.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ricci import dtypes
from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.frontend.diagnostics import Problem
from ricci.lang.ir import attention_terms as terms
from ricci.lang.ir import sums
from ricci.lang.ir.attention_formula import CAUSAL, Formula, NotFusable, meets_all, unmasked
from ricci.lang.ir.attention_terms import ROWS, TRUE, Term, apply
from ricci.lang.ir.primitives.autodiff import Transparent
from ricci.lang.ir.primitives.base import NumPyFunction, Primitive
from ricci.lang.ir.primitives.gradients import (
    Gradient,
    after_sum,
    any_along,
    mask_of,
    masked_to_used,
    narrowed,
)
from ricci.lang.ir.primitives.masking import Masks
from ricci.lang.ir.ssa import Node, Shape, Type, broadcasts_to
from ricci.lang.ir.sweep import Sweep

if TYPE_CHECKING:
    from ricci.lang.ir.builder import Builder


@dataclass(frozen=True)
class Unfused(Transparent):
    """Marks a value for which attention's scores are stored, so that the plan can say why."""

    reason: str
    name = "unfused"

    def simplified(self, builder: Builder, node: Node) -> Node | None:
        return None


def scores_shape(node: Node) -> Shape:
    return (*node.inputs[0].shape[:-1], node.inputs[1].shape[-2])


def _is_spread(builder: Builder, logsumexp: Node) -> Node:
    """0 for a row with all its weight on one key, and 1 for any other.

    Such a row has no gradient, but delta's rounding would give it one. So this multiplies both delta and the weights'
    gradient, from which delta is subtracted.
    """
    return builder.cast(builder.map("not_equal", logsumexp, 0), "f32")


@dataclass(frozen=True)
class AttentionFamily(Primitive):
    """The first inputs are q `[B.., T, K]`, k `[B.., S, K]` and v `[B.., S, V]`. Their dtypes may differ.

    The last inputs are the formula's operands.
    """

    formula: Formula
    FIRST_OPERAND: ClassVar[int]

    def _fits(self, q: Node, k: Node, v: Node, operands: Sequence[Node]) -> bool:
        if not all(x.is_float and len(x.shape) >= 2 for x in (q, k, v)):
            return False
        fit = k.shape == (*q.shape[:-2], v.shape[-2], q.shape[-1]) and k.shape[:-1] == v.shape[:-1]
        return fit and all(broadcasts_to(x.shape, (*q.shape[:-1], k.shape[-2])) for x in operands)

    def _arrays(self, node: Node, wanted: Sequence[Term], q: Any, k: Any, operands: Sequence[Any]) -> list[Any]:
        """Each term at every score."""
        products = sums.matmul(q, k.swapaxes(-1, -2))
        row, column = np.indices(products.shape[-2:], np.int32, sparse=True)
        arrays = (terms.as_array(term, node.span, row, column, products, operands) for term in wanted)
        return [np.broadcast_to(x, products.shape) for x in arrays]


class Attention(AttentionFamily):
    """The formula's weights times v. Its further results are what its gradient needs."""

    name = "attention"
    FIRST_OPERAND = 3
    ROW_MAX: ClassVar[int] = 1  # each query's largest score, unscaled; infinity if it sees no key
    LOGSUMEXP: ClassVar[int] = 2  # log2 of each query's sum of exp(scale * (score - row_max)); 0 if it sees no key
    RESIDUE: ClassVar[int] = 3  # what rounding to 16 bits took from the first result

    def accepts(self, q: Node, k: Node, v: Node, *operands: Node) -> bool:
        return self._fits(q, k, v, operands) and self.formula.scale > 0

    def shape_rule(self, q: Node, k: Node, v: Node, *operands: Node) -> list[Type]:
        result, statistic = Type(v.dtype, (*q.shape[:-1], v.shape[-1])), Type("f32", (*q.shape[:-1], 1))
        return [result, statistic, statistic, result]

    def numpy(self, node: Node) -> NumPyFunction:
        def attention(q: Any, k: Any, v: Any, *operands: Any) -> list[Any]:
            scores, is_seen, factors = self._arrays(node, self.formula.terms, q, k, operands)
            row_max = np.where(is_seen, scores, -np.inf).max(-1, keepdims=True)
            is_empty = (row_max == -np.inf) & self.formula.has_empty_rows
            weights = np.where(is_seen & ~is_empty, np.exp(self.formula.scale * (scores - row_max)), 0)
            totals = np.where(is_empty, 1, weights.sum(-1, keepdims=True))
            result = sums.masked_matmul(np.where(is_seen, factors * weights / totals, 0), v, is_seen, True)
            residue = result - result.astype(dtypes.to_numpy(DTYPES[node.dtype].numpy_name)).astype(result.dtype)
            return [result, np.where(is_empty, np.inf, row_max + 0 * row_max), np.log2(totals), residue]

        return attention

    def masked(self, masks: Masks, node: Node) -> Node:
        """An operand may hold a mask that the formula could not see, such as one that was passed into a scan."""
        operands, leaves = list(node.inputs[self.FIRST_OPERAND :]), {}
        for number, x in enumerate(node.inputs[self.FIRST_OPERAND :]):
            if mask := masks.of_score(x):
                if mask.fill != -math.inf:
                    raise Problem("its mask is finite, and is made too far from it", node.span, "Mask with -inf.")
                operands.append(masks.builder.with_rank(mask.is_unmasked, len(node.shape)))
                leaf = terms.operand(number, x)
                leaves[leaf] = apply("where", terms.operand(len(operands) - 1, operands[-1]), leaf, -math.inf)
        if not leaves:
            return node
        try:
            score, is_seen, _ = unmasked(terms.replaced(self.formula.score, leaves), -math.inf)
        except NotFusable as reason:
            raise Problem(str(reason), node.span) from None
        is_seen = apply("and", self.formula.is_seen, is_seen)
        formula, operands = self.formula._replace(score=score, is_seen=is_seen, has_empty_rows=True).pruned(operands)
        return masks.builder.add(Attention(formula), *node.inputs[: self.FIRST_OPERAND], *operands)

    def gradient(self, builder: Builder, node: Node, position: int, g: Gradient) -> Gradient:
        """The three inputs ask for some of the same nodes, which `simplify` then shares."""
        (q, k, v, *operands), upstream, m, last = node.inputs, g.value, builder.map, [len(node.shape) - 1]
        # Delta cancels against the kernels' own products, so its operands must be rounded as theirs are.
        if node.dtype == "f32":
            products = m("multiply", m("tf32", upstream), node)
        else:
            wide, *parts = (builder.cast(x, "f32") for x in (upstream, node, builder.result(node, self.RESIDUE)))
            products = m("multiply", wide, m("add", *parts))
        row_max, logsumexp = builder.result(node, self.ROW_MAX), builder.result(node, self.LOGSUMEXP)
        delta = builder.reduce("sum", masked_to_used(builder, products, g), last)
        delta = m("multiply", delta, _is_spread(builder, logsumexp))
        chooses_any = m("not_equal", row_max, math.inf) if self.formula.has_empty_rows else None
        if (is_chosen := self.formula.may_be_chosen) is not self.formula.is_seen:
            chooses_any = any_along(builder, terms.as_node(is_chosen, builder, scores_shape(node), operands), last)
        is_query_used = None
        if mask := mask_of(builder, g):
            is_query_used = any_along(builder, mask, last)
            row_max, logsumexp = m("where", is_query_used, row_max, math.inf), m("where", is_query_used, logsumexp, 0)
            # The values' gradient skips NaN weights, so such a row puts its NaN in the columns of `g` that were used.
            is_nan = m("and", mask, m("not", m("less", m("abs", logsumexp), math.inf)))
            upstream = m("where", is_nan, math.nan, upstream)
        inputs = q, k, v, upstream, row_max, logsumexp, delta, *operands
        if position >= self.FIRST_OPERAND:
            return self._operand_gradient(builder, inputs, node.inputs[position], is_query_used)
        if position == 0:
            dq = builder.add(QueryGradient(self.formula, bool(mask)), *inputs)
            return Gradient(dq, narrowed(builder, is_query_used, chooses_any))
        dk = builder.add(KeyGradient(self.formula, bool(mask)), *inputs)
        if position == 1:
            return Gradient(dk, self._used_keys(builder, node, is_chosen, is_query_used))
        dv = builder.result(dk, KeyGradient.VALUES)
        return Gradient(dv, self._used_keys(builder, node, self.formula.is_seen, mask))

    def _operand_gradient(self, builder: Builder, inputs: Sequence[Node], x: Node, used: Node | None) -> Gradient:
        """That of a learnt bias, say. It goes through whole arrays of scores, but only within the backward pass."""
        formula, m, (row_max, logsumexp, delta, *operands) = self.formula, builder.map, inputs[4:]
        q, k, v, g = (builder.cast(each, "f32") for each in inputs[:4])
        v = m("where", m("less", m("abs", v), math.inf), v, 0) if used else v
        products, upstream = (builder.matmul(a, builder.matrix_transpose(b)) for a, b in ((q, k), (g, v)))
        start, shape = len(builder.nodes), products.shape
        score, is_seen, factor = (
            builder.broadcast(terms.as_node(term, builder, shape, operands, products), shape) for term in formula.terms
        )
        sweep = Sweep(builder, builder.nodes[start:], [x])
        excess = m("minimum", m("subtract", score, row_max), 0)  # these products may be rounded in another way
        weights = m("exp", m("subtract", m("multiply", excess, formula.scale), m("multiply", logsumexp, math.log(2))))
        of_weight = m("multiply", m("multiply", upstream, factor), _is_spread(builder, logsumexp))
        of_score = m("multiply", m("subtract", of_weight, delta), formula.scale)
        used = narrowed(builder, used, is_seen if formula.is_masked else None)
        for node, part in ((score, of_score), (factor, upstream)):
            if node in sweep.active:
                part = masked_to_used(builder, m("multiply", weights, part), Gradient(part, used))
                sweep.add(node, Gradient(part, used))
        sweep.run()
        if not (total := sweep.total(x)):
            return Gradient(builder.constant(0, x.dtype, x.shape))
        reason = "the gradient of its bias or factor needs them. If that is fixed, put it in `stop_grad`"
        return Gradient(builder.add(Unfused(reason), total.value), total.used)

    def _used_keys(self, builder: Builder, node: Node, is_seen: Term, used: Node | None) -> Node | None:
        """For each column of `used`, which has a row for each query: the keys that a used query attends to."""
        shape, axis, m = scores_shape(node), len(node.shape) - 2, builder.map
        (queries, keys), conjuncts = shape[-2:], terms.conjuncts(is_seen)
        by_key, by_both = (
            functools.reduce(functools.partial(apply, "and"), [x for x in conjuncts if x.varies & ROWS == bit], TRUE)
            for bit in (0, ROWS)
        )

        def whole(term: Term) -> Node:
            return terms.as_node(term, builder, shape, node.inputs[self.FIRST_OPERAND :])

        def by_rows(x: Node) -> Node:
            return builder.matrix_transpose(x) if x.shape else x

        if by_both is TRUE or (not used and meets_all(by_both, shape, node.span, of_keys=True)):
            seen = after_sum(builder, used, [axis])
        elif by_both is CAUSAL:
            rows, columns = (builder.places(count, axis, len(node.shape)) for count in (queries, keys))
            last = builder.reduce("max", m("where", used, rows, -1), [axis]) if used else queries - 1
            seen = m("less_equal", columns, last)
        else:
            pairs = narrowed(builder, whole(by_both), after_sum(builder, used, [axis + 1]))
            assert pairs
            seen = any_along(builder, by_rows(pairs), [axis + 1])  # along rows, so that no partial results are stored
            seen = narrowed(builder, seen, after_sum(builder, used, [axis]))
        return narrowed(builder, seen, None if by_key is TRUE else by_rows(whole(by_key)))


@dataclass(frozen=True)
class AttentionGradient(AttentionFamily):
    """After q, k and v come the result's gradient `g`, `row_max`, `logsumexp`, and delta, each row's sum of g * result.

    These have no gradient of their own. A program that needs one is compiled again in the plain form.
    """

    # Whether only a part of `g` was used. Then queries whose row_max is infinity are left out, and a value that is not
    # finite counts as 0, since it is in delta if it was used.
    skips_queries: bool
    FIRST_OPERAND = 7

    def accepts(self, q: Node, k: Node, v: Node, g: Node, *others: Node) -> bool:
        are_statistics = [x.type for x in others[:3]] == [("f32", (*q.shape[:-1], 1))] * 3
        return self._fits(q, k, v, others[3:]) and g.shape == (*q.shape[:-1], v.shape[-1]) and are_statistics

    def _backward(self, node: Node, q: Any, k: Any, v: Any, g: Any, *others: Any) -> list[Any]:
        """The weights and which are seen, and the gradient of the products and which are chosen."""
        (row_max, logsumexp, delta, *operands), formula = others, self.formula
        wanted = *formula.terms, formula.is_chosen, terms.slope(formula.score)
        scores, is_seen, factors, is_chosen, slopes = self._arrays(node, wanted, q, k, operands)
        if self.skips_queries:
            is_seen, is_chosen = (x & (row_max != np.inf) for x in (is_seen, is_chosen))
            v = np.where(np.isfinite(v), v, 0)
        weights = np.exp(formula.scale * (scores - row_max)) / np.exp2(logsumexp)
        excess = sums.matmul(g, v.swapaxes(-1, -2)) * factors * (logsumexp != 0) - delta
        gradients = formula.scale * slopes * weights * excess
        return [np.where(is_seen, weights * factors, 0), is_seen, np.where(is_chosen, gradients, 0), is_chosen]


class QueryGradient(AttentionGradient):
    name = "query_gradient"

    def shape_rule(self, q: Node, *others: Node) -> Type:
        return q.type

    def numpy(self, node: Node) -> NumPyFunction:
        def gradient(q: Any, k: Any, *others: Any) -> Any:
            _, _, gradients, is_chosen = self._backward(node, q, k, *others)
            return sums.masked_matmul(gradients, k, is_chosen, True)

        return gradient


class KeyGradient(AttentionGradient):
    """Gives the values' gradient too."""

    name = "key_gradient"
    VALUES: ClassVar[int] = 1

    def shape_rule(self, q: Node, k: Node, v: Node, *others: Node) -> list[Type]:
        return [k.type, v.type]

    def numpy(self, node: Node) -> NumPyFunction:
        def gradients(q: Any, k: Any, v: Any, g: Any, *others: Any) -> list[Any]:
            weights, is_seen, by_score, is_chosen = (
                x.swapaxes(-1, -2) for x in self._backward(node, q, k, v, g, *others)
            )
            weights = np.where(np.isnan(weights), 0, weights) if self.skips_queries else weights
            return [sums.masked_matmul(by_score, q, is_chosen, True), sums.masked_matmul(weights, g, is_seen, True)]

        return gradients
