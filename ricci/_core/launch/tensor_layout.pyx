"""The rules for a tensor map, for breaking any of which the driver says only "invalid value".

Those of cuda.h are here, and those that the driver enforces without saying so.
"""

from libc.stdint cimport int32_t

from ricci._core.launch import tensor_refusals

cdef enum:
    MAX_BOX_BYTES = 228 << 10
    ADDRESS_BITS = 57
    SWIZZLE_32 = 1
    SWIZZLE_128 = 3
    SWIZZLE_ATOM_32 = 4
    SWIZZLE_ATOM_64 = 6
    INTERLEAVE_32 = 2

# The bits of one element of each `CUtensorMapDataType`, in global memory and in shared memory.
cdef int[16] BITS = [8, 16, 32, 32, 64, 64, 16, 32, 64, 16, 32, 32, 32, 4, 4, 6]
cdef int[16] BOX_BITS = [8, 16, 32, 32, 64, 64, 16, 32, 64, 16, 32, 32, 32, 4, 8, 8]


cdef int refuse(TensorLayout* layout, str rule, int axis=0, int64_t limit=0) except -1:
    bits = BOX_BITS[layout.data_type] if 0 <= layout.data_type <= PACKED_6_PADDED else 8
    raise tensor_refusals.broken_rule(rule, layout[0], axis, limit, bits)


cdef inline bint is_padded(TensorLayout* layout) noexcept:
    return layout.data_type >= PACKED_4_PADDED


cdef inline int alignment(TensorLayout* layout) noexcept:
    return 32 if layout.interleave == INTERLEAVE_32 or is_padded(layout) else 16


cdef int check_layout(TensorLayout* layout, Device device) except -1:
    if not device.has_tensor_maps:
        raise tensor_refusals.too_old(device)
    if (layout.interleave or layout.is_im2col) and layout.rank < 3:
        refuse(layout, "rank")
    if layout.data_type >= PACKED_4_DENSE or layout.swizzle > SWIZZLE_128:
        check_blackwell_forms(layout, device)
    if layout.fill and not FIRST_FLOAT <= layout.data_type < PACKED_4_DENSE:
        refuse(layout, "fill")
    if layout.interleave == INTERLEAVE_32 and layout.swizzle != SWIZZLE_32:
        refuse(layout, "interleaved swizzle")
    check_address(layout)
    check_array(layout)
    check_box(layout)
    return check_corners(layout) if layout.is_im2col else 0


cdef int check_address(TensorLayout* layout) except -1:
    if layout.address >> ADDRESS_BITS:
        refuse(layout, "address")
    if layout.address & (alignment(layout) - 1):
        refuse(layout, "address alignment", 0, alignment(layout))
    return 0


cdef inline int check_array(TensorLayout* layout) except -1:
    """cuda.h says that a stride covers the axis within it, but the driver and the copy engine take any, and 0."""
    cdef int axis
    for axis in range(layout.rank):
        if not 1 <= layout.extents[axis] <= 1LL << 32:
            refuse(layout, "extent", axis)
        if axis and not 0 <= layout.strides[axis] < 1LL << 40:
            refuse(layout, "stride", axis)
        if axis and layout.strides[axis] & (alignment(layout) - 1):
            refuse(layout, "stride alignment", axis, alignment(layout))
    return 0


cdef inline int check_box(TensorLayout* layout) except -1:
    cdef int axis
    cdef int64_t count = 1, span = 16 << min(layout.swizzle, <int64_t>SWIZZLE_128)
    for axis in range(layout.rank):
        if not 1 <= layout.element_strides[axis] <= 8:
            refuse(layout, "element stride", axis)
    for axis in range(2 if layout.is_im2col else layout.rank):
        if not 1 <= layout.box[axis] <= (1024 if layout.is_im2col and axis else 256):
            refuse(layout, "box", axis, 1024 if layout.is_im2col and axis else 256)
        if layout.is_im2col or layout.element_strides[axis] == 1:
            count *= layout.box[axis]
        else:
            count *= layout.box[axis] // layout.element_strides[axis]  # the driver rounds down
    cdef int64_t inner_bits = layout.box[0] * BOX_BITS[layout.data_type]
    if inner_bits & 127:
        refuse(layout, "inner box")
    if layout.swizzle and not layout.interleave and inner_bits > 8 * span:
        refuse(layout, "swizzle span", 0, span)
    if count * BOX_BITS[layout.data_type] > 8 * MAX_BOX_BYTES:
        refuse(layout, "box bytes", 0, count * BOX_BITS[layout.data_type] >> 3)
    return 0


cdef int check_corners(TensorLayout* layout) except -1:
    cdef int axis, first = 0 if layout.interleave else 1
    cdef int64_t limit = 1 << (15 if layout.rank == 3 else 7 if layout.rank == 4 else 4), end
    for axis in range(layout.rank - 2):
        if not (-limit <= layout.lower[axis] < limit and -limit <= layout.upper[axis] < limit):
            refuse(layout, "corner", axis, limit)
        end = layout.extents[first + axis] + layout.upper[axis]
        if end <= layout.lower[axis]:
            refuse(layout, "empty window", axis)
        if <int32_t>end <= layout.lower[axis]:
            refuse(layout, "long window", axis)
    return 0


cdef int check_blackwell_forms(TensorLayout* layout, Device device) except -1:
    if layout.data_type == PACKED_4_DENSE and layout.extents[0] & 1:
        refuse(layout, "packed extent", 0, 2)
    if is_padded(layout):
        if layout.extents[0] & 127:
            refuse(layout, "packed extent", 0, 128)
        if layout.box[0] != 128:
            refuse(layout, "packed box")
        if layout.swizzle not in (0, SWIZZLE_128, SWIZZLE_ATOM_32) and (
            layout.swizzle != SWIZZLE_ATOM_64 or layout.data_type != PACKED_6_PADDED
        ):
            refuse(layout, "packed swizzle")
        if layout.interleave and layout.data_type == PACKED_6_PADDED:
            refuse(layout, "packed interleave")
        check_address(layout)
        check_array(layout)
    if layout.fill and layout.data_type >= PACKED_4_DENSE:
        refuse(layout, "fill")
    if device.compute_capability < (10, 0):
        raise tensor_refusals.needs_blackwell(layout[0], device)
    return 0


cdef bint spans_less(TensorLayout* layout, int64_t nbytes) noexcept:
    """Measured from the first byte of the first element to that of the last, inclusive. `nbytes` is small."""
    cdef int axis
    cdef int64_t span = 1 + ((layout.extents[0] - 1) * BITS[layout.data_type] >> 3)
    for axis in range(1, layout.rank):
        span += min(layout.extents[axis] - 1, nbytes) * layout.strides[axis]
    return span < nbytes
