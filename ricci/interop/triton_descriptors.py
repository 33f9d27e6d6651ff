"""Triton's tensor descriptors, as a tensor map where the kernel uses TMA and as plain numbers where it does not."""

from __future__ import annotations

import operator
import re
from dataclasses import replace
from typing import Any

from ricci import dtypes
from ricci._base.wording import counted, describe
from ricci._core.launch import refusals
from ricci._core.memory.transfer import Found, find_array
from ricci.errors import ArgumentError
from ricci.interop.triton_maps import DescriptorBase
from ricci.runtime import params, signature
from ricci.runtime.params import Param

FORM = re.compile(r"tensordesc<(\w+)\[(\d+(?:, ?\d+)*)\]")

_ALIGNMENT = 16


class Descriptor(DescriptorBase):
    """Expands a `TensorDescriptor`, or an array, which stands for a descriptor of all of it."""

    def __init__(
        self, label: str, element: dtypes.Element, block: tuple[int, ...], tma: dict[str, Any] | None, flags: int
    ) -> None:
        if tma and tma.get("is_im2col"):
            raise ArgumentError(f"{label}: from_triton cannot pass an im2col descriptor. Launch this with Triton.")
        super().__init__(label, element.code, block, tma, flags)
        self.element = element

    def params(self) -> list[Param]:
        rank = len(self.block)
        geometry = signature.parse("i32," * rank + "i64," * rank)
        if self.uses_tma:
            return [params.tensor_map(), *geometry]
        base = replace(params.pointer(self.element, False, _ALIGNMENT), _strided=True)
        return [base, *signature.parse("i64," * 2 * rank + "bool," * self.flags), *geometry]

    def _read(self, value: Any) -> tuple[object, list[int], list[int]]:
        """The base, the shape and the strides, checked."""
        is_descriptor = hasattr(value, "block_shape")
        found = find_array(getattr(value, "base", None) if is_descriptor else value, self.label)
        if found is None:
            raise self._error(f"expected a TensorDescriptor of an array, or an array; got {describe(value)}. Pass one.")
        if found.code != self.element.code:
            raise refusals.wrong_dtype(self.label, self.element.code, found.code, found.array)
        shape, strides = self._geometry(value) if is_descriptor else (list(found.shape), self._strides_of(found))
        self._check(shape, strides)
        if is_descriptor and not _lies_inside(
            shape, [stride * self.element.size for stride in strides], found, self.element.size
        ):
            layout = f" and the byte strides {list(found.strides)}" if found.strides and not found.contiguous else ""
            raise self._error(
                f"the shape {shape} with the strides {strides} reaches outside the descriptor's base, which has the "
                f"shape {list(found.shape)}{layout}. Make the descriptor smaller, or make it of the whole tensor."
            )
        return found.array, shape, strides

    def _geometry(self, descriptor: Any) -> tuple[list[int], list[int]]:
        try:
            block, shape, strides = (
                list(map(operator.index, each))
                for each in (descriptor.block_shape, descriptor.shape, descriptor.strides)
            )
        except (AttributeError, TypeError):
            raise self._error("a descriptor's shape, strides and block_shape are lists of integers. Mend it.") from None
        if tuple(block) != self.block:
            raise self._error(
                f"the kernel was compiled for the block shape {list(self.block)}, but got {block}. "
                "Make the descriptor with that one."
            )
        return shape, strides

    def _strides_of(self, found: Found) -> list[int]:
        size, given = self.element.size, found.strides
        strides: list[int] = []
        dense = size
        for axis in reversed(range(len(found.shape))):
            extent = found.shape[axis]
            if extent > 1:
                nbytes = given[axis] if given else dense
            else:  # the index on this axis is always 0, so any valid stride will do
                nbytes = -(-dense // _ALIGNMENT) * _ALIGNMENT if strides else size
            if nbytes % size:
                raise self._error(f"axis {axis} has a stride of {nbytes} bytes, which splits an element. Pass a copy.")
            strides.append(nbytes // size)
            dense = nbytes * extent
        return strides[::-1]

    def _check(self, shape: list[int], strides: list[int]) -> None:
        rank = len(self.block)
        if len(shape) != rank or len(strides) != rank:
            raise self._error(f"expected {counted(rank, 'axis', 'axes')}, got the shape {shape}. Reshape it.")
        if not all(0 < extent < 2**31 for extent in shape):
            raise self._error(f"the shape is {shape}, but each extent must be from 1 to 2**31 - 1. Reshape it.")
        if strides[-1] != 1 or any(stride * self.element.size % _ALIGNMENT for stride in strides[:-1]):
            raise self._error(
                f"the strides are {strides}, but the last must be 1 and the others multiples of {_ALIGNMENT} bytes. "
                "Pass a contiguous copy, with its rows padded."
            )

    def _error(self, problem: str) -> ArgumentError:
        return ArgumentError(f"{self.label}: {problem}")


def _lies_inside(shape: list[int], strides: list[int], base: Found, itemsize: int) -> bool:
    """Whether every element that these byte strides reach is one of `base`, and not in a gap between its rows."""
    low, high = base.span
    reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    first = sum(reach for reach in reaches if reach < 0)
    if first < low or sum(reach for reach in reaches if reach > 0) + itemsize > high:
        return False
    if base.contiguous or base.strides is None:
        return True
    # The base's axes from the innermost, each joined to the one before if that leaves no gap.
    axes = [(itemsize, 1)]
    for stride, extent in sorted(zip(map(abs, base.strides), base.shape, strict=True)):
        step, count = axes[-1]
        if stride % step == 0 and stride <= step * count:
            axes[-1] = step, count + (extent - 1) * (stride // step)
        elif extent > 1:
            axes.append((stride, extent))
    # Each step of the descriptor is some steps along those axes, and all of them together must stay in range.
    offsets = [first - low, *map(abs, strides)]
    repeats = [1, *(extent - 1 for extent in shape)]
    for step, count in reversed(axes):
        if sum(offset // step * times for offset, times in zip(offsets, repeats, strict=True)) >= count:
            return False
        offsets = [offset % step for offset in offsets]
    return True
