"""The primitives that work on each element. gpu/kernels/arithmetic.py has their PTX, under the same names."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.ir.primitives.autodiff import Variable
from ricci.lang.ir.primitives.base import NumPyFunction, Primitive, numpy_function
from ricci.lang.ir.primitives.gradients import (
    Gradient,
    Map,
    masked_to_used,
    narrowed,
    summed_to,
    unless_nan,
)
from ricci.lang.ir.primitives.layout import Broadcast, Concat
from ricci.lang.ir.primitives.masking import HIGHEST_MASK, Mask, Masks
from ricci.lang.ir.primitives.reduce import Reduce
from ricci.lang.ir.primitives.sources import Constant, Input, number_in
from ricci.lang.ir.ssa import Node, Type, broadcast_shapes, broadcasts_to

if TYPE_CHECKING:
    from ricci.lang.ir.builder import Builder


ELEMENTWISE: dict[str, type[Elementwise]] = {}  # by name; each subclass enters itself


class Elementwise(Primitive):
    """Operands are scalars or have the result's rank, and axes of size 1 broadcast.

    A subclass needs a `name`, a `function` and, if it gives floats, a `chain_rule`.
    """

    function: ClassVar[NumPyFunction]  # a ufunc, or a staticmethod; it also folds literals, in float64
    negated_operand: ClassVar[int | None] = None  # its `chain_rule` omits a minus, which is cheaper after the sum
    is_folded: ClassVar[bool] = True  # whether `simplify` computes it for constants

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            ELEMENTWISE[cls.name] = cls

    def accepts(self, *operands: Node) -> bool:
        has_count = not isinstance(self.function, np.ufunc) or len(operands) == self.function.nin
        return has_count and len({x.dtype for x in operands}) == 1 and _broadcast_together(operands)

    def shape_rule(self, *operands: Node) -> Type:
        return Type(self.result_dtype(operands[-1].dtype), broadcast_shapes([x.shape for x in operands]))

    def result_dtype(self, last_operand: str) -> str:
        return last_operand

    def numpy(self, node: Node) -> NumPyFunction:
        return type(self).function

    def chain_rule(self, m: Map, position: int, g: Node, y: Node, x: Sequence[Node]) -> Node:
        """`g` times the derivative of the result `y` for the operand `x[position]`. `m` applies a primitive by name."""
        raise self._no_gradient(y)

    def keeps_zeros(self, node: Node, position: int) -> bool:
        """Whether `chain_rule` is sure to give 0 where `g` is 0, even beside a NaN. True saves a `where`."""
        return False

    def is_chosen(self, m: Map, position: int, x: Sequence[Node]) -> Node | None:
        """For a primitive that chooses among its operands: where it takes the one at `position`."""
        return None

    def gradient(self, builder: Builder, node: Node, position: int, g: Gradient) -> Gradient:
        part, used = self.chain_rule(builder.map, position, g.value, node, node.inputs), g.used
        if not self.keeps_zeros(node, position):
            part = masked_to_used(builder, part, g)
        if is_chosen := self.is_chosen(builder.map, position, node.inputs):
            used = narrowed(builder, used, builder.with_rank(is_chosen, len(node.shape)))
        part, used = summed_to(builder, Gradient(part, used), node.inputs[position].shape)
        return Gradient(builder.map("negative", part) if position == self.negated_operand else part, used)

    def simplified(self, builder: Builder, node: Node) -> Node | None:
        values = [x.primitive.value if isinstance(x.primitive, Constant) else None for x in node.inputs]
        if self.is_folded and None not in values:
            with np.errstate(all="ignore"):
                value = numpy_function(node)(*(numpy_function(x)() for x in node.inputs)).item()
            return builder.constant(value, node.dtype)
        if any(x.is_a(Broadcast) for x in node.inputs):  # it broadcasts its operands itself
            operands = [x.inputs[0] if x.is_a(Broadcast) else x for x in node.inputs]
            return builder.broadcast(builder.map(self, *operands), node.shape)
        return self.identity(builder, node, values)

    def identity(self, builder: Builder, node: Node, values: Sequence[float | None]) -> Node | None:
        """The part of `simplified` that is this primitive's own. `values` has each operand that is a constant."""
        return None


def _broadcast_together(operands: Sequence[Node]) -> bool:
    shape = broadcast_shapes([x.shape for x in operands])
    return all(broadcasts_to(x.shape, shape) for x in operands)


