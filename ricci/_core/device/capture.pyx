"""Lets a graph that another library is capturing keep Ricci's memory and code for as long as it exists."""

cimport cython
from libc.stdlib cimport calloc, free

from ricci._core.device.device cimport Active, Device
from ricci._driver cimport (
    CU_STREAM_CAPTURE_STATUS_ACTIVE,
    CU_STREAM_CAPTURE_STATUS_NONE,
    CU_USER_OBJECT_NO_DESTRUCTOR_SYNC,
    CUDA_SUCCESS,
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
cdef class Keepsakes:
    """What one captured graph keeps."""

    cdef dict resources  # by identity
    cdef int* flag  # raised when the graph, its copies and their launches are all gone
    cdef readonly size_t nbytes

    @property
    def is_over(self):
        return is_raised(self.flag)

    def __dealloc__(self):
        if self.flag != NULL and is_raised(self.flag):  # otherwise the driver may yet write to it
            free(self.flag)


cdef bint give_to_capture(Queue queue, object resource, size_t nbytes) except -1:
    """Returns False, and keeps nothing, if the queue is not being captured."""
    cdef Device device = queue.device
    cdef CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE
    cdef cuuint64_t capture = 0
    cdef CUgraph graph = NULL
    if not queue.capturing():
        return False
    with Active(device):
        code = device.api.cuStreamGetCaptureInfo(queue.handle, &status, &capture, &graph, NULL, NULL)
        device.check(code, "Querying a capture")
        if status != CU_STREAM_CAPTURE_STATUS_ACTIVE:
            return False
        kept = <Keepsakes>device.kept_by_graphs.get(capture)
        if kept is None:
            device.retire_keepsakes()
            kept = <Keepsakes>device.kept_by_graphs.setdefault(capture, tied_to(graph, device))
    if id(resource) not in kept.resources:
        kept.resources[id(resource)] = resource
        kept.nbytes += nbytes
    return True


cdef Keepsakes tied_to(CUgraph graph, Device device):
    cdef CUuserObject tie = NULL
    cdef Keepsakes kept = Keepsakes()
    kept.resources, kept.flag = {}, <int*>calloc(1, sizeof(int))
    if kept.flag == NULL:
        raise MemoryError
    code = device.api.cuUserObjectCreate(&tie, kept.flag, raise_flag, 1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
    if code == CUDA_SUCCESS:
        code = device.api.cuGraphRetainUserObject(graph, tie, 1, 0)
        device.api.cuUserObjectRelease(tie, 1)
    else:
        raise_flag(kept.flag)
    device.check(code, "Tying memory to a captured graph")
    return kept
