"""Takes nests of dicts, lists and tuples apart, and builds them, at the speed that a call of microseconds needs."""

from collections.abc import Mapping

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t
from libc.stdlib cimport qsort

from ricci._core.device.device cimport current
from ricci._core.memory.array cimport ArrayBase
from ricci._core.memory.views cimport (
    FORM_ARRAY,
    FORM_STRIDED,
    Reader,
    Readers,
    View,
    all_readers,
    find_reader,
    known_reader,
    read_array,
)

from ricci import dtypes
from ricci.errors import ArgumentError

cdef enum:
    MAX_DEPTH = 40
    ALIGNMENT = 16

cdef unsigned opaque = dtypes.OPAQUE
cdef Readers* readers = all_readers()


def take_apart(tuple values):
    """A key, the leaves in order, and their addresses, with 0 for numbers. None if one cannot be read.

    Two nests have the same key only if they differ in nothing but their numbers and the contents of their arrays.
    """
    cdef Walk walk = Walk.__new__(Walk)
    try:
        if not walk.visit(values, MAX_DEPTH):
            return None
    except ArgumentError:
        return None
    if not walk.has_device:
        walk.objects.append(current())
    return ((<char*>walk.words)[:8 * walk.count], tuple(walk.objects)), walk.leaves, walk.addresses


@cython.final
cdef class Walk:
    # The key, in two parts. Words are far quicker to compare.
    cdef uint64_t* words
    cdef list objects
    cdef Py_ssize_t count, capacity
    cdef list leaves, addresses
    cdef bint has_device

    def __cinit__(self):
        self.objects, self.leaves, self.addresses = [], [], []

    def __dealloc__(self):
        PyMem_Free(self.words)

    cdef inline int note(self, uint64_t word) except -1:
        cdef void* larger
        if self.count == self.capacity:
            larger = PyMem_Realloc(self.words, 8 * (4 * self.capacity + 256))
            if larger == NULL:
                raise MemoryError
            self.words, self.capacity = <uint64_t*>larger, 4 * self.capacity + 256
        self.words[self.count] = word
        self.count += 1
        return 0

    cdef bint visit(self, object value, int depth) except -1:
        cdef Reader* known = known_reader(readers, <PyObject*>value) if type(value) is not float else NULL
        cdef tuple parts
        self.objects.append(type(value))
        if type(value) is float or (known != NULL and known.form < FORM_STRIDED):
            return self.visit_leaf(value)
        if isinstance(value, (list, tuple)):
            parts = tuple(value)
        elif isinstance(value, dict) or isinstance(value, Mapping):
            parts = tuple(value.values())
            self.objects.extend(value)
        else:
            return self.visit_leaf(value)
        self.note(len(parts))
        for part in parts:
            if not depth or not self.visit(part, depth - 1):
                return False
        return True

    cdef bint visit_leaf(self, object value) except -1:
        cdef Reader reader
        cdef View view
        cdef int axis
        self.leaves.append(value)
        reader.form = FORM_STRIDED
        if type(value) is not float:
            find_reader(value, &reader)
        if reader.form >= FORM_STRIDED:
            self.addresses.append(0)
            return not self.note(0)
        read_array(value, &reader, &view, None, "")
        cdef bint is_pinned = False
        if reader.form == FORM_ARRAY:
            is_pinned, view.ndim = (<ArrayBase>value).pinned, len((<ArrayBase>value).shape)
            for axis in range(view.ndim):
                view.shape[axis] = (<ArrayBase>value).shape[axis]
        cdef uint64_t misalignment = view.address % ALIGNMENT if view.device != NULL else 0
        cdef uint64_t flags = 4 * is_pinned + 2 * (view.readonly != 0) + (view.contiguous != 0)
        self.note(<uint64_t>view.dtype << 32 | view.ndim << 8 | misalignment << 3 | flags)
        self.note(<size_t>view.device)  # devices are never freed
        for axis in range(view.ndim):
            self.note(view.shape[axis])
        self.has_device |= view.device != NULL
        self.addresses.append(view.address)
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


cdef struct Span:
    uint64_t start, end
    Py_ssize_t position


cdef int by_start(const void* first, const void* second) noexcept nogil:
    cdef const Span* a = <const Span*>first
    cdef const Span* b = <const Span*>second
    if a.start != b.start:
        return -1 if a.start < b.start else 1
    return (a.position > b.position) - (a.position < b.position)


def find_overlap(list addresses not None, list sizes not None, list chosen not None):
    """The positions of a chosen array and of another that shares memory with it, or None."""
    cdef Py_ssize_t position, count = len(addresses)
    cdef bytearray memory = bytearray(count * sizeof(Span))
    cdef Span* spans = <Span*><char*>memory
    cdef Span span, furthest = Span(0, 0, -1), furthest_chosen = furthest
    for position in range(count):
        span.start, span.end, span.position = addresses[position], sizes[position], position
        span.end += span.start
        spans[position] = span
    qsort(spans, count, sizeof(Span), by_start)
    for span in spans[:count]:
        if span.start == span.end:
            continue
        if span.start < furthest_chosen.end:
            return furthest_chosen.position, span.position
        if chosen[span.position]:
            if span.start < furthest.end:
                return span.position, furthest.position
            furthest_chosen = span
        if span.end > furthest.end:
            furthest = span
    return None
