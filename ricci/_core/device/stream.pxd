cimport cython

from ricci._core.device.device cimport Device
from ricci._core.device.frameworks cimport Framework
from ricci._core.device.timeline cimport EventHandle, StreamHandle
from ricci._driver cimport CUstream


@cython.final
cdef class Stream:
    cdef StreamHandle stream
    cdef readonly Device device
    cdef readonly int priority
    cdef object __weakref__

    cdef StreamHandle opened(self)


@cython.final
cdef class ForeignStream:
    cdef CUstream handle
    cdef int device_index  # -1 if unknown
    cdef Framework framework  # None for a bare handle
    cdef object owner


@cython.final
cdef class Event:
    cdef EventHandle event
    cdef bint closed, is_captured
    cdef readonly bint timing
    cdef object __weakref__

    cdef EventHandle recorded(self)


cdef struct Choice:  # of a stream, by the user
    bint is_made
    CUstream handle


cdef object read_stream(object stream)
cdef Device device_for(object stream)
cdef bint find_plain_choice(object stream, Device device, Choice* choice) except -1
cdef StreamHandle chosen_stream(object stream, Device device)
cdef StreamHandle fallback_stream(Device device)
cdef StreamHandle current_stream(object stream, Device device)
cdef StreamHandle captured_stream(Device device)
cdef list visible_streams(Device device)
cdef bint is_in_capture(Device device) except -1
cdef int release_holds(Device device) except -1
