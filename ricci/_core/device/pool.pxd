from ricci._core.device.device cimport Device
from ricci._core.device.timeline cimport Timeline
from ricci._core.device.usage cimport Usage


cdef bint keep_spare(Device device, object owner, Usage usage, size_t nbytes) except -1
cdef object take_spare(Device device, Timeline timeline, size_t nbytes)
cdef int trim_spares(Device device) except -1
cpdef int drop_spares(Device device) except -1
