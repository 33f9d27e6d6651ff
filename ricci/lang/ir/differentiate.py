"""Replaces each `gradient` by one reverse sweep, written in the same primitives, so that gradients nest.

The gradient of what was not chosen is 0, and must stay so when it meets a NaN or an infinity. So each gradient goes
with a note of where its value was used.
"""

from __future__ import annotations

import collections
import enum
import functools
import heapq
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from ricci.lang.frontend.diagnostics import TooLarge
from ricci.lang.ir.ssa import Builder, Node, Program, Shape, number_in, with_extent


class Used(enum.Enum):
    EVERYWHERE = enum.auto()
    UNLESS_ZERO = enum.auto()  # where a mask would take a pass of its own over memory


class Gradient(NamedTuple):
    value: Node
    used: Node | Used = Used.EVERYWHERE  # a node is a mask that stretches to the value, which is 0 elsewhere


# Takes `Builder.map`, the gradient `g` of the result `y`, and the operands. What it gives is then summed to shape.
Rule = Callable[..., Node]
Piece = tuple[int, Gradient]  # where a slice starts, and its gradient


class SecondGradient(Exception):
    """The gradient of `attention` has none of its own."""


def _share(m: Rule, g: Node, wins: str, a: Node, b: Node) -> Node:
    """A tie gives each side half, and a NaN gives both NaN."""
    beaten = m("where", m(wins, b, a), 0, m("where", m("equal", a, b), m("multiply", g, 0.5), math.nan))
    return m("where", m(wins, a, b), g, beaten)


def _signed(m: Rule, g: Node, y: Node, a: Node) -> Node:
    return m("where", m("less", a, 0), m("negative", g), m("where", m("equal", a, 0), 0, _unless_nan(m, g, a)))


def _unless_nan(m: Rule, g: Node, a: Node) -> Node:
    return m("where", m("equal", a, a), g, math.nan)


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
    "abs": (_signed,),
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
# Where each operand of a choice is taken.
_CHOICES: dict[str, tuple[Rule | None, ...]] = {
    "maximum": (lambda m, a, b: m("not", m("less", a, b)), lambda m, a, b: m("not", m("less", b, a))),
    "minimum": (lambda m, a, b: m("not", m("greater", a, b)), lambda m, a, b: m("not", m("greater", b, a))),
    "where": (None, lambda m, c, *_: c, lambda m, c, *_: m("not", c)),
}


def _mask(builder: Builder, g: Gradient) -> Node | None:
    if isinstance(g.used, Node):
        return builder.broadcast(g.used, g.value.shape)
    return builder.map("not_equal", g.value, 0) if g.used is Used.UNLESS_ZERO else None


def _cleaned(builder: Builder, part: Node, g: Gradient) -> Node:
    """`part` is a multiple of `g`, and gets its zeros back."""
    if g.used is Used.UNLESS_ZERO:  # a zero that is not in the way of a NaN may have a gradient of its own
        is_spoilt = builder.map("and", builder.map("equal", g.value, 0), builder.map("not_equal", part, part))
        return builder.map("where", is_spoilt, 0, part)
    return builder.map("where", g.used, part, 0) if isinstance(g.used, Node) else part


def _narrowed(builder: Builder, used: Node | Used, is_chosen: Node) -> Node | Used:
    if isinstance(used, Node):
        return builder.map("and", used, is_chosen)
    return is_chosen if used is Used.EVERYWHERE else used


def _merged(used: Node | Used, axes: list[int]) -> Node | Used:
    """Once the elements along those axes have been added up."""
    varies = isinstance(used, Node) and used.shape and any(used.shape[axis] > 1 for axis in axes)
    return Used.UNLESS_ZERO if varies else used


def _viewed(builder: Builder, g: Gradient, view: Callable[[Node], Node]) -> Gradient:
    if isinstance(g.used, Node) and g.used.shape:
        return Gradient(view(g.value), view(builder.broadcast(g.used, g.value.shape)))
    return Gradient(view(g.value), g.used)


def _summed_to(builder: Builder, g: Gradient, shape: Shape) -> Gradient:
    axes = [axis for axis in range(len(g.value.shape)) if not shape or shape[axis] == 1]
    used = _merged(g.used, axes)
    if isinstance(used, Node) and not shape:
        used = builder.reshape(used, ())
    return Gradient(builder.reshape(builder.reduce("sum", g.value, axes), shape), used)


