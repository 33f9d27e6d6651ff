from libc.stdint cimport uint64_t

from ricci._core.device.device cimport Device
from ricci._core.device.timeline cimport Timeline


cdef struct Span:
    uint64_t start, end
    uint64_t is_written


cdef bytes sorted_spans(Span* spans, size_t count)
cdef int hold(Timeline timeline, uint64_t tick, object resources, bytes spans) except -1
cdef list conflicting_holds(Device device, bytes spans, Timeline waiter)
cdef int release_finished(Device device) except -1
