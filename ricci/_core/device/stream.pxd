cimport cython

from ricci._core.device.blocks cimport Blocks
from ricci._core.device.device cimport Device
from ricci._driver cimport CUstream
from ricci._core.device.queue cimport Marker, Queue


@cython.final
cdef class Stream:
    cdef Queue queue
    cdef readonly Device device
    cdef readonly int priority
    cdef object __weakref__

    cdef Queue open_queue(self)


@cython.final
cdef class ForeignStream:
    cdef CUstream handle
    cdef int device_index  # -1 if unknown
    cdef bint durable
    cdef object owner
    cdef Queue queue


@cython.final
cdef class Event:
    cdef Marker marker
    cdef bint closed
    cdef readonly bint timing
    cdef object __weakref__

    cdef Marker recorded(self)


cdef object read_stream(object stream)
cdef Device stream_device(object stream)
cdef Device device_for(object stream)
cdef Queue chosen_queue(object stream, Device device)
cdef Queue current_queue(object stream, Device device)
