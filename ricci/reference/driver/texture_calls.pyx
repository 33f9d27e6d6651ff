"""The reference driver's entry points for textures, as far as `ricci.Texture` uses them."""

from libc.string cimport memcpy

from ricci._driver cimport (
    CUDA_ARRAY3D_DESCRIPTOR,
    CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_MEMCPY3D,
    CUDA_RESOURCE_DESC,
    CUDA_RESOURCE_VIEW_DESC,
    CUDA_SUCCESS,
    CUDA_TEXTURE_DESC,
    CUarray,
    CUresult,
    CUstream,
    CUtexObject,
)
from ricci.reference.driver.handles cimport drop_handle, failed, handle_of, object_of

from ricci.reference.engine.allocations import MemoryRange
from ricci.reference.engine.textures import ChannelKind, Level, Sampler, Texels, texture_object

cdef enum:
    READ_AS_INTEGER = 1
    NORMALIZED_COORDINATES = 2

# The kind and the bytes of a channel, by CUarray_format.
cdef dict FORMATS = {
    **{1 + power: (ChannelKind.UNSIGNED, 1 << power) for power in range(3)},
    **{8 + power: (ChannelKind.SIGNED, 1 << power) for power in range(3)},
    16: (ChannelKind.FLOAT, 2),
    32: (ChannelKind.FLOAT, 4),
}
cdef dict objects = {}


cdef CUresult new_array(CUarray* array, const CUDA_ARRAY3D_DESCRIPTOR* shape) noexcept with gil:
    try:
        kind, channel_bytes = FORMATS[shape.Format]
        pitch, height, depth = shape.Width * shape.NumChannels * channel_bytes, shape.Height or 1, shape.Depth or 1
        memory = MemoryRange(pitch * height * depth)
        if not memory.address:
            return CUDA_ERROR_OUT_OF_MEMORY
        level = Level(memory.address, shape.Width, height, depth, pitch)
        rank = 1 + (shape.Height > 0) + (shape.Depth > 0)
        array[0] = <CUarray>handle_of((memory, Texels([level], rank, shape.NumChannels, channel_bytes, kind)))
    except BaseException as error:
        return failed(error)
    return CUDA_SUCCESS


cdef CUresult destroy_array(CUarray array) noexcept with gil:
    drop_handle(array)
    return CUDA_SUCCESS


cdef CUresult fill_array(const CUDA_MEMCPY3D* copy, CUstream stream) noexcept with gil:
    """The copy is of the whole array, from dense host memory."""
    try:
        memory, _ = object_of(copy.dstArray)
        memcpy(<void*><size_t>memory.address, copy.srcHost, memory.nbytes)
    except BaseException as error:
        return failed(error)
    return CUDA_SUCCESS


cdef CUresult new_texture(
    CUtexObject* texture, const CUDA_RESOURCE_DESC* resource, const CUDA_TEXTURE_DESC* description,
    const CUDA_RESOURCE_VIEW_DESC* view
) noexcept with gil:
    try:
        _, texels = object_of(resource.array)
        sampler = Sampler(
            [description.addressMode[axis] for axis in range(3)],
            is_filtered=description.filterMode != 0,
            is_normalized=description.flags & NORMALIZED_COORDINATES != 0,
            gives_fractions=texels.kind != ChannelKind.FLOAT and not description.flags & READ_AS_INTEGER,
        )
        memory = texture_object(texels, sampler)
        objects[memory.address], texture[0] = memory, memory.address
    except BaseException as error:
        return failed(error)
    return CUDA_SUCCESS


cdef CUresult destroy_texture(CUtexObject texture) noexcept with gil:
    objects.pop(texture, None)
    return CUDA_SUCCESS


cdef void fill_texture_calls(Api* api) noexcept:
    api.cuArray3DCreate = new_array
    api.cuArrayDestroy = destroy_array
    api.cuMemcpy3DAsync = fill_array
    api.cuTexObjectCreate = new_texture
    api.cuTexObjectDestroy = destroy_texture
