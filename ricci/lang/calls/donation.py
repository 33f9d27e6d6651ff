"""Gives a donated array its new value where the back end has worked on a copy of it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ricci import templates
from ricci._core.memory.transfer import Found, find_array, ready_on_host
from ricci.errors import ArgumentError
from ricci.lang.calls.leaves import ANY_ARRAY, Leaf
from ricci.runtime import host, memory
from ricci.runtime.memory import Array

_MAX_OVERLAP_WORK: Any = 10_000  # after which NumPy assumes an overlap; its stubs know only -1 and 0


def is_written(leaf: Leaf) -> bool:
    """A NumPy array is only ever uploaded, so that a loop can start from weights that it keeps."""
    return not leaf.is_number and not isinstance(leaf.value, np.ndarray)


def require_writable(function: str, leaf: Leaf, donor: Any) -> None:
    """`leaf` describes an array of the same form as `donor`, whose strides may differ."""
    found = _found(donor)
    reason = None
    if found.readonly:
        reason = "is read-only"
    elif found.strides and _overlaps_itself(found, leaf.dtype.itemsize):
        reason = "is a view whose elements share memory"
    elif found.strides and found.device:
        try:
            with found.device:
                templates.strided_copy(leaf.dtype).bind(memory.empty(leaf.shape, leaf.dtype), donor)
        except ArgumentError as error:
            reason = f"cannot be written in place ({error})"
    if reason:
        raise ArgumentError(f"{function}: `{leaf.label}` {reason}. Leave `{leaf.parameter}` out of donate.")


def find_shared(given: Sequence[Any], views: Iterable[int], written: Iterable[int]) -> tuple[int, int] | None:
    """The positions of a strided view and of another written array that have an element in common, or None."""
    found = {position: _found(given[position]) for position in written}
    # NumPy only compares their addresses, so they may be on a GPU.
    layouts = {position: host.view(each, host.dtype_of(each, ANY_ARRAY)) for position, each in found.items()}
    for view, other in itertools.product(views, layouts):
        if view != other and np.may_share_memory(layouts[view], layouts[other], max_work=_MAX_OVERLAP_WORK):
            return view, other
    return None


def write_back(result: Array, donor: Any) -> None:
    found = _found(donor)
    if isinstance(donor, Array):
        donor.copy_from(result)
    elif found.device is None:
        values = result.numpy()
        ready_on_host(found, True)
        host.view(found, result.dtype)[...] = values
    else:
        with found.device:
            source = result if result.device is found.device else memory.array(result)
            templates.strided_copy(result.dtype)(source, donor)


def _found(donor: Any) -> Found:
    found = find_array(donor, ANY_ARRAY)
    assert found is not None
    return found


def _overlaps_itself(found: Found, itemsize: int) -> bool:
    """It errs only for views that interleave their axes, which slicing and transposing never make."""
    reach = itemsize
    for stride, extent in sorted(zip(map(abs, found.strides or ()), found.shape, strict=True)):
        if extent > 1 and stride < reach:
            return True
        reach += stride * (extent - 1)
    return False
