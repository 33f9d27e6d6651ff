"""Driver streams and events, as shared handles that live while anything refers to them."""

import sys

cimport cython
from cpython.dict cimport PyDict_GetItem
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid

from ricci._core.device.blocks cimport ambient
from ricci._core.device.device cimport Active
from ricci._core.memory.dlpack cimport DL_CUDA, raise_pending
from ricci._driver cimport (
    CU_EVENT_DISABLE_TIMING,
    CU_STREAM_CAPTURE_STATUS_NONE,
    CU_STREAM_NON_BLOCKING,
    CUDA_ERROR_NOT_READY,
    CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
    CUDA_SUCCESS,
    CUdeviceptr,
    CUresult,
    CUstreamCaptureStatus,
    abandoned,
)
from ricci._core.memory.torch_table cimport quickest

from ricci.errors import ArgumentError

cdef dict own_queues = {}  # the address of each live stream of Ricci's, by device and handle


@cython.final
@cython.no_gc
cdef class Marker:
    """A `CUevent`."""

    def __dealloc__(self):
        if self.handle != NULL and not abandoned():
            with nogil:
                self.device.api.cuEventDestroy(self.handle)

    cdef int record(self, Queue queue) except -1:
        cdef CUresult code
        with Active(self.device):
            with nogil:
                code = self.device.api.cuEventRecord(self.handle, queue.handle)
        return self.device.check(code, "Recording an event")

    cdef bint passed(self) except -1:
        with Active(self.device):
            code = self.device.api.cuEventQuery(self.handle)
        if code != CUDA_ERROR_NOT_READY:
            self.device.check(code, "Querying an event")
        return code == CUDA_SUCCESS


cdef Marker new_marker(Device device, bint timing):
    cdef CUevent handle = NULL
    cdef Marker marker = Marker.__new__(Marker)
    with Active(device):
        with nogil:
            code = device.api.cuEventCreate(&handle, 0 if timing else CU_EVENT_DISABLE_TIMING)
        device.check(code, "Creating an event")
        marker.device = device
        marker.handle = handle
    return marker


@cython.final
@cython.no_gc
cdef class Queue:
    """A `CUstream` on a known device.

    A queue is durable if its handle stays valid as long as this object lives. Any other may be destroyed
    by its owner at any time, so it is marked after each use and later waits use only that mark.
    """

    def __dealloc__(self):
        if self.owned:
            own_queues.pop((self.device.slot, <size_t>self.handle), None)
        if self.owned and not abandoned():
            with nogil:
                self.device.api.cuStreamDestroy(self.handle)

    cdef int mark(self) except -1:
        if self.marker is None:
            marker = new_marker(self.device, False)
            if self.marker is None:  # another thread may have got here first
                self.marker = marker
        return self.marker.record(self)

    cdef int wait_marker(self, Marker marker) except -1:
        cdef CUresult code
        with Active(self.device):
            with nogil:
                if marker.device.api == self.device.api:
                    code = self.device.api.cuStreamWaitEvent(self.handle, marker.handle, 0)
                else:
                    code = marker.device.api.cuEventSynchronize(marker.handle)
        return self.device.check(code, "Making a stream wait")

    cdef int wait_for(self, Queue other) except -1:
        """Orders this queue's later work after the other's earlier work."""
        if is_barred(other):
            other = behind_default(other.device)
        cdef bint captured = self.capturing()
        cdef bint other_captured = other.durable and other.capturing()
        if captured and not other_captured:
            # A graph cannot depend on work outside it, so that work must be over now.
            return other.drain()
        if other_captured and not captured:
            return 0  # its work is being recorded, not run
        if other.durable:
            other.mark()
        return 0 if other.marker is None else self.wait_marker(other.marker)

    cdef int drain(self) except -1:
        """Blocks until the work that Ricci knows of on this queue is over."""
        cdef CUresult code = CUDA_SUCCESS
        with Active(self.device):
            with nogil:
                if self.durable:
                    code = self.device.api.cuStreamSynchronize(self.handle)
                elif self.marker is not None:
                    code = self.device.api.cuEventSynchronize(self.marker.handle)
        return self.device.check(code, "Waiting for a stream")

    cdef bint capturing(self) except -1:
        cdef CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE
        if self.handle != NULL:
            with Active(self.device):
                self.device.check(self.device.api.cuStreamIsCapturing(self.handle, &status), "Querying a stream")
        return status != CU_STREAM_CAPTURE_STATUS_NONE


cdef bint is_barred(Queue queue) except -1:
    """Whether it is the default stream while a blocking one is being captured. Any use would ruin that capture."""
    cdef CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE
    if queue.handle != NULL or queue.device.is_reference:
        return False
    with Active(queue.device):
        code = queue.device.api.cuStreamIsCapturing(NULL, &status)
    if code != CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
        queue.device.check(code, "Querying the default stream")
    return code != CUDA_SUCCESS


