"""Makes a masked score take nothing from what it meets, not even a NaN.

A mask is a `where` that chooses -inf, or a number so low that it stands for that. Its `exp` is a weight of 0, and IEEE
arithmetic would let a NaN through both `-inf + score` and `weight * value`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ricci.lang.ir.ssa import Builder, Node, Program, number_in

_HIGHEST_MASK = -1e4
_VIEWS = ("reshape", "transpose", "slice", "broadcast")


class _Mask(NamedTuple):
    is_seen: Node
    hidden: float  # the value elsewhere: 0 for a weight, -inf for a score, and _HIGHEST_MASK if that is not certain
    has_gradient: bool = False  # whether a `grad` asks for that of the hidden weights too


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
            is_seen = self.builder.add(
                node.primitive, [self.stretched(node.inputs[0])], "bool", node.shape, *node.attributes
            )
            return self.noted(node, mask._replace(is_seen=is_seen))
        if node.primitive == "gather":
            is_seen = self.builder.gather(self.stretched(node.inputs[0]), node.inputs[1], *node.attributes)
            return self.noted(node, mask._replace(is_seen=is_seen))
        if node.primitive == "variable":
            return self.noted(node, mask._replace(has_gradient=not mask.hidden))
        if node.function in ("cast", "stop_grad") and node.is_float:
            return self.noted(node, mask)
        if node.primitive == "concat" and all(self.masks.get(x, mask).hidden == mask.hidden for x in node.inputs):
            whole = _Mask(self.builder.constant(True, "bool"), 0)
            parts = [self.builder.broadcast(self.masks.get(x, whole).is_seen, x.shape) for x in node.inputs]
            return self.noted(node, mask._replace(is_seen=self.builder.concat(parts, node.attributes[0])))
        if node.primitive == "matmul":
            return self.product(node)
        return (self.of_score if mask.hidden else self.of_weight)(node, position, mask)

    def noted(self, node: Node, mask: _Mask | None) -> Node:
        if mask:
            self.masks[node] = mask
        return node

    def stretched(self, node: Node) -> Node:
        return self.builder.broadcast(self.masks[node].is_seen, node.shape)

    def weight(self, node: Node) -> _Mask | None:
        return mask if (mask := self.masks.get(node)) and not mask.hidden else None

    def joined(self, function: str, first: _Mask, second: _Mask) -> _Mask:
        is_seen = self.builder.map(function, first.is_seen, second.is_seen)
        return _Mask(is_seen, max(first.hidden, second.hidden), first.has_gradient or second.has_gradient)

    def forced(self, node: Node, mask: _Mask) -> Node:
        m = self.builder.map
        is_kept = m("or", mask.is_seen, m("equal", node, 0)) if mask.has_gradient else mask.is_seen
        return self.noted(m("where", is_kept, node, mask.hidden), mask)

    def of_choice(self, condition: Node, *sides: Node) -> _Mask | None:
        for side, other in (sides, sides[::-1]):
            if number_in(other) == 0 and (mask := self.weight(side)):  # as in dropout
                return mask
        masks = list(map(self.of_side, sides))
        hidden = {mask.hidden for mask in masks if mask}
        if not hidden or (0 in hidden and len(hidden) > 1):
            return None
        seen = [mask.is_seen if mask else self.builder.constant(True, "bool") for mask in masks]
        has_gradient = any(mask and mask.has_gradient for mask in masks)
        return _Mask(self.builder.map("where", condition, *seen), max(hidden), has_gradient)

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
                    mask = self.joined("and", mask, other)
                return (self.forced if mask.hidden == -math.inf else self.noted)(node, mask)
            case "subtract", 0:
                return self.noted(node, mask)
            case ("multiply", _) | ("divide", 0):
                is_positive = (number_in(node.inputs[1 - position]) or 0) > 0
                return self.noted(node, mask if is_positive else mask._replace(hidden=_HIGHEST_MASK))
        return node

    def of_weight(self, node: Node, position: int, mask: _Mask) -> Node:
        builder, other = self.builder, self.weight(node.inputs[-1 - position])
        match node.function, position:
            case "multiply", _:
                return self.forced(node, self.joined("and", mask, other) if other else mask)
            case ("add" | "subtract", _) if other:
                return self.noted(node, self.joined("or", mask, other))
            case ("divide" | "negative" | "abs" | "sqrt", 0):
                return self.noted(node, mask)
            case "reduce", _ if len(node.shape) - 1 not in node.attributes[1]:  # over heads, say, and not over keys
                counts = builder.reduce("max", builder.cast(self.stretched(node.inputs[0]), "i32"), node.attributes[1])
                return self.noted(node, mask._replace(is_seen=builder.cast(counts, "bool")))
        return node

    def product(self, node: Node) -> Node:
        masks = list(map(self.weight, node.inputs))
        if not any(masks):
            return node
        a, b = (self.forced(x, mask) if mask else x for x, mask in zip(node.inputs, masks, strict=True))
        return self.builder.matmul(a, b, *(mask and mask.is_seen for mask in masks))


def with_masks(program: Program) -> Program:
    if not any(node.primitive == "constant" and node.attributes[0] <= _HIGHEST_MASK for node in program.nodes):
        return program
    builder, new = Builder(program.nodes[0].span), dict[Node, Node]()
    masker = _Masker(builder)
    for node in program.nodes:
        builder.span = node.span
        new[node] = masker.rewritten(builder.copy(node, [new[x] for x in node.inputs]))
    return Program(builder.nodes, [new[x] for x in program.outputs]).pruned()