def _through_attention(builder: Builder, node: Node, position: int, gradient: Gradient) -> Gradient:
    """The three inputs ask for some of the same nodes, which the next pass shares."""
    (q, k, v), g, m, last = node.inputs, gradient.value, builder.map, [len(node.shape) - 1]
    # The means cancel against the kernels' own products, so they must come from operands that are rounded alike.
    result = node if node.dtype == "f32" else builder.add("unrounded", [node], "f32", node.shape)
    products = m("multiply", m("tf32", builder.cast(g, "f32")), result)
    means = builder.reduce("sum", _cleaned(builder, products, gradient), last)
    tops, totals = (builder.add(kind, [node], "f32", means.shape) for kind in ("row_max", "logsumexp"))
    is_asked = None
    if mask := _mask(builder, gradient):
        is_asked = builder.cast(builder.reduce("max", builder.cast(mask, "i32"), last), "bool")
        q, tops, totals = (m("where", is_asked, *each) for each in ((q, 0), (tops, math.inf), (totals, 0)))
        v = m("where", m("less", m("abs", v), math.inf), v, 0)  # one that was used has spoilt its mean
        # The values' gradient skips a row of NaN weights, which reaches just the columns that are used through `g`.
        g = m("where", m("and", mask, m("not", m("less", m("abs", totals), math.inf))), math.nan, g)
    # A row with all its weight on one key has no slope, but the rounding of its mean would give it one.
    inputs = [q, k, v, g, tops, totals, m("multiply", means, builder.cast(m("not_equal", totals, 0), "f32"))]
    has_unseen_keys = node.attributes[1] and k.shape[-2] > q.shape[-2]
    used = Used.UNLESS_ZERO if mask or has_unseen_keys else Used.EVERYWHERE
    if position == 0:
        drops_zeros = _merged(gradient.used, last) is Used.UNLESS_ZERO  # as the plain products would
        queries = builder.add("query_gradient", inputs, q.dtype, q.shape, *node.attributes, drops_zeros)
        return Gradient(m("where", is_asked, queries, 0), is_asked) if is_asked else Gradient(queries)
    keys = builder.add("key_gradient", inputs, k.dtype, k.shape, *node.attributes, bool(mask))
    return Gradient(keys if position == 1 else builder.add("value_gradient", [keys], v.dtype, v.shape), used)


def _through_product(builder: Builder, node: Node, position: int, g: Gradient) -> Gradient:
    other, uses_g = builder.matrix_transpose(node.inputs[1 - position]), _mask(builder, g)
    masks = [mask for mask in node.inputs[3 - position :][:1] if number_in(mask) != 1]
    uses_other = builder.matrix_transpose(masks[0]) if masks else None
    used = Used.UNLESS_ZERO if masks else _merged(g.used, [len(node.shape) - 1 - position])
    m, matmul = builder.map, builder.matmul
    part = matmul(other, g.value, uses_other, uses_g) if position else matmul(g.value, other, uses_g, uses_other)
    for is_seen in node.inputs[2 + position :][:1]:
        if number_in(is_seen) != 1:  # a masked factor has a gradient, but takes no NaN from the terms that it drops
            part = m("where", m("or", is_seen, m("less", m("abs", part), math.inf)), part, 0)
    return Gradient(part, used)


def _through_extreme(builder: Builder, node: Node, g: Gradient) -> Gradient:
    """Ties share equally."""
    x, m = node.inputs[0], builder.map
    is_equal = m("equal", x, node)
    ties = builder.reduce("sum", builder.cast(is_equal, x.dtype), node.attributes[1])
    is_chosen = m("or", is_equal, m("not_equal", x, x))
    part = m("where", is_chosen, _unless_nan(m, m("divide", g.value, ties), node), 0)
    return Gradient(_cleaned(builder, part, g), _narrowed(builder, g.used, is_chosen))


def _keeps_zeros(node: Node, position: int) -> bool:
    if node.function == "multiply" or (node.function, position) == ("divide", 0):
        return 1e-30 < abs(number_in(node.inputs[1 - position]) or 0) < 1e30
    return node.function in ("add", "subtract", "negative", "where")


def _through_map(builder: Builder, node: Node, position: int, g: Gradient) -> Gradient:
    rule, used = _MAPS[node.function][position], g.used
    assert rule
    part = rule(builder.map, g.value, node, *node.inputs)
    if not _keeps_zeros(node, position):
        part = _cleaned(builder, part, g)
    if node.function in _CHOICES and (choice := _CHOICES[node.function][position]):
        used = _narrowed(builder, used, builder.with_rank(choice(builder.map, *node.inputs), len(node.shape)))
    part, used = _summed_to(builder, Gradient(part, used), node.inputs[position].shape)
    return Gradient(builder.map("negative", part) if (node.function, position) in _NEGATED else part, used)


def _pulled_back(builder: Builder, node: Node, position: int, g: Gradient) -> Gradient:
    """What the gradient `g` of a node adds to that of one of its inputs."""
    x, attributes = node.inputs[position], node.attributes
    match node.function:
        case "cast":
            return Gradient(builder.cast(g.value, x.dtype), g.used)
        case "variable" | "reshape":
            return _viewed(builder, g, lambda each: builder.reshape(each, x.shape))
        case "broadcast":
            return _summed_to(builder, g, x.shape)
        case "transpose":
            order = [attributes[0].index(axis) for axis in range(len(x.shape))]
            return _viewed(builder, g, lambda each: builder.transpose(each, order))
        case "reduce" if attributes[0] == "sum":
            return Gradient(builder.broadcast(g.value, x.shape), g.used)
        case "reduce":
            return _through_extreme(builder, node, g)
        case "matmul":
            return _through_product(builder, node, position, g)
        case "gather":
            return Gradient(builder.scatter(g.value, node.inputs[1], attributes[0], x.shape), Used.UNLESS_ZERO)
        case "scatter":
            used = g.used if g.used is Used.EVERYWHERE else Used.UNLESS_ZERO
            return Gradient(builder.gather(g.value, node.inputs[1], attributes[0]), used)
        case "attention":
            return _through_attention(builder, node, position, g)
    if node.function not in _MAPS:
        raise SecondGradient
    return _through_map(builder, node, position, g)


