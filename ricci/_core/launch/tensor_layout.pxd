from libc.stdint cimport int64_t, uint64_t

from ricci._core.device.device cimport Device


cdef enum:
    MAX_RANK = 5

# CUtensorMapDataType, where the rules care.
cdef enum:
    FIRST_FLOAT = 6
    PACKED_4_DENSE = 13
    PACKED_4_PADDED = 14
    PACKED_6_PADDED = 15


# The driver's arguments, innermost axis first, in types wide enough to hold wrong values.
cdef struct TensorLayout:
    uint64_t address
    int64_t data_type, rank, interleave, swizzle, l2_promotion, fill
    int64_t[MAX_RANK] extents
    int64_t[MAX_RANK] strides  # in bytes; entry 0 is unused
    int64_t[MAX_RANK] box  # for im2col: channels, then pixels
    int64_t[MAX_RANK] element_strides
    int64_t[MAX_RANK] lower
    int64_t[MAX_RANK] upper
    bint is_im2col
    bint is_raw  # errors then use the driver's names and axis order


cdef int check_layout(TensorLayout* layout, Device device) except -1
cdef int check_address(TensorLayout* layout) except -1
cdef bint spans_less(TensorLayout* layout, int64_t nbytes) noexcept
