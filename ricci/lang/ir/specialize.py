"""Gives a checked function its sizes, inlines its calls and unrolls its loops."""

from __future__ import annotations

import contextvars
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ricci.lang.checker import checked, elementwise, transforms, types
from ricci.lang.checker.checked import Item, Step, Use
from ricci.lang.checker.dims import Size, Variable
from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.checker.program import PRELUDE
from ricci.lang.checker.types import Bindings, Bound, List, Tensor, Type
from ricci.lang.frontend import limits
from ricci.lang.frontend.diagnostics import Problem, TooLarge, too_many_operations
from ricci.lang.ir import built_ins, ssa
from ricci.lang.ir.builder import Builder
from ricci.lang.ir.differentiate import differentiate
from ricci.lang.ir.masks import with_masks
from ricci.lang.ir.primitives import autodiff
from ricci.lang.ir.primitives.collectives import AllSum
from ricci.lang.ir.primitives.effects import Extern, Print
from ricci.lang.ir.primitives.elementwise import ELEMENTWISE
from ricci.lang.ir.primitives.layout import Broadcast
from ricci.lang.ir.primitives.scan import Loop
from ricci.lang.ir.primitives.sources import Constant
from ricci.lang.ir.ranks import Ranks
from ricci.lang.ir.ssa import Node, Program, Shape

# A node, a literal's number, or a tuple of trees for a struct, a tuple or a list.
Tree = Any
Leaf = Callable[[str, str, Shape], Any]
_MAX_GRADIENT_DEPTH = 8  # of functions after `with grad` that take a `grad` through another such function
_MAX_UNROLLED = limits.OPERATIONS // 8  # in a scan over a list, which leaves room for its gradient
_gradient_depth = contextvars.ContextVar("gradient_depth", default=0)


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


def paths_of(type: Type, path: str = "") -> Tree:
    return tree_of(type, lambda path, element, shape: path, path)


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


def refilled(tree: Tree, leaves: Iterator[Any]) -> Tree:
    """A tree of the same form, with the next `leaves` in it."""
    return tuple(refilled(part, leaves) for part in tree) if isinstance(tree, tuple) else next(leaves)


def specialize(item: Item, bindings: Bindings, float64: bool, ranks: Ranks | None = None) -> Program:
    inliner = _Inliner(Builder(item.definition.span), float64, ranks)
    try:
        arguments = []
        for name, type, inliner.builder.span, _ in item.parameters:
            arguments.append(tree_of(types.substituted(type, bindings), inliner.input, name))
        inliner.builder.span = item.definition.span
        result = inliner.call(item, arguments, bindings)
        bounded(types.substituted(item.type, bindings))  # shared parts have cost nothing so far
        return inliner.builder.finish([*flattened(result), *inliner.printed])
    except TooLarge as error:
        raise error.at(inliner.builder.span) from None


def _backward(gradient: Item, bindings: Bindings, float64: bool, ranks: Ranks | None) -> Program:
    """The program of the function after `with grad`."""
    depth = _gradient_depth.set(_gradient_depth.get() + 1)
    try:
        if _gradient_depth.get() > _MAX_GRADIENT_DEPTH:
            message, span = f"the gradient of `{gradient.name}` needs itself", gradient.definition.span
            raise Problem(message, span, "In the function after `with grad`, take no `grad` through this one.")
        program = specialize(gradient, bindings, float64, ranks)
        if shown := [x for x in program.outputs if x.is_a(Print)]:
            hint = "Print the result of `grad` instead."
            raise Problem("a function after `with grad` cannot print", shown[0].span, hint)
        return differentiate(with_masks(program))
    finally:
        _gradient_depth.reset(depth)


def literal_value(item: Item) -> int | float:
    result = _Inliner(Builder(item.definition.span), False).run(item.steps, {}, item.result, {})
    assert isinstance(result, int | float)
    return result


