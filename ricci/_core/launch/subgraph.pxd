cimport cython

from ricci._core.device.device cimport Device
from ricci._driver cimport CUgraph, CUgraphExec, CUresult, CUstream


@cython.final
@cython.no_gc
cdef class Subgraph:
    cdef readonly Device device
    cdef CUgraph graph
    cdef CUgraphExec alone  # for plain launches

    cdef CUresult launch(self, CUstream stream) noexcept nogil
