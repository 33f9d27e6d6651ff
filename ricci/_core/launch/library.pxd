cimport cython

from ricci._core.device.device cimport Device
from ricci._driver cimport CUfunction, CUfunction_attribute, CUjit_option, CUkernel, CUlibrary, Driver


cdef enum:
    LOG_BYTES = 16384


@cython.final
@cython.no_gc
cdef class Loaded:
    cdef Driver driver
    cdef CUlibrary handle
    # The driver compiles lazily, and keeps pointers to all of these until then.
    cdef bytes image
    cdef CUjit_option[2] options
    cdef void* values[2]
    cdef char[LOG_BYTES] log


@cython.final
@cython.no_gc
cdef class Library:
    cdef Loaded loaded
    cdef set devices

    cdef CUkernel find(self, str name) except? NULL


@cython.final
cdef class Function:
    cdef CUfunction handle
    cdef readonly Device device
    cdef object keeper
    cdef readonly int max_threads, registers, static_shared, local_bytes
    cdef unsigned shared_allowed
    cdef unsigned[3] cluster_known_to_fit  # blocks, threads and shared bytes
    cdef bint clustered
    cdef unsigned[3] cluster

    cdef int read(self, CUfunction_attribute attribute) except -1
    cdef int allow_shared(self, unsigned nbytes, str name) except -1
    cdef int resident_blocks(self, unsigned threads, unsigned shared) except -1
