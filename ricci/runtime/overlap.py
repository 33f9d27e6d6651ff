"""Whether arrays share memory. It looks only at their layouts."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

from ricci._base.lazy import np
from ricci._core.memory.transfer import Found

# The exact question is NP-hard. Slices of one array take a few steps, and giving up counts as an overlap.
_MAX_STEPS = 1_000_000


class _Layout(NamedTuple):
    address: int
    shape: Sequence[int]
    strides: Sequence[int] | None
    size: int  # of an element


# Where an array lies: its start and end, then the fields of `_Layout`. A plain tuple, since each launch makes some.
Footprint = tuple[int, int, int, Sequence[int], Sequence[int] | None, int]


def extent(found: Found) -> tuple[int, int]:
    """The address of an array's first byte, and of the one after its last."""
    low, high = found.span
    return found.address + low, found.address + high


def overlap(first: Found, second: Found) -> bool:
    """Whether the arrays' address ranges intersect. For contiguous arrays, that is whether they share elements."""
    (start, end), (other_start, other_end) = extent(first), extent(second)
    return max(start, other_start) < min(end, other_end)


def footprint(found: Found, size: int) -> Footprint:
    return *extent(found), found.address, found.shape, found.strides, size


def share_elements(first: Footprint, second: Footprint) -> bool:
    """Exact for views with gaps too, which may interleave as `x[::2]` and `x[1::2]` do."""
    return first[0] < second[1] and second[0] < first[1] and _share(_Layout(*first[2:]), _Layout(*second[2:]))


def repeats_elements(found: Found, size: int) -> bool:
    """Whether two of the array's own elements meet, as in a broadcast or a sliding window."""
    if found.strides is None or 0 in found.shape:
        return False
    axes = sorted((abs(stride), length) for stride, length in zip(found.strides, found.shape, strict=True))
    inner: list[tuple[int, int]] = []
    reach = size
    for stride, length in axes:
        if length > 1 and stride < reach:
            # If two slices along this axis meet, then the first one meets a later one.
            strides, shape = [each for each, _ in inner], [each for _, each in inner]
            later = _Layout(found.address + stride, [length - 1, *shape], [stride, *strides], size)
            if _share(_Layout(found.address, shape, strides, size), later):
                return True
        inner.append((stride, length))
        reach += stride * (length - 1)
    return False


def _share(*layouts: _Layout) -> bool:
    first, second = (
        np.asarray(
            SimpleNamespace(
                __array_interface__={
                    "version": 3,
                    "typestr": f"|V{each.size}",
                    "data": (each.address, True),
                    "shape": tuple(each.shape),
                    "strides": tuple(each.strides) if each.strides else None,
                }
            )
        )
        for each in layouts
    )
    try:
        return bool(np.shares_memory(first, second, max_work=_MAX_STEPS))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
