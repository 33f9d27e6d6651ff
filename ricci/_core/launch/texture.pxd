cimport cython

from ricci._core.device.device cimport Device
from ricci._core.device.usage cimport Usage
from ricci._driver cimport CUarray, CUtexObject


@cython.final
@cython.no_gc
cdef class TextureHandles:
    cdef Device device
    cdef CUarray array
    cdef CUtexObject texture
    cdef size_t nbytes
    cdef bint is_last_try


cdef class TextureBase:
    cdef TextureHandles handles
    cdef Usage usage

    cdef TextureHandles live_handles(self)
