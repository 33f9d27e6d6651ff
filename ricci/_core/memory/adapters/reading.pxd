from libc.stdint cimport uint32_t, uint64_t

from ricci._core.memory.dlpack cimport DLTensor


cdef uint32_t dtype_code(object dtype) except? 0
cdef int describe_tensor(
    DLTensor* tensor, uint64_t address, int device_index, uint32_t dtype, tuple shape, tuple strides) except -1
