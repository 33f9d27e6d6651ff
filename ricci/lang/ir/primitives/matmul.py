"""The matrix product."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ricci.lang.ir import sums
from ricci.lang.ir.primitives.base import NumPyFunction, Primitive
from ricci.lang.ir.primitives.gradients import (
    Gradient,
    after_sum,
    mask_of,
    narrowed,
    varies,
)
from ricci.lang.ir.primitives.layout import Transpose
from ricci.lang.ir.primitives.masking import Masks
from ricci.lang.ir.primitives.sources import number_in
from ricci.lang.ir.ssa import Node, Shape, Type, with_extent

if TYPE_CHECKING:
    from ricci.lang.ir.builder import Builder


class Matmul(Primitive):
    """`[B.., M, K] @ [B.., K, N]`. A mask for each operand may follow, and a term with a false factor is left out."""

    name = "matmul"

    def accepts(self, a: Node, b: Node, *masks: Node) -> bool:
        fits = len(a.shape) == len(b.shape) >= 2 and (*a.shape[:-2], a.shape[-1]) == b.shape[:-1]
        masks_fit = [mask.type for mask in masks] in ([], [("bool", a.shape), ("bool", b.shape)])
        return a.is_float and a.dtype == b.dtype and fits and masks_fit

    def shape_rule(self, a: Node, b: Node, *masks: Node) -> Type:
        return Type(a.dtype, (*a.shape[:-1], b.shape[-1]))

    def numpy(self, node: Node) -> NumPyFunction:
        return sums.masked_matmul if node.inputs[2:] else sums.matmul

    def gradient(self, builder: Builder, node: Node, position: int, g: Gradient) -> Gradient:
        other, g_mask, m = builder.matrix_transpose(node.inputs[1 - position]), mask_of(builder, g), builder.map
        own_mask, other_mask = _mask_of_operand(node, position), _mask_of_operand(node, 1 - position)
        other_mask = builder.matrix_transpose(other_mask) if other_mask else None
        (a, mask_a), (b, mask_b) = [(g.value, g_mask), (other, other_mask)][:: -1 if position else 1]
        if _is_matrix_transpose(node.inputs[position]):
            # The two transposes cancel, so that a weight's gradient comes out in the weight's own layout.
            turn = builder.matrix_transpose
            part = turn(builder.matmul(turn(b), turn(a), mask_b and turn(mask_b), mask_a and turn(mask_a)))
        else:
            part = builder.matmul(a, b, mask_a, mask_b)
        if own_mask:  # a masked factor has a gradient, but takes no NaN from the terms that were left out
            part = m("where", m("or", own_mask, m("less", m("abs", part), math.inf)), part, 0)
        return Gradient(part, _used_factors(builder, g.used, other_mask, position, part.shape))

    def masked(self, masks: Masks, node: Node) -> Node:
        found = list(map(masks.of_weight, node.inputs))
        if not any(found):
            return node
        a, b = (masks.enforce(x, mask) if mask else x for x, mask in zip(node.inputs, found, strict=True))
        return masks.builder.matmul(a, b, *(mask.is_unmasked if mask else None for mask in found))


def _is_matrix_transpose(x: Node) -> bool:
    rank = len(x.shape)
    return x.primitive == Transpose((*range(rank - 2), rank - 1, rank - 2))


def _used_factors(builder: Builder, used: Node | None, mask: Node | None, position: int, shape: Shape) -> Node | None:
    """The elements of an operand that have a term in a used result. `mask` is the other operand's, transposed."""
    summed, other = len(shape) - 1 - position, len(shape) - 2 + position
    if not (mask and used and varies(used, [summed])):
        return narrowed(builder, after_sum(builder, used, [summed]), after_sum(builder, mask, [other]))
    used = builder.broadcast(used, with_extent(shape, summed, mask.shape[other]))
    operands = [builder.cast(x, "bf16") for x in ((mask, used) if position else (used, mask))]
    return builder.cast(builder.matmul(*operands), "bool")


def _mask_of_operand(node: Node, position: int) -> Node | None:
    """None if the operand has no mask, or one that is true everywhere."""
    masks = node.inputs[2:]
    return masks[position] if masks and number_in(masks[position]) != 1 else None
