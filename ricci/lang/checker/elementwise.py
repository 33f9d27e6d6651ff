"""Operations on each element: of tensors that broadcast, of each field of a struct, or of literals."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from ricci.lang.checker import hints, inference, types
from ricci.lang.checker.context import Context, Value
from ricci.lang.checker.dims import ONE, Need, Size
from ricci.lang.checker.types import Literal, Opaque, Shape, Tensor, Type, is_scalar
from ricci.lang.frontend.diagnostics import Problem
from ricci.lang.frontend.source import Span

OPERATORS = {
    **{"+": "add", "-": "subtract", "*": "multiply", "/": "divide", "%": "remainder", "&": "and", "|": "or"},
    **{"<<": "shift_left", ">>": "shift_right"},
    **{"==": "equal", "!=": "not_equal", "<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"},
}
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
ON_BITS = ("and", "or", "not", "xor", "shift_left", "shift_right")
# The elementwise built-in functions, with their parameters and what those must hold. Each is the primitive of its name.
FUNCTIONS = {
    **dict.fromkeys(("exp", "log", "sqrt", "tanh", "sin", "cos", "erf", "floor", "round"), ("x", Need.FLOATS)),
    **dict.fromkeys(("sigmoid", "gelu"), ("x", Need.FLOATS)),
    "abs": ("x", Need.NUMBERS),
    "maximum": ("x y", Need.NUMBERS),
    "minimum": ("x y", Need.NUMBERS),
    "pow": ("x y", Need.FLOATS),
    "xor": ("x y", Need.BITS),
    "where": ("condition x y", Need.ANYTHING),
}
_NEEDS = {  # the other operators need numbers
    **{name: need for name, (_, need) in FUNCTIONS.items()},
    **dict.fromkeys(("equal", "not_equal"), Need.ANYTHING),
    **dict.fromkeys(("and", "or", "not"), Need.BITS),
    **dict.fromkeys(("shift_left", "shift_right"), Need.INTEGERS),
}
_ON_SIZES: dict[str, Callable[..., Size | None]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "divide": Size.over,
}
_ON_INTEGERS: dict[str, Callable[..., int | None]] = {
    "maximum": max,
    "minimum": min,
    "abs": abs,
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert},
    "shift_left": lambda a, b: a << b if 0 <= b < 64 else None,
    "shift_right": lambda a, b: a >> b if b >= 0 else None,
    "remainder": lambda a, b: int(math.copysign(1, a)) * (abs(a) % abs(b)) if b else None,
    "pow": lambda a, b: a**b if 0 <= b < 64 else None,
}


def apply(
    context: Context, function: str, shown: str, operands: list[Value], span: Span, expected: Type | None = None
) -> Value:
    """`span` is that of the operator or of the function's name."""
    first = function == "where"  # the operand from which on they share an element type
    for value in operands if function in ON_BITS else operands[:first]:
        elements = inference.elements_of(inference.default(value.type))
        if not all(each == "bool" if first else inference.meets(each, _NEEDS[function]) for each in elements):
            message = f"{shown} needs {'bool' if first else _NEEDS[function]}, but this is {value.type}"
            hint = "Cast it, as in `i32(x)`." if "shift" in function else "Compare it with something, as in `x != 0`."
            raise Problem(message, value.span, hint, [value.note("it")])
    if all(isinstance(each.type, Literal) for each in operands[first:]):
        if function not in ("where", *_COMPARISONS):
            return _fold(context, function, operands, span)
        widest = max(range(first, len(operands)), key=lambda at: getattr(operands[at].type, "is_float", False))
        wanted = Tensor(expected.element) if first and isinstance(expected, Tensor) else None
        operands[widest] = context.settled(operands[widest], wanted)
    # The other operands take the element types of this one.
    lead = min(range(first, len(operands)), key=lambda at: _rank(operands[at].type))
    context.require(operands[lead], _NEEDS.get(function, Need.NUMBERS), shown, operands[lead].span)
    for other in operands[first:]:
        _match_elements(context, shown, operands[lead], other, span, operands)
    type = _joined(shown, operands, lead, span)
    return context.emit(
        "map", operands, types.with_element(type, "bool") if function in _COMPARISONS else type, span, function, lead
    )


def _rank(type: Type) -> int:
    return 2 if isinstance(type, Literal) else is_scalar(type)


def _fold(context: Context, function: str, operands: Sequence[Value], span: Span) -> Value:
    literals = [each.type for each in operands if isinstance(each.type, Literal)]
    sizes = [each.exact for each in literals if each.exact]
    exact = None
    if len(sizes) == len(literals):
        numbers = [size.constant for size in sizes]
        if function in _ON_SIZES:
            exact = _ON_SIZES[function](*sizes)
        elif function in _ON_INTEGERS and None not in numbers:
            exact = None if (number := _ON_INTEGERS[function](*numbers)) is None else Size.of(number)
    if exact and exact.is_manageable:
        return Value(Literal(False, exact), None, span, span)
    is_float = function == "divide" or _NEEDS.get(function) is Need.FLOATS or any(each.is_float for each in literals)
    return context.emit("fold", operands, Literal(is_float or bool(exact)), span, function)


