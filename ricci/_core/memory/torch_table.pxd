from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from ricci._core.memory.dlpack cimport Exchange


cdef Exchange* quickest(Exchange* table) except NULL
cdef uint64_t address_of(Exchange* table, PyObject* value) noexcept
