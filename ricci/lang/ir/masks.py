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
from ricci.lang.ir.primitives.masking import HIGHEST_MASK, Mask, Masks
from ricci.lang.ir.primitives.scan import Later, Loop, Scan
from ricci.lang.ir.primitives.sources import Constant
from ricci.lang.ir.ssa import Node, Program


class _Masker(Pass):
    def __init__(self, span: Span) -> None:
        super().__init__(span)
        self.masks = Masks(self)

    def visit(self, node: Node) -> Node:
        return node.primitive.masked(self.masks, self.append(node))

    def replacements(self, node: Node) -> Sequence[Node] | None:
        """A carried value has a mask if it starts with one, or if a turn gives it one."""
        if not isinstance(scan := node.primitive, Scan):
            return None
        kinds = [self.masks.of(x) for x in node.inputs[: scan.carried]]
        while (loop := _MaskedLoop(self, node, kinds)).kinds != kinds:
            kinds = loop.kinds
        return loop.results_with_masks()


class _MaskedLoop(Loop):
    """Masks go into a scan's turns, and come out of them, as further values that are carried, scanned or shared."""

    def __init__(self, outer: _Masker, node: Node, kinds: list[Mask | None]) -> None:
        """`kinds` has a mask for each carried value that needs one, of which only the fill counts."""
        scan = node.primitive
        assert isinstance(scan, Scan)
        super().__init__(outer, scan.turns, scan.is_reversed, inner := _Masker(node.span))
        self.outer_masks, self.masks = outer.masks, inner.masks
        carried, arrays, shared = scan.split(node.inputs)
        adders = [self.carry] * len(carried) + [self.go_over] * len(arrays) + [self.share] * len(shared)
        self.inputs = [add(x) for add, x in zip(adders, node.inputs, strict=True)]
        all_kinds = [*kinds, *map(outer.masks.of, (*arrays, *shared))]
        for add, x, own, kind in zip(adders, node.inputs, self.inputs, all_kinds, strict=True):
            if kind:
                inner.masks.record(own, kind._replace(is_unmasked=add(_unmasked(outer.masks, x, kind))))
        self.outputs = inner.rewritten(scan.body, self.inputs)
        self.kinds = list(map(_widened, kinds, map(inner.masks.of, self.outputs)))

    def results_with_masks(self) -> list[Node]:
        results: list[tuple[Later, Mask | None, Later | None]] = []
        for x, following, kind in zip(self.inputs, self.outputs, self.kinds, strict=False):
            mask = self.masks.of(x) if kind else None
            last_mask = mask and self.last(mask.is_unmasked, _unmasked(self.masks, following, mask))
            results.append((self.last(x, following), mask, last_mask))
        for row in self.outputs[len(self.kinds) :]:
            mask = self.masks.of(row)
            results.append((self.stacked(row), mask, mask and self.stacked(_unmasked(self.masks, row, mask))))
        self.finish()
        return [
            self.outer_masks.record(value(), mask._replace(is_unmasked=later()) if mask and later else None)
            for value, mask, later in results
        ]


def _widened(kind: Mask | None, given: Mask | None) -> Mask | None:
    """A kind that covers the mask which a turn gives too. Scores and weights do not mix, so the first wins."""
    if not (kind and given):
        return kind or given
    if kind.is_weight != given.is_weight:
        return kind
    return kind._replace(fill=max(kind.fill, given.fill), has_gradient=kind.has_gradient or given.has_gradient)


def _unmasked(masks: Masks, x: Node, kind: Mask) -> Node:
    """Where `x` has no mask of that kind."""
    mask = masks.of_weight(x) if kind.is_weight else masks.of_score(x)
    return masks.builder.broadcast(mask.is_unmasked if mask else masks.builder.constant(True, "bool"), x.shape)


def _may_mask(program: Program) -> bool:
    return any(isinstance(x.primitive, Constant) and x.primitive.value <= HIGHEST_MASK for x in with_bodies(program))


def with_masks(program: Program) -> Program:
    return _Masker.run(program) if _may_mask(program) else program
