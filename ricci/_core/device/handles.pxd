from ricci._core.device.device cimport Device
from ricci._core.device.timeline cimport StreamHandle
from ricci._driver cimport CUstream


cdef StreamHandle default_stream(Device device)
cdef StreamHandle private_stream(Device device)
cdef StreamHandle new_stream(Device device, int priority, bint is_immortal=*)
cdef StreamHandle known_stream(Device device, CUstream handle)
cdef StreamHandle lasting_stream(Device device, CUstream handle, object keeper)
cdef StreamHandle borrowed_stream(Device device, CUstream handle)
cdef StreamHandle immortal_follower(StreamHandle stream)
