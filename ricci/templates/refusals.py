"""The errors for a template's wrong arguments. Arguments are named by position, and `item` is -1 outside a list."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

from ricci._base.wording import counted, describe
from ricci._core.launch import refusals
from ricci._core.memory.transfer import find_array
from ricci.errors import ArgumentError


def wrong_array(label: str, item: int, value: object, code: int) -> ArgumentError:
    label += f", item {item}" if item >= 0 else ""
    found = find_array(value, label)
    if found is None:
        remedy = "Pass a list or a tuple of them." if _is_other_collection(value) else "Make one with ricci.array()."
        return ArgumentError(f"{label}: expected an array, got {describe(value)}. {remedy}")
    if found.code != code:
        return refusals.wrong_dtype(label, code, found.code, found.array)
    return ArgumentError(f"{label}: this view is not C-contiguous. Copy it first, as with strided_copy.")


def other_shape(template: Any, item: int, position: int, array: object, first: int, model: object) -> ArgumentError:
    return ArgumentError(
        f"{template._name}: {_name(template, position, item)} has shape {_shape(array)}, but "
        f"{_name(template, first, item)} has {_shape(model)}. Pass arrays of one shape."
    )


def other_layout(template: Any, item: int, position: int, first: int) -> ArgumentError:
    return ArgumentError(
        f"{template._name}: {_name(template, position, item)} has its axes in another order in memory than "
        f"{_name(template, first, item)}. Give both one layout, as torch.empty_like does."
    )


def not_single(template: Any, position: int, array: object) -> ArgumentError:
    return ArgumentError(
        f"{template._name}: {_name(template, position)} has shape {_shape(array)}. Pass an array of one element."
    )


def overlapping(template: Any, written: int, written_item: int, other: int, other_item: int) -> ArgumentError:
    return ArgumentError(
        f"{template._name}: {_name(template, written, written_item)} overlaps {_name(template, other, other_item)}, "
        "so the result would depend on the order of threads. Pass separate arrays."
    )


def uneven_lists(template: Any, positions: Sequence[int], args: Sequence[object]) -> ArgumentError:
    def size(value: object) -> str:
        return f"a list of {counted(len(value), 'item')}" if isinstance(value, list | tuple) else "no list"

    given = ", ".join(f"{_name(template, position)} is {size(args[position])}" for position in positions)
    return ArgumentError(f"{template._name}: {given}. Pass a list of the same length for each.")


def checked_norm(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise ArgumentError(f"clip_norm: max_norm is {describe(value)}. Pass a number that is 0 or more.")
    return float(value)


def _is_other_collection(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, list | tuple | str | bytes)


def _name(template: Any, position: int, item: int = -1) -> str:
    return f"{template._parameter_names[position]}{f'[{item}]' if item >= 0 else ''}"


def _shape(array: object) -> tuple[int, ...]:
    found = find_array(array, "a template")
    assert found is not None
    return found.shape