cdef Queue behind_default(Device device):
    """A stream that comes after the default one's work so far, made without touching that one."""
    cdef CUdeviceptr byte = 0
    cdef Queue queue = owned_queue(device, 0, 0)
    # Work on a blocking stream waits for the default one, but an event alone does not.
    with Active(device):
        with nogil:
            code = device.api.cuMemAllocAsync(&byte, 1, queue.handle)
            if code == CUDA_SUCCESS:
                code = device.api.cuMemsetD8Async(byte, 0, 1, queue.handle)
                device.api.cuMemFreeAsync(byte, queue.handle)
        device.check(code, "Waiting for the default stream during a capture")
    return queue


cdef Queue borrowed_queue(Device device, CUstream handle, bint durable):
    cdef Queue queue = Queue.__new__(Queue)
    queue.device = device
    queue.handle = handle
    queue.durable = handle == NULL or (durable and <size_t>handle != PER_THREAD_STREAM)
    return queue


cdef Queue new_queue(Device device, int priority):
    return owned_queue(device, CU_STREAM_NON_BLOCKING, priority)


cdef Queue owned_queue(Device device, unsigned flags, int priority):
    cdef CUstream handle = NULL
    cdef Queue queue = borrowed_queue(device, NULL, True)
    with Active(device):
        with nogil:
            code = device.api.cuStreamCreateWithPriority(&handle, flags, priority)
        device.check(code, "Creating a stream")
        queue.handle = handle
        queue.owned = True
        own_queues[device.slot, <size_t>handle] = <size_t><void*>queue
    return queue


cdef Queue default_queue(Device device):
    if device.default_queue is None:
        device.default_queue = borrowed_queue(device, NULL, True)
    return <Queue>device.default_queue


cdef Queue private_queue(Device device):
    """A stream of Ricci's own, which nobody captures."""
    if device.private_queue is None:
        device.private_queue = new_queue(device, 0)
    return <Queue>device.private_queue


cdef Queue framework_queue(Device device, CUstream handle):
    """The queue for a stream that a framework never destroys."""
    if handle == NULL:
        return default_queue(device)
    if device.framework_queue is None or (<Queue>device.framework_queue).handle != handle:
        # The framework may be borrowing one of Ricci's streams, which must then stay alive.
        own = own_queues.get((device.slot, <size_t>handle))
        device.framework_queue = <Queue><void*><size_t>own if own else borrowed_queue(device, handle, True)
    return <Queue>device.framework_queue


cdef Exchange* exchange_table(object kind) except? NULL:
    """The type's DLPack C exchange table, if it has one that Ricci can use."""
    cdef Exchange* table = NULL
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
        table = <Exchange*>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
    while table != NULL and table.major > 1:
        table = table.previous
    if table == NULL or table.major != 1 or table.view == NULL or table.current_stream == NULL:
        return NULL
    return quickest(table)


cdef int work_stream(Exchange* exchange, Device device, CUstream* stream) except -1:
    cdef void* handle = NULL
    if exchange.current_stream(DL_CUDA, device.index, &handle) != 0:
        raise_pending()
        raise ArgumentError("An array's framework cannot name its current stream. Convert the array.")
    stream[0] = canonical(<size_t>handle)
    return 0


cdef extern from "Python.h":
    PyObject* Py_True


cdef dict modules = sys.modules
cdef dict torch_cuda = None
cdef bint torch_started = False
cdef Exchange* torch_exchange = NULL


cdef bint torch_has_started() except -1:
    """Whether PyTorch uses CUDA, for the price of one dictionary lookup until it does."""
    global torch_cuda, torch_started, torch_exchange
    cdef PyObject* found
    if torch_cuda is None:
        found = PyDict_GetItem(modules, "torch.cuda")
        if found == NULL or not hasattr(<object>found, "_initialized"):
            return False
        torch_cuda = vars(<object>found)
    if PyDict_GetItem(torch_cuda, "_initialized") != Py_True:
        return False
    torch_exchange = exchange_table(modules["torch"].Tensor)
    ambient().torch_exchange = torch_exchange
    torch_started = True
    return True


cdef int ambient_exchange(Exchange** exchange) except -1:
    """Gives the table that names the ambient stream, or NULL for the default stream.

    Returns False if PyTorch has started CUDA but has no such table.
    """
    if not torch_started and not torch_has_started():
        exchange[0] = NULL
        return True
    exchange[0] = torch_exchange
    return torch_exchange != NULL


cdef Queue ambient_queue(Device device):
    """PyTorch's current stream if PyTorch has started CUDA, or else the default stream."""
    cdef CUstream handle = NULL
    if not device.is_reference and (torch_started or torch_has_started()):
        if torch_exchange != NULL:
            work_stream(torch_exchange, device, &handle)
        else:
            handle = canonical(torch_cuda["current_stream"](device.index).cuda_stream)
    return framework_queue(device, handle)