def _mismatch(
    shown: str, pair: Sequence[Value], operands: Sequence[Value], span: Span, hint: str, why: str = ""
) -> Problem:
    left, right = (each for each in operands if any(each is other for other in pair))
    roles = ("the first", "the second") if shown[1].isalpha() else ("the left side", "the right side")
    message = f"{shown} cannot combine {left.type} with {right.type}{why}"
    return Problem(message, span, hint, [left.note(roles[0]), right.note(roles[1])])


def _match_elements(context: Context, shown: str, lead: Value, other: Value, span: Span, operands: list[Value]) -> None:
    if isinstance(other.type, Literal):
        context.admit(other, lead.type)
    elif isinstance(other.type, Tensor):
        element = other.type.element
        if set(inference.elements_of(lead.type)) <= {element}:
            return
        if isinstance(lead.type, Tensor) or element not in types.FLOATS:
            wanted = lead.type.element if isinstance(lead.type, Tensor) else "f32"
            hint = f"Casts are explicit. Write `{wanted if wanted in types.FLOATS else element}(x)`."
            if "bool" in (wanted, element) and shown in ("`&`", "`|`"):
                hint = "Compare the integers with something. To test bits, use parentheses: `(x & 1) == 1`."
            raise _mismatch(shown, (lead, other), operands, span, hint)
        context.require(lead, Need.FLOATS, f"{shown} with {element}", lead.span)
    elif not isinstance(lead.type, Tensor) and (found := inference.difference(lead.type, other.type)):
        why = f": `{found.path}` is {found.expected} in one and {found.actual} in the other" if found.path else ""
        raise _mismatch(shown, (lead, other), operands, span, hints.for_types(found.expected, found.actual), why)


def _joined(shown: str, operands: list[Value], lead: int, span: Span) -> Type:
    """The type of the result, with the elements of the lead."""
    leading = operands[lead].type
    shaped = [each for each in operands if not is_scalar(each.type)]
    for at, left in enumerate(shaped):
        for right in shaped[at + 1 :]:
            if isinstance(left.type, Tensor) and isinstance(right.type, Tensor):
                hint = why_not_broadcast(left.type.shape, right.type.shape)
            elif types.with_element(left.type, "bool") != types.with_element(right.type, "bool"):
                hint = "A struct, a tuple, a list or a type generic combines only with its like, or with a scalar."
            else:
                continue
            if hint:
                raise _mismatch(shown, (left, right), operands, span, hint)
    if not isinstance(leading, Tensor):
        return leading
    if shaped and not isinstance(shaped[0].type, Tensor):
        return types.with_element(shaped[0].type, leading.element)
    return Tensor(leading.element, broadcast([each.type.shape for each in operands if isinstance(each.type, Tensor)]))


def why_not_broadcast(first: Shape, second: Shape) -> str:
    short, long = sorted((first, second), key=lambda shape: (bool(shape.pack), len(shape.dims)))
    if len(short.dims) > len(long.dims) or (
        short.pack and (short.pack, len(short.dims)) != (long.pack, len(long.dims))
    ):
        return f"`..{long.pack}` stands for any leading axes, so the other side needs it in the same place."
    pairs = list(zip(reversed(short.dims), reversed(long.dims), strict=False))
    for a, b in pairs:
        if a != b and ONE not in (a, b):
            if len(short.dims) < len(long.dims) and short.dims == long.dims[: len(short.dims)]:
                return "Shapes align at their last axis. Reduce with `keepdims = true`, or add an axis: `x[.., None]`."
            is_turned = sorted(map(str, short.dims)) == sorted(map(str, long.dims))
            return hints.for_shapes(short, long) if is_turned else hints.for_sizes(a, b)
    # NumPy would make a square of these, which is hardly ever meant.
    is_same_data = hints.without_ones(short) == hints.without_ones(long)
    if len(short.dims) < len(long.dims) and is_same_data and any(a != b == ONE for a, b in pairs):
        return "Drop the axis of size 1 with `x[.., 0]`. If you do want every pair, give the other side `y[None]`."
    return ""


def broadcast(shapes: Sequence[Shape]) -> Shape:
    rank = max(len(shape.dims) for shape in shapes)
    padded = [(ONE,) * (rank - len(shape.dims)) + shape.dims for shape in shapes]
    dims = tuple(next((dim for dim in column if dim != ONE), ONE) for column in zip(*padded, strict=True))
    return Shape(next((shape.pack for shape in shapes if shape.pack), None), dims)


def cast(context: Context, value: Value, target: types.Element | Opaque, span: Span) -> Value:
    if isinstance(target, Opaque):
        if not isinstance(value.type, Opaque) or value.type.variable is not target.variable:
            hint = f"`{target}(x)` undoes a cast such as `f32(x)` of a {target}."
            raise Problem(f"cannot cast {value.type} to {target}", value.span, hint)
        return context.emit("cast", [value], target, span)
    type = types.with_element(inference.default(value.type), target)
    if (
        isinstance(value.type, Literal)
        and value.type.exact
        and not inference.meets(target, Need.FLOATS)
        and target != "bool"
    ):
        context.admit(value, type)
    return context.emit("cast", [value], type, span)._replace(origin=value.origin)
