"""Makes a masked score take nothing from what it meets, not even a NaN.

A mask is a `where` that chooses -inf, or a number so low that it stands for that. Its `exp` is a weight of 0, and IEEE
arithmetic would let a NaN through both `-inf + score` and `weight * value`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ricci.lang.ssa import Builder, Node, Program, number_in

_HIGHEST_MASK = -1e4
_VIEWS = ("reshape", "transpose", "slice", "broadcast")


class _Mask(NamedTuple):
    is_seen: Node
    hidden: float  # the value elsewhere: 0 for a weight, -inf for a score, and _HIGHEST_MASK if that is not certain


class _Masker:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.masks: dict[Node, _Mask] = {}

    def rewritten(self, node: Node) -> Node:
        if node.function == "where" and node.is_float:
            return self.noted(node, self.of_choice(*node.inputs))
        position = next((at for at, x in enumerate(node.inputs) if x in self.masks), None)
        if position is None:
            return node
        mask = self.masks[node.inputs[position]]
        if node.primitive in _VIEWS:
            stretched = self.builder.broadcast(mask.is_seen, node.inputs[0].shape)
            is_seen = self.builder.add(node.primitive, [stretched], "bool", node.shape, *node.details)
            return self.noted(node, mask._replace(is_seen=is_seen))
        if node.function in ("cast", "stop_grad") and node.is_float:
            return self.noted(node, mask)
        if node.primitive == "concat" and all(self.masks.get(x, mask).hidden == mask.hidden for x in node.inputs):
            whole = _Mask(self.builder.constant(True, "bool"), 0)
            parts = [self.builder.broadcast(self.masks.get(x, whole).is_seen, x.shape) for x in node.inputs]
            return self.noted(node, mask._replace(is_seen=self.builder.concat(parts, node.details[0])))
        if node.primitive == "matmul":
            return self.product(node)
        return (self.of_score if mask.hidden else self.of_weight)(node, position, mask)

    def noted(self, node: Node, mask: _Mask | None) -> Node:
        if mask:
            self.masks[node] = mask
        return node

    def forced(self, node: Node, mask: _Mask) -> Node:
        return self.noted(self.builder.map("where", mask.is_seen, node, mask.hidden), mask)

    def of_choice(self, condition: Node, *sides: Node) -> _Mask | None:
        masks = list(map(self.of_side, sides))
        hidden = {mask.hidden for mask in masks if mask}
        if not hidden or (0 in hidden and len(hidden) > 1):
            return None
        seen = [mask.is_seen if mask else self.builder.constant(True, "bool") for mask in masks]
        return _Mask(self.builder.map("where", condition, *seen), max(hidden))

    def of_side(self, side: Node) -> _Mask | None:
        number = number_in(side)
        if number is not None and number <= _HIGHEST_MASK:
            return _Mask(self.builder.constant(False, "bool"), number if number == -math.inf else _HIGHEST_MASK)
        return self.masks.get(side)

    def of_score(self, node: Node, position: int, mask: _Mask) -> Node:
        builder, is_certain = self.builder, mask.hidden == -math.inf
        match node.function, position:
            case "exp", _:
                is_seen = mask.is_seen
                if not is_certain:  # a row that is all masked has equal weights
                    is_seen = builder.map("or", is_seen, builder.map("greater", node, 0))
                return self.forced(node, _Mask(is_seen, 0))
            case "add", _:
                if (other := self.masks.get(node.inputs[1 - position])) and other.hidden:
                    mask = _Mask(builder.map("and", mask.is_seen, other.is_seen), max(mask.hidden, other.hidden))
                return (self.forced if mask.hidden == -math.inf else self.noted)(node, mask)
            case "subtract", 0:
                return self.noted(node, mask)
            case ("multiply", _) | ("divide", 0):
                is_positive = (number_in(node.inputs[1 - position]) or 0) > 0
                return self.noted(node, mask if is_positive else mask._replace(hidden=_HIGHEST_MASK))
        return node

    def of_weight(self, node: Node, position: int, mask: _Mask) -> Node:
        if node.function == "multiply":
            return self.forced(node, mask)
        return self.noted(node, mask if (node.function, position) == ("divide", 0) else None)

    def product(self, node: Node) -> Node:
        masks = [mask if (mask := self.masks.get(x)) and not mask.hidden else None for x in node.inputs]
        if not any(masks):
            return node
        a, b = (self.forced(x, mask) if mask else x for x, mask in zip(node.inputs, masks, strict=True))
        return self.builder.matmul(a, b, *(mask and mask.is_seen for mask in masks))


def with_masks(program: Program) -> Program:
    if not any(node.primitive == "constant" and node.details[0] <= _HIGHEST_MASK for node in program.nodes):
        return program
    builder, new = Builder(program.nodes[0].span), dict[Node, Node]()
    masker = _Masker(builder)
    for node in program.nodes:
        builder.span = node.span
        new[node] = masker.rewritten(builder.copy(node, [new[x] for x in node.inputs]))
    return Program(builder.nodes, [new[x] for x in program.outputs]).pruned()
