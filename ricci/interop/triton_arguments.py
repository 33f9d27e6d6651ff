"""Which arguments a Triton kernel takes, what it assumes of them, and which parameters they become."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ricci import dtypes
from ricci._base.wording import counted, describe
from ricci.errors import ArgumentError
from ricci.interop import triton_constants, triton_descriptors
from ricci.runtime import params
from ricci.runtime.params import Param

Path = tuple[int, ...]  # an argument's position, and then its position in each tuple
Expander = Callable[[Any], list[object]]

_ELEMENTS = {
    **dtypes.BY_SHORT,
    **{f"fp{bits}": dtypes.BY_SHORT[f"f{bits}"] for bits in (16, 32, 64)},
    **dict.fromkeys(("i1", "u1"), dtypes.BY_SHORT["bool"]),
    "fp8e4nv": dtypes.BY_SHORT["f8e4m3"],
    "fp8e5": dtypes.BY_SHORT["f8e5m2"],
}


@dataclass(frozen=True)
class Specialization:
    """What Triton compiled a function for."""

    arguments: tuple[tuple[int, str, Any], ...]  # the position, name and type of each that the caller passes
    constants: dict[Path, object]  # each in its `triton_constants.canonical` form
    divisors: dict[Path, int]
    descriptors: tuple[dict[str, Any], ...]  # empty without TMA
    fields: tuple[tuple[Path, tuple[str, ...]], ...] = ()  # of the named tuples


class Argument(NamedTuple):
    shown: Param
    slots: list[tuple[Param, str]]  # the parameters that it becomes, with their labels
    expander: Expander | None
    leaves: Sequence[tuple[Path, Expander | None]] = ()  # its parts that become parameters, with tuples taken apart


def read(source: Any, descriptors: Sequence[dict[str, Any]] | None) -> Specialization:
    """From Triton's `ASTSource`."""
    fields: list[tuple[Path, tuple[str, ...]]] = []

    def type_at(path: Path, kind: Any) -> Any:
        if path in source.constants:
            return "constexpr"
        if isinstance(kind, tuple):
            if hasattr(kind, "_fields"):
                fields.append((path, tuple(kind._fields)))
            return tuple(type_at((*path, index), each) for index, each in enumerate(kind))
        return kind

    # A parameter that is declared constexpr is never passed, so its value is not needed.
    passed = {path: value for path, value in source.constants.items() if not source.fn.params[path[0]].is_constexpr}
    constants = {path: triton_constants.canonical(value) for path, value in passed.items()}
    arguments = []
    for position, param in enumerate(source.fn.params):
        kind = type_at((position,), source.signature.get(param.name, "constexpr"))
        constant = source.constants.get((position,), "")
        # Triton also marks an argument constexpr when it specializes for None or 1, but the caller still passes it.
        is_specialized = constant is None or (type(constant) is int and constant == 1)
        if not param.is_constexpr and (kind != "constexpr" or is_specialized):
            arguments.append((position, param.name, kind))
    divisors = {path: value for path, attrs in source.attrs.items() for key, value in attrs if key == "tt.divisibility"}
    return Specialization(tuple(arguments), constants, divisors, tuple(map(dict, descriptors or ())), tuple(fields))


def plan(kernel: str, specialization: Specialization, descriptor_flags: int, counts_constexpr: bool) -> list[Argument]:
    """With `counts_constexpr`, messages number the arguments as in a call of the jit function."""
    descriptors, fields = iter(specialization.descriptors), dict(specialization.fields)

    def argument(path: Path, name: str, kind: Any, owner: str) -> Argument:
        if isinstance(kind, tuple):
            items = [argument((*path, at), f"{name}[{at}]", each, owner) for at, each in enumerate(kind)]
            slots = [slot for item in items for slot in item.slots]
            size = sum(param.size for param, _ in slots)
            shown = Param(f"({', '.join(item.shown.type for item in items)})", size, name)
            leaves = [leaf for item in items for leaf in item.leaves]
            return Argument(shown, slots, _Tuple(f"{owner} ({shown})", items, fields.get(path)), leaves)
        if kind == "constexpr":
            if path not in specialization.constants:  # old pickles record only numbers and strings
                return Argument(Param("constexpr", 0, name), [], lambda value: [])
            constant = specialization.constants[path]
            return Argument(Param(repr(constant), 0, name), [], triton_constants.Fixed(f"{owner} ({name})", constant))
        if form := triton_descriptors.FORM.match(kind):
            element, block = _ELEMENTS.get(form[1]), tuple(map(int, form[2].split(",")))
            if element is not None:
                shown = Param(f"tensordesc<{element.short}{list(block)}>", 0, name, element.name)
                label = f"{owner} ({shown})"
                expander = triton_descriptors.Descriptor(
                    label, element, block, next(descriptors, None), descriptor_flags
                )
                own = expander.params()
                shown = replace(shown, size=sum(p.size for p in own))
                return Argument(shown, [(p, label) for p in own], expander, [(path, expander)])
        param = _single(kind, specialization.divisors.get(path, 1))
        if param is None:
            raise ArgumentError(f"{owner} ({name}): from_triton cannot pass a {kind}. Launch this kernel with Triton.")
        param = replace(param, name=name)
        is_aligned_pointer = kind[0] == "*" and path in specialization.divisors
        note = f", specialized as {param._alignment}-byte aligned" if is_aligned_pointer else ""
        convert = _truncate_to_bfloat16 if kind == "bf16" else None
        return Argument(param, [(param, f"{owner} ({param}{note})")], convert, [(path, convert)])

    return [
        argument((position,), name, kind, f"{kernel}, argument {position + 1 if counts_constexpr else number}")
        for number, (position, name, kind) in enumerate(specialization.arguments, 1)
    ]


def _single(kind: str, divisor: int) -> Param | None:
    divisor = max(divisor & -divisor, 1)  # Triton makes use of powers of two only
    if kind.startswith("*"):
        element = _ELEMENTS.get(kind[1:].removeprefix("k"))
        return replace(params.pointer(element, kind.startswith("*k"), divisor), _strided=True)
    if kind == "nvTmaDesc":
        return params.tensor_map()
    param = params.scalar(_ELEMENTS[kind]) if kind in _ELEMENTS else None
    return replace(param, _alignment=divisor) if param and param._kind == "integer" else param


def _truncate_to_bfloat16(value: Any) -> list[object]:
    """Triton's launcher drops a float32's low half, where Ricci's would round."""
    if isinstance(value, float | int):
        (value,) = struct.unpack("<f", bytes(2) + bytes(ctypes.c_float(value))[2:])
    return [value]


class _Tuple:
    def __init__(self, label: str, items: list[Argument], fields: tuple[str, ...] | None) -> None:
        self.label, self.expanders, self.fields = label, [item.expander for item in items], fields

    def __call__(self, value: Any) -> list[object]:
        if not isinstance(value, tuple) or len(value) != len(self.expanders):
            given = f"one of {len(value)}" if isinstance(value, tuple) else describe(value)
            raise ArgumentError(
                f"{self.label}: expected a tuple of {counted(len(self.expanders), 'item')}, got {given}. "
                "Pass it as it was compiled."
            )
        if self.fields and (given_fields := getattr(value, "_fields", self.fields)) != self.fields:
            raise ArgumentError(
                f"{self.label}: the kernel was compiled for the fields {self.fields}, but got {given_fields}. "
                "Pass it as it was compiled."
            )
        values: list[object] = []
        for expander, item in zip(self.expanders, value, strict=True):
            values += expander(item) if expander else (item,)
        return values
