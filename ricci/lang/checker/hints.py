"""Guesses at what was meant, from two types that do not fit."""

from __future__ import annotations

from collections import Counter

from ricci._base.wording import counted
from ricci.lang.checker.dims import ONE, Size, product
from ricci.lang.checker.types import SCALAR, List, Shape, Tensor, Type


def without_ones(shape: Shape) -> list[Size]:
    return [dim for dim in shape.dims if dim != ONE]


def for_sizes(first: Size, second: Size) -> str:
    if first.variables and second.variables:
        return (
            f"{first} and {second} can differ, whatever sizes this is called with. If they must be equal, use one name."
        )
    variable, fixed = (first, second) if first.variables else (second, first)
    if variable.variables:
        return f"{variable} stands for any size, not only {fixed}. Use the same dimension on both sides."
    return f"{first} is not {second}. Check the declared shapes."


def for_shapes(expected: Shape, actual: Shape) -> str:
    if expected.pack is not actual.pack:
        return f"`..{expected.pack or actual.pack}` stands for any leading axes, so both sides must start with it."
    if expected == SCALAR:
        return "Reduce it to a scalar with `sum` or `mean`."
    if actual == SCALAR:
        return f"To fill a tensor with a scalar, add it to `zeros({expected})`."
    if without_ones(expected) == without_ones(actual):
        return "They differ only in axes of size 1. Check `keepdims`, or use `x[.., 0]` or `x[.., None]`."
    if Counter(expected.dims) == Counter(actual.dims):
        return "The axes are in another order. Use `transpose`."
    if product(expected.dims) == product(actual.dims) and len(expected.dims) != len(actual.dims):
        return "The elements are as many, so a `reshape` may be missing."
    if len(expected.dims) != len(actual.dims):
        axes = counted(len(expected.dims), "axis", "axes")
        return f"One has {axes}, and the other {len(actual.dims)}. Look for a missing or extra axis."
    return next(for_sizes(*pair) for pair in zip(expected.dims, actual.dims, strict=True) if pair[0] != pair[1])


def for_types(expected: Type, actual: Type) -> str:
    if isinstance(expected, Tensor) and isinstance(actual, List):
        return "Make a tensor of a list with `stack`."
    if not isinstance(expected, Tensor) or not isinstance(actual, Tensor):
        return "Change the value, or the declared type."
    if expected.shape != actual.shape:
        return for_shapes(expected.shape, actual.shape)
    return f"Casts are explicit. Write `{expected.element}(x)`."
