"""What counts as an integer or a flag, wherever Ricci takes one outside a launch."""

from __future__ import annotations

import operator
from typing import Any

from ricci._base.wording import describe
from ricci.errors import ArgumentError


def as_integer(value: Any) -> int | None:
    """The value as an int, or None. Arrays do not count despite their `__index__`, which would wait for the GPU."""
    kind = type(value)
    if kind is bool or not hasattr(kind, "__index__") or hasattr(kind, "__len__"):
        return None
    return int(operator.index(value))


def flag(value: object, what: str) -> bool:
    if not isinstance(value, int) and type(value).__name__ not in ("bool", "bool_"):
        raise ArgumentError(f"{what} is True or False; got {describe(value)}.")
    return bool(value)
