"""Makes a masked score take nothing from what it meets, not even a NaN.

A mask is a `where` that chooses -inf, or a number so low that it stands for that. Its `exp` is a weight of 0, and IEEE
arithmetic would let a NaN through both `-inf + score` and `weight * value`. Each primitive's `masked` rule says how a
mask passes through it.
"""

from __future__ import annotations

from ricci.lang.frontend.source import Span
from ricci.lang.ir.builder import Pass
from ricci.lang.ir.primitives.base import with_bodies
from ricci.lang.ir.primitives.masking import HIGHEST_MASK, Masks
from ricci.lang.ir.primitives.sources import Constant
from ricci.lang.ir.ssa import Node, Program


class _Masker(Pass):
    def __init__(self, span: Span) -> None:
        super().__init__(span)
        self.masks = Masks(self)

    def visit(self, node: Node) -> Node:
        return node.primitive.masked(self.masks, self.append(node))


def _may_mask(program: Program) -> bool:
    return any(isinstance(x.primitive, Constant) and x.primitive.value <= HIGHEST_MASK for x in with_bodies(program))


def with_masks(program: Program) -> Program:
    return _Masker.run(program) if _may_mask(program) else program
