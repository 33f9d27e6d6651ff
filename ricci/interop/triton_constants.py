"""The constants that Triton compiles into a kernel, in a form that compares and pickles without Triton."""

from __future__ import annotations

import enum
import types
from dataclasses import dataclass, field
from typing import Any

from ricci._base.values import as_integer
from ricci._base.wording import describe, type_name
from ricci.errors import ArgumentError

_MAX_DEPTH = 32


@dataclass(frozen=True, repr=False)
class Opaque:
    """A dtype, a function, a layout or any other object, compared by the key that Triton's own cache uses."""

    kind: str
    key: str
    shown: str = field(compare=False)

    def __repr__(self) -> str:
        return self.shown


def canonical(value: Any, depth: int = 0) -> object:
    """None, a plain number or string, an `Opaque`, or a tuple of these."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    kind = type_name(value)
    if depth < _MAX_DEPTH and not isinstance(value, enum.Enum):
        if type(value).__name__ == "constexpr":
            return canonical(value.value, depth + 1)
        if isinstance(value, tuple | list) or kind == "triton.tuple":
            items = tuple(canonical(each, depth + 1) for each in value)
            # A kernel reads a named tuple by its fields.
            fields = [Opaque("field", name, name) for name in getattr(value, "_fields", ())]
            return tuple(zip(fields, items, strict=True)) if fields else items
        if (integer := as_integer(value)) is not None:
            return integer
    if hasattr(value, "shape") and hasattr(value, "dtype") and hasattr(value, "__len__"):
        return Opaque(kind, str(id(value)), describe(value))  # showing an array would wait for its GPU
    shown = repr(value)
    if isinstance(value, types.FunctionType) and "<" not in value.__qualname__:
        shown = f"{value.__module__}.{value.__qualname__}"  # `repr` has an address, which differs after unpickling
    return Opaque(kind, str(getattr(value, "cache_key", shown)), shown[:80])


def _same(first: object, second: object) -> bool:
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return first.hex() == second.hex()  # so that NaN is NaN, and 0.0 is not -0.0
    return type(first) is type(second) and first == second


class Fixed:
    """An argument that was compiled in, and so has no parameter."""

    def __init__(self, label: str, constant: object) -> None:
        self.label, self.constant = label, constant

    def __call__(self, value: Any) -> list[object]:
        is_plain = not isinstance(self.constant, Opaque | tuple)
        given = canonical(value.value if is_plain and isinstance(value, enum.Enum) else value)
        # Triton specializes an integer parameter for 1, and any such parameter takes a bool.
        if not _same(given, self.constant) and not (given is True and _same(self.constant, 1)):
            got = repr(given) if isinstance(given, Opaque | tuple) else describe(given)
            if got == repr(self.constant):
                got = f"another {got}"
            remedy = ", or list the argument in do_not_specialize" if _same(self.constant, 1) else ""
            raise ArgumentError(
                f"{self.label}: the kernel was specialized for the value {self.constant!r}, but got {got}. "
                f"Compile it for this value{remedy}."
            )
        return []
