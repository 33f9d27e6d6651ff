"""Reads types, shapes and dimensions from the tree."""

from __future__ import annotations

from collections.abc import Sequence

from ricci.lang.checker import types
from ricci.lang.checker.checked import Item
from ricci.lang.checker.context import Context, arguments_by_name
from ricci.lang.checker.dims import Kind, Size, Variable
from ricci.lang.checker.types import ELEMENTS, Bound, Element, Literal, Shape, Type
from ricci.lang.frontend import syntax
from ricci.lang.frontend.diagnostics import Problem

_ALIASES = {"float": "f32", "float32": "f32", "bfloat16": "bf16", "int": "i32", "int32": "i32", "usize": "i32"}
_ALIASES |= {"half": "f16", "float16": "f16", "long": "i64", "int64": "i64", "int8": "i8", "uint8": "u8"}


def used_as(variable: Variable, kind: Kind, name: syntax.Node) -> Variable:
    if variable.kind is None or (variable.kind, kind) == (Kind.TYPE, Kind.ELEMENT):
        variable.kind = kind
    if variable.kind is not kind:
        hint = f"A shape is declared and written as `..{variable}`." if Kind.SHAPE in (kind, variable.kind) else ""
        note = "it is declared here, and the signature decides its kind", variable.span
        message = f"`{variable}` is {variable.kind.value}, not {kind.value}"
        raise Problem(message, name.span, hint or "Declare another generic for this.", [note])
    return variable


def generic_named(context: Context, node: syntax.Node | None) -> Variable | None:
    return context.item.generics.get(node.name) if isinstance(node, syntax.Name) and not node.generics else None


def size_of(context: Context, node: syntax.Node, what: str) -> Size:
    context.depth += 1  # a size counts twice, as it takes twice the stack to reach one
    try:
        value = context.check(node)
    finally:
        context.depth -= 1
    if isinstance(value.type, Literal) and value.type.exact:
        return value.type.exact
    if isinstance(value.type, Literal):
        hint = "Use whole numbers and dimensions. To halve one, declare it as `2*N` and use `N`."
        raise Problem(f"{what} must be a whole number for all sizes", node.span, hint)
    hint = "Use whole numbers, dimensions and constants that have no type."
    if what == "an index":
        hint += " For indices that are computed, use `gather`, or `slice(x, at, N)`."
    raise Problem(f"{what} must be known before the program runs, but this is {value.type}", node.span, hint)


def integer_of(context: Context, node: syntax.Node, what: str) -> int:
    number = size_of(context, node, what).constant
    if number is None:
        raise Problem(f"{what} cannot depend on a dimension", node.span, "Write a number.")
    return number


def dimension_of(context: Context, node: syntax.Node) -> Size:
    return as_dimension(size_of(context, node, "a dimension"), node)


def pair_of(context: Context, node: syntax.Node, what: str, least: int) -> tuple[Size, Size]:
    """A size for the height and for the width: one for both, or two in brackets."""
    nodes = node.items if isinstance(node, syntax.ListOf | syntax.TupleOf) else [node, node]
    if len(nodes) != 2:
        raise Problem(f"{what} is one number, or two", node.span, "Write it like `2`, or `[2, 1]`.")
    first, second = (size_of(context, each, what) for each in nodes)
    for size, each in zip((first, second), nodes, strict=True):
        if not (size + Size.of(1 - least)).is_dimension:
            raise Problem(
                f"{what} must be {least} or more for all sizes, but this is {size}", each.span, "Use a larger one."
            )
        types.check_extent(size + Size.of(1 - least))
    return first, second


def as_dimension(size: Size, node: syntax.Node) -> Size:
    if not size.is_dimension:
        hint = "A dimension is 1 or more for all sizes, like `3*H*K` or `T + 1`. Use `T + 1` and `T`, not `T - 1`."
        raise Problem(f"{size} is not a dimension", node.span, hint)
    return size


def pack_and_rest(context: Context, items: Sequence[syntax.Node]) -> tuple[Variable | None, Sequence[syntax.Node]]:
    first = items[0] if items else None
    if not isinstance(first, syntax.Range):
        return None, items
    pack = generic_named(context, first.stop) if first.has_dots and not first.start else None
    if pack is None:
        raise Problem("expected a dimension, or `..S`", first.span, "Declare leading axes as in `fn f<..S, N>`.")
    return used_as(pack, Kind.SHAPE, first), items[1:]


