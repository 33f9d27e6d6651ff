"""Kernels whose arguments are right for one launch only, and which therefore no graph may record."""

from collections.abc import Iterable

from ricci.errors import ArgumentError

# By each kernel's layout, which is all that a batch keeps of it. These kernels last as long as the process.
_reasons: dict[object, str] = {}


def add(layout: object, reason: str) -> None:
    _reasons[layout] = reason


def refuse(layouts: Iterable[object]) -> None:
    for layout in layouts:
        if layout in _reasons:
            raise ArgumentError(_reasons[layout])
