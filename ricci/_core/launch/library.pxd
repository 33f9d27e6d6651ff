cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport uint64_t

from ricci._base.threads cimport shared_unsigned
from ricci._core.device.device cimport Device
from ricci._core.device.usage cimport Usage
from ricci._core.launch.subgraph cimport Subgraph
from ricci._driver cimport CUfunction, CUfunction_attribute, CUjit_option, CUkernel, CUlibrary, Driver


cdef enum:
    LOG_BYTES = 16384
    SERIAL_SHIFT = 48  # a key has its library's serial above the handle


@cython.final
@cython.no_gc
cdef class Loaded:
    cdef Driver driver
    cdef CUlibrary handle
    cdef uint64_t serial
    # The driver compiles lazily, and keeps pointers to all of these until then.
    cdef bytes image
    cdef CUjit_option[2] options
    cdef void* values[2]
    cdef char[LOG_BYTES] log


@cython.final
@cython.no_gc
cdef class Library:
    cdef Loaded loaded
    cdef dict usages  # the `Usage` of its variables on each device that it has been used on
    cdef public size_t variable_bytes
    cdef uint64_t callers  # the sum of the threads' ids, over the calls that its usages count
    cdef object successor  # once it is being replaced: gives the `Function` for a device and a name

    cdef CUkernel find(self, str name) except? NULL


@cython.final
cdef class Function:
    cdef CUfunction handle
    cdef readonly Device device
    cdef uint64_t key  # tells it from every other function, although the driver reuses handles
    cdef Subgraph subgraph  # if it stands for one, and so has no handle
    cdef str entry
    cdef Library library  # None if it is borrowed
    cdef Usage variables  # None if it uses none of the module's
    cdef bint writes_variables
    cdef readonly int max_threads, registers, static_shared, local_bytes
    cdef shared_unsigned shared_allowed
    cdef unsigned[3] cluster_known_to_fit  # blocks, threads and shared bytes
    cdef bint clustered
    cdef unsigned[3] cluster
    cdef public bytes code  # its PTX where there is any, for `ricci.sanitize`; None if it is borrowed
    cdef public bint grid_counts_clusters  # .blocksareclusters, which only the code tells

    cdef int read(self, CUfunction_attribute attribute) except -1
    cdef int allow_shared(self, unsigned nbytes, str name) except -1
    cdef int resident_blocks(self, unsigned threads, unsigned shared) except -1


cdef inline bint is_replaced(Function function) noexcept:
    """Whether the module's variables are moving, or have moved, to other code. It must not be launched then."""
    return function.library is not None and function.library.successor is not None


cdef inline void count_call(Function function, int step) noexcept:
    """Counts this thread in (1) or out (-1) of a call of a function that uses variables."""
    function.variables.calls += step
    function.library.callers += <uint64_t>step * <uint64_t>PyThread_get_thread_ident()


ctypedef int (*UnloadListener)(uint64_t key) except -1

cdef void set_unload_listener(UnloadListener listener) noexcept
