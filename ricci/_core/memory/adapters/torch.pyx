"""PyTorch's adapter. `torch_table` reads its tensors.

Only these two use PyTorch's private parts, and each takes the public route where such a part is missing.
"""

import sys

cimport cython
from cpython.dict cimport PyDict_GetItem
from cpython.object cimport PyObject
from libc.stdint cimport int8_t, int64_t, uint32_t

from ricci._base.threads cimport hold_core_lock, shared_bint, shared_int
from ricci._core.device.device cimport Device, gpu_of_context
from ricci._core.device.flags cimport launch_flags
from ricci._core.device.frameworks cimport Framework, register
from ricci._core.device.handles cimport borrowed_stream, immortal_follower, known_stream, lasting_stream
from ricci._core.device.timeline cimport PER_THREAD_STREAM, StreamHandle
from ricci._core.memory.adapters.exchange cimport exchange_table, work_stream
from ricci._core.memory.adapters.torch_table cimport can_find_version_counters, exported, plain_handle, version_counter
from ricci._core.memory.dlpack cimport Exchange
from ricci._driver cimport CUstream

from ricci._core.device.disposal import call_after_synchronize, may_be_capturing
from ricci.errors import ArgumentError


cdef extern from *:
    """
    #include <stdatomic.h>
    #define ricci_increment(word) atomic_fetch_add_explicit((_Atomic uint32_t*)(word), 1, memory_order_relaxed)
    """
    void increment "ricci_increment"(uint32_t* word) noexcept
    PyObject* Py_True


cdef struct CppStream:  # a c10::Stream
    int8_t device_type
    int8_t device_index
    int64_t id


ctypedef void (*Recorder)(void* tensor, CppStream stream) noexcept nogil

cdef enum:
    MAX_WRAPPED = 256
    CPP_CUDA = 1


cdef enum Counters:  # whether versions may be incremented in C, which is ten times quicker than any call of PyTorch's
    UNTESTED
    TRUSTED
    DISTRUSTED


cdef dict modules = sys.modules
cdef dict torch_cuda = None
cdef shared_bint started = False
cdef Exchange* exchange = NULL
cdef shared_int counters = UNTESTED
cdef set wrapped = set()  # handles that PyTorch was seen to have borrowed
cdef dict recorded_storages = {}  # pinned ones, by the address of each C++ storage
cdef Py_ssize_t storages_in_use = 0  # of those, at the last look
cdef dict stream_objects = {}  # for immortal streams, by GPU and handle
cdef Recorder record_natively = NULL
cdef bint has_looked_for_recorder = False


cdef bint torch_has_started() except -1:
    """Whether PyTorch uses CUDA, for the price of one dictionary lookup until it does."""
    global torch_cuda, started, exchange
    cdef PyObject* found
    if started:
        return True
    if torch_cuda is None:
        found = PyDict_GetItem(modules, "torch.cuda")
        if found == NULL or not hasattr(<object>found, "is_initialized"):
            return False
        torch_cuda = vars(<object>found)
    found = PyDict_GetItem(torch_cuda, "_initialized")
    if found != Py_True and (found != NULL or not torch_cuda["is_initialized"]()):
        return False
    hold_core_lock()
    exchange = exchange_table(modules["torch"].Tensor)
    launch_flags().torch_exchange = exchange
    started = True
    return True


@cython.final
cdef class Torch(Framework):
    def __cinit__(self):
        self.array_module, self.array_class = "torch", "Tensor"
        self.can_wait = self.gives_default = True

    cdef bint is_started(self) except -1:
        return torch_has_started()

    cdef StreamHandle current_stream(self, Device device):
        cdef size_t handle
        if not torch_has_started():  # PyTorch has only made a pinned tensor so far
            return borrowed_stream(device, NULL)
        if exchange != NULL:
            handle = work_stream(exchange, device)
            if handle <= PER_THREAD_STREAM or known_stream(device, <CUstream>handle) is not None or handle in wrapped:
                return borrowed_stream(device, <CUstream>handle)
        stream = torch_cuda["current_stream"](device.index)
        return self.open_stream(stream, device, stream.cuda_stream)

    cdef tuple read_stream(self, object stream):
        torch = modules.get("torch")
        if not isinstance(stream, getattr(torch, "Stream", ())):
            return None
        if not hasattr(stream, "cuda_stream"):
            if stream.device.type != "cuda":
                raise ArgumentError(f"This torch.Stream is on {stream.device}. Pass a stream of a CUDA device.")
            stream = torch.cuda.Stream(
                stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type)
        # A stream that PyTorch only wraps may be on another GPU than it says.
        return stream.cuda_stream, -1 if is_borrowed(stream, stream.cuda_stream) else stream.device_index

    cdef StreamHandle open_stream(self, object stream, Device device, size_t handle):
        if handle > PER_THREAD_STREAM and not is_borrowed(stream, handle):
            return lasting_stream(device, <CUstream>handle, None)
        if len(wrapped) >= MAX_WRAPPED:
            wrapped.clear()
        wrapped.add(handle)
        return borrowed_stream(device, <CUstream>(0 if handle == 1 else handle))

    cdef object keep(self, object tensor, StreamHandle stream, bint is_ordered):
        """The storage, since a tensor can be given another. That can be resized too, so the allocator is also told."""
        if tensor.is_cuda:
            if not is_ordered:
                record_stream(tensor, immortal_follower(stream))
        elif torch_has_started():
            record_stream_of_pinned(tensor.untyped_storage(), stream_object(immortal_follower(stream)))
        return tensor.untyped_storage()

    cdef object keep_for_graph(self, object tensor, object keeper, size_t address, dict notes):
        """A graph's own pool keeps the tensors that come from it, and must stay free to reuse them."""
        segment = find_segment(notes.get(self, ()), address)
        if segment is None and tensor.is_cuda and torch_cuda["get_allocator_backend"]() == "native":
            notes[self] = [
                (each["address"], each["address"] + each["total_size"], any(each["segment_pool_id"]))
                for each in torch_cuda["memory_snapshot"]()
            ]
            segment = find_segment(notes[self], address)
        return None if segment is not None and segment[2] else tensor.untyped_storage()

    cdef int mark_written(self, object tensor) except -1:
        cdef uint32_t* version
        if counters != TRUSTED:
            return increment_version(tensor)
        version = version_counter(<PyObject*>tensor)
        if version != NULL:
            increment(version)
        return 0

    cdef bint captures_elsewhere(self, Device device) except -1:
        """Looks at the stream that `torch.cuda.graph` takes unless it is given one."""
        stream = getattr(torch_cuda.get("graph"), "default_capture_stream", None) if torch_has_started() else None
        if stream is None or stream.device_index != device.index:
            return False
        return self.open_stream(stream, device, stream.cuda_stream).is_capturing()


