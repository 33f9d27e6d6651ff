from ricci._core.device.device cimport Device
from ricci._core.launch.fast_path cimport PackedCall
from ricci._core.launch.shape cimport Shape
from ricci._driver cimport CUfunction


cdef bint launch_on_side_stream(
    PackedCall* call, Device device, object stream, CUfunction function, Shape* shape, str name) except -1