def shape_of(context: Context, items: Sequence[syntax.Node]) -> Shape:
    pack, rest = pack_and_rest(context, items)
    return Shape(pack, tuple(dimension_of(context, item) for item in rest))


def shape_items(node: syntax.Node) -> list[syntax.Node]:
    if not isinstance(node, syntax.ListOf | syntax.TupleOf):
        raise Problem("expected a shape", node.span, "Write it in brackets, like `[B, H*K]`.")
    return node.items


def element_of(context: Context, node: syntax.Node) -> Element:
    if variable := generic_named(context, node):
        return used_as(variable, Kind.ELEMENT, node)
    type = type_of(context, node) if alias_named(context, node) else None
    if isinstance(type, types.Tensor) and types.is_scalar(type):
        return type.element
    name = node.name if isinstance(node, syntax.Name) and not node.generics else ""
    if name not in ELEMENTS:
        hint = f"Did you mean `{_ALIASES[name]}`?" if name in _ALIASES else f"Use one of {', '.join(ELEMENTS)}."
        raise Problem(f"`{name}` is not an element type" if name else "expected an element type", node.span, hint)
    return name


def type_of(context: Context, node: syntax.Node) -> Type:
    match node:
        case syntax.Index():
            return types.Tensor(element_of(context, node.base), shape_of(context, node.items))
        case syntax.TupleOf():
            return types.Tuple(tuple(type_of(context, item) for item in node.items))
        case syntax.Repeat():
            return types.List(type_of(context, node.item), dimension_of(context, node.count))
        case syntax.Call(arguments=[only]):
            return types.with_element(type_of(context, only.value), element_of(context, node.callee))
        case syntax.Name():
            return _named_type(context, node)
    raise Problem("expected a type", node.span, "Write one like `f32[B, 10]`, `(f32, i32)`, `[Layer; 4]` or a struct.")


def _named_type(context: Context, name: syntax.Name) -> Type:
    if variable := generic_named(context, name):
        is_element = variable.kind is Kind.ELEMENT
        return types.Tensor(variable) if is_element else types.Opaque(used_as(variable, Kind.TYPE, name))
    if name.name in (*ELEMENTS, *_ALIASES) and name.name not in context.scope:
        return types.Tensor(element_of(context, name))
    struct = alias_named(context, name) or struct_named(context, name)
    return types.substituted(struct.type, generics_given(context, name, struct, optional=False))


def alias_named(context: Context, node: syntax.Node) -> Item | None:
    item = context.find(node) if isinstance(node, syntax.Name) else None
    return item if item and item.definition.keyword == "type" else None


def struct_named(context: Context, name: syntax.Name) -> Item:
    item = context.find(name)
    if item and item.definition.keyword == "struct":
        return item
    if item and item.definition.keyword == "type":
        raise Problem(f"`{name.name}` is another name for {item.type}", name.span, "Use the struct's own name here.")
    choices = context.names_of("struct"), context.names_of("type"), ELEMENTS, context.item.generics
    hint = context.nearest(name.name, *choices, otherwise="Define it with `struct`, or declare it as a generic.")
    raise Problem(f"there is no type `{name.name}`", name.span, hint)


def generics_given(context: Context, name: syntax.Name, item: Item, optional: bool) -> dict[Variable, Bound]:
    names = list(item.generics)
    usage = f"It is declared as `{item.name}<{', '.join(names)}>`." if names else "It has no generics."
    given = arguments_by_name(name.generics, f"`{item.name}`", names, names if optional else [], name.span, usage)
    return {item.generics[each]: _bound_of(context, node, item.generics[each].kind) for each, node in given.items()}


def _bound_of(context: Context, node: syntax.Node, kind: Kind | None) -> Bound:
    if kind is Kind.SHAPE:
        return types.Tensor("f32", shape_of(context, shape_items(node))).shape
    if kind is Kind.DIMENSION:
        types.check_extent(size := dimension_of(context, node))
        return size
    return element_of(context, node) if kind is Kind.ELEMENT else type_of(context, node)
