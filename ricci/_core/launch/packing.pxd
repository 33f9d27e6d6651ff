cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint32_t, uint64_t

from ricci._core.memory.operands cimport Operands


cdef enum Kind:
    INTEGER
    WORD  # an undeclared 64-bit integer, which may be a pointer
    POINTER
    FLOAT
    SIZED  # only its size is known
    BYTES


cdef struct Slot:
    Kind kind
    int size
    int offset
    int exponent_bits
    int64_t lowest
    uint64_t highest
    uint64_t misalignment  # bits of an address or an integer that must be clear
    uint32_t dtype  # 0 for any
    bint written  # declared so, which read-only memory is refused for
    bint may_write  # as far as the signature and the code show
    bint may_be_strided
    PyObject* label
    PyObject* layout  # which owns this slot


@cython.final
cdef class Layout:
    cdef Slot* slots
    cdef Py_ssize_t count
    cdef readonly Py_ssize_t nbytes
    cdef tuple labels


@cython.final
cdef class Struct:
    cdef bytes data
    cdef list arrays
    cdef int alignment
    cdef str signature


cdef int pack_arguments(
    Layout layout, PyObject** values, char* buffer, void** pointers, Operands* operands) except -1
cdef int pack_object(Slot* slot, object value, char* target, Operands* operands) except -1
