"""Takes nests of dicts, lists and tuples apart, and builds them, at the speed that a call of microseconds needs."""

from collections.abc import Mapping

from libc.stdint cimport uint64_t

from ricci._allocation cimport ArrayBase
from ricci._device cimport current
from ricci._views cimport FORM_ARRAY, FORM_OTHER, FORM_STRIDED, Reader, View, find_reader, read_array

from ricci.dtypes import OPAQUE
from ricci.errors import ArgumentError

cdef enum:
    MOST_DEPTH = 40
    ALIGNMENT = 16

cdef unsigned opaque = OPAQUE


def take_apart(tuple values):
    """A key, the leaves in order, and their addresses, with 0 for numbers. None if one cannot be read.

    Two nests have the same key only if they differ in nothing but their numbers and the contents of their arrays.
    """
    cdef list key = [], leaves = [], addresses = []
    cdef bint has_device = False
    try:
        if not visit(values, key, leaves, addresses, &has_device, MOST_DEPTH):
            return None
    except ArgumentError:
        return None
    if not has_device:
        key.append(current())
    return tuple(key), leaves, addresses


cdef bint visit(object value, list key, list leaves, list addresses, bint* has_device, int depth) except -1:
    cdef Reader reader
    cdef View view
    kind = type(value)
    key.append(kind)
    parts = None
    if kind is float or kind is int:
        reader.form = FORM_OTHER
    elif isinstance(value, (list, tuple)):
        parts = tuple(value)
        key.append(len(parts))
    else:
        if kind is not dict:
            find_reader(value, &reader)
        if kind is dict or (reader.form == FORM_OTHER and isinstance(value, Mapping)):
            parts = tuple(value.values())
            key.append(tuple(value))
    if parts is not None:
        for part in <tuple>parts:
            if not depth or not visit(part, key, leaves, addresses, has_device, depth - 1):
                return False
        return True
    leaves.append(value)
    if reader.form >= FORM_STRIDED:
        addresses.append(0)
        return True
    read_array(value, &reader, &view, None, "")
    if reader.form == FORM_ARRAY:
        key.append((<ArrayBase>value).shape)
        if (<ArrayBase>value).pinned:
            key.append(None)
    else:
        key.append(tuple([view.shape[axis] for axis in range(view.ndim)]))
    if view.device != NULL:
        key.append(<object>view.device)
        has_device[0] = True
    cdef uint64_t misalignment = view.address % ALIGNMENT if view.device != NULL else 0
    key.append(<uint64_t>view.dtype << 8 | misalignment << 1 | (view.contiguous != 0))
    addresses.append(view.address)
    return view.dtype != opaque


def put_together(skeleton, list leaves not None):
    """A copy of `skeleton` in which each integer is replaced by the leaf at that position."""
    return copy(skeleton, leaves)


cdef object copy(object skeleton, list leaves):
    kind = type(skeleton)
    if kind is int:
        return leaves[skeleton]
    if kind is dict:
        return {name: copy(part, leaves) for name, part in (<dict>skeleton).items()}
    parts = [copy(part, leaves) for part in skeleton]
    return parts if kind is list else tuple(parts)


def find_overlap(list addresses not None, list sizes not None, list chosen not None):
    """The positions of a chosen array and of another that shares memory with it, or None."""
    cdef uint64_t start, end = 0, chosen_end = 0, size
    cdef Py_ssize_t position, furthest = -1, furthest_chosen = -1
    for position in sorted(range(len(addresses)), key=addresses.__getitem__):
        start, size = addresses[position], sizes[position]
        if not size:
            continue
        if start < chosen_end:
            return furthest_chosen, position
        if chosen[position]:
            if start < end:
                return position, furthest
            chosen_end, furthest_chosen = start + size, position
        if start + size > end:
            end, furthest = start + size, position
    return None
