"""What the adapters share that give an exchange table to a framework that has none."""

from libc.stdint cimport int64_t

from ricci._core.memory.dlpack cimport DL_CUDA, item_bytes

from ricci import dtypes


cdef extern from *:
    """
    enum { RICCI_TABLE_DIMS = 8 };
    /* A table's answer is valid only until Python runs again, so each thread needs room for one. */
    static _Thread_local int64_t ricci_extents[2 * RICCI_TABLE_DIMS];
    """
    enum:
        TABLE_DIMS "RICCI_TABLE_DIMS"
    int64_t* extents "ricci_extents"


cdef dict codes = {}


cdef uint32_t dtype_code(object dtype) except? 0:
    """DLPack's code for a NumPy dtype; 0 unless it is a number in the machine's byte order."""
    code = codes.get(dtype)
    if code is None:
        element = dtypes.element_of(dtype) if dtype.isnative else None
        if element is None:
            return 0
        code = codes[dtype] = element.code
    return code


cdef int describe_tensor(
    DLTensor* tensor, uint64_t address, int device_index, uint32_t dtype, tuple shape, tuple strides
) except -1:
    """Raises to decline an unusual array. `strides` is in bytes, or None if the array is contiguous."""
    cdef int64_t* room = extents
    cdef int64_t item = item_bytes(dtype), stride
    cdef int axis
    if not address or not dtype or len(shape) > TABLE_DIMS:
        raise BufferError
    for axis in range(len(shape)):
        room[axis], stride = shape[axis], 0 if strides is None else strides[axis]
        if room[axis] <= 0 or stride % item:
            raise BufferError
        room[TABLE_DIMS + axis] = stride // item
    tensor.data, tensor.byte_offset, tensor.device_type, tensor.device_id = <void*>address, 0, DL_CUDA, device_index
    tensor.dtype, tensor.ndim = dtype, len(shape)
    tensor.shape, tensor.strides = room, NULL if strides is None else room + TABLE_DIMS
    return 0
