cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from ricci._base.threads cimport FREE_THREADED, raise_word, shared_bint, shared_int, shared_unsigned, shared_word
from ricci._core.device.timeline cimport StreamHandle, Timeline


cdef enum:
    WRITABLE = 1


cdef inline size_t identity_hash(PyObject* value, int bits) noexcept:
    return <size_t>value * 0x9E3779B97F4A7C15ULL >> (64 - bits)


@cython.no_gc
cdef class Access:
    cdef Timeline timeline
    cdef shared_word used, written  # the ticks of the latest use and the latest write; 0 for none
    cdef bint follows_writes  # its timeline is after the writes on all the others
    cdef shared_word moves  # without the GIL: the number of the `move` that made it, counted over all usages
    cdef Access next


@cython.final
@cython.no_gc
cdef class Usage(Access):
    cdef shared_unsigned consumers  # a bit for each framework that the memory was exported to
    cdef shared_bint has_immutable_consumer  # one of those is JAX, whose stream is never the current one
    cdef shared_int graphs  # how many graphs of other libraries have captured it
    cdef int calls  # launches that have been admitted but are not yet queued
    # For launches that take no lock. `ready` is the timeline that may read without a wait, plus WRITABLE if it may
    # write too. It is 0 if there is none, and during a `move`.
    cdef shared_word ready

    cdef int order(self, StreamHandle stream, bint writes) except -1
    cdef int finish(self, bint writes) except -1
    cdef int move(self, Timeline timeline, uint64_t tick, bint writes) except -1
    cdef list pending(self)
    cdef Access earlier_reader(self, PyObject* timeline)
    cdef Access find_reader(self, PyObject* timeline)


cdef inline bint is_shared(Usage usage) noexcept:
    """Whether a framework may use the memory without telling Ricci."""
    return usage.consumers or usage.graphs


cdef inline bint is_ready(Usage usage, PyObject* timeline, bint writes) noexcept:
    """Whether work on `timeline` certainly needs no wait for Ricci's earlier work."""
    return is_latest(usage, timeline, writes) or (not writes and usage.earlier_reader(timeline) is not None)


cdef inline bint is_latest(Usage usage, PyObject* timeline, bint writes) noexcept:
    """`is_ready` for the timeline at the head of the chain."""
    if FREE_THREADED:
        return usage.ready | (0 if writes else WRITABLE) == <size_t>timeline | WRITABLE
    return <PyObject*>usage.timeline == timeline and (usage.next is None or (usage.follows_writes and not writes))


cdef inline int note_use(Usage usage, Timeline timeline, uint64_t tick, bint writes) except -1:
    """Call it after the work is queued, so that no thread can wait for less than all of it."""
    cdef uint64_t moves = usage.moves if FREE_THREADED else 0
    if is_latest(usage, <PyObject*>timeline, writes):
        raise_word(&usage.used, tick)
        if writes:
            raise_word(&usage.written, tick)
    elif writes or not note_earlier_read(usage, <PyObject*>timeline, tick):
        return usage.move(timeline, tick, writes)
    if FREE_THREADED and usage.moves != moves:  # another thread's move may have missed this tick, or overwritten it
        return usage.move(timeline, tick, writes)
    return 0


cdef inline bint note_earlier_read(Usage usage, PyObject* timeline, uint64_t tick) except -1:
    cdef Access reader = usage.earlier_reader(timeline)
    if reader is not None:
        raise_word(&reader.used, tick)
    return reader is not None
