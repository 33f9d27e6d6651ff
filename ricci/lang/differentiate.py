"""Replaces each `gradient` by one reverse sweep, written in the same primitives, so that gradients nest."""

from __future__ import annotations

import collections
import heapq
import itertools
from collections.abc import Callable

from ricci.lang.diagnostics import TooLarge
from ricci.lang.ssa import Builder, Node, Program, Shape, with_extent

# Takes `Builder.map`, the gradient `g` of the result `y`, and the operands. What it gives is then summed to shape.
Rule = Callable[..., Node]
Piece = tuple[int, Node]  # where a slice starts, and its gradient


class SecondGradient(Exception):
    """The gradient of `attention` has none of its own."""


def _share(m: Rule, g: Node, wins: str, a: Node, b: Node) -> Node:
    """A tie gives each side half."""
    return m("where", m(wins, a, b), g, m("where", m("equal", a, b), m("multiply", g, 0.5), 0))


def _is_constant(node: Node) -> bool:
    unvisited, seen = [node], {node}
    while unvisited:
        if (each := unvisited.pop()).primitive in ("input", "variable"):
            return False
        unvisited += set(each.inputs) - seen
        seen.update(each.inputs)
    return True


def _power_by_base(m: Rule, g: Node, y: Node, a: Node, b: Node) -> Node:
    # Where `b` is 0 the power below is replaced, lest it overflow and give NaN. But a later gradient for `b` needs it.
    is_idle = m("equal", b, 0) if _is_constant(b) else m("and", m("equal", b, 0), m("equal", a, 0))
    lowered = m("where", is_idle, 1, m("subtract", b, 1))
    return m("multiply", g, m("multiply", b, m("pow", a, lowered)))


def _power_by_exponent(m: Rule, g: Node, y: Node, a: Node, b: Node) -> Node:
    return m("multiply", g, m("multiply", y, m("log", m("where", m("equal", a, 0), 1, a))))


_MAPS: dict[str, tuple[Rule | None, ...]] = {
    "add": (lambda m, g, *_: g, lambda m, g, *_: g),
    "subtract": (lambda m, g, *_: g, lambda m, g, *_: g),  # see _NEGATED
    "multiply": (lambda m, g, y, a, b: m("multiply", g, b), lambda m, g, y, a, b: m("multiply", g, a)),
    "divide": (lambda m, g, y, a, b: m("divide", g, b), lambda m, g, y, a, b: m("multiply", m("divide", g, b), y)),
    "remainder": (lambda m, g, *_: g, lambda m, g, y, a, b: m("multiply", g, m("divide", m("subtract", y, a), b))),
    "negative": (lambda m, g, *_: m("negative", g),),
    "abs": (lambda m, g, y, a: m("where", m("less", a, 0), m("negative", g), m("where", m("equal", a, 0), 0, g)),),
    "exp": (lambda m, g, y, a: m("multiply", g, y),),
    "log": (lambda m, g, y, a: m("divide", g, a),),
    "sqrt": (lambda m, g, y, a: m("divide", g, m("multiply", y, 2)),),
    "tanh": (lambda m, g, y, a: m("multiply", g, m("subtract", 1, m("multiply", y, y))),),
    "sin": (lambda m, g, y, a: m("multiply", g, m("cos", a)),),
    "cos": (lambda m, g, y, a: m("negative", m("multiply", g, m("sin", a))),),
    "pow": (_power_by_base, _power_by_exponent),
    "maximum": (lambda m, g, y, a, b: _share(m, g, "greater", a, b), lambda m, g, y, a, b: _share(m, g, "less", a, b)),
    "minimum": (lambda m, g, y, a, b: _share(m, g, "less", a, b), lambda m, g, y, a, b: _share(m, g, "greater", a, b)),
    "where": (None, lambda m, g, y, c, *_: m("where", c, g, 0), lambda m, g, y, c, *_: m("where", c, 0, g)),
}
_NEGATED = {("subtract", 1), ("divide", 1)}  # after the sum, which may leave far fewer elements


def _summed_to(builder: Builder, x: Node, shape: Shape) -> Node:
    axes = [axis for axis in range(len(x.shape)) if not shape or shape[axis] == 1]
    return builder.reshape(builder.reduce("sum", x, axes), shape)


def _through_attention(builder: Builder, node: Node, position: int, g: Node) -> Node:
    """The three inputs ask for some of the same nodes, which the next pass shares."""
    q, k, v = node.inputs
    products = builder.map("multiply", builder.cast(g, "f32"), builder.cast(node, "f32"))
    means = builder.reduce("sum", products, [len(node.shape) - 1])
    inputs = [q, k, v, g, builder.add("log_totals", [node], "f32", means.shape), means]
    if position == 0:
        return builder.add("query_gradient", inputs, q.dtype, q.shape, *node.details)
    keys = builder.add("key_gradient", inputs, k.dtype, k.shape, *node.details)
    return keys if position == 1 else builder.add("value_gradient", [keys], v.dtype, v.shape)


