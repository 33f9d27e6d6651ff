"""The reference driver's entry points for tensor maps. Ricci has checked every rule before it calls them."""

from libc.stdint cimport int16_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memset

from ricci._driver cimport (
    CUDA_SUCCESS,
    CUresult,
    CUtensorMap,
    CUtensorMapDataType,
    CUtensorMapFloatOOBfill,
    CUtensorMapInterleave,
    CUtensorMapL2promotion,
    CUtensorMapSwizzle,
    cuuint32_t,
    cuuint64_t,
)


cdef extern from "reference/engine/tensor_map.h" nogil:
    uint64_t TENSOR_MAP_MARK

    ctypedef struct EncodedMap:
        uint64_t address, mark
        uint64_t[4] strides
        uint32_t[5] last_indices
        uint16_t[5] box
        int16_t[3] lower
        int16_t[3] upper
        uint8_t[5] element_strides
        uint8_t rank, data_type, interleave, swizzle, l2_promotion, nan_fill, is_im2col


cdef CUresult encode_tiled(
    CUtensorMap* target, CUtensorMapDataType data_type, cuuint32_t rank, void* address,
    const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
    const cuuint32_t* element_strides, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
    CUtensorMapL2promotion l2_promotion, CUtensorMapFloatOOBfill fill
) noexcept nogil:
    cdef EncodedMap* encoded = <EncodedMap*>target
    cdef cuuint32_t axis
    memset(target, 0, sizeof(CUtensorMap))
    encoded.address, encoded.mark, encoded.rank, encoded.data_type = <uint64_t>address, TENSOR_MAP_MARK, rank, data_type
    encoded.interleave, encoded.swizzle = interleave, swizzle
    encoded.l2_promotion, encoded.nan_fill = l2_promotion, fill
    for axis in range(rank):
        encoded.last_indices[axis], encoded.box[axis] = extents[axis] - 1, box[axis]
        encoded.element_strides[axis] = element_strides[axis]
        if axis:
            encoded.strides[axis - 1] = strides[axis - 1]
    return CUDA_SUCCESS


cdef CUresult encode_im2col(
    CUtensorMap* target, CUtensorMapDataType data_type, cuuint32_t rank, void* address,
    const cuuint64_t* extents, const cuuint64_t* strides, const int* lower, const int* upper,
    cuuint32_t channels, cuuint32_t pixels, const cuuint32_t* element_strides, CUtensorMapInterleave interleave,
    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion l2_promotion, CUtensorMapFloatOOBfill fill
) noexcept nogil:
    cdef EncodedMap* encoded = <EncodedMap*>target
    cdef cuuint32_t[5] box = [channels, pixels, 0, 0, 0]
    cdef cuuint32_t axis
    encode_tiled(
        target, data_type, rank, address, extents, strides, box, element_strides,
        interleave, swizzle, l2_promotion, fill)
    encoded.is_im2col = True
    for axis in range(rank - 2):
        encoded.lower[axis], encoded.upper[axis] = lower[axis], upper[axis]
    return CUDA_SUCCESS


cdef CUresult replace_address(CUtensorMap* target, void* address) noexcept nogil:
    (<EncodedMap*>target).address = <uint64_t>address
    return CUDA_SUCCESS


cdef void fill_tensor_map_calls(Api* api) noexcept:
    api.cuTensorMapEncodeTiled = encode_tiled
    api.cuTensorMapEncodeIm2col = encode_im2col
    api.cuTensorMapReplaceAddress = replace_address
