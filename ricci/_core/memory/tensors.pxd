# The one rule by which the fast paths accept another library's tensor. What they decline goes to `views.read_array`,
# which accepts more and explains its refusals.

from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t

from ricci._core.memory.dlpack cimport DLTensor, Exchange, forget_error, item_bytes
from ricci._core.memory.views cimport fingerprint, has_usable_shape, tensor_address


cdef struct PlainTensor:
    DLTensor dlpack
    uint64_t address
    bint is_contiguous


cdef inline bint read_plain_tensor(Exchange* exchange, PyObject* value, PlainTensor* tensor) noexcept:
    """Whether the table describes it at once, and it has memory and a sane shape."""
    cdef DLTensor* dlpack = &tensor.dlpack
    cdef uint64_t size = 1, factors = 0
    cdef int axis
    if exchange.view(value, dlpack) != 0:
        forget_error()
        return False
    if not has_usable_shape(dlpack):
        return False
    tensor.address, tensor.is_contiguous = tensor_address(dlpack), True
    for axis in range(dlpack.ndim - 1, -1, -1):
        if dlpack.shape[axis] != 1 and dlpack.strides != NULL and <uint64_t>dlpack.strides[axis] != size:
            tensor.is_contiguous = False
        factors |= size | <uint64_t>dlpack.shape[axis]
        size *= dlpack.shape[axis]
    return tensor.address != 0 and not (factors >> 32 | size >> 48)  # no extent is negative, and no product wrapped


cdef inline uint64_t tensor_fingerprint(PlainTensor* tensor) noexcept:
    cdef DLTensor* dlpack = &tensor.dlpack
    cdef int64_t* strides = NULL if tensor.is_contiguous else dlpack.strides
    return fingerprint(dlpack.dtype, dlpack.ndim, dlpack.shape, strides, item_bytes(dlpack.dtype))
