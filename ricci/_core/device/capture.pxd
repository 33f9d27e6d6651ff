cimport cython

from ricci._core.device.device cimport Device
from ricci._core.device.timeline cimport StreamHandle
from ricci._core.device.usage cimport Usage


@cython.final
cdef class CaptureResources:
    cdef dict resources  # by identity
    cdef dict usages  # the record inside the capture, by the memory's own record
    cdef dict streams  # by handle
    cdef dict origins  # for each stream that Ricci brought into the capture, the one that it branched from
    cdef dict notes  # for adapters
    cdef int* is_destroyed  # set when the graph, its copies and their launches are all gone

    cdef int keep(self, object resource) except -1
    cdef Usage usage_of(self, Usage usage)
    cdef StreamHandle stream_of(self, StreamHandle stream)


cdef CaptureResources capture_of(StreamHandle stream)
cdef int release_destroyed_graphs(Device device) except -1