def _rows(pieces: list[Piece], axis: int) -> list[list[Piece]]:
    """Deals them into the fewest rows in which none overlap."""
    rows: list[list[Piece]] = []
    ends: list[tuple[int, int]] = []  # a heap of where each row ends, with its number
    for start, piece in sorted(pieces, key=lambda each: each[0]):
        number = heapq.heappop(ends)[1] if ends and ends[0][0] <= start else len(rows)
        if number == len(rows):
            rows.append([])
        rows[number].append((start, piece))
        heapq.heappush(ends, (start + piece.value.shape[axis], number))
    return rows


class _Sweep:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.gradients: dict[Node, Gradient] = {}
        # The gradients of slices, by axis and start. Padding them together spares an array of zeros for each.
        self.pieces: dict[Node, dict[int, list[Piece]]] = collections.defaultdict(dict)

    def add(self, node: Node, part: Gradient) -> None:
        if earlier := self.gradients.get(node):
            used: Node | Used = Used.EVERYWHERE if Used.EVERYWHERE in (earlier.used, part.used) else Used.UNLESS_ZERO
            if isinstance(earlier.used, Node) and isinstance(part.used, Node):
                used = part.used if part.used is earlier.used else self.builder.map("or", earlier.used, part.used)
            part = Gradient(self.builder.map("add", earlier.value, part.value), used)
        self.gradients[node] = part

    def total(self, node: Node) -> Gradient | None:
        for axis, pieces in self.pieces.pop(node, {}).items():
            for row in _rows(pieces, axis):
                self.add(node, self.padded(row, node, axis))
        return self.gradients.get(node)

    def padded(self, row: list[Piece], node: Node, axis: int) -> Gradient:
        parts, end = [], 0
        for start, piece in [*row, (node.shape[axis], None)]:
            if start > end:
                parts.append(self.builder.constant(0, node.dtype, with_extent(node.shape, axis, start - end)))
            if piece:
                parts.append(piece.value)
                end = start + piece.value.shape[axis]
        value, m = self.builder.concat(parts, axis), self.builder.map
        first, lengths = row[0][0], [piece.value.shape[axis] for _, piece in row]
        end = row[-1][0] + lengths[-1]
        if end - first > sum(lengths) or any(piece.used is not Used.EVERYWHERE for _, piece in row):
            return Gradient(value, Used.UNLESS_ZERO)
        if len(parts) == len(row):
            return Gradient(value)
        count = node.shape[axis]
        places = self.builder.reshape(self.builder.iota(count), with_extent((1,) * len(node.shape), axis, count))
        return Gradient(value, m("and", m("greater_equal", places, first), m("less", places, end)))

    def run(self, nodes: list[Node], loss: Node, variables: set[Node]) -> None:
        builder, active = self.builder, set(variables)
        for node in nodes:
            if node.is_float and node.primitive != "stop_grad" and not active.isdisjoint(node.inputs):
                active.add(node)
        if loss in active:
            self.add(loss, Gradient(builder.constant(1, loss.dtype)))
        for node in reversed(nodes):
            builder.span = node.span
            if (g := self.total(node)) is None or node in variables:
                continue
            if node.primitive == "slice":
                self.pieces[node.inputs[0]].setdefault(node.attributes[0], []).append((node.attributes[1], g))
            elif node.primitive == "concat":
                axis = node.attributes[0]
                starts = itertools.accumulate((x.shape[axis] for x in node.inputs), initial=0)
                for x, start in zip(node.inputs, starts, strict=False):
                    if x in active:
                        view = functools.partial(builder.slice, axis=axis, start=start, length=x.shape[axis])
                        self.add(x, _viewed(builder, g, view))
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
                    starts.setdefault(node.attributes[0], len(builder.nodes) - 1)
                    variables[node.attributes[0]].add(new[node])
                continue
            loss, variable = inputs
            group = variable.attributes[0]
            if group not in sweeps:
                sweeps[group] = _Sweep(builder)
                sweeps[group].run(builder.nodes[starts[group] :], loss, variables[group])
                builder.span = node.span
            total = sweeps[group].total(variable)
            new[node] = total.value if total else builder.constant(0, node.dtype, node.shape)
    except TooLarge as error:
        raise error.at(builder.span) from None
    return Program(builder.nodes, [new[each] for each in program.outputs]).pruned()
