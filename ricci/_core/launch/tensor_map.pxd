cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

from ricci._core.device.device cimport Device
from ricci._core.launch.tensor_layout cimport MAX_RANK, TensorLayout


cdef enum:
    MAP_BYTES = 128

cdef enum:
    # Up to CUDA 13.1, the driver lets the copy engine read ahead further than a small tensor allows.
    LAST_DRIVER_TO_OVERREAD = 13010
    SMALL_TENSOR_BYTES = 128 << 10
    READ_AHEAD_BIT = 21


# An array as `rebind` compares it. A stride that no index can use is that of a dense array.
cdef struct Form:
    uint32_t dtype
    int ndim
    int64_t[MAX_RANK + 1] shape
    int64_t[MAX_RANK + 1] strides


@cython.final
@cython.freelist(16)
cdef class TensorMap:
    cdef char* data  # in `room`, aligned as the driver wants it
    cdef char[MAP_BYTES + 56] room
    cdef readonly object array  # None if made from a raw address
    cdef size_t array_address
    cdef readonly Device device
    cdef TensorLayout layout
    cdef Form form
    cdef object __weakref__


cdef TensorMap map_on(TensorMap model, Device device)
cdef TensorMap map_at(TensorMap model, uint64_t address)