def _is_moderate(factor: Node) -> bool:
    """Whether it is a constant that is far from both 0 and infinity."""
    return 1e-30 < abs(number_in(factor) or 0) < 1e30


def _scaled_score(masks: Masks, node: Node, mask: Mask, factor: Node) -> Node:
    """Only a positive constant is sure to keep -inf."""
    return masks.record(node, mask if (number_in(factor) or 0) > 0 else mask._replace(fill=HIGHEST_MASK))


def _sum_of_weights(masks: Masks, node: Node) -> Node:
    a, b = map(masks.of_weight, node.inputs)
    return masks.record(node, masks.combined("or", a, b)) if a and b else node


class Add(Elementwise):
    name = "add"
    function = np.add

    def chain_rule(self, m: Map, position: int, g: Node, y: Node, x: Sequence[Node]) -> Node:
        return g

    def keeps_zeros(self, node: Node, position: int) -> bool:
        return True

    def masked(self, masks: Masks, node: Node) -> Node:
        a, b = map(masks.of, node.inputs)
        if not (mask := a or b) or mask.is_weight:
            return _sum_of_weights(masks, node)
        if a and b and not b.is_weight:
            mask = masks.combined("and", a, b)
        return masks.enforce(node, mask) if mask.fill == -math.inf else masks.record(node, mask)

    def identity(self, builder: Builder, node: Node, values: Sequence[float | None]) -> Node | None:
        a, b = node.inputs
        return builder.map("subtract", a, b.inputs[0]) if b.is_a(Negative) else None


class Subtract(Elementwise):
    name = "subtract"
    function = np.subtract
    negated_operand = 1

    def chain_rule(self, m: Map, position: int, g: Node, y: Node, x: Sequence[Node]) -> Node:
        return g

    def keeps_zeros(self, node: Node, position: int) -> bool:
        return True

    def masked(self, masks: Masks, node: Node) -> Node:
        mask = masks.of_score(node.inputs[0])
        return masks.record(node, mask) if mask else _sum_of_weights(masks, node)


class Multiply(Elementwise):
    name = "multiply"
    function = np.multiply

    def chain_rule(self, m: Map, position: int, g: Node, y: Node, x: Sequence[Node]) -> Node:
        return m("multiply", g, x[1 - position])

    def keeps_zeros(self, node: Node, position: int) -> bool:
        return _is_moderate(node.inputs[1 - position])

    def masked(self, masks: Masks, node: Node) -> Node:
        x, factor = node.inputs if masks.of(node.inputs[0]) else node.inputs[::-1]
        if not (mask := masks.of(x)):
            return node
        if not mask.is_weight:
            return _scaled_score(masks, node, mask, factor)
        other = masks.of_weight(factor)
        return masks.enforce(node, masks.combined("and", mask, other) if other else mask)

    def identity(self, builder: Builder, node: Node, values: Sequence[float | None]) -> Node | None:
        return node.inputs[0] if values[1] == 1 else node.inputs[1] if values[0] == 1 else None


class Divide(Elementwise):
    """Integers round toward zero, and give 0 for a zero divisor."""

    name = "divide"
    function = np.divide
    negated_operand = 1

    def numpy(self, node: Node) -> NumPyFunction:
        return np.divide if node.is_float else lambda a, b: (a - np.fmod(a, b)) // b

    def chain_rule(self, m: Map, position: int, g: Node, y: Node, x: Sequence[Node]) -> Node:
        quotient = m("divide", g, x[1])
        return quotient if position == 0 else m("multiply", quotient, y)

    def keeps_zeros(self, node: Node, position: int) -> bool:
        return position == 0 and _is_moderate(node.inputs[1])

    def masked(self, masks: Masks, node: Node) -> Node:
        if mask := masks.of_score(node.inputs[0]):
            return _scaled_score(masks, node, mask, node.inputs[1])
        return masks.record(node, masks.of_weight(node.inputs[0]))

    def identity(self, builder: Builder, node: Node, values: Sequence[float | None]) -> Node | None:
        return node.inputs[0] if values[1] == 1 else None


class Remainder(Elementwise):
    """It has the sign of the dividend."""

    name = "remainder"
    function = np.fmod

    def chain_rule(self, m: Map, position: int, g: Node, y: Node, x: Sequence[Node]) -> Node:
        return g if position == 0 else m("multiply", g, m("divide", m("subtract", y, x[0]), x[1]))