def _pulled_back(builder: Builder, node: Node, position: int, g: Node) -> Node:
    """What the gradient `g` of a node adds to that of one of its inputs."""
    x, details = node.inputs[position], node.details
    match node.function:
        case "cast":
            return builder.cast(g, x.dtype)
        case "variable" | "reshape":
            return builder.reshape(g, x.shape)
        case "broadcast":
            return _summed_to(builder, g, x.shape)
        case "transpose":
            return builder.transpose(g, [details[0].index(axis) for axis in range(len(x.shape))])
        case "reduce" if details[0] == "sum":
            return builder.broadcast(g, x.shape)
        case "reduce":  # ties share equally
            is_chosen = builder.map("equal", x, node)
            ties = builder.reduce("sum", builder.cast(is_chosen, x.dtype), details[1])
            return builder.map("where", is_chosen, builder.map("divide", g, ties), 0)
        case "matmul" if position:
            return builder.matmul(builder.flipped(node.inputs[0]), g)
        case "matmul":
            return builder.matmul(g, builder.flipped(node.inputs[1]))
        case "gather":
            return builder.scatter(g, node.inputs[1], details[0], x.shape)
        case "scatter":
            return builder.gather(g, node.inputs[1], details[0])
        case "attention":
            return _through_attention(builder, node, position, g)
        case "log_totals" | "query_gradient" | "key_gradient" | "value_gradient":
            raise SecondGradient
    rule = _MAPS[node.function][position]
    assert rule
    part = _summed_to(builder, rule(builder.map, g, node, *node.inputs), x.shape)
    return builder.map("negative", part) if (node.function, position) in _NEGATED else part


def _rows(pieces: list[Piece], axis: int) -> list[list[Piece]]:
    """Deals them into the fewest rows in which none overlap."""
    rows: list[list[Piece]] = []
    ends: list[tuple[int, int]] = []  # a heap of where each row ends, with its number
    for start, piece in sorted(pieces, key=lambda each: each[0]):
        number = heapq.heappop(ends)[1] if ends and ends[0][0] <= start else len(rows)
        if number == len(rows):
            rows.append([])
        rows[number].append((start, piece))
        heapq.heappush(ends, (start + piece.shape[axis], number))
    return rows


class _Sweep:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.gradients: dict[Node, Node] = {}
        # The gradients of slices, by axis and start. Padding them together spares an array of zeros for each.
        self.pieces: dict[Node, dict[int, list[Piece]]] = collections.defaultdict(dict)

    def add(self, node: Node, part: Node) -> None:
        self.gradients[node] = self.builder.map("add", self.gradients[node], part) if node in self.gradients else part

    def total(self, node: Node) -> Node | None:
        for axis, pieces in self.pieces.pop(node, {}).items():
            for row in _rows(pieces, axis):
                self.add(node, self.padded(row, node, axis))
        return self.gradients.get(node)

    def padded(self, row: list[Piece], node: Node, axis: int) -> Node:
        parts, end = [], 0
        for start, piece in [*row, (node.shape[axis], None)]:
            if start > end:
                parts.append(self.builder.constant(0, node.dtype, with_extent(node.shape, axis, start - end)))
            if piece:
                parts.append(piece)
                end = start + piece.shape[axis]
        return self.builder.concat(parts, axis)

    def run(self, nodes: list[Node], loss: Node, variables: set[Node]) -> None:
        builder, active = self.builder, set(variables)
        for node in nodes:
            if node.is_float and node.primitive != "stop_grad" and not active.isdisjoint(node.inputs):
                active.add(node)
        if loss in active:
            self.add(loss, builder.constant(1, loss.dtype))
        for node in reversed(nodes):
            builder.span = node.span
            if (g := self.total(node)) is None or node in variables:
                continue
            if node.primitive == "slice":
                self.pieces[node.inputs[0]].setdefault(node.details[0], []).append((node.details[1], g))
            elif node.primitive == "concat":
                axis = node.details[0]
                starts = itertools.accumulate((x.shape[axis] for x in node.inputs), initial=0)
                for x, start in zip(node.inputs, starts, strict=False):
                    if x in active:
                        self.add(x, builder.slice(g, axis, start, x.shape[axis]))
            else:
                for position, x in enumerate(node.inputs):
                    if x in active:
                        self.add(x, _pulled_back(builder, node, position, g))


def differentiate(program: Program) -> Program:
    if not program.nodes:
        return program
    builder = Builder(program.nodes[0].span)
    new: dict[Node, Node] = {}
    # By the number that the variables of one `grad` share.
    starts: dict[int, int] = {}
    variables: dict[int, set[Node]] = collections.defaultdict(set)
    sweeps: dict[int, _Sweep] = {}
    try:
        for node in program.nodes:
            builder.span, inputs = node.span, [new[each] for each in node.inputs]
            if node.primitive != "gradient":
                new[node] = builder.copy(node, inputs)
                if node.primitive == "variable":
                    starts.setdefault(node.details[0], len(builder.nodes) - 1)
                    variables[node.details[0]].add(new[node])
                continue
            loss, variable = inputs
            group = variable.details[0]
            if group not in sweeps:
                sweeps[group] = _Sweep(builder)
                sweeps[group].run(builder.nodes[starts[group] :], loss, variables[group])
                builder.span = node.span
            new[node] = sweeps[group].total(variable) or builder.constant(0, node.dtype, node.shape)
    except TooLarge as error:
        raise error.at(builder.span) from None
    return Program(builder.nodes, [new[each] for each in program.outputs]).pruned()
