# The structures of DLPack 1.3.

from cpython.exc cimport PyErr_Clear, PyErr_ExceptionMatches, PyErr_Occurred, PyErr_SetInterrupt
from cpython.object cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t


cdef enum:
    DL_CPU = 1
    DL_CUDA = 2
    DL_CUDA_HOST = 3
    DL_CUDA_MANAGED = 13
    DL_INT = 0
    DL_UINT = 1
    DL_FLOAT = 2
    DL_BFLOAT = 4
    DL_COMPLEX = 5
    DL_BOOL = 6
    DL_READ_ONLY = 1
    DL_COPIED = 2


cdef struct DLTensor:
    void* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint32_t dtype  # kind, bits and lanes, read as one word
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset


cdef struct DLManagedTensor:
    DLTensor tensor
    void* manager
    void (*deleter)(DLManagedTensor*) noexcept nogil


cdef struct DLManagedTensorVersioned:
    uint32_t major
    uint32_t minor
    void* manager
    void (*deleter)(DLManagedTensorVersioned*) noexcept nogil
    uint64_t flags
    DLTensor tensor


# Each returns 0, or -1 with a Python error set.
ctypedef int (*ArrayViewer)(PyObject* array, DLTensor* tensor) noexcept
ctypedef int (*StreamNamer)(int32_t device_type, int32_t device_id, void** stream) noexcept


# `DLPackExchangeAPI`: the table of C functions through which an array type is read without calling Python.
cdef struct Exchange:
    uint32_t major
    uint32_t minor
    Exchange* previous
    void* allocate
    void* export_managed
    void* import_managed
    ArrayViewer view
    StreamNamer current_stream


cdef inline int raise_pending() except -1:
    """Raises the Python error that a failed exchange call has set, if it set one."""
    return -1 if PyErr_Occurred() != NULL else 0


cdef inline void forget_error() noexcept:
    """Clears the error by which a table declined. A Ctrl-C is delivered again, since the caller goes on."""
    if PyErr_Occurred() != NULL and PyErr_ExceptionMatches(KeyboardInterrupt):
        PyErr_SetInterrupt()
    PyErr_Clear()


cdef inline int64_t item_bytes(uint32_t dtype) noexcept:
    return ((dtype >> 8 & 0xFF) * (dtype >> 16) + 7) >> 3
