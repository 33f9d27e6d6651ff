"""The built-in functions that take a function, such as `grad` and `scan`, and the gradients that functions name."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from ricci._base.wording import counted
from ricci.lang.checker import axes, hints, indexing, inference, types
from ricci.lang.checker.checked import Item, Loop, Use
from ricci.lang.checker.context import Checked, Context, Value, arguments_by_name
from ricci.lang.checker.dims import ZERO, Kind, Need, Size, Variable
from ricci.lang.checker.types import Bound, List, Shape, Tensor, Tuple, Type
from ricci.lang.frontend import syntax
from ricci.lang.frontend.diagnostics import Note, Problem
from ricci.lang.frontend.source import Span
from ricci.lang.frontend.syntax import Node


def _called(context: Context, function: Node, node: syntax.Call, values: Sequence[Value]) -> Value:
    """Calls `function` with the arguments of `node`, of which the first are replaced by `values`."""
    given = [
        dataclasses.replace(argument, value=Checked(value.span, value))
        for argument, value in zip(node.arguments, values, strict=False)
    ]
    return context.settled(context.check(syntax.Call(node.span, function, given + node.arguments[len(given) :])))


def _function_named(context: Context, function: Node) -> Item | None:
    item = context.find(function) if isinstance(function, syntax.Name) else None
    return item if item and item.definition.keyword == "fn" else None


def _result_notes(context: Context, function: Node) -> list[Note]:
    item = _function_named(context, function)
    return [("its result is declared here", item.definition.type.span)] if item and item.definition.type else []


def _arguments(context: Context, function: Node, node: syntax.Call) -> list[Value]:
    """Checks them before the call does. A literal stays one, unless it is part of a tuple, a list or a `where`."""
    item = _function_named(context, function)
    guides = {each.name: inference.guide(each.type, item.generics) for each in item.parameters} if item else {}
    names = iter(guides)
    return [context.check(each.value, guides.get(each.name or next(names, ""))) for each in node.arguments]


def gradient(context: Context, name: str, node: syntax.Call, function: Node) -> Value:
    if not node.arguments or node.arguments[0].name:
        raise Problem(f"`{name}` needs a first argument, given without its name", node.span, f"Write `{name}(f)(x)`.")
    point = context.settled(context.check(node.arguments[0].value), Tensor("f32"))
    try:
        context.require(point, Need.FLOATS, f"`{name}`", point.span, "the first argument")
    except Problem as problem:
        problem.hint = "The gradient is for the first argument. Put the parameters there, and the rest after them."
        raise
    variable = context.emit("variable", [point], point.type, point.span)
    loss = result = _called(context, function, node, [variable])
    has_more = isinstance(result.type, Tuple) and result.type.items and types.is_scalar(result.type.items[0])
    if has_more and name != "grad":
        loss = indexing.part(context, result, 0, function.span)
    if not types.is_scalar(loss.type):
        message = f"`{name}` needs a scalar such as f32, but this gives {loss.type}"
        hint = "For results beside the loss, use `value_and_grad`." if has_more else ""
        hint = hint or "Reduce the result with `sum` or `mean`."
        raise Problem(message, function.span, hint, _result_notes(context, function))
    context.require(loss, Need.FLOATS, f"`{name}`", function.span, "the result")
    slope = context.emit("gradient", [loss, variable], point.type, node.span)._replace(origin=point.origin)
    if name == "grad":
        return slope
    return context.emit("pack", [result, slope], Tuple((result.type, slope.type)), node.span)


def define_gradient(context: Context, item: Item, name: syntax.Name) -> None:
    """Fills `context.item`, which calls the function after `with grad`."""
    callee, own = _function_named(context, name), context.item
    if not callee:
        hint = context.nearest(name.name, context.names_of("fn"), otherwise="Define it, or `import` its file.")
        raise Problem(f"there is no function `{name.name}`", name.span, hint)
    if len(callee.parameters) != len(own.parameters):
        message = f"`{callee.name}` takes {counted(len(callee.parameters), 'argument')}, not {len(own.parameters)}"
        hint = f"It gets the result's gradient, the result, and then the arguments of `{item.name}`."
        raise Problem(message, name.span, hint, [("it is declared here", callee.definition.span)])
    arguments = [
        syntax.Argument(each.span, None, Checked(each.span, Value(each.type, slot, each.span, each.span)))
        for slot, each in enumerate(own.parameters)
    ]
    shared = [
        syntax.Argument(name.span, each, syntax.Name(name.span, each, []))
        for each, variable in callee.generics.items()
        if each in item.generics and variable.kind is item.generics[each].kind is Kind.DIMENSION
        if not inference.determines(variable, callee.generics.values(), [each.type for each in callee.parameters])
    ]
    result = context.check(syntax.Call(name.span, dataclasses.replace(name, generics=shared), arguments))
    with_floats = [at for at, each in enumerate(item.parameters) if _may_hold_floats(each.type)]
    expected = [item.parameters[at].type for at in with_floats]
    if expected and not inference.difference(expected[0], result.type):
        result = context.emit("pack", [result], Tuple((result.type,)), name.span)
    count = len(result.type.items) if isinstance(result.type, Tuple) else 0
    if not count or inference.difference(Tuple(tuple(expected[:count])), result.type):
        wanted = expected[0] if len(expected) == 1 else Tuple(tuple(expected))
        message = f"the gradient of `{item.name}` must be {wanted}, but `{callee.name}` gives {result.type}"
        hint = "Give one gradient for each parameter that holds floats. Later ones may be left out."
        raise Problem(message, name.span, hint, _result_notes(context, name))
    item.with_gradients, own.type, own.result = tuple(with_floats[:count]), result.type, context.slot_of(result)


def _may_hold_floats(type: Type) -> bool:
    return any(inference.meets(element, Need.FLOATS) for element in inference.elements_of(type))


def checkpoint(context: Context, name: str, node: syntax.Call, function: Node) -> Value:
    values = _arguments(context, function, node)
    tensors = [value for value in values if not isinstance(value.type, types.Literal)]
    start = context.emit("checkpoint", tensors, Tuple(tuple(each.type for each in tensors)), node.span)
    inside = (indexing.part(context, start, at, x.span)._replace(origin=x.origin) for at, x in enumerate(tensors))
    result = _called(
        context, function, node, [x if isinstance(x.type, types.Literal) else next(inside) for x in values]
    )
    return context.emit("end_checkpoint", [result, start], result.type, node.span)


def _turns(type: Type, whole: Value) -> Iterator[Size]:
    if isinstance(type, Tuple):
        yield from (count for item in type.items for count in _turns(item, whole))
    elif isinstance(type, List):
        yield type.length
    elif isinstance(type, Tensor) and type.shape.dims and not type.shape.pack:
        yield type.shape.dims[0]
    else:
        hint = "Go over a list, a tensor whose first axis is named, or a tuple of those. To count, use `iota(N)`."
        raise Problem(f"`scan` cannot go over {type}", whole.span, hint, [whole.note("it")])


def _one_turn(type: Type) -> Type:
    if isinstance(type, Tensor):
        return Tensor(type.element, Shape(None, type.shape.dims[1:]))
    return type.item if isinstance(type, List) else Tuple(tuple(map(_one_turn, type.parts)))


def has_list(type: Type) -> bool:
    return isinstance(type, List) or any(map(has_list, type.parts))


def _all_turns(type: Type, count: Size, as_list: bool) -> Type:
    """What cannot take a first axis, such as a struct, becomes a list."""
    if isinstance(type, Tuple) and not (as_list and type.items):
        return Tuple(tuple(_all_turns(item, count, as_list) for item in type.items))
    if isinstance(type, Tensor) and not (as_list or type.shape.pack):
        return Tensor(type.element, Shape(None, (count, *type.shape.dims)))
    return List(type, count)


def scan(context: Context, name: str, node: syntax.Call, function: Node, reverse: Node | None = None) -> Value:
    if len(node.arguments) < 2 or node.arguments[1].name or node.arguments[0].name:
        message = "`scan` needs a first value and something to go over, given without their names"
        raise Problem(message, node.span, "Write `scan(f)(start, xs)`.")
    item = _function_named(context, function)
    misplaced = [each for each in node.arguments if each.name == "reverse"]
    if misplaced and item and all(each.name != "reverse" for each in item.parameters):
        raise Problem("`reverse` goes beside the function", misplaced[0].span, "Write `scan(f, reverse = true)(...)`.")
    start, over, *further = _arguments(context, function, node)
    start = context.settled(
        start, inference.guide(item.parameters[0].type, item.generics) if item and item.parameters else None
    )
    counts = list(dict.fromkeys(_turns(over.type, over)))
    if len(counts) != 1:
        why = f"its parts have {' and '.join(map(str, counts[:2]))} turns" if counts else "it is empty"
        hint = hints.for_sizes(*counts[:2]) if counts else "To count, use `iota(N)`."
        raise Problem(f"`scan` cannot go over {over.type}: {why}", over.span, hint, [over.note("it")])
    loop = Loop(None, ZERO, counts[0], context.new_slot(), context.new_slot(), [], -1)
    outer, context.steps = context.steps, loop.steps
    try:
        turn = over._replace(type=_one_turn(over.type), slot=loop.item)
        result = _called(context, function, node, [start._replace(slot=loop.carried), turn, *further])
        loop.result = context.slot_of(result)
    finally:
        context.steps = outer
    notes = _result_notes(context, function)
    if not isinstance(result.type, Tuple) or len(result.type.items) != 2:
        hint = "Give what is carried, and what the turn gives, which may be `()`."
        raise Problem(f"`scan` needs a pair from each turn, but this gives {result.type}", function.span, hint, notes)
    if found := inference.difference(start.type, result.type.items[0]):
        hint = hints.for_types(found.expected, found.actual)
        raise Problem(f"in what `scan` carries, {found}", function.span, hint, [start.note("the first value"), *notes])
    type = Tuple((start.type, _all_turns(result.type.items[1], loop.count, has_list(over.type))))
    shared = [each for each in further if each.slot is not None]
    is_reversed = bool(reverse and axes.flag(reverse))
    return context.emit("scan", [start, over, *shared], type, node.span, loop, is_reversed, over.type)


def leaf_bindings(item: Item, arguments: Sequence[Type], span: Span, path: str) -> dict[Variable, Bound]:
    """The generics of the function of a `map`, for one leaf. In a type generic, leaves are known only with sizes."""
    pairs = [(each.type, type) for each, type in zip(item.parameters, arguments, strict=True)]
    solved, which = inference.Inference(item.generics.values(), {}, pairs), f"the leaf `{path}`" if path else "this"
    for parameter, type in zip(item.parameters, arguments, strict=True):
        if found := solved.difference(parameter.type, type):
            message = f"`map` cannot give {which} to `{item.name}`: for `{parameter.name}`, {found}"
            hint = "To take any tensor, declare it like `E[..S]`."
            raise Problem(message, span, hint, [("it is declared here", parameter.span)])
    for variable in item.generics.values():
        if variable in solved.unknown:
            raise Problem(f"the leaves do not determine {variable} of `{item.name}`", span, "Remove that generic.")
        if not all(inference.meets(each, variable.need) for each in inference.elements_of(solved.bindings[variable])):
            message = f"`{item.name}` needs {variable.need}, but {which} has {solved.bindings[variable]}"
            raise Problem(message, span, variable.need.remedy, [("they are needed here", variable.needed_at)])
    return solved.bindings


def _known_leaves(nests: Sequence[Type], path: str = "") -> Iterator[tuple[str, Sequence[Type]]]:
    if isinstance(nests[0], Tensor):
        yield path, nests
    for at, (label, _) in enumerate(types.labelled_parts(nests[0])):
        yield from _known_leaves([nest.parts[at] for nest in nests], path + label)


def each_leaf(context: Context, name: str, node: syntax.Call, function: Node) -> Value:
    item = _function_named(context, function)
    if not item or not item.parameters or getattr(function, "generics", None):
        hint = "Built-in arithmetic applies to each leaf without `map`."
        raise Problem("`map` needs the plain name of a `fn` that takes a tensor", function.span, hint)
    names, optional = [each.name for each in item.parameters], [each.name for each in item.parameters if each.default]
    nodes = arguments_by_name(node.arguments, f"`{item.name}`", names, optional, node.span, f"It is `{item}`.")
    values = [
        context.check(nodes[each.name])
        if each.name in nodes or not each.default
        else context.use(each.default, [], {}, node.span)
        for each in item.parameters
    ]
    first = values[0] = context.settled(values[0])
    # The arguments that are nests like the first are taken apart with it. Every leaf gets the whole of the others.
    nests = {
        at: x.type
        for at, x in enumerate(values)
        if types.with_element(x.type, "bool") == types.with_element(first.type, "bool")
    }
    for at, value in enumerate(values):
        if at not in nests and not isinstance(value.type, Tensor | types.Literal):
            message = f"`map` cannot pair {value.type} with {first.type}"
            raise Problem(message, value.span, "Pass nests of one form, and tensors.", [first.note("the first")])
    for path, leaves in _known_leaves(list(nests.values())):
        found = dict(zip(nests, leaves, strict=True))
        leaf_bindings(item, [found.get(at, x.type) for at, x in enumerate(values)], first.span, path)

    def nest_of(result: Type) -> Type:
        if like := next((nest for at, nest in nests.items() if item.parameters[at].type == result), None):
            return like
        own = item.parameters[0].type
        if (
            isinstance(result, Tensor)
            and isinstance(result.element, str)
            and result == types.with_element(own, result.element)
        ):
            return types.with_element(first.type, result.element)
        message = f"`map` needs a result with the shape of `{names[0]}`, but `{item.name}` gives {result}"
        hint = "Give such a tensor, or a tuple of them."
        raise Problem(message, function.span, hint, _result_notes(context, function))

    type = Tuple(tuple(map(nest_of, item.type.items))) if isinstance(item.type, Tuple) else nest_of(item.type)
    context.item.uses.append(Use(item, {}, node.span))
    return context.emit("each_leaf", values, type, node.span, item, tuple(nests), tuple(x.type for x in values))
