"""Attention and its gradients, whose GPU kernels never store the scores.

No source names them: gpu/find_attention.py puts `Attention` in the place of the plain form.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ricci.lang.ir import sums
from ricci.lang.ir.primitives.base import NumPyFunction, Primitive
from ricci.lang.ir.primitives.gradients import (
    Gradient,
    after_sum,
    any_along,
    mask_of,
    masked_to_used,
)
from ricci.lang.ir.ssa import Node, Type

if TYPE_CHECKING:
    from ricci.lang.ir.builder import Builder


@dataclass(frozen=True)
class AttentionFamily(Primitive):
    """The first inputs are q `[B.., T, K]`, k `[B.., S, K]` and v `[B.., S, V]`. Their dtypes may differ."""

    scale: float  # of the scores, and positive
    is_causal: bool  # whether query i sees only the keys up to i

    def _fits(self, q: Node, k: Node, v: Node) -> bool:
        are_matrices = all(x.is_float and len(x.shape) >= 2 for x in (q, k, v))
        return are_matrices and k.shape == (*q.shape[:-2], v.shape[-2], q.shape[-1]) and k.shape[:-1] == v.shape[:-1]

    def _scores(self, q: Any, k: Any) -> tuple[Any, Any]:
        """The unscaled scores, and which of them are unmasked."""
        scores = sums.matmul(q, k.swapaxes(-1, -2))
        return scores, np.tri(*scores.shape[-2:], dtype=bool) if self.is_causal else np.ones(scores.shape[-2:], bool)


class Attention(AttentionFamily):
    """`softmax(scale * q @ transpose(k)) @ v`. Its further results are what its gradient needs, all in f32."""

    name = "attention"
    ROW_MAX: ClassVar[int] = 1  # each query's largest score, unscaled
    LOGSUMEXP: ClassVar[int] = 2  # log2 of each query's sum of exp(scale * (score - row_max))
    UNROUNDED: ClassVar[int] = 3  # the first result, before it is rounded to bf16

    def accepts(self, q: Node, k: Node, v: Node) -> bool:
        return self._fits(q, k, v) and self.scale > 0

    def shape_rule(self, q: Node, k: Node, v: Node) -> list[Type]:
        shape, statistic = (*q.shape[:-1], v.shape[-1]), Type("f32", (*q.shape[:-1], 1))
        return [Type(v.dtype, shape), statistic, statistic, Type("f32", shape)]

    def numpy(self, node: Node) -> NumPyFunction:
        def attention(q: Any, k: Any, v: Any) -> list[Any]:
            scores, is_unmasked = self._scores(q, k)
            row_max = np.where(is_unmasked, scores, -np.inf).max(-1, keepdims=True)
            weights = np.where(is_unmasked, np.exp(self.scale * (scores - row_max)), 0)
            totals = weights.sum(-1, keepdims=True)
            result = sums.masked_matmul(weights / totals, v, is_unmasked, True)
            return [result, np.where(row_max == np.inf, np.nan, row_max), np.log2(totals), result.copy()]

        return attention

    def gradient(self, builder: Builder, node: Node, position: int, g: Gradient) -> Gradient:
        """The three inputs ask for some of the same nodes, which `simplify` then shares."""
        (q, k, v), upstream, m, last = node.inputs, g.value, builder.map, [len(node.shape) - 1]
        # Delta cancels against the kernels' own products, so its operands must be rounded as theirs are.
        result = node if node.dtype == "f32" else builder.result(node, self.UNROUNDED)
        products = m("multiply", m("tf32", builder.cast(upstream, "f32")), result)
        delta = builder.reduce("sum", masked_to_used(builder, products, g), last)
        row_max, logsumexp = builder.result(node, self.ROW_MAX), builder.result(node, self.LOGSUMEXP)
        is_query_used = None
        if mask := mask_of(builder, g):
            is_query_used = any_along(builder, mask, last)
            fills = (q, 0), (row_max, math.inf), (logsumexp, 0)
            q, row_max, logsumexp = (m("where", is_query_used, x, fill) for x, fill in fills)
            v = m("where", m("less", m("abs", v), math.inf), v, 0)  # a non-finite value that was used is in delta
            # The values' gradient skips NaN weights, so such a row puts its NaN in the columns of `g` that were used.
            is_nan = m("and", mask, m("not", m("less", m("abs", logsumexp), math.inf)))
            upstream = m("where", is_nan, math.nan, upstream)
        # The scores of a row with all its weight on one key have no gradient, but delta's rounding would give them one.
        delta = m("multiply", delta, builder.cast(m("not_equal", logsumexp, 0), "f32"))
        inputs = q, k, v, upstream, row_max, logsumexp, delta
        if position == 0:
            dq = builder.add(QueryGradient(self.scale, self.is_causal, False), *inputs)
            return Gradient(m("where", is_query_used, dq, 0), is_query_used) if is_query_used else Gradient(dq)
        dk = builder.add(KeyGradient(self.scale, self.is_causal, bool(mask)), *inputs)
        if position == 1:
            return Gradient(dk, self._seen_keys(builder, node, is_query_used))
        return Gradient(builder.result(dk, KeyGradient.VALUES), self._seen_keys(builder, node, mask))

    def _seen_keys(self, builder: Builder, node: Node, used: Node | None) -> Node | None:
        """For each column of `used`, which has a row for each query: the keys that a used query attends to."""
        axis, m = len(node.shape) - 2, builder.map
        queries, keys = (x.shape[axis] for x in node.inputs[:2])
        if not self.is_causal or (not used and keys <= queries):
            return after_sum(builder, used, [axis])
        rows, columns = (builder.places(count, axis, len(node.shape)) for count in (queries, keys))
        last = builder.reduce("max", m("where", used, rows, -1), [axis]) if used else queries - 1
        return m("less_equal", columns, last)


@dataclass(frozen=True)
class AttentionGradient(AttentionFamily):
    """After q, k and v come the result's gradient `g`, `row_max`, `logsumexp`, and delta, each row's sum of g * result.

    These have no gradient of their own. A program that needs one is compiled again in the plain form.
    """

    skips_queries: bool  # whether queries whose row_max is infinity are left out, as unused

    def accepts(self, q: Node, k: Node, v: Node, g: Node, row_max: Node, logsumexp: Node, delta: Node) -> bool:
        are_statistics = all(x.type == ("f32", (*q.shape[:-1], 1)) for x in (row_max, logsumexp, delta))
        return self._fits(q, k, v) and g.shape == (*q.shape[:-1], v.shape[-1]) and are_statistics

    def _backward(self, q: Any, k: Any, v: Any, g: Any, row_max: Any, logsumexp: Any, delta: Any) -> tuple[Any, Any]:
        """The weights, and the gradient of the unscaled scores."""
        scores, is_unmasked = self._scores(q, k)
        if self.skips_queries:
            is_unmasked = is_unmasked & (row_max != np.inf)
        weights = np.where(is_unmasked, np.exp(self.scale * (scores - row_max)) / np.exp2(logsumexp), 0)
        excess = sums.matmul(g, v.swapaxes(-1, -2)) * (logsumexp != 0) - delta
        return weights, np.where(is_unmasked, self.scale * weights * excess, 0)


class QueryGradient(AttentionGradient):
    name = "query_gradient"

    def shape_rule(self, q: Node, *others: Node) -> Type:
        return q.type

    def numpy(self, node: Node) -> NumPyFunction:
        def gradient(q: Any, k: Any, *others: Any) -> Any:
            is_unmasked = np.tri(q.shape[-2], k.shape[-2], dtype=bool) if self.is_causal else True
            return sums.masked_matmul(self._backward(q, k, *others)[1], k, is_unmasked, True)

        return gradient


class KeyGradient(AttentionGradient):
    """Gives the values' gradient too."""

    name = "key_gradient"
    VALUES: ClassVar[int] = 1

    def shape_rule(self, q: Node, k: Node, v: Node, *others: Node) -> list[Type]:
        return [k.type, v.type]

    def numpy(self, node: Node) -> NumPyFunction:
        def gradients(q: Any, k: Any, v: Any, g: Any, *statistics: Any) -> list[Any]:
            weights, score_gradients = (x.swapaxes(-1, -2) for x in self._backward(q, k, v, g, *statistics))
            weights = np.fmax(weights, 0) if self.skips_queries else weights
            is_unmasked = np.tri(q.shape[-2], k.shape[-2], dtype=bool).T if self.is_causal else True
            if self.is_causal or self.skips_queries:  # a query's NaN that was used is in the other factor already
                q = np.where(np.isfinite(q), q, 0)
            return [sums.matmul(score_gradients, q), sums.masked_matmul(weights, g, is_unmasked, True)]

        return gradients
