"""A texture object in the driver, with the CUDA array that it reads."""

cimport cython
from libc.string cimport memset

from ricci._core.device.device cimport Active
from ricci._core.device.disposal cimport defer, free_if_due
from ricci._core.device.handles cimport private_stream
from ricci._driver cimport (
    CU_MEMORYTYPE_ARRAY,
    CU_MEMORYTYPE_HOST,
    CUDA_ARRAY3D_DESCRIPTOR,
    CUDA_MEMCPY3D,
    CUDA_RESOURCE_DESC,
    CUDA_TEXTURE_DESC,
    CUaddress_mode,
    CUarray_format,
    CUfilter_mode,
    CUresult,
    abandoned,
)

from ricci.errors import ArgumentError, RicciError

cdef enum:
    CLAMP = 1  # a CUaddress_mode


@cython.final
@cython.no_gc
cdef class TextureHandles:
    """They are destroyed when this object is dropped."""

    def __dealloc__(self):
        cdef TextureHandles again
        if self.array == NULL or abandoned():
            return
        try:
            with Active(self.device):
                with nogil:
                    if self.texture:
                        self.device.api.cuTexObjectDestroy(self.texture)
                    self.device.api.cuArrayDestroy(self.array)
                self.array = NULL
        except RicciError:
            if self.array != NULL and not self.is_last_try:
                again = TextureHandles.__new__(TextureHandles)
                again.device, again.array, again.texture = self.device, self.array, self.texture
                again.is_last_try = True
                defer(self.device, again, self.nbytes)


cdef class TextureBase:
    """What a launch needs of a `ricci.Texture`. The handles live until the device has been waited for."""

    def __dealloc__(self):
        if self.handles is not None and not abandoned():
            defer(self.handles.device, self.handles, self.handles.nbytes)

    def _create(
        self, Device device not None, const unsigned char[::1] data not None, extents, int format, int channels,
        int address_mode, int filter_mode, int flags,
    ):
        """`extents` are the width, the height and the depth, with 0 for an axis that it lacks. The rest are CUDA's."""
        cdef CUDA_ARRAY3D_DESCRIPTOR shape
        cdef CUDA_MEMCPY3D copy
        cdef CUDA_RESOURCE_DESC resource
        cdef CUDA_TEXTURE_DESC sampler
        cdef CUresult code
        cdef TextureHandles handles = TextureHandles.__new__(TextureHandles)
        handles.device, handles.nbytes = device, data.shape[0]
        shape.Width, shape.Height, shape.Depth = extents
        shape.Format, shape.NumChannels, shape.Flags = <CUarray_format>format, channels, 0
        memset(&copy, 0, sizeof(copy))
        copy.srcMemoryType, copy.srcHost, copy.dstMemoryType = CU_MEMORYTYPE_HOST, &data[0], CU_MEMORYTYPE_ARRAY
        copy.Height, copy.Depth = shape.Height or 1, shape.Depth or 1
        copy.WidthInBytes = copy.srcPitch = handles.nbytes // (copy.Height * copy.Depth)
        copy.srcHeight = copy.Height
        memset(&resource, 0, sizeof(resource))  # which makes it an array's
        memset(&sampler, 0, sizeof(sampler))
        sampler.addressMode[0] = sampler.addressMode[1] = sampler.addressMode[2] = <CUaddress_mode>address_mode
        if not shape.Height:  # A GPU reads a line as a row at y = 0, where a filter would mix in half of a border.
            sampler.addressMode[1] = <CUaddress_mode>CLAMP
        sampler.filterMode, sampler.flags = <CUfilter_mode>filter_mode, flags
        if self.handles is not None:
            raise ArgumentError("A Texture never changes. Make a new one.")
        free_if_due(device)
        stream = private_stream(device)
        with Active(device):
            with nogil:
                code = device.api.cuArray3DCreate(&handles.array, &shape)
                copy.dstArray = resource.array = handles.array
                if not code:
                    code = device.api.cuTexObjectCreate(&handles.texture, &resource, &sampler, NULL)
                if not code:
                    code = device.api.cuMemcpy3DAsync(&copy, stream.handle)
        device.check(code, "Making a texture")
        stream.synchronize()
        self.handles, self.usage = handles, Usage.__new__(Usage)

    @property
    def device(self):
        return self.live_handles().device

    cdef TextureHandles live_handles(self):
        if self.handles is None:
            raise ArgumentError("This Texture was never initialized. Make one with ricci.Texture(array).")
        return self.handles
