from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint32_t, uint64_t

from ricci._core.device.device cimport Device
from ricci._core.memory.allocation cimport Allocation


cdef enum:
    MAX_DIMS = 64


cdef class ArrayBase:
    cdef Allocation allocation  # None once closed; set it with `store_allocation`
    cdef readonly Device device
    cdef uint64_t address
    cdef uint32_t code
    cdef bint pinned
    cdef Py_ssize_t itemsize
    cdef readonly size_t nbytes
    cdef readonly tuple shape
    cdef readonly object dtype
    cdef Allocation promised  # kept for a consumer of the array interface, even after `close`
    cdef object __weakref__

    cdef Allocation open_allocation(self)
    cdef int64_t host_address(self) except -1


cdef extern from *:
    """
    #define ricci_load_allocation(array) RICCI_LOAD(array, allocation)
    #define ricci_store_allocation(array, value) RICCI_STORE(array, allocation, value)
    """
    PyObject* retain_allocation "ricci_load_allocation"(ArrayBase array) noexcept  # a new reference; needs no lock
    int store_allocation "ricci_store_allocation"(ArrayBase array, Allocation allocation) except -1
