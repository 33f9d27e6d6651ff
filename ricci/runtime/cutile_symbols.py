"""Reads the types and the assumptions that cuTile spells in a symbol, such as `add_Kt1_A2f32_2t1_p16_Sf32`."""

from __future__ import annotations

import re
from typing import NamedTuple

from ricci.errors import ArgumentError

LIST = "list"

_SYMBOL = re.compile(r"(?P<name>.+)_Kt(?P<version>\d+)(?P<parameters>(?:_[A-Z]\w*)?)", re.ASCII)
_PARAMETER = re.compile(
    r"_S(?P<scalar>[a-z0-9]+)"
    r"|_(?P<list>L[0-9a-gi]*)?A(?P<rank>\d{1,2})(?P<element>[a-z][a-z0-9]*)"
    r"(?P<axes>(?:_[0-9a-f]+(?:[sitvl]_?\d+)+)*)"
    r"(?:_(?=[pgiuw])(?:p(?P<alignment>[1-9]\d*))?(?P<groups>(?:g[0-9a-f]+)*)(?P<may_repeat>i)?(?P<index>[uw])?)?"
)
_AXIS_GROUP = re.compile(r"_([0-9a-f]+)((?:[sitvl]_?\d+)+)")
_PREDICATE = re.compile(r"([sitvl])(_?\d+)")
_INDEX_TYPES = {None: "i32", "u": "u32", "w": "i64"}
_ELEMENTS = {"b8": "bool", "tf32": "f32", "f8m3fn": "f8e4m3", "f8m2": "f8e5m2", "f8m0fnu": "f8e8m0"}


class Axis(NamedTuple):
    """What a kernel assumes of one axis, in elements."""

    extent_divisor: int = 1
    stride: int | None = None
    stride_divisor: int = 1
    min_stride: int | None = None

    def violated_assumption(self, stride: int) -> str | None:
        """The assumption that this stride breaks, in words."""
        if self.stride is not None and stride != self.stride:
            return f"stride {self.stride}"
        if stride % self.stride_divisor:
            return f"a multiple of {self.stride_divisor}"
        if self.min_stride is not None and stride < self.min_stride:
            return f"a stride of {self.min_stride} or more"
        return None

    def any_valid_stride(self) -> int:
        if self.stride is not None:
            return self.stride
        return -(-max(self.min_stride or 1, 1) // self.stride_divisor) * self.stride_divisor


class Assumptions(NamedTuple):
    """What a kernel assumes of one array."""

    axes: tuple[Axis, ...]
    alignment: int
    may_repeat: bool  # two indices may name one element
    alias_groups: frozenset[str]  # it may share elements only with arrays that are in one of these too


class ExportedParameter(NamedTuple):
    """A parameter that is not a constant. Its type is as in a signature."""

    type: str
    assumptions: Assumptions | None = None


def array_type(element: str, rank: int, index: str) -> str:
    return f"array<{element}, {rank}>" if index == "i32" else f"array<{element}, {rank}, {index}>"


def no_assumptions(rank: int) -> Assumptions:
    return Assumptions((Axis(),) * rank, 1, True, frozenset({"all"}))


def function_name(symbol: str) -> str | None:
    """None if cuTile did not mangle it."""
    match = _SYMBOL.fullmatch(symbol)
    return match["name"] if match else None


def read(symbol: str) -> list[ExportedParameter] | None:
    """None if cuTile did not mangle it."""
    match = _SYMBOL.fullmatch(symbol)
    if not match:
        return None
    if match["version"] != "1":
        raise ArgumentError(
            f"{match['name']} was exported for cutile_python_v{match['version']}. "
            "Export it with CallingConvention.cutile_python_v1()."
        )
    return [_parameter(each) for each in _PARAMETER.finditer(match["parameters"])]


def _parameter(match: re.Match[str]) -> ExportedParameter:
    if match["scalar"]:
        return ExportedParameter(_ELEMENTS.get(match["scalar"], match["scalar"]))
    if match["list"]:
        return ExportedParameter(LIST)
    rank = int(match["rank"])
    axes = tuple(_axis(match["axes"], axis) for axis in range(rank))
    alignment = int(match["alignment"] or 1)
    groups = frozenset((match["groups"] or "").split("g")[1:])
    assumptions = Assumptions(axes, alignment & -alignment, bool(match["may_repeat"]), groups)
    element = _ELEMENTS.get(match["element"], match["element"])
    return ExportedParameter(array_type(element, rank, _INDEX_TYPES[match["index"]]), assumptions)


def _axis(groups: str, axis: int) -> Axis:
    """Each group is a mask of axes in hex, and then letters with numbers. An underscore is a minus sign."""
    values = {
        letter: int(number.replace("_", "-"))
        for mask, predicates in _AXIS_GROUP.findall(groups)
        if int(mask, 16) >> axis & 1
        for letter, number in _PREDICATE.findall(predicates)
    }
    return Axis(values.get("i") or 1, values.get("t"), values.get("v") or 1, values.get("l"))