class Pow(Elementwise):
    name = "pow"
    function = np.power

    def chain_rule(self, m: Map, position: int, g: Node, y: Node, x: Sequence[Node]) -> Node:
        a, b = x
        if position == 1:
            return m("multiply", g, m("multiply", y, m("log", m("where", m("equal", a, 0), 1, a))))
        # Where b is 0, a**(b - 1) is replaced, since it may overflow and make b * a**(b - 1) NaN. A second gradient for
        # b needs the true power, so a b that can vary has it replaced only where a is 0 too.
        is_replaced = m("and", m("equal", b, 0), m("equal", a, 0)) if _can_vary(b) else m("equal", b, 0)
        lowered = m("where", is_replaced, 1, m("subtract", b, 1))
        return m("multiply", g, m("multiply", b, m("pow", a, lowered)))

    def identity(self, builder: Builder, node: Node, values: Sequence[float | None]) -> Node | None:
        a, exponent = node.inputs[0], values[1]
        if exponent == 2:
            return builder.map("multiply", a, a)
        if exponent == 3 and not DTYPES[node.dtype].is_half:  # which would be rounded twice
            return builder.map("multiply", builder.map("multiply", a, a), a)
        return a if exponent == 1 else None


def _can_vary(node: Node) -> bool:
    unvisited, seen = [node], {node}
    while unvisited:
        if (each := unvisited.pop()).is_a(Input, Variable):
            return True
        unvisited += set(each.inputs) - seen
        seen.update(each.inputs)
    return False


class _KeepsWeights(Elementwise):
    """A function of one operand that is 0 at 0, so that a masked weight stays one."""

    def masked(self, masks: Masks, node: Node) -> Node:
        return masks.record(node, masks.of_weight(node.inputs[0]))


class Negative(_KeepsWeights):
    name = "negative"
    function = np.negative

    def chain_rule(self, m: Map, position: int, g: Node, y: Node, x: Sequence[Node]) -> Node:
        return m("negative", g)

    def keeps_zeros(self, node: Node, position: int) -> bool:
        return True

    def identity(self, builder: Builder, node: Node, values: Sequence[float | None]) -> Node | None:
        (x,) = node.inputs
        return x.inputs[0] if x.is_a(Negative) else None


class Abs(_KeepsWeights):
    name = "abs"
    function = np.abs

    def chain_rule(self, m: Map, position: int, g: Node, y: Node, x: Sequence[Node]) -> Node:
        (a,) = x
        return m("where", m("less", a, 0), m("negative", g), m("where", m("equal", a, 0), 0, unless_nan(m, g, a)))


class Sqrt(_KeepsWeights):
    name = "sqrt"
    function = np.sqrt

    def chain_rule(self, m: Map, position: int, g: Node, y: Node, x: Sequence[Node]) -> Node:
        return m("divide", g, m("multiply", y, 2))


class Exp(Elementwise):
    name = "exp"
    function = np.exp

    def chain_rule(self, m: Map, position: int, g: Node, y: Node, x: Sequence[Node]) -> Node:
        return m("multiply", g, y)

    def masked(self, masks: Masks, node: Node) -> Node:
        """A masked score becomes a masked weight."""
        if not (mask := masks.of_score(node.inputs[0])):
            return node
        is_unmasked, m = mask.is_unmasked, masks.builder.map
        if mask.fill != -math.inf:  # if such a row is all masked, its weights are equal and not 0
            is_unmasked = m("or", is_unmasked, m("greater", node, 0))
        return masks.enforce(node, Mask(is_unmasked, 0))


class Log(Elementwise):
    name = "log"
    function = np.log

    def chain_rule(self, m: Map, position: int, g: Node, y: Node, x: Sequence[Node]) -> Node:
        return m("divide", g, x[0])


class Tanh(Elementwise):
    name = "tanh"
    function = np.tanh

    def chain_rule(self, m: Map, position: int, g: Node, y: Node, x: Sequence[Node]) -> Node:
        return m("multiply", g, m("subtract", 1, m("multiply", y, y)))


class Sigmoid(Elementwise):
    name = "sigmoid"

    @staticmethod
    def function(x: Any) -> Any:
        small = np.exp(-np.abs(x))
        return np.where(x < 0, small, 1) / (1 + small)

    def chain_rule(self, m: Map, position: int, g: Node, y: Node, x: Sequence[Node]) -> Node:
        rest = m("sigmoid", m("negative", x[0]))  # 1 - y would cancel, and in bf16 be 0 from x = 6.5 on
        return m("multiply", g, m("multiply", y, rest))


