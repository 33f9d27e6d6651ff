"""Calls: of the program's functions, of built-in ones, of casts and of gradients. Struct literals work alike."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from ricci.lang.checker import axes, elementwise, hints, indexing, inference, notation, types
from ricci.lang.checker.checked import Item, Use
from ricci.lang.checker.context import Checked, Context, Value, arguments_by_name
from ricci.lang.checker.dims import Kind, Need, Variable
from ricci.lang.checker.types import Bound, Opaque, Tensor, Type
from ricci.lang.frontend import syntax
from ricci.lang.frontend.diagnostics import Problem
from ricci.lang.frontend.source import Span
from ricci.lang.frontend.syntax import Node

_GRADIENTS = ("grad", "value_and_grad")


def _stop_grad(context: Context, name: str, span: Span, x: Node) -> Value:
    value = context.settled(context.check(x))
    return context.emit("stop_grad", [value], value.type, span)


# Each with its parameters, of which those after the bar can be left out.
_BUILT_IN: dict[str, tuple[Callable[..., Value], str]] = {
    **dict.fromkeys(("sum", "mean", "max", "min", "argmax"), (axes.reduce, "x | axis keepdims")),
    "reshape": (axes.reshape, "x shape"),
    "transpose": (axes.transpose, "x | axes other"),
    "stack": (axes.stack, "items | axis"),
    "concat": (axes.concat, "items | axis"),
    "iota": (axes.iota, "n"),
    "zeros": (axes.zeros, "type"),
    "gather": (indexing.gather, "table indices | axis"),
    "pick": (indexing.pick, "x indices"),
    "stop_grad": (_stop_grad, "x"),
}
NAMES = (*_BUILT_IN, *elementwise.FUNCTIONS, *_GRADIENTS, *types.ELEMENTS)
_ELSEWHERE = {
    "matmul": "Write `a @ b`.",
    "dot": "Write `a @ b`.",
    "arange": "Write `iota(n)`.",
    "ones": "Write `zeros(...) + 1`.",
    "range": "Write `0..n`.",
    "len": "Name the length in the signature, as in `[Layer; L]`, and use that name.",
    **dict.fromkeys(("zip", "enumerate"), "Write `for i in 0..n`, and index each list with `i`."),
}


def _given(node: syntax.Call, name: syntax.Name, parameters: str) -> dict[str, Node]:
    if name.generics:
        raise Problem(f"`{name.name}` has no generics", name.generics[0].span, "Remove them.")
    names, optional = parameters.replace("|", "").split(), parameters.partition("|")[2].split()
    shown = (f"{each} = ..." if each in optional else each for each in names)
    usage = f"It is called as `{name.name}({', '.join(shown)})`."
    found = arguments_by_name(node.arguments, f"`{name.name}`", names, optional, node.span, usage)
    return {each: found[each] for each in names if each in found}


def call(context: Context, node: syntax.Call, expected: Type | None) -> Value:
    callee = node.callee
    if isinstance(callee, syntax.Call) and isinstance(callee.callee, syntax.Name) and callee.callee.name in _GRADIENTS:
        return _gradient(context, node, _given(callee, callee.callee, "function")["function"], callee.callee.name)
    if not isinstance(callee, syntax.Name):
        if isinstance(callee, syntax.Field):
            hint = f"Write `{callee.field.name}(x, ...)`."
            raise Problem("there are no methods", callee.field.span, hint)
        raise Problem("this is not a function", callee.span, "Call a function by its name.")
    name, variable = callee.name, notation.generic_named(context, callee)
    if variable or name in types.ELEMENTS:
        value = context.check(_given(node, callee, "x")["x"])
        is_whole = variable and variable.kind is Kind.TYPE
        target = Opaque(variable) if variable and is_whole else notation.element_of(context, callee)
        return elementwise.cast(context, value, target, node.span)
    item = context.find(callee)
    if item and item.definition.keyword == "fn":
        arguments, bindings = _arguments(context, item, callee, node.arguments, node.span)
        return use(context, item, arguments, bindings, node.span)
    if name in elementwise.FUNCTIONS:
        operands = [context.check(each) for each in _given(node, callee, elementwise.FUNCTIONS[name][0]).values()]
        return elementwise.apply(context, name, f"`{name}`", operands, callee.span, expected)
    if name in _BUILT_IN:
        handler, parameters = _BUILT_IN[name]
        # `max(x, 0)` reads as a clamp, and as an axis it would often pass the checker.
        if name in ("max", "min") and len(node.arguments) > 1 and not node.arguments[1].name:
            hint = f"For the larger or smaller of two, use `{name}imum`. To give an axis, write `axis = ...`."
            raise Problem(f"`{name}` reduces one tensor", callee.span, hint)
        return handler(context, name, node.span, **_given(node, callee, parameters))
    if name in _GRADIENTS:
        raise Problem(f"`{name}(f)` must be called at once", node.span, f"Write `{name}(f)(x)`.")
    if item and item.definition.keyword == "struct":
        raise Problem(f"`{name}` is a struct", callee.span, f"Make one with `{name} {{ field: value }}`.")
    hint = context.nearest(name, context.names_of("fn"), NAMES, otherwise="Define it, or `import` its file.")
    raise Problem(f"there is no function `{name}`", callee.span, _ELSEWHERE.get(name, hint))


def use(context: Context, item: Item, arguments: list[Value], bindings: types.Bindings, span: Span) -> Value:
    context.item.uses.append(Use(item, bindings, span))
    return context.emit("call", arguments, types.substituted(item.type, bindings), span, context.item.uses[-1])


def struct(context: Context, node: syntax.StructOf) -> Value:
    item = notation.struct_named(context, node.struct)
    fields, bindings = _arguments(context, item, node.struct, node.fields, node.span)
    return context.emit("pack", fields, types.substituted(item.type, bindings), node.span)


def _arguments(
    context: Context, item: Item, name: syntax.Name, given: list[syntax.Argument], span: Span
) -> tuple[list[Value], dict[Variable, Bound]]:
    parameters, is_struct = item.parameters, item.definition.keyword == "struct"
    names = [each.name for each in parameters]
    usage = f"Its fields are {', '.join(names)}." if is_struct else f"It is `{item}`."
    if "axis" not in names and any(each.name == "axis" for each in given):
        usage = f"Leave `axis` out, and `transpose` to suit the signature. {usage}"
    nodes = arguments_by_name(
        given, f"`{item.name}`", names, [each.name for each in parameters if each.default], span, usage
    )
    explicit = notation.generics_given(context, name, item, optional=True)
    values = []
    for each in parameters:  # not a comprehension, which would take a frame for each level of nesting
        if each.name in nodes:
            values.append(context.check(nodes[each.name], _without_generics(each.type, item, explicit)))
        elif each.default:
            values.append(use(context, each.default, [], {}, span))
    pairs = [(each.type, value.type) for each, value in zip(parameters, values, strict=True)]
    solved = inference.Inference(item.generics.values(), explicit, pairs)
    for at, (parameter, value) in enumerate(zip(parameters, values, strict=True)):
        found = solved.difference(parameter.type, value.type)
        if found is None:
            continue
        notes = [value.note("the value"), (f"`{parameter.name}` is declared as {parameter.type} here", parameter.span)]
        for variable in solved.behind(parameter.type, found):
            source = solved.sources.get(variable)
            if source != at:
                why = "as given here" if source is None else f"because `{names[source]}` is {values[source].type}"
                where = name.span if source is None else values[source].span
                notes.append((f"`{item.name}`'s {variable} is {solved.bindings[variable]}, {why}", where))
        message = f"expected {found.expected} for `{parameter.name}{found.path}` of `{item.name}`, found {found.actual}"
        raise Problem(message, value.span, _hint(found, solved), notes)
    if solved.unknown:
        first = min(solved.unknown)
        example = {Kind.DIMENSION: "4", Kind.SHAPE: "[4, 4]"}.get(first.kind or Kind.DIMENSION, "f32")
        hint = f"Give it, as in `{item.name}<{first} = {example}>`."
        raise Problem(
            f"the arguments do not determine {first} of `{item.name}`",
            name.span,
            hint,
            [("it is declared here", first.span)],
        )
    settled = [
        context.settled(value, types.substituted(pattern, solved.bindings))
        for value, (pattern, _) in zip(values, pairs, strict=True)
    ]
    return settled, solved.bindings


def _hint(found: inference.Difference, solved: inference.Inference) -> str:
    expected, actual = found.expected, found.actual
    if isinstance(expected, Tensor) and isinstance(actual, Tensor):
        if len(expected.shape.dims) == len(actual.shape.dims):
            for dim, other in zip(expected.shape.dims, actual.shape.dims, strict=True):
                if len(solved.unknown.intersection(dim.variables)) == 1:
                    return f"{other} cannot be written as {dim} for all sizes. Declare it as such a product."
        elif not expected.shape.pack or expected.shape.pack in solved.unknown:
            return hints.for_shapes(expected.shape._replace(pack=actual.shape.pack), actual.shape)
    return hints.for_types(expected, actual)


def _without_generics(type: Type, item: Item, explicit: types.Bindings) -> Type | None:
    """The parameter's type, which guides literals in its argument. None if its elements are still to be inferred."""
    type = types.substituted(type, explicit)
    variables = (each for each in inference.elements_of(type) if isinstance(each, Variable))
    return None if any(item.generics.get(each.name) is each for each in variables) else type


