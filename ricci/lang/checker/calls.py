"""Calls: of the program's functions, of built-in ones, of casts and of gradients. Struct literals work alike."""

from __future__ import annotations

from collections.abc import Callable

from ricci.lang.checker import (
    axes,
    elementwise,
    hints,
    images,
    indexing,
    inference,
    notation,
    ordering,
    randomness,
    transforms,
    types,
)
from ricci.lang.checker.checked import Item
from ricci.lang.checker.context import Context, Value, arguments_by_name
from ricci.lang.checker.dims import Kind, Need, Variable
from ricci.lang.checker.types import Bound, Opaque, Tensor, Type
from ricci.lang.frontend import syntax
from ricci.lang.frontend.diagnostics import Problem
from ricci.lang.frontend.source import Span
from ricci.lang.frontend.syntax import Node

# These take a function, and what they give is called at once. Each has its own parameters.
_TRANSFORMS: dict[str, tuple[Callable[..., Value], str]] = {
    **dict.fromkeys(("grad", "value_and_grad"), (transforms.gradient, "function")),
    "scan": (transforms.scan, "function | reverse"),
    "checkpoint": (transforms.checkpoint, "function"),
    "map": (transforms.each_leaf, "function"),
}


def _stop_grad(context: Context, name: str, span: Span, x: Node) -> Value:
    value = context.settled(context.check(x))
    return context.emit("stop_grad", [value], value.type, span)


def _print(context: Context, name: str, span: Span, x: Node) -> Value:
    value = context.settled(context.check(x))
    return context.emit(
        "print", [value], value.type, span, " ".join(x.span.file.text[x.span.start : x.span.end].split())
    )


def _over_ranks(context: Context, name: str, span: Span, x: Node) -> Value:
    value = context.settled(context.check(x))
    context.require(value, Need.FLOATS if name == "all_mean" else Need.NUMBERS, f"`{name}`", value.span)
    return context.emit(name, [value], value.type, span)


def _rank(context: Context, name: str, span: Span, x: Node) -> Value:
    return context.emit("rank", [context.tensor(x, "`rank`")[0]], types.Literal(False), span)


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
    "slice": (indexing.slice_at, "x at length | axis"),
    "update": (indexing.update, "x part at | axis"),
    "cumsum": (ordering.cumsum, "x | axis"),
    **dict.fromkeys(("sort", "argsort"), (ordering.sort, "x | axis descending")),
    "top_k": (ordering.top_k, "x k | axis"),
    "key": (randomness.key, "seed"),
    "fold": (randomness.fold, "key number"),
    **dict.fromkeys(("uniform", "normal", "gumbel"), (randomness.draw, "key shape")),
    "conv2d": (images.conv2d, "x w | stride padding dilation groups"),
    **dict.fromkeys(("max_pool", "avg_pool"), (images.pool, "x size | stride padding")),
    **dict.fromkeys(("all_sum", "all_mean"), (_over_ranks, "x")),
    "stop_grad": (_stop_grad, "x"),
    "print": (_print, "x"),
    "rank": (_rank, "x"),
}
NAMES = (*_BUILT_IN, *elementwise.FUNCTIONS, *_TRANSFORMS, *types.ELEMENTS)
_ELSEWHERE = {
    "matmul": "Write `a @ b`.",
    "dot": "Write `a @ b`.",
    "arange": "Write `iota(n)`.",
    "ones": "Write `zeros(...) + 1`.",
    "range": "Write `0..n`.",
    "flip": "Write `gather(x, N - 1 - iota(N))`.",
    "one_hot": "Write `f32(x[.., None] == iota(N))`.",
    "pad": "Use `concat` with `zeros`.",
    "conv1d": "Use `conv2d`, with a height of 1.",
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
    if isinstance(callee, syntax.Call) and isinstance(callee.callee, syntax.Name) and callee.callee.name in _TRANSFORMS:
        handler, parameters = _TRANSFORMS[callee.callee.name]
        return handler(context, callee.callee.name, node, **_given(callee, callee.callee, parameters))
    if not isinstance(callee, syntax.Name):
        if isinstance(callee, syntax.Field):
            hint = f"Write `{callee.field.name}(x, ...)`."
            raise Problem("there are no methods", callee.field.span, hint)
        raise Problem("this is not a function", callee.span, "Call a function by its name.")
    name, variable = callee.name, notation.generic_named(context, callee)
    if variable or (name in types.ELEMENTS and name not in context.scope) or notation.alias_named(context, callee):
        value = context.check(_given(node, callee, "x")["x"])
        is_whole = variable and variable.kind is Kind.TYPE
        target = Opaque(variable) if variable and is_whole else notation.element_of(context, callee)
        return elementwise.cast(context, value, target, node.span)
    item = context.find(callee)
    if item and item.definition.keyword == "fn":
        arguments, bindings = _arguments(context, item, callee, node.arguments, node.span)
        return context.use(item, arguments, bindings, node.span)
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
    if name in _TRANSFORMS:
        hint = f"Write `{name}(f)({'start, xs' if name == 'scan' else 'x'})`."
        raise Problem(f"`{name}(f)` must be called at once", node.span, hint)
    if item and item.definition.keyword == "struct":
        raise Problem(f"`{name}` is a struct", callee.span, f"Make one with `{name} {{ field: value }}`.")
    hint = context.nearest(name, context.names_of("fn"), NAMES, otherwise="Define it, or `import` its file.")
    raise Problem(f"there is no function `{name}`", callee.span, _ELSEWHERE.get(name, hint))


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
            values.append(context.check(nodes[each.name], inference.guide(each.type, item.generics, explicit)))
        elif each.default:
            values.append(context.use(each.default, [], {}, span))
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
                    form = "product" if len(dim.terms) == 1 else "sum"
                    return f"{other} cannot be written as {dim} for all sizes. Declare it as such a {form}."
        elif not expected.shape.pack or expected.shape.pack in solved.unknown:
            return hints.for_shapes(expected.shape._replace(pack=actual.shape.pack), actual.shape)
    return hints.for_types(expected, actual)