class Sin(Elementwise):
    name = "sin"
    function = np.sin

    def chain_rule(self, m: Map, position: int, g: Node, y: Node, x: Sequence[Node]) -> Node:
        return m("multiply", g, m("cos", x[0]))


class Cos(Elementwise):
    name = "cos"
    function = np.cos

    def chain_rule(self, m: Map, position: int, g: Node, y: Node, x: Sequence[Node]) -> Node:
        return m("negative", m("multiply", g, m("sin", x[0])))


class _Extreme(Elementwise):
    """In the gradient, a tie gives each side half, and a NaN gives both NaN."""

    comparisons: ClassVar[tuple[str, str]]  # of the first operand with the second: when each of them wins

    def chain_rule(self, m: Map, position: int, g: Node, y: Node, x: Sequence[Node]) -> Node:
        (a, b), wins = x, self.comparisons[position]
        otherwise = m("where", m(wins, b, a), 0, m("where", m("equal", a, b), m("multiply", g, 0.5), math.nan))
        return m("where", m(wins, a, b), g, otherwise)

    def is_chosen(self, m: Map, position: int, x: Sequence[Node]) -> Node:
        return m("not", m(self.comparisons[1], x[position], x[1 - position]))


class Maximum(_Extreme):
    name = "maximum"
    function = np.maximum
    comparisons = "greater", "less"


class Minimum(_Extreme):
    name = "minimum"
    function = np.minimum
    comparisons = "less", "greater"


class Where(Elementwise):
    name = "where"
    function = staticmethod(np.where)

    def accepts(self, *operands: Node) -> bool:
        return [x.dtype for x in operands] == ["bool", *[operands[-1].dtype] * 2] and _broadcast_together(operands)

    def numpy(self, node: Node) -> NumPyFunction:
        """Against a zero, multiplying the bits is several times faster than a branch for each element."""
        _, first, second = (x.primitive == Constant(0.0, x.dtype) for x in node.inputs)
        if second:
            return lambda condition, a, b: _zero_unless(condition, a)
        return (lambda condition, a, b: _zero_unless(~condition, b)) if first else np.where

    def chain_rule(self, m: Map, position: int, g: Node, y: Node, x: Sequence[Node]) -> Node:
        return m("where", x[0], g, 0) if position == 1 else m("where", x[0], 0, g)

    def keeps_zeros(self, node: Node, position: int) -> bool:
        return True

    def is_chosen(self, m: Map, position: int, x: Sequence[Node]) -> Node:
        return x[0] if position == 1 else m("not", x[0])

    def masked(self, masks: Masks, node: Node) -> Node:
        """Every mask starts here, at a side that is a low enough constant."""
        if not node.is_float:
            return node
        builder, (condition, *sides) = masks.builder, node.inputs
        for side, other in (sides, sides[::-1]):
            if number_in(other) == 0 and (weight := masks.of_weight(side)):  # as in dropout
                return masks.record(node, weight)
        found = [_mask_of_side(masks, side) for side in sides]
        fills = {mask.fill for mask in found if mask}
        if not fills or (0 in fills and len(fills) > 1):  # no mask, or a weight beside a score
            return node
        unmasked = [mask.is_unmasked if mask else builder.constant(True, "bool") for mask in found]
        has_gradient = any(mask and mask.has_gradient for mask in found)
        return masks.record(node, Mask(builder.map("where", condition, *unmasked), max(fills), has_gradient))

    def identity(self, builder: Builder, node: Node, values: Sequence[float | None]) -> Node | None:
        condition, a, b = node.inputs
        if values[0] is not None:
            return builder.broadcast(a if values[0] else b, node.shape)
        if values[1] is True and values[2] is False:
            return condition
        if a.is_a(Where) and a.inputs[0] is condition:
            return builder.broadcast(builder.map("where", condition, a.inputs[1], b), node.shape)
        return None


def _zero_unless(condition: Any, x: Any) -> Any:
    return (x.view(f"i{x.itemsize}") * condition).view(x.dtype)


def _mask_of_side(masks: Masks, side: Node) -> Mask | None:
    number = number_in(side)
    if number is not None and number <= HIGHEST_MASK:
        return Mask(masks.builder.constant(False, "bool"), number if number == -math.inf else HIGHEST_MASK)
    return masks.of(side)


