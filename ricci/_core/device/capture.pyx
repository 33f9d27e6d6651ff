"""What Ricci keeps for a graph that another library captures, for exactly as long as that graph exists."""

cimport cython
from libc.stdlib cimport calloc, free

from ricci._core.device.timeline cimport give_timeline, new_timeline, state_of
from ricci._driver cimport (
    CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
    CUDA_SUCCESS,
    CU_STREAM_CAPTURE_STATUS_ACTIVE,
    CU_STREAM_CAPTURE_STATUS_NONE,
    CU_USER_OBJECT_NO_DESTRUCTOR_SYNC,
    CUgraph,
    CUstreamCaptureStatus,
    CUuserObject,
    cuuint64_t,
)


cdef extern from *:
    """
    #include <stdatomic.h>
    /* The driver calls this on a thread of its own, where neither CUDA nor Python may be used. */
    static void CUDA_CB ricci_raise_flag(void* flag) { atomic_store((_Atomic int*)flag, 1); }
    #define ricci_is_raised(flag) atomic_load((_Atomic int*)(flag))
    """
    void raise_flag "ricci_raise_flag"(void* flag) noexcept nogil
    bint is_raised "ricci_is_raised"(void* flag) noexcept


@cython.final
cdef class CaptureResources:
    """One captured graph's resources, and the order of its work.

    Recorded work has not run, so it goes on timelines and in records of its own, apart from the work that has.
    """

    def __cinit__(self):
        self.resources, self.usages, self.streams, self.origins, self.notes = {}, {}, {}, {}, {}

    def __dealloc__(self):
        if self.is_destroyed != NULL and is_raised(self.is_destroyed):  # otherwise the driver may yet write to it
            free(self.is_destroyed)

    cdef int keep(self, object resource) except -1:
        self.resources[id(resource)] = resource
        return 0

    cdef Usage usage_of(self, Usage usage):
        """The record inside this capture. None stands for all the arrays of other libraries."""
        cdef Usage inner = self.usages.get(usage)
        if inner is None:
            inner = self.usages[usage] = Usage.__new__(Usage)
            if usage is not None:
                usage.graphs += 1
        return inner

    cdef StreamHandle stream_of(self, StreamHandle stream):
        """The same stream, with its timeline inside this capture."""
        cdef StreamHandle inner = self.streams.get(<size_t>stream.handle)
        if inner is None:
            inner = StreamHandle.__new__(StreamHandle)
            inner.device, inner.handle, inner.green_context = stream.device, stream.handle, stream.green_context
            give_timeline(inner, new_timeline(stream.device))
            inner.timeline.is_captured = True
            inner = self.streams.setdefault(<size_t>stream.handle, inner)
        return inner


cdef CaptureResources capture_of(StreamHandle stream):
    """None if the stream is not being captured."""
    cdef Device device = stream.device
    cdef CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE
    cdef cuuint64_t number = 0
    cdef CUgraph graph = NULL
    if not stream.is_capturing():
        return None
    with stream.active():
        code = device.api.cuStreamGetCaptureInfo(stream.handle, &status, &number, &graph, NULL, NULL)
    device.check(code, "Querying a capture")
    if status == CU_STREAM_CAPTURE_STATUS_NONE:
        return None
    if status != CU_STREAM_CAPTURE_STATUS_ACTIVE:
        device.check(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "Recording into a graph")
    if number not in state_of(device).captures:
        with stream.active():
            state_of(device).captures.setdefault(number, tied_to(graph, device))
    return state_of(device).captures[number]


cdef CaptureResources tied_to(CUgraph graph, Device device):
    cdef CUuserObject tie = NULL
    cdef CaptureResources capture = CaptureResources()
    capture.is_destroyed = <int*>calloc(1, sizeof(int))
    if capture.is_destroyed == NULL:
        raise MemoryError
    code = device.api.cuUserObjectCreate(&tie, capture.is_destroyed, raise_flag, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
    if code == CUDA_SUCCESS:
        code = device.api.cuGraphRetainUserObject(graph, tie, 1, 0)
        device.api.cuUserObjectRelease(tie, 1)
    else:
        raise_flag(capture.is_destroyed)
    device.check(code, "Tying memory to a captured graph")
    return capture


cdef int release_destroyed_graphs(Device device) except -1:
    cdef CaptureResources capture
    if not state_of(device).captures:
        return 0
    for number, capture in list(state_of(device).captures.items()):
        if is_raised(capture.is_destroyed) and state_of(device).captures.pop(number, None) is not None:
            for usage in capture.usages:
                if usage is not None:
                    (<Usage>usage).graphs -= 1
    return 0
