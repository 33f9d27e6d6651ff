cimport cython
from libc.stdint cimport uint64_t

from ricci._core.device.device cimport Device
from ricci._core.device.frameworks cimport Framework
from ricci._core.device.timeline cimport StreamHandle, Timeline
from ricci._core.device.usage cimport Usage


cdef enum Source:
    POOL
    PLAIN
    PINNED
    BORROWED


@cython.final
@cython.no_gc
cdef class MemoryRange:
    cdef Device device
    cdef Source source
    cdef uint64_t address
    cdef void* host  # NULL unless the CPU can read it in place
    cdef size_t nbytes
    cdef StreamHandle stream  # where pool memory is returned
    cdef bint is_last_try
    cdef object keeper  # of borrowed memory
    cdef bint keeper_waits  # it does not free the memory under Ricci's queued work


@cython.final
@cython.no_gc
cdef class FreeList:
    cdef list allocations  # None once they are no longer wanted
    cdef object __weakref__


@cython.final
@cython.no_gc
cdef class Allocation:
    cdef Usage usage
    cdef Framework framework  # None unless the memory is that of a framework's donated array
    cdef object donor  # that array
    cdef MemoryRange memory
    cdef bint is_exported
    cdef bint is_spare  # it is in the device's pool, and dropping it frees the memory
    cdef FreeList free_list  # where its memory goes when it is dropped, if anywhere
    cdef object check  # raises if the work that filled it went wrong
    cdef object __weakref__


cdef Allocation reuse(Device device, Timeline timeline, size_t nbytes)
cdef Allocation constant(Device device, bytes data)
cdef Allocation borrow(Device device, uint64_t address, size_t nbytes, object keeper, Usage usage)
cdef Allocation find_pinned(uint64_t start, uint64_t end)