@dataclass(frozen=True)
class Cast(Elementwise):
    """From a float to an integer, it rounds toward zero and saturates, with 0 for NaN. Between integers, it wraps."""

    dtype: str = field(repr=False)
    name = "cast"

    def accepts(self, *operands: Node) -> bool:
        return len(operands) == 1

    def result_dtype(self, last_operand: str) -> str:
        return self.dtype

    def numpy(self, node: Node) -> NumPyFunction:
        dtype = DTYPES[self.dtype]

        def saturated(x: Any) -> Any:
            wide = np.maximum(np.nan_to_num(x.astype(np.float64)), dtype.lowest)
            return np.where(wide >= dtype.largest, np.array(dtype.largest, dtype.held_as), wide.astype(dtype.held_as))

        return (
            saturated
            if dtype.is_integer and node.inputs[0].is_float
            else operator.methodcaller("astype", np.dtype(dtype.held_as))
        )

    def gradient(self, builder: Builder, node: Node, position: int, g: Gradient) -> Gradient:
        return Gradient(builder.cast(g.value, node.inputs[0].dtype), g.used)

    def masked(self, masks: Masks, node: Node) -> Node:
        return masks.record(node, masks.of(node.inputs[0])) if node.is_float else node

    def simplified(self, builder: Builder, node: Node) -> Node | None:
        (x,) = node.inputs
        if x.is_a(Concat) and DTYPES[self.dtype].itemsize < DTYPES[x.dtype].itemsize:  # a concat is always stored
            return builder.add(x.primitive, *(builder.cast(part, self.dtype) for part in x.inputs))
        return super().simplified(builder, node)

    def keeps_constant(self, node: Node) -> bool:
        return node.is_float


class Tf32(Elementwise):
    """Rounds an f32 as attention's kernels round their operands: to nearest, but never to infinity."""

    name = "tf32"
    is_folded = False

    @staticmethod
    def function(x: Any) -> Any:
        bits, kept = x.view(np.uint32), np.uint32(0xFFFFE000)
        rounded, truncated = (((bits + np.uint32(half)) & kept).view(np.float32) for half in (0x1000, 0))
        return np.where(np.isfinite(x) & np.isfinite(rounded), rounded, truncated)


class Comparison(Elementwise):
    def result_dtype(self, last_operand: str) -> str:
        return "bool"


class Equal(Comparison):
    name = "equal"
    function = np.equal


class NotEqual(Comparison):
    name = "not_equal"
    function = np.not_equal


class Less(Comparison):
    name = "less"
    function = np.less


class LessEqual(Comparison):
    name = "less_equal"
    function = np.less_equal


class Greater(Comparison):
    name = "greater"
    function = np.greater


class GreaterEqual(Comparison):
    name = "greater_equal"
    function = np.greater_equal


class And(Elementwise):
    name = "and"
    function = np.bitwise_and

    def identity(self, builder: Builder, node: Node, values: Sequence[float | None]) -> Node | None:
        pairs = node.inputs, node.inputs[::-1]
        return next((builder.broadcast(a, node.shape) for a, b in pairs if _implies(a, b)), None)


class Or(Elementwise):
    name = "or"
    function = np.bitwise_or

    def identity(self, builder: Builder, node: Node, values: Sequence[float | None]) -> Node | None:
        pairs = node.inputs, node.inputs[::-1]
        return next((builder.broadcast(b, node.shape) for a, b in pairs if _implies(a, b)), None)


def _implies(a: Node, b: Node, depth: int = 3) -> bool:
    """Whether `b` is plainly true wherever `a` is. The masks of gradients often are, and then need no work."""
    if a.dtype != "bool" or not depth:
        return False
    if a is b or number_in(b) == 1 or (a.is_a(And) and any(_implies(x, b, depth - 1) for x in a.inputs)):
        return True
    reduced = b.inputs[0] if b.is_a(Cast) else b  # as `any_along` writes it
    if not (isinstance(reduced.primitive, Reduce) and reduced.primitive.kind == "max" and reduced.inputs[0].is_a(Cast)):
        return False
    source = reduced.inputs[0].inputs[0]
    return source.dtype == "bool" and _implies(a, source, depth - 1)


class Not(Elementwise):
    name = "not"
    function = np.invert
