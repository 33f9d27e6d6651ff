"""Gives a checked function its sizes, inlines its calls and unrolls its loops."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ricci.lang.checker import types
from ricci.lang.checker.checked import Item, Loop, Step, Use
from ricci.lang.checker.dims import Size, Variable
from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.checker.program import PRELUDE
from ricci.lang.checker.types import Bindings, Bound, List, Tensor, Type
from ricci.lang.frontend import limits
from ricci.lang.frontend.diagnostics import TooLarge, too_many_operations
from ricci.lang.ir import built_ins
from ricci.lang.ir.builder import Builder
from ricci.lang.ir.primitives import autodiff
from ricci.lang.ir.primitives.elementwise import ELEMENTWISE
from ricci.lang.ir.ssa import Node, Program, Shape

# A node, a literal's number, or a tuple of trees for a struct, a tuple or a list.
Tree = Any
Leaf = Callable[[str, str, Shape], Any]


def number(size: Size) -> int:
    assert size.constant is not None
    return size.constant


def tree_of(type: Type, leaf: Leaf, path: str = "") -> Tree:
    """Calls `leaf(path, element, shape)` for each tensor of a type that has no generics left."""
    if isinstance(type, Tensor):
        return leaf(path, str(type.element), tuple(map(number, type.shape.dims)))
    if isinstance(type := bounded(type), List):
        return tuple(tree_of(type.item, leaf, f"{path}[{index}]") for index in range(number(type.length)))
    return tuple(tree_of(part, leaf, path + label) for label, part in types.labelled_parts(type))


def count_parts(type: Type) -> int:
    return 1 + sum(map(count_parts, type.parts)) * (number(type.length) if isinstance(type, List) else 1)


def bounded(type: Type) -> Type:
    """The same, if it has few enough parts to be taken apart. Each part counts as an operation."""
    if count_parts(type) > limits.OPERATIONS:
        raise too_many_operations()
    return type


def flattened(tree: Tree) -> Iterator[Any]:
    if isinstance(tree, tuple):
        for part in tree:
            yield from flattened(part)
    else:
        yield tree


def specialize(item: Item, bindings: Bindings, float64: bool) -> Program:
    inliner = _Inliner(Builder(item.definition.span), float64)
    try:
        arguments = []
        for name, type, inliner.builder.span, _ in item.parameters:
            arguments.append(tree_of(types.substituted(type, bindings), inliner.input, name))
        inliner.builder.span = item.definition.span
        result = inliner.run(item.steps, dict(enumerate(arguments)), item.result, dict(bindings))
        bounded(types.substituted(item.type, bindings))  # shared parts have cost nothing so far
        return inliner.builder.finish(list(flattened(result)))
    except TooLarge as error:
        raise error.at(inliner.builder.span) from None


def literal_value(item: Item) -> int | float:
    result = _Inliner(Builder(item.definition.span), False).run(item.steps, {}, item.result, {})
    assert isinstance(result, int | float)
    return result


class _Inliner:
    def __init__(self, builder: Builder, float64: bool) -> None:
        self.builder, self.wide = builder, "f64" if float64 else "f32"
        self.steps = self.gradients = 0

    def dtype(self, element: object) -> str:
        return self.wide if element == "f32" else str(element)

    def input(self, path: str, element: str, shape: Shape) -> Node:
        return self.builder.input(path, self.dtype(element), shape)

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > limits.STEPS:
            raise too_many_operations()

    def each(self, function: Callable[..., Any], *trees: Tree) -> Tree:
        """Applies `function` to the trees' matching leaves. A single leaf among them is paired with every leaf."""
        count = next((len(tree) for tree in trees if isinstance(tree, tuple)), None)
        if count is None:
            return function(*trees)
        self.spend(count)
        columns = (tree if isinstance(tree, tuple) else (tree,) * count for tree in trees)
        return tuple(self.each(function, *parts) for parts in zip(*columns, strict=True))

    def run(self, steps: list[Step], slots: dict[int, Tree], result: int, bindings: dict[Variable, Bound]) -> Tree:
        caller = self.builder.span
        for step in steps:
            # A fault inside the prelude is reported where the program called it.
            self.builder.span = caller if step.span.file.name == PRELUDE else step.span
            self.spend(1)
            inputs = [slots[slot] for slot in step.inputs]
            if step.kind == "call":
                use: Use = step.attributes[0]
                given = {variable: types.substituted_bound(bound, bindings) for variable, bound in use.bindings.items()}
                slots[step.slot] = self.run(use.callee.steps, dict(enumerate(inputs)), use.callee.result, given)
            elif step.kind == "for":
                slots[step.slot] = self.unroll(step.attributes[0], inputs, slots, bindings)
            else:
                slots[step.slot] = self.apply(step, inputs, bindings)
        self.builder.span = caller
        return slots[result]

    def unroll(self, loop: Loop, inputs: list[Tree], slots: dict[int, Tree], bindings: dict[Variable, Bound]) -> Tree:
        start, count = (number(size.substituted(bindings)) for size in (loop.start, loop.count))
        self.spend(count)
        results = [] if loop.carried is None else [inputs[0]]
        for iteration in range(count):
            if loop.counter:
                bindings[loop.counter] = Size.of(start + iteration)
            else:
                slots[loop.item] = inputs[-1][iteration]
            if loop.carried is not None:
                slots[loop.carried] = results[-1]
            results.append(self.run(loop.steps, slots, loop.result, bindings))
        return tuple(results) if loop.carried is None else results[-1]

    def apply(self, step: Step, inputs: list[Tree], bindings: Bindings) -> Tree:
        builder, attributes = self.builder, _with_numbers(step.attributes, bindings)
        match step.kind:
            case "number":
                return attributes[0]
            case "fold":
                with np.errstate(all="ignore"):
                    value = float(ELEMENTWISE[attributes[0]].function(*map(np.float64, inputs)))
                return value if step.type == types.Literal(True) or not math.isfinite(value) else int(value)
            case "pack":
                return tuple(inputs)
            case "part":
                return inputs[0][attributes[0]]
            case "sublist":
                return inputs[0][attributes[0] : attributes[0] + attributes[1]]
            case "repeat":
                self.spend(count_parts(types.substituted(step.type, bindings)))
                return (inputs[0],) * attributes[0]
            case "map":
                return self.each(lambda *operands: self.map(attributes[0], attributes[1], operands), *inputs)
            case "stop_grad":
                return self.each(lambda x: builder.add(autodiff.StopGrad(), x), inputs[0])
            case "variable":
                self.gradients += 1
                return self.each(lambda x: builder.add(autodiff.Variable(self.gradients), x), inputs[0])
            case "gradient":
                return self.each(lambda loss, x: builder.add(autodiff.Grad(), loss, x), *inputs)
            case "total":
                return built_ins.total(builder, list(flattened(self.each(lambda x: x, inputs[0]))), self.wide)
        type = types.substituted(step.type, bindings)
        if step.kind == "zeros":
            self.spend(count_parts(type))
            return tree_of(type, lambda _, element, shape: builder.constant(0, self.dtype(element), shape))
        if step.kind in ("settle", "cast"):
            dtypes = tree_of(type, lambda _, element, shape: self.dtype(element))
            return self.each(lambda x, dtype: self.converted(x, dtype, step.kind == "cast"), inputs[0], dtypes)
        shape = tree_of(type, lambda _, element, shape: list(shape))
        return builder.reshape(
            built_ins.RULES[step.kind](builder, tuple(shape), *inputs, attributes=attributes), tuple(shape)
        )

    def converted(self, x: Node | float, dtype: str, is_explicit: bool = False) -> Node:
        if isinstance(x, Node):
            return self.builder.cast(x, dtype)
        if DTYPES[dtype].is_integer and not DTYPES[dtype].holds(x):
            if is_explicit and isinstance(x, float):
                return self.builder.cast(self.builder.constant(x, self.wide), dtype)
            raise TooLarge(f"{x} does not fit in an {dtype}", "Use a float.")
        return self.builder.constant(x, dtype)

    def map(self, function: str, lead: int, operands: Sequence[Node | float]) -> Node:
        leading = operands[lead]
        assert isinstance(leading, Node)
        first = function == "where"
        return self.builder.map(
            function, *operands[:first], *(self.converted(x, leading.dtype) for x in operands[first:])
        )


def _with_numbers(attribute: Any, bindings: Bindings) -> Any:
    if isinstance(attribute, tuple):
        return tuple(_with_numbers(each, bindings) for each in attribute)
    return number(attribute.substituted(bindings)) if isinstance(attribute, Size) else attribute
