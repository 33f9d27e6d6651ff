cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t

from ricci._core.device.device cimport Device
from ricci._core.device.frameworks cimport Framework
from ricci._core.launch.executable cimport Executable
from ricci._core.launch.library cimport Function
from ricci._core.launch.packing cimport Layout, PointerTable, Slot
from ricci._core.launch.sequence cimport Sequence
from ricci._core.launch.shape cimport Shape
from ricci._core.memory.dlpack cimport Exchange
from ricci._core.memory.operands cimport Operands


cdef enum Placement:
    WHOLE
    PART  # a view, which `Graph.replace` has moved into `array`
    LISTED  # its address is in a `PointerTable`, and `offset` is that of the table's


# One place where an array went into a recording's parameters. `Recording.owners` keeps the objects alive.
cdef struct Use:
    Slot* slot
    size_t offset  # in the arena
    PyObject* value  # as it was passed: an array, a `Strided` or a `TensorMap`
    PyObject* array
    PyObject* allocation  # of an `Array`, which may since have been closed; NULL for another library's
    uint64_t address
    uint64_t fingerprint  # of another library's array
    bint written  # by this use, or by a later one that repeats it
    bint is_repeat  # an earlier use has the same array, unchanged
    Placement placement
    int64_t shift  # from `address` to where the parameter points


cdef enum:
    USE_HASH_BITS = 6


@cython.final
cdef class Recording:
    cdef Sequence sequence
    cdef Use* uses
    cdef Py_ssize_t count, capacity
    cdef unsigned[1 << USE_HASH_BITS] latest_uses  # guesses at where a value was first used, by a hash of its id
    cdef list owners  # once frozen, one entry for each use
    cdef list resources  # whatever else its kernels need alive
    cdef list raw_maps  # the offset and the `TensorMap` of each that was made from an address
    cdef object stream  # the one that its launchers were configured with
    cdef bint is_usual  # all its arrays are `Array`s, or tensors on a GPU with the one table `exchange`
    cdef Exchange* exchange
    cdef Framework framework  # of those tensors
    cdef uint64_t replaced_libraries  # `LaunchFlags.replaced_libraries` when its functions were last checked
    cdef bint is_reloaded  # a module was replaced after freezing, so the frozen graph has old code
    cdef list forms  # once frozen: the shape, strides, dtype and span of each use's array
    cdef Py_ssize_t distinct  # the uses before this one name every array

    cdef int make_room(self) except -1
    cdef Use* new_use(self) except NULL
    cdef object stream_with(self, object stream)
    cdef int append(
        self, Function function, Layout layout, str name, Shape* shape, void** pointers, tuple args) except -1
    cdef int extend(self, Recording other) except -1
    cdef int note_value(self, Slot* slot, size_t offset, object value) except -1
    cdef int note_array(self, Slot* slot, size_t offset, object value, bint written) except -1
    cdef int note_handles(self, size_t offset, object value) except -1
    cdef int note_table(self, Slot* slot, size_t offset, PointerTable table) except -1
    cdef Recording copy(self)
    cdef int freeze(self) except -1
    cdef int replace_uses(self, list positions, Recording fresh, tuple form) except -1
    cdef int read_arrays(self, Operands* operands, list spans) except -1
    cdef int run(self, object stream, Executable frozen, bint is_stale) except -1


cdef tuple form_of(object array, bint is_own, str label)
