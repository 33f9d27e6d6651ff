cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

from ricci._core.device.device cimport Device
from ricci._core.device.queue cimport Queue


cdef enum:
    MAX_DIMS = 64


cdef enum Source:
    POOL
    PLAIN
    PINNED
    BORROWED


@cython.final
@cython.no_gc
cdef class Block:
    cdef Device device
    cdef Source source
    cdef uint64_t address
    cdef void* host  # NULL unless the CPU can read it in place
    cdef size_t nbytes
    cdef Queue queue  # where a pool block is returned, or where the owner of a borrowed one reuses it
    cdef bint is_last_try
    cdef object keeper


@cython.final
@cython.no_gc
cdef class Spares:
    cdef list allocations  # None once they are no longer wanted
    cdef object __weakref__


@cython.final
@cython.no_gc
cdef class Allocation:
    cdef Block block
    cdef Queue last
    cdef bint exported
    cdef Spares spares  # where its block goes when it is dropped, if anywhere
    cdef object check  # raises if the work that filled it went wrong

    cdef int move_to(self, Queue queue) except -1


cdef class ArrayBase:
    cdef Allocation allocation
    cdef readonly Device device
    cdef uint64_t address
    cdef uint32_t code
    cdef bint pinned
    cdef Py_ssize_t itemsize
    cdef readonly size_t nbytes
    cdef readonly tuple shape
    cdef readonly object dtype
    cdef Allocation promised  # to a consumer that holds only this object, so `close` must not free it
    cdef object __weakref__

    cdef Allocation open_allocation(self)
    cdef int64_t host_address(self) except -1


cdef Allocation borrow(Device device, uint64_t address, size_t nbytes, object keeper)
