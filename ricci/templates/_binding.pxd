from cpython.object cimport PyObject
from libc.stdint cimport uint32_t, uint64_t

from ricci._core.launch.packing cimport Layout


cdef enum:
    MAX_ARGUMENTS = 16


cdef enum Role:
    SCALAR
    ARRAY  # of the call's one shape, or a list of such
    SINGLE  # an array of one element


cdef struct Column:  # one of a template's arguments
    Role role
    uint32_t dtype
    bint writes
    PyObject* label


cdef struct Extent:  # the bytes of one array
    uint64_t start, end
    int column, item  # `item` is -1 outside a list
    uint64_t is_written


cdef class Binder:
    cdef Column[MAX_ARGUMENTS] columns
    cdef int count
    cdef tuple labels
    cdef uint64_t tile  # the elements for each block
    cdef int threads, blocks_per_sm, most_blocks  # the last two limit the grid of a reduction, and are 0 otherwise
    cdef object loaded, loaded_for_lists
    cdef Layout table_columns
    cdef Py_ssize_t table_capacity
    cdef uint64_t table_tile
    cdef bytes separate  # the extents of the last lists that did not overlap

    cdef object bound(self, tuple args, dict options, bint launches)
    cdef object bind_arrays(self, tuple args, bint launches)
    cdef list tables(self, tuple args, list values, bint* needs_batch)


cdef object run_all(list calls, bint launches, bint needs_batch)
