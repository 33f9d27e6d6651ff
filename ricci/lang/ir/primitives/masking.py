"""What mask rules are written with: a record of which values are masked, and where.

A masked *score* is -inf, or very low. Its `exp` is a masked *weight*, which is 0.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ricci.lang.ir.ssa import Node

if TYPE_CHECKING:
    from ricci.lang.ir.builder import Builder


HIGHEST_MASK = -1e4  # a constant this low stands for -inf


class Mask(NamedTuple):
    is_unmasked: Node
    fill: (
        float  # the masked elements: 0 for a weight, -inf for a score, and HIGHEST_MASK for a score that may be finite
    )
    has_gradient: bool = False  # whether a `grad` asks for the gradient of the masked weights too

    @property
    def is_weight(self) -> bool:
        return self.fill == 0


class Masks:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._masks: dict[Node, Mask] = {}

    def of(self, node: Node) -> Mask | None:
        return self._masks.get(node)

    def of_weight(self, node: Node) -> Mask | None:
        return mask if (mask := self.of(node)) and mask.is_weight else None

    def of_score(self, node: Node) -> Mask | None:
        return mask if (mask := self.of(node)) and not mask.is_weight else None

    def record(self, node: Node, mask: Mask | None) -> Node:
        if mask:
            self._masks[node] = mask
        return node

    def enforce(self, node: Node, mask: Mask) -> Node:
        """A replacement for `node` that is certain to hold the fill where it is masked."""
        m = self.builder.map
        is_kept = m("or", mask.is_unmasked, m("equal", node, 0)) if mask.has_gradient else mask.is_unmasked
        return self.record(m("where", is_kept, node, mask.fill), mask)

    def combined(self, function: str, first: Mask, second: Mask) -> Mask:
        """`function` is "and" or "or", and applies to what is unmasked."""
        is_unmasked = self.builder.map(function, first.is_unmasked, second.is_unmasked)
        return Mask(is_unmasked, max(first.fill, second.fill), first.has_gradient or second.has_gradient)

    def moved(self, node: Node) -> Node:
        """The rule for a primitive that only moves the elements of its first input: the mask moves with them."""
        x, *others = node.inputs
        if not (mask := self.of(x)):
            return node
        is_unmasked = self.builder.add(node.primitive, self.builder.broadcast(mask.is_unmasked, x.shape), *others)
        return self.record(node, mask._replace(is_unmasked=is_unmasked))
