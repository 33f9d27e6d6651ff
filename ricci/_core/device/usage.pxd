cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from ricci._core.device.timeline cimport StreamHandle, Timeline


@cython.no_gc
cdef class Access:
    cdef Timeline timeline
    cdef uint64_t used, written  # the ticks of the latest use and the latest write; 0 for none
    cdef Access next


@cython.final
@cython.no_gc
cdef class Usage(Access):
    cdef bint follows_writes  # its own timeline is after the writes on all the others
    cdef unsigned consumers  # a bit for each framework that the memory was exported to
    cdef bint has_immutable_consumer  # one of those is JAX, whose stream is never the current one
    cdef int graphs  # how many graphs of other libraries have captured it
    cdef int calls  # launches that have been admitted but are not yet queued

    cdef int order(self, StreamHandle stream, bint writes) except -1
    cdef int finish(self, bint writes) except -1
    cdef int move(self, Timeline timeline, uint64_t tick, bint writes) except -1
    cdef list pending(self)


cdef inline bint is_shared(Usage usage) noexcept:
    """Whether a framework may use the memory without telling Ricci."""
    return usage.consumers or usage.graphs


cdef inline bint is_ready(Usage usage, PyObject* timeline, bint writes) noexcept:
    """Whether work on `timeline` certainly needs no wait for Ricci's earlier work."""
    return <PyObject*>usage.timeline == timeline and (usage.next is None or (usage.follows_writes and not writes))


cdef inline int note_use(Usage usage, Timeline timeline, uint64_t tick, bint writes) except -1:
    """Call it after the work is queued, so that no thread can wait for less than all of it."""
    if not is_ready(usage, <PyObject*>timeline, writes):
        return usage.move(timeline, tick, writes)
    usage.used = max(usage.used, tick)
    if writes:
        usage.written = max(usage.written, tick)
    return 0
