"""Expands an array into a cuTile kernel's pointer, shape and strides, and checks what the kernel assumes of it."""

from __future__ import annotations

import threading

from ricci import dtypes
from ricci._base.wording import counted, describe
from ricci._core.launch import refusals
from ricci._core.memory.transfer import Found, find_array
from ricci.errors import ArgumentError
from ricci.runtime import overlap
from ricci.runtime.cutile_symbols import Assumptions
from ricci.runtime.params import Param


class _Calls(threading.local):
    """The arrays that the current launch has expanded so far. It is a stack, since a signal handler may launch too."""

    def __init__(self) -> None:
        self.stack: list[list[overlap.Footprint]] = []


_calls = _Calls()


class ArrayExpander:
    """Expands an array, if the kernel's assumptions hold for it."""

    def __init__(self, label: str, pointer: Param, rank: int, index: Param, assumed: Assumptions) -> None:
        self.label, self.rank, self.index, self.assumed = label, rank, index, assumed
        self.element, self.is_written = dtypes.BY_NAME[str(pointer.dtype)], pointer._written
        self.code, self.size = self.element.code, self.element.size
        self.indices = range(index._range[0], index._range[1] + 1)
        self.is_first = self.is_last = True
        self.must_not_overlap: list[tuple[int, ArrayExpander]] = []  # earlier arrays that it must not overlap

    def set_predecessors(self, earlier: list[ArrayExpander]) -> None:
        for index, other in enumerate(earlier):
            self.is_first = other.is_last = False
            if (self.is_written or other.is_written) and not self.assumed.alias_groups & other.assumed.alias_groups:
                self.must_not_overlap.append((index, other))

    def __call__(self, value: object) -> list[object]:
        stack = _calls.stack
        footprints = [] if self.is_first else stack.pop()  # popped first, so that an error leaves no stale entry
        found = find_array(value, self.label)
        if found is None:
            raise self._error(f"expected an array, got {describe(value)}. An address has no shape: pass the array.")
        if found.code != self.code:
            raise refusals.wrong_dtype(self.label, self.code, found.code, found.array)
        shape, given = found.shape, found.strides
        if len(shape) != self.rank:
            raise self._error(f"expected {counted(self.rank, 'axis', 'axes')}, got the shape {shape}. Reshape it.")
        strides, dense, is_empty = [0] * self.rank, 1, 0 in shape
        for axis in reversed(range(self.rank)):
            extent = shape[axis]
            self._check_extent(axis, extent)
            if extent > 1 and not is_empty:
                strides[axis] = self._checked_stride(axis, given[axis] if given else dense * self.size)
            else:
                strides[axis] = self.assumed.axes[axis].any_valid_stride()  # the index on this axis is always 0
            dense *= extent
        low, high = found.span
        if (furthest := max(-low, high - self.size) // self.size) not in self.indices:
            raise self._overflow("its furthest element's offset", furthest)
        address = found.address
        footprints.append((address + low, address + high, address, shape, given, self.size))
        self._check_overlaps(found, footprints)
        if not self.is_last:
            stack.append(footprints)
        return [found.array, *shape, *strides]

    def _check_overlaps(self, found: Found, footprints: list[overlap.Footprint]) -> None:
        if not (found.contiguous or self.assumed.may_repeat) and overlap.repeats_elements(found, self.size):
            raise self._error(
                "it is broadcast or overlaps itself, but the kernel was exported for an array whose elements are "
                "distinct. Pass a copy, or export the kernel with may_alias_internally=True."
            )
        for index, other in self.must_not_overlap:
            if overlap.share_elements(footprints[index], footprints[-1]):
                raise self._error(
                    f"it overlaps {other.label}, but the kernel was exported for separate arrays. Pass a copy, export "
                    "both with a name in common in alias_groups, or declare both const if neither is written."
                )

    def _check_extent(self, axis: int, extent: int) -> None:
        if extent not in self.indices:
            raise self._overflow(f"the extent of axis {axis}", extent)
        if extent % (divisor := self.assumed.axes[axis].extent_divisor):
            raise self._error(
                f"axis {axis} has extent {extent:,}, but the kernel was exported for a multiple of {divisor}. "
                "Pad the array, or export the kernel without that constraint."
            )

    def _checked_stride(self, axis: int, nbytes: int) -> int:
        stride, rest = divmod(nbytes, self.size)
        if rest:
            raise self._error(f"axis {axis} has a stride of {nbytes} bytes, which splits an element. Pass a copy.")
        if stride not in self.indices:
            raise self._overflow(f"the stride of axis {axis}", stride)
        if wanted := self.assumed.axes[axis].violated_assumption(stride):
            raise self._error(
                f"axis {axis} has stride {stride:,}, but the kernel was exported for {wanted}. "
                "Pass a copy with that layout, or export the kernel without that constraint."
            )
        return stride

    def _overflow(self, what: str, value: int) -> ArgumentError:
        return self._error(
            f"{what} is {value:,}, which overflows the index type {self.index.type}. "
            "Export the kernel with index_dtype=int64, or pass a smaller array."
        )

    def _error(self, problem: str) -> ArgumentError:
        return ArgumentError(f"{self.label}: {problem}")
