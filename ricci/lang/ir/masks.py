"""Makes a masked score take nothing from what it meets, not even a NaN.

A mask is a `where` that chooses -inf, or a number so low that it stands for that. Its `exp` is a weight of 0, and IEEE
arithmetic would let a NaN through both `-inf + score` and `weight * value`. Each primitive's `masked` rule says how a
mask passes through it.
"""

from __future__ import annotations

from collections.abc import Sequence

from ricci.lang.frontend.source import Span
from ricci.lang.ir.builder import Pass
from ricci.lang.ir.primitives.base import with_bodies
from ricci.lang.ir.primitives.masking import HIGHEST_MASK, Masks
from ricci.lang.ir.primitives.scan import Loop, Scan
from ricci.lang.ir.primitives.sources import Constant
from ricci.lang.ir.ssa import Node, Program


class _Masker(Pass):
    def __init__(self, span: Span) -> None:
        super().__init__(span)
        self.masks = Masks(self)

    def visit(self, node: Node) -> Node:
        return node.primitive.masked(self.masks, self.append(node))

    def replacements(self, node: Node) -> Sequence[Node] | None:
        """Masks go into a scan's turns, and come out of them, as further rows and shared values."""
        if not isinstance(scan := node.primitive, Scan):
            return None
        loop = Loop(self, scan.turns, scan.is_reversed, inner := _Masker(node.span))
        carried, arrays, shared = scan.split(node.inputs)
        inputs = list(map(loop.carry, carried))
        for add, x in [*((loop.go_over, x) for x in arrays), *((loop.share, x) for x in shared)]:
            inputs.append(add(x))
            if mask := self.masks.of(x):
                inner.masks.record(
                    inputs[-1], mask._replace(is_unmasked=add(self.broadcast(mask.is_unmasked, x.shape)))
                )
        outputs = inner.rewritten(scan.body, inputs)
        last = list(map(loop.last, inputs[: scan.carried], outputs))
        rows = [(loop.stacked(x), inner.masks.of(x), x.shape) for x in outputs[scan.carried :]]
        masks = [mask and loop.stacked(inner.broadcast(mask.is_unmasked, shape)) for _, mask, shape in rows]
        loop.finish()
        return [later() for later in last] + [
            self.masks.record(stack(), mask._replace(is_unmasked=later()) if mask and later else None)
            for (stack, mask, _), later in zip(rows, masks, strict=True)
        ]


def _may_mask(program: Program) -> bool:
    return any(isinstance(x.primitive, Constant) and x.primitive.value <= HIGHEST_MASK for x in with_bodies(program))


def with_masks(program: Program) -> Program:
    return _Masker.run(program) if _may_mask(program) else program
