"""Finds `softmax(q @ transpose(k)) @ v` before gradients are taken, and makes it the primitive `attention`.

It goes by what is computed, not by a function's name. Constant factors, casts and a causal mask may lie in between.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ricci.lang.ir.builder import Builder, Pass
from ricci.lang.ir.primitives.attention import Attention
from ricci.lang.ir.primitives.autodiff import StopGrad
from ricci.lang.ir.primitives.elementwise import Add, Cast, Divide, Elementwise, Exp, Multiply, Subtract, Where
from ricci.lang.ir.primitives.layout import Reshape
from ricci.lang.ir.primitives.matmul import Matmul
from ricci.lang.ir.primitives.reduce import Reduce
from ricci.lang.ir.primitives.sources import Iota, number_in
from ricci.lang.ir.ssa import Node, Program

WIDEST_HEAD = 128
# For a comparison and the side that holds the query's position: True if it marks the later keys, False if the others.
_ABOUT_FUTURE = {("less", 0): True, ("greater", 1): True, ("greater_equal", 0): False, ("less_equal", 1): False}


class _Scores(NamedTuple):
    product: Node
    scale: float
    is_causal: bool


def _unscaled(node: Node) -> tuple[Node, float]:
    """Takes off casts between floats, and constant factors."""
    scale = 1.0
    while node.is_a(Elementwise) and any(x.shape == node.shape and number_in(x) is None for x in node.inputs):
        numbers = [number_in(x) for x in node.inputs]
        match node.primitive, *numbers:
            case (Cast(), _) if node.inputs[0].is_float:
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
    node = _plain(node)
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


def _without_leading_ones(node: Node) -> Node:
    while node.is_a(Reshape) and node.shape[-2:] == node.inputs[0].shape[-2:] and node.size > 1:
        node = node.inputs[0]
    return node


def _counted_axis(node: Node) -> int | None:
    """0 for an iota down the rows, and 1 for one along the columns."""
    source = node
    while source.is_a(Reshape):
        source = source.inputs[0]
    if not source.is_a(Iota):
        return None
    return {(node.size, 1): 0, (1, node.size): 1}.get(node.shape[-2:])  # type: ignore[arg-type]


def _causally_masked(node: Node, shape: tuple[int, ...]) -> Node | None:
    """`x`, if the node is `where(key is later than query, -inf, x)` in any spelling."""
    if not node.is_a(Where):
        return None
    test = _without_leading_ones(node.inputs[0])
    axes = [_counted_axis(x) for x in test.inputs]
    if axes not in ([0, 1], [1, 0]) or test.shape[-2:] != shape[-2:]:
        return None
    is_future = _ABOUT_FUTURE.get((test.primitive.name, axes.index(0)))
    if is_future is None:
        return None
    future, past = node.inputs[1:] if is_future else node.inputs[:0:-1]
    return past if number_in(future) == -math.inf else None


def _scores(node: Node) -> _Scores | None:
    shape = node.shape
    node, scale = _unscaled(node)
    past = _causally_masked(node, shape)
    for scores, mask in (node.inputs, node.inputs[::-1]) if node.is_a(Add) else ():
        zeros = _causally_masked(_without_leading_ones(_plain(mask)), shape)
        if zeros and number_in(zeros) == 0:
            past = scores
    node, factor = _unscaled(past or node)
    return _Scores(node, scale * factor, bool(past)) if node.is_a(Matmul) and node.shape == shape else None


def _attention(builder: Builder, node: Node) -> Node | None:
    weights, v = node.inputs
    source = _softmax_input(weights)
    if not source or not (scores := _scores(source)):
        return None
    (q, factor), keys_transposed = _unscaled(scores.product.inputs[0]), scores.product.inputs[1]
    if max(q.shape[-1], v.shape[-1]) > WIDEST_HEAD:
        return None
    k = builder.matrix_transpose(keys_transposed)
    return builder.add(Attention(scores.scale * factor, scores.is_causal), q, k, v)


class _Finder(Pass):
    def visit(self, node: Node) -> Node:
        self.append(node)
        return (_attention(self, node) if node.is_a(Matmul) else None) or node


def with_attention(program: Program) -> Program:
    return _Finder.run(program)
