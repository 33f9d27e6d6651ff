"""Structs passed by value."""

from __future__ import annotations

import copyreg
import functools
from typing import Any, NamedTuple

from ricci._base.wording import counted, describe
from ricci._core.launch import refusals
from ricci._core.launch.packing import Layout, Struct
from ricci._core.launch.structs import pack as pack
from ricci._core.launch.structs import set_planner
from ricci.errors import ArgumentError
from ricci.runtime import signature as signatures
from ricci.runtime.params import Param, value_alignment
from ricci.runtime.signature import Field


class _Plan(NamedTuple):
    layout: Layout
    alignment: int
    fields: list[Field]
    names: list[str]


def _flatten(signature: str, values: tuple[Any, ...]) -> tuple[Layout, int, tuple[Any, ...], bool]:
    plan = _plan(signature) if isinstance(signature, str) else _plan.__wrapped__(signature)
    if len(values) != len(plan.fields):
        raise refusals.wrong_count("This struct", plan.names, len(values))
    flat: list[Any] = []
    for position, (field, value) in enumerate(zip(plan.fields, values, strict=True)):
        if field.length is None:
            flat.append(value)
        elif isinstance(value, list | tuple) and len(value) == field.length:
            flat += value
        else:
            got, remedy = describe(value), "Convert an array with .tolist()."
            if isinstance(value, list | tuple):
                got = counted(len(value), "item")
                padding = "None" if field.param._kind == "pointer" else "zeros"
                remedy = f"Pad it with {padding}." if len(value) < field.length else "Shorten it."
            raise ArgumentError(
                f"pack, field {position + 1} ({plan.names[position]}): expected a list of {field.length}, "
                f"got {got}. {remedy}"
            )
    return plan.layout, plan.alignment, tuple(flat), all(field.length is None for field in plan.fields)


set_planner(_flatten)


def _repack(signature: str, flat: tuple[Any, ...]) -> Struct:
    plan = _plan(signature)
    return Struct(plan.layout, flat, plan.alignment, signature)


# A copy or a pickle is packed again, so that it points to the copies of its arrays.
copyreg.pickle(Struct, lambda struct: (_repack, struct._contents()))


def scalar_bytes(param: Param, value: object, label: str) -> bytes:
    """`value` converted and checked as a kernel argument of that type would be."""
    return bytes(Struct(Layout([param], [label], [0], param.size), (value,), 1, param.type))


@functools.lru_cache(maxsize=256)
def _plan(signature: str) -> _Plan:
    fields = signatures.parse_fields(signature)
    if not fields:
        raise ArgumentError("A struct needs at least one field. For an empty C++ struct, pass bytes(1).")
    names = [
        str(param) if length is None else f"{param.type}[{length}] {param.name or ''}".rstrip()
        for param, length in fields
    ]
    members, labels, offsets, end = [], [], [], 0
    for (param, length), label in zip(fields, signatures.labels("pack", "field", names), strict=True):
        end += -end % value_alignment(param)
        for item in range(length or 1):
            members.append(param)
            labels.append(label if length is None else f"{label}, item {item}")
            offsets.append(end)
            end += param.size
    alignment = max(value_alignment(field.param) for field in fields)
    return _Plan(Layout(members, labels, offsets, end), alignment, fields, names)