class _Inliner:
    def __init__(self, builder: Builder, float64: bool, ranks: Ranks | None = None) -> None:
        self.builder, self.wide, self.ranks = builder, "f64" if float64 else "f32", ranks
        self.steps = self.gradients = 0
        self.printed: list[Node] = []
        self.regions: list[object] = []  # of the checkpoints that are open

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

    def call(self, item: Item, arguments: Sequence[Tree], bindings: Bindings) -> Tree:
        if item.result >= 0:
            result = self.run(item.steps, dict(enumerate(arguments)), item.result, dict(bindings))
        else:
            result = self.extern(item, arguments, bindings)
        if not item.gradient or not (results := list(flattened(result))):
            return result
        labelled = [(at, x) for at, each in enumerate(self.labels(item, bindings)) for x in flattened(each)]
        primitive = autodiff.OwnGradient(
            item.name,
            len(results),
            functools.partial(_backward, item.gradient, dict(bindings), self.wide == "f64", self.ranks),
            tuple(label for _, label in labelled),
            tuple(position for position, (at, _) in enumerate(labelled) if at in item.with_gradients),
        )
        stopped = [self.builder.add(autodiff.StopGrad(), x) for x in results]
        node = self.builder.add(primitive, *stopped, *flattened(tuple(arguments)))
        return refilled(result, iter(self.builder.results(node)))

    def labels(self, item: Item, bindings: Bindings) -> list[Tree]:
        return [paths_of(types.substituted(each.type, bindings), each.name) for each in item.parameters]

    def extern(self, item: Item, arguments: Sequence[Tree], bindings: Bindings) -> Tree:
        outputs: list[ssa.Type] = []
        type = types.substituted(item.type, bindings)
        form = tree_of(type, lambda _, element, shape: outputs.append(ssa.Type(self.dtype(element), shape)))
        node = self.builder.add(Extern(item.name, tuple(outputs), item.launch), *flattened(tuple(arguments)))
        return refilled(form, iter(self.builder.results(node)))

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
                slots[step.slot] = self.call(use.callee, inputs, given)
            elif step.kind == "for":
                slots[step.slot] = self.unroll(step.attributes[0], inputs, slots, bindings)
            elif step.kind == "scan":
                slots[step.slot] = self.unrolled_scan(step, inputs, bindings) or self.scan(step, inputs, bindings)
            elif step.kind == "each_leaf":
                slots[step.slot] = self.each_leaf(step, inputs, bindings)
            else:
                slots[step.slot] = self.apply(step, inputs, bindings)
        self.builder.span = caller
        return slots[result]

    def unroll(
        self, loop: checked.Loop, inputs: list[Tree], slots: dict[int, Tree], bindings: dict[Variable, Bound]
    ) -> Tree:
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

    def unrolled_scan(self, step: Step, inputs: list[Tree], bindings: dict[Variable, Bound]) -> Tree | None:
        """A loop would have to copy a list's items into one tensor at every call. None if it must be one even so."""
        body, is_reversed, over = step.attributes
        if not transforms.has_list(over):
            return None
        builder, printed, (carried, arrays, *further) = self.builder, self.printed, inputs
        turns, start = range(number(body.count.substituted(bindings))), builder.operations
        given, shown = list[Tree](), list[list[Node]]()

        def item(at: int, type: Type, tree: Tree) -> Tree:
            if isinstance(type, List):
                return tree[at]
            if isinstance(tree, tuple):
                return tuple(item(at, *each) for each in zip(type.parts, tree, strict=True))
            return built_ins.row(builder, at, tree)

        def gathered(type: Type, trees: Sequence[Tree]) -> Tree:
            return tuple(trees if isinstance(type, List) else map(gathered, type.parts, zip(*trees, strict=True)))

        order, slots = slice(None, None, -1 if is_reversed else 1), dict(zip(step.inputs[2:], further, strict=True))
        for at in turns[order]:
            slots |= {body.carried: carried, body.item: item(at, over, arrays)}
            self.printed = []
            carried, result = self.run(body.steps, slots, body.result, bindings)
            given.append(result)
            shown.append(self.printed)
            self.printed = printed
            if len(given) == 1 and (builder.operations - start) * len(turns) > _MAX_UNROLLED:
                return None
        for marks in zip(*shown[order], strict=True):
            printed.append(builder.add(marks[0].primitive, built_ins.stacked(builder, [x.inputs[0] for x in marks], 0)))
        return carried, gathered(step.type.parts[1], given[order])

    def scan(self, step: Step, inputs: list[Tree], bindings: dict[Variable, Bound]) -> Tree:
        body, is_reversed, over = step.attributes
        outer, printed, (first, arrays, *further) = self.builder, self.printed, inputs
        loop = Loop(outer, number(body.count.substituted(bindings)), is_reversed)

        def rows(type: Type, tree: Tree) -> Tree:
            if isinstance(type, List):
                return self.each(lambda *items: loop.go_over(built_ins.stacked(outer, items, 0)), *tree)
            return tuple(map(rows, type.parts, tree)) if isinstance(tree, tuple) else loop.go_over(tree)

        def shared(x: Node | float) -> Node | float:
            if not isinstance(x, Node):
                return x
            source = (x.inputs[0] if x.is_a(Broadcast) else x).primitive
            return loop.inner.constant(source.value, *x.type) if isinstance(source, Constant) else loop.share(x)

        def gathered(type: Type, tree: Tree) -> Tree:
            if not isinstance(type, List):
                return tuple(map(gathered, type.parts, tree)) if isinstance(tree, tuple) else tree()
            stacks = self.each(lambda later: later(), tree)
            return tuple(self.each(functools.partial(built_ins.row, outer, at), stacks) for at in range(loop.turns))

        slots = {slot: self.each(shared, tree) for slot, tree in zip(step.inputs[2:], further, strict=True)}
        slots |= {body.carried: self.each(loop.carry, first), body.item: rows(over, arrays)}
        self.builder, self.printed = loop.inner, []
        carried, given = self.run(body.steps, slots, body.result, bindings)
        last, stacks = self.each(loop.last, slots[body.carried], carried), self.each(loop.stacked, given)
        shown = [(x.primitive, loop.stacked(x.inputs[0])) for x in self.printed]
        self.builder, self.printed = outer, printed
        loop.hoist()
        loop.finish()
        printed += [outer.add(mark, later()) for mark, later in shown]
        return self.each(lambda later: later(), last), gathered(step.type.parts[1], stacks)

    def each_leaf(self, step: Step, inputs: list[Tree], bindings: Bindings) -> Tree:
        item, nests, declared = step.attributes
        given = [types.substituted(type, bindings) for type in declared]
        results: list[Tree] = []

        def at_leaf(path: str, *leaves: Tree) -> None:
            arguments, actual = list(inputs), list(given)
            for at, x in zip(nests, leaves, strict=True):
                element = "f32" if x.dtype == self.wide else x.dtype
                arguments[at], actual[at] = x, Tensor(element, types.Shape(None, tuple(map(Size.of, x.shape))))
            solved = transforms.leaf_bindings(item, actual, self.builder.span, path)
            for at, parameter in enumerate(item.parameters):
                if isinstance(actual[at], types.Literal):
                    type = types.substituted(parameter.type, solved)
                    arguments[at] = self.converted(
                        arguments[at], tree_of(type, lambda _, element, shape: self.dtype(element))
                    )
            results.append(self.call(item, arguments, solved))

        self.each(at_leaf, paths_of(given[0]), *(inputs[at] for at in nests))
        if not isinstance(item.type, types.Tuple):
            return refilled(inputs[0], iter(results))
        return tuple(refilled(inputs[0], (result[at] for result in results)) for at in range(len(item.type.items)))

    def apply(self, step: Step, inputs: list[Tree], bindings: Bindings) -> Tree:
        builder, attributes = self.builder, _with_numbers(step.attributes, bindings)
        match step.kind:
            case "number":
                return attributes[0]
            case "fold" if attributes[0] in elementwise.ON_BITS:
                with np.errstate(all="ignore"):
                    return int(ELEMENTWISE[attributes[0]].function(*map(np.int64, inputs)))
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
            case "all_sum" | "all_mean":
                return self.each(functools.partial(self.over_ranks, step.kind == "all_mean"), inputs[0])
            case "variable":
                self.gradients += 1
                return self.each(lambda x: builder.add(autodiff.Variable(self.gradients), x), inputs[0])
            case "gradient":
                return self.each(lambda loss, x: builder.add(autodiff.Grad(), loss, x), *inputs)
            case "checkpoint":
                self.regions.append(region := object())
                return self.each(lambda x: builder.add(autodiff.Checkpoint(region, False), x), tuple(inputs))
            case "end_checkpoint":
                end = autodiff.Checkpoint(self.regions.pop(), True)
                return self.each(lambda x: builder.add(end, x), inputs[0])
            case "print":
                paths = paths_of(types.substituted(step.type, bindings), f"{builder.span}: {attributes[0]}")
                self.each(lambda x, label: self.printed.append(builder.add(Print(label), x)), inputs[0], paths)
                return inputs[0]
            case "rank":
                return len(inputs[0].shape)
            case "total":
                return built_ins.total(builder, list(flattened(self.each(lambda x: x, inputs[0]))), self.wide)
        type = types.substituted(step.type, bindings)
        if step.kind == "zeros":
            self.spend(count_parts(type))
            return tree_of(type, lambda _, element, shape: builder.constant(0, self.dtype(element), shape))
        if step.kind in ("settle", "cast"):
            dtypes = tree_of(type, lambda _, element, shape: self.dtype(element))
            return self.each(lambda x, dtype: self.converted(x, dtype, step.kind == "cast"), inputs[0], dtypes)
        dtype, shape = tree_of(type, lambda _, element, shape: [self.dtype(element), shape])
        result = built_ins.RULES[step.kind](builder, shape, *inputs, attributes=attributes)
        return builder.cast(builder.reshape(result, shape), dtype)

    def over_ranks(self, is_mean: bool, x: Node) -> Node:
        if self.ranks is None:
            return x
        total = self.builder.add(AllSum(self.ranks), x)
        return self.builder.cast(
            self.builder.map("divide", total, len(self.ranks.members)) if is_mean else total, x.dtype
        )

    def converted(self, x: Node | float, dtype: str, is_explicit: bool = False) -> Node:
        if isinstance(x, Node):
            return self.builder.cast(x, dtype)
        if DTYPES[dtype].is_integer and not DTYPES[dtype].holds(x):
            if is_explicit and isinstance(x, float):
                return self.builder.cast(self.builder.constant(x, self.wide), dtype)
            raise TooLarge(*DTYPES[dtype].misfit(x))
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
