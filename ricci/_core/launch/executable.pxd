cimport cython
from libc.stdint cimport uint64_t

from ricci._core.device.timeline cimport PER_THREAD_STREAM, StreamHandle
from ricci._core.launch.library cimport Function
from ricci._core.launch.packing cimport Layout
from ricci._core.launch.sequence cimport Sequence
from ricci._core.launch.shape cimport Shape
from ricci._driver cimport CUgraph, CUgraphExec, CUgraphNode, CUresult, CUstream


@cython.final
@cython.no_gc
cdef class Executable:
    cdef CUgraphExec handle  # NULL once it is of no more use
    cdef bint busy  # in another thread
    cdef CUstream stream
    cdef uint64_t last_used
    cdef Sequence current  # what the driver's nodes hold
    cdef Sequence wanted  # room for a replay's arguments
    cdef CUgraph graph
    cdef CUgraphNode* nodes
    cdef void** pointers

    cdef CUresult build(self) noexcept
    cdef void destroy(self) noexcept
    cdef bint launch(self, Sequence wanted, CUstream stream, long long times, str name) except -1


cdef inline bint can_use_graph(StreamHandle stream) noexcept:
    """A graph's kernels run in the primary context, and so would not keep to a green context's SMs."""
    if stream.timeline.is_captured or stream.green_context != NULL:
        return False
    return <size_t>stream.handle != PER_THREAD_STREAM


cdef Executable cached(Sequence sequence, CUstream stream, bint at_first_sight)
cdef Executable replayer(Function function, Layout layout, str name, Shape* shape, CUstream stream, void** pointers)
