"""The record of where and when Ricci last read and wrote a piece of its own memory."""

cimport cython

from ricci._base.threads cimport hold_core_lock


cdef extern from "Python.h":
    PyObject* PyThreadState_GetDict()


cdef enum:
    ACCESSES_BEFORE_POLLING = 16
    SEEN_BITS = 6

cdef uint64_t moves = 0


@cython.no_gc
cdef class Access:
    """The latest uses of some memory on one timeline."""


@cython.final
@cython.no_gc
cdef class Usage(Access):
    """A chain of accesses, one for each timeline that may still have work on the memory. It is itself the first."""

    def __dealloc__(self):
        retire(self.next)

    cdef Access earlier_reader(self, PyObject* timeline):
        """The timeline's access further down the chain, if it may read with no wait, as each stream may read weights.

        Without the GIL, the thread remembers what it found, since all threads would meet at the lock.
        """
        if not FREE_THREADED:
            return self.find_reader(timeline)
        cdef list seen = readers_seen_by_thread()
        cdef size_t index = identity_hash(<PyObject*>self, SEEN_BITS)
        cdef Access access = seen[index]
        if access is None or access.moves != self.moves or <PyObject*>access.timeline != timeline:
            access = seen[index] = self.find_reader(timeline)
        return access

    cdef Access find_reader(self, PyObject* timeline):
        hold_core_lock()
        cdef Access access = self.next
        for _ in range(<int>ACCESSES_BEFORE_POLLING):
            if access is None or <PyObject*>access.timeline == timeline:
                return access if access is None or access.follows_writes else None
            access = access.next
        return None

    cdef list pending(self):
        """Copies of the accesses that are not known to be over, since other threads may change the chain."""
        cdef list found = []
        cdef Access access = self
        while access is not None:
            if access.timeline is not None and not access.timeline.is_finished(access.used):
                found.append(copy_of(access))
            access = access.next
        return found

    cdef int order(self, StreamHandle stream, bint writes) except -1:
        """Makes `stream` wait for the earlier writes, and before a write for the earlier reads too."""
        cdef Access access
        if is_ready(self, <PyObject*>stream.timeline, writes):
            return 0
        cdef list accesses = self.pending()
        for access in accesses:
            stream.wait(access.timeline, access.used if writes else access.written)
            if len(accesses) > ACCESSES_BEFORE_POLLING:  # as when weights are read on ever new streams
                access.timeline.poll(access.used)
        return 0

    cdef int finish(self, bint writes) except -1:
        """Like `order`, for the host."""
        cdef Access access
        for access in self.pending():
            access.timeline.finish(access.used if writes else access.written)
        return 0

    cdef int move(self, Timeline timeline, uint64_t tick, bint writes) except -1:
        """Notes a use, and forgets those that are over or that waiting for it would cover.

        Dropping a timeline can release the GIL, so the old chain is kept until the new one is in place.
        """
        hold_core_lock()
        global moves
        if FREE_THREADED:
            moves += 1
            self.ready, self.moves = 0, moves
        cdef Access old = copy_of(self), chain = None, access, kept
        cdef uint64_t used = tick, written = tick if writes else 0
        cdef bint follows_writes = True
        old.next, old.follows_writes = self.next, self.follows_writes
        access = old
        while access is not None and access.timeline is not None:
            if access.timeline is timeline:
                used, written = max(used, access.used), max(written, access.written)
            elif not access.timeline.is_finished(access.used):
                if not (writes and timeline.is_after(access.timeline, access.used)):
                    follows_writes &= timeline.is_after(access.timeline, access.written)
                    kept = copy_of(access)
                    kept.follows_writes, kept.moves = access.follows_writes and not writes, moves
                    kept.next, chain = chain, kept
            access = access.next
        self.used, self.written, self.follows_writes = used, written, follows_writes
        self.timeline, self.next = timeline, chain
        if FREE_THREADED and follows_writes:
            self.ready = <size_t><PyObject*>timeline | (WRITABLE if chain is None else 0)
        retire(old.next)
        return 0


cdef inline void retire(Access access) noexcept:
    """A thread may still remember part of a dropped chain, which must not keep its timelines alive."""
    while FREE_THREADED and access is not None:
        following, access.next, access.timeline = access.next, None, None
        access = following


cdef inline Access copy_of(Access access):
    cdef Access copy = Access.__new__(Access)
    copy.timeline, copy.used, copy.written = access.timeline, access.used, access.written
    return copy


cdef list readers_seen_by_thread():
    cdef PyObject* own = PyThreadState_GetDict()
    seen = (<dict>own).get("ricci_readers") if own != NULL else None
    if seen is None:
        seen = [None] * (1 << SEEN_BITS)
        if own != NULL:
            (<dict>own)["ricci_readers"] = seen
    return <list>seen