def _gradient(context: Context, node: syntax.Call, function: Node, name: str) -> Value:
    if not node.arguments or node.arguments[0].name:
        raise Problem(f"`{name}` needs a first argument, given without its name", node.span, f"Write `{name}(f)(x)`.")
    point = context.settled(context.check(node.arguments[0].value), Tensor("f32"))
    try:
        context.require(point, Need.FLOATS, f"`{name}`", point.span, "the first argument")
    except Problem as problem:
        problem.hint = "The gradient is for the first argument. Put the parameters there, and the rest after them."
        raise
    variable = context.emit("variable", [point], point.type, point.span)
    first = dataclasses.replace(node.arguments[0], value=Checked(point.span, variable))
    loss = context.settled(context.check(syntax.Call(node.span, function, [first, *node.arguments[1:]])))
    if not types.is_scalar(loss.type):
        item = context.scope.get(function.name) if isinstance(function, syntax.Name) else None
        notes = [("its result is declared here", item.definition.type.span)] if item and item.definition.type else []
        message = f"`{name}` needs a scalar such as f32, but this gives {loss.type}"
        raise Problem(message, function.span, "Reduce the result with `sum` or `mean`.", notes)
    context.require(loss, Need.FLOATS, f"`{name}`", function.span, "the result")
    gradient = context.emit("gradient", [loss, variable], point.type, node.span)._replace(origin=point.origin)
    if name == "grad":
        return gradient
    return context.emit("pack", [loss, gradient], types.Tuple((loss.type, gradient.type)), node.span)
