"""Another library's work as a graph, which takes the place of one launch in a batch."""

cimport cython

from ricci._core.device.device cimport Active
from ricci._core.device.handles cimport new_stream
from ricci._core.device.timeline cimport StreamHandle
from ricci._driver cimport (
    CUDA_SUCCESS,
    CU_STREAM_CAPTURE_MODE_RELAXED,
    CU_STREAM_CAPTURE_STATUS_NONE,
    CU_STREAM_SET_CAPTURE_DEPENDENCIES,
    Api,
    CUgraphNode,
    CUstreamCaptureStatus,
    abandoned,
    set_capture_mode,
)


@cython.final
@cython.no_gc
cdef class Subgraph:
    """Captures what `queue(stream)` puts on a stream, of which it gets the handle.

    `queue` is never called again, whichever way a batch runs. NCCL needs that, since its ranks must capture together.
    """

    def __cinit__(self, Device device not None, queue):
        cdef StreamHandle stream = new_stream(device, 0)
        cdef Api* api = device.api
        cdef CUresult code
        self.device = device
        with Active(device):
            with nogil:
                code = api.cuStreamBeginCapture(stream.handle, CU_STREAM_CAPTURE_MODE_RELAXED)
            device.check(code, "Starting a capture")
            try:
                queue(<size_t>stream.handle)
            finally:
                with nogil:
                    code = api.cuStreamEndCapture(stream.handle, &self.graph)
            device.check(code, "Ending a capture")
            with nogil:
                code = api.cuGraphInstantiateWithFlags(&self.alone, self.graph, 0)
            device.check(code, "Making a graph")

    def __dealloc__(self):
        """Launches under way still finish, and the graphs that it has joined have copies."""
        if self.graph == NULL or abandoned():
            return
        cdef Api* api = self.device.api
        with nogil:
            mode = set_capture_mode(api, CU_STREAM_CAPTURE_MODE_RELAXED)
            if self.alone != NULL:
                api.cuGraphExecDestroy(self.alone)
            api.cuGraphDestroy(self.graph)
            set_capture_mode(api, mode)

    cdef CUresult launch(self, CUstream stream) noexcept nogil:
        """A stream that is being captured takes no launch of a graph, so there it becomes a node."""
        cdef Api* api = self.device.api
        cdef CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE
        cdef CUgraph parent = NULL
        cdef const CUgraphNode* before = NULL
        cdef CUgraphNode node = NULL
        cdef size_t count = 0
        cdef CUresult code = api.cuStreamGetCaptureInfo(stream, &status, NULL, &parent, &before, &count)
        if code != CUDA_SUCCESS:
            return code
        if status == CU_STREAM_CAPTURE_STATUS_NONE:
            return api.cuGraphLaunch(self.alone, stream)
        code = api.cuGraphAddChildGraphNode(&node, parent, before, count, self.graph)
        if code != CUDA_SUCCESS:
            return code
        return api.cuStreamUpdateCaptureDependencies(stream, &node, 1, CU_STREAM_SET_CAPTURE_DEPENDENCIES)
