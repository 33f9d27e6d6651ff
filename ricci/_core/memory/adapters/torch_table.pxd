from cpython.object cimport PyObject
from libc.stdint cimport uint32_t

from ricci._core.memory.dlpack cimport DLTensor, Exchange


cdef Exchange* quickest(Exchange* table) except NULL
cdef str read_declined(Exchange* exchange, object value, DLTensor* tensor)
cdef str hidden_state(object tensor)
cdef uint32_t* version_counter(PyObject* tensor) noexcept
cdef bint can_find_version_counters() noexcept
cdef void* plain_handle(PyObject* tensor) noexcept
cdef void* exported(str library, str name) except? NULL