cdef inline bint is_borrowed(object stream, size_t handle) except -1:
    """PyTorch never destroys its own streams. One that it merely wraps has its handle for an id."""
    return handle != 0 and stream.stream_id == handle


cdef object stream_object(StreamHandle stream):
    key = stream.device.index, <size_t>stream.handle
    if key not in stream_objects:
        stream_objects[key] = (
            torch_cuda["ExternalStream"](key[1], key[0]) if key[1] else torch_cuda["default_stream"](key[0])
        )
    return stream_objects[key]


cdef int record_stream(object tensor, StreamHandle follower) except -1:
    """The method takes longer than a launch, so this calls the C++ function behind it where that cannot throw."""
    global record_natively, has_looked_for_recorder
    if not has_looked_for_recorder:
        if torch_cuda["get_allocator_backend"]() == "native" and is_recorders_stream(stream_object(follower), follower):
            name = "_ZN2at6native18record_stream_cudaERNS_6TensorEN3c106StreamE"
            record_natively = <Recorder>exported("libtorch_cuda.so", name)
        has_looked_for_recorder = True
    cdef void* handle = plain_handle(<PyObject*>tensor) if record_natively != NULL else NULL
    cdef CppStream stream = CppStream(CPP_CUDA, follower.device.index, <size_t>follower.handle)
    if handle == NULL:
        tensor.record_stream(stream_object(follower))
    else:
        with nogil:  # the allocator has a lock
            record_natively(handle, stream)
    return 0


cdef bint is_recorders_stream(object stream, StreamHandle follower) except -1:
    """Whether PyTorch describes a wrapped stream as `record_stream` does."""
    return (getattr(stream, "device_type", None), stream.stream_id) == (CPP_CUDA, <size_t>follower.handle)


cdef int record_stream_of_pinned(object storage, object stream) except -1:
    """The allocator of pinned memory learns of a stream only from a copy, so this copies one byte."""
    torch = modules["torch"]
    if storage.resizable() and storage.nbytes():
        with torch.cuda.stream(stream):
            first = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage, 0, (1,))
            first.to(stream.device, non_blocking=True)
        del first
        if hasattr(getattr(torch, "_C", None), "_storage_Use_Count"):
            recorded_storages[storage._cdata] = storage
            if len(recorded_storages) > 2 * storages_in_use:  # so that the search costs a constant time for each
                release_recorded_storages()
    return 0


def release_recorded_storages(device=None):
    """Frees the pinned storages that no tensor has any more.

    PyTorch ends the process if it frees a pinned storage with a recorded stream while another library captures a
    blocking stream. So where Ricci has recorded the stream, it also has the last reference.
    """
    global storages_in_use
    for address, _storage in list(recorded_storages.items()):  # the list keeps each address valid
        if modules["torch"]._C._storage_Use_Count(address) <= 1 and not may_be_capturing(gpu_of_context()):
            recorded_storages.pop(address, None)
    storages_in_use = len(recorded_storages)


cdef object find_segment(object segments, object address):
    for segment in segments:
        if segment[0] <= address < segment[1]:
            return segment
    return None


cdef int increment_version(object tensor) except -1:
    """By the public route. The first time, that shows whether the counter is where Ricci would look for it."""
    global counters
    hold_core_lock()
    if tensor.is_inference():
        return 0
    cdef bint tests = counters == UNTESTED and can_find_version_counters()
    cdef uint32_t* version = version_counter(<PyObject*>tensor) if tests else NULL
    cdef uint32_t before = version[0] if version != NULL else 0
    modules["torch"].autograd.graph.increment_version(tensor)
    if version != NULL:
        counters = TRUSTED if version[0] == before + 1 == getattr(tensor, "_version", None) else DISTRUSTED
    return 0


def is_profiling():
    """Whether torch.profiler is running."""
    return bool(getattr(modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False))


def has_profiled():
    """PyTorch keeps no flag for this. But each profile adds an entry to one dict, which stays enlarged afterwards.

    Should that change, the answer is no, and a profile raises instead of taking CUPTI from an unknown client.
    """
    tracker = getattr(modules.get("torch.autograd.profiler"), "KinetoStepTracker", None)
    steps = getattr(tracker, "_step_dict", None)
    return isinstance(steps, dict) and sys.getsizeof(steps) > sys.getsizeof(type(steps)())


call_after_synchronize(release_recorded_storages)
register(Torch())
