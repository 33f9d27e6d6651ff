"""Memory that Ricci owns or has borrowed: taking it, and freeing it once no queued work can use it."""

import bisect
import gc
import weakref

cimport cython
from libc.string cimport memset

from ricci._base.threads cimport FREE_THREADED, referent, weak_reference
from ricci._core.device.capture cimport CaptureResources, capture_of
from ricci._core.device.device cimport Active
from ricci._core.device.disposal cimport defer, free_if_due, give_back_memory, set_emptier
from ricci._core.device.flags cimport launch_flags
from ricci._core.device.handles cimport private_stream
from ricci._core.device.holds cimport hold
from ricci._core.device.pool cimport keep_spare, take_spare
from ricci._core.device.recorder cimport current_recorder, current_tracer
from ricci._core.device.stream cimport captured_stream, current_stream
from ricci._core.device.timeline cimport advance, state_of, stream_of
from ricci._core.device.usage cimport Access, note_use
from ricci._driver cimport (
    CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_SUCCESS,
    CU_MEMHOSTALLOC_DEVICEMAP,
    CU_MEMHOSTALLOC_PORTABLE,
    CU_MEMHOSTALLOC_WRITECOMBINED,
    CUdeviceptr,
    CUresult,
    abandoned,
)

from ricci._base import remedies
from ricci.errors import RicciError

cdef enum:
    MAX_FREE = 2  # for each size: a loop holds one result while it makes the next

cdef set free_lists = set()  # weak references, whose callback runs no Python and so cannot swallow a Ctrl-C
# Weak references to pinned allocations in the order of their host addresses, so that a view of one is recognized.
cdef list pinned_starts = [], pinned_allocations = []
cdef object bisect_left = bisect.bisect_left, bisect_right = bisect.bisect_right  # Python clears its globals at exit


@cython.final
@cython.no_gc
cdef class MemoryRange:
    """Memory that is freed when this object is dropped."""

    def __dealloc__(self):
        if self.address == 0 or self.source == BORROWED or abandoned():
            return
        try:
            with Active(self.device):
                if free_range(self) == CUDA_SUCCESS:
                    self.address = 0
        except RicciError:
            pass
        if self.address and not self.is_last_try:
            # If the context is lost, no wait succeeds and this is never tried again.
            defer(self.device, retry_owner(self), self.nbytes)


cdef CUresult free_range(MemoryRange memory) noexcept:
    with nogil:
        if memory.source == POOL:
            return memory.device.api.cuMemFreeAsync(memory.address, memory.stream.handle)
        if memory.source == PLAIN:
            return memory.device.api.cuMemFree(memory.address)
        return memory.device.api.cuMemFreeHost(memory.host)


cdef MemoryRange retry_owner(MemoryRange memory):
    """A new owner for memory that could not be freed."""
    cdef MemoryRange again = MemoryRange.__new__(MemoryRange)
    again.device, again.source, again.address, again.host = memory.device, memory.source, memory.address, memory.host
    again.stream, again.is_last_try = state_of(memory.device).private_stream, True
    return again


@cython.final
@cython.no_gc
cdef class FreeList:
    """Dropped allocations of one size, kept for reuse."""

    def __cinit__(self):
        self.allocations = []
        free_lists.add(weakref.ref(self, free_lists.discard))


cdef int empty_free_lists() except -1:
    cdef FreeList free_list
    for reference in list(free_lists):
        free_list = reference()
        if free_list is not None and free_list.allocations:
            free_list.allocations = []
    return 0


set_emptier(empty_free_lists)


@cython.final
@cython.no_gc
cdef class Allocation:
    """Memory in use. Arrays, exports, batches and graphs hold this; once none does, the memory outlives queued work."""

    @property
    def nbytes(self):
        return self.memory.nbytes

    def __dealloc__(self):
        if self.memory is None or self.memory.address == 0:
            return
        if self.memory.source == PINNED and pinned_starts is not None:
            position = bisect_left(pinned_starts, <size_t>self.memory.host)
            del pinned_starts[position], pinned_allocations[position]
        if abandoned():
            return
        try:
            if self.free_list is not None and self.free_list.allocations is not None and not self.is_exported:
                add_to_free_list(self.free_list, self.memory, self.usage)
            elif self.is_spare or self.is_exported or self.memory.source != POOL or not add_to_pool(self):
                dispose(self.memory, self.usage, self.is_exported)
        except RicciError:
            defer(self.memory.device, self.memory, self.memory.nbytes)  # the next call that can raise reports it


cdef bint add_to_pool(Allocation dropped) except -1:
    cdef Allocation spare = Allocation.__new__(Allocation)
    spare.memory, spare.usage, spare.is_spare = dropped.memory, dropped.usage, True
    try:
        if keep_spare(spare.memory.device, spare, spare.usage, spare.memory.nbytes):
            return True
    except RicciError:
        pass
    spare.memory = None
    return False


cdef Allocation reuse(Device device, Timeline timeline, size_t nbytes):
    """Memory from the device's pool that is ready on `timeline`, or None."""
    cdef Allocation allocation = <Allocation>take_spare(device, timeline, nbytes)
    if allocation is not None:
        allocation.is_spare = False
        note_use(allocation.usage, timeline, advance(timeline, launch_flags()), True)
    return allocation


cdef int add_to_free_list(FreeList free_list, MemoryRange memory, Usage usage) except -1:
    cdef Allocation spare = Allocation.__new__(Allocation)
    cdef list kept = free_list.allocations
    spare.memory, spare.usage = memory, usage
    kept.append(spare)
    if len(kept) > MAX_FREE:
        del kept[0]
    return 0


cdef int dispose(MemoryRange memory, Usage usage, bint is_exported) except -1:
    """Arranges for the memory to go when nothing can be using it. It never waits, and disturbs no capture."""
    cdef Device device = memory.device
    cdef StreamHandle stream
    cdef Access access
    cdef bint is_deferred = is_exported or memory.source == PINNED or memory.source == PLAIN
    if is_exported:
        keep_for_capture(device, memory)  # its consumer may have captured work on it
    if is_deferred:
        defer(device, memory, memory.nbytes)
    elif memory.keeper_waits:
        return 0
    elif memory.source == POOL and usage.next is None and usage.timeline is not None:
        stream = stream_of(usage.timeline)
        if stream is not None and stream.runs_now():
            memory.stream = stream
            return 0
    for access in usage.pending():
        if not is_deferred or access.timeline.device is not device:  # any GPU can use pinned memory
            hold(access.timeline, access.used, memory, None)
    return 0


cdef int keep_for_capture(Device device, object resource) except -1:
    """Gives it to the graph that this thread is capturing, if there is one."""
    if (recorder := current_recorder()) is not None:
        recorder.keep(resource)
    cdef StreamHandle stream = captured_stream(device)
    cdef CaptureResources capture = capture_of(stream) if stream is not None else None
    return 0 if capture is None else capture.keep(resource)


cdef Allocation new_allocation(Device device, Source source, size_t nbytes):
    cdef Allocation allocation = Allocation.__new__(Allocation)
    allocation.usage, allocation.memory = Usage.__new__(Usage), MemoryRange.__new__(MemoryRange)
    allocation.memory.device, allocation.memory.source, allocation.memory.nbytes = device, source, nbytes
    return allocation


cdef Allocation borrow(Device device, uint64_t address, size_t nbytes, object keeper, Usage usage):
    """Device memory that lives as long as `keeper`. A module's variables share its `usage`; others pass None."""
    allocation = new_allocation(device, BORROWED, nbytes)
    allocation.memory.address, allocation.memory.keeper = address, keeper
    if usage is not None:
        allocation.usage, allocation.memory.keeper_waits = usage, True
    return allocation


cdef Allocation find_pinned(uint64_t start, uint64_t end):
    """Ricci's own allocation that has these host addresses, or None."""
    cdef Py_ssize_t position = bisect_right(pinned_starts, start) - 1
    if position < 0:
        return None
    cdef Allocation allocation = <Allocation>referent(pinned_allocations[position])
    if allocation is None or end > <size_t>allocation.memory.host + allocation.memory.nbytes:
        return None
    return allocation


cdef CUresult allocate_range(MemoryRange memory, StreamHandle stream) except *:
    cdef CUdeviceptr address = 0
    cdef CUresult code
    with stream.active():
        with nogil:
            if memory.source == POOL:
                code = memory.device.api.cuMemAllocAsync(&address, memory.nbytes, stream.handle)
            else:
                code = memory.device.api.cuMemAlloc(&address, memory.nbytes)
        if code == CUDA_SUCCESS:
            memory.address = address
    return code


def allocate(Device device not None, size_t nbytes):
    """Device memory, ready on the current stream."""
    if nbytes == 0:
        return new_allocation(device, POOL if device.has_pool else PLAIN, 0)
    cdef StreamHandle stream = current_stream(None, device)
    # On a captured stream the memory would belong to the graph, and exist only while that runs.
    allocation = allocate_on(stream if stream.runs_now() else private_stream(device), device, nbytes)
    if (tracer := current_tracer()) is not None:
        tracer.allocated(allocation)
    else:
        keep_for_capture(device, allocation)  # the graph may use the memory by its raw address
    return allocation


cdef Allocation constant(Device device, bytes data):
    """Device memory with these bytes. They go by a private stream, and so may during a capture too."""
    if (tracer := current_tracer()) is not None:  # they may hold addresses, which it could not replace
        tracer.refuse()
    cdef StreamHandle stream = private_stream(device)
    cdef Allocation allocation = allocate_on(stream, device, max(len(data), 1))
    cdef const char* source = data
    cdef size_t nbytes = len(data)
    with stream.active():
        with nogil:
            code = device.api.cuMemcpyHtoDAsync(allocation.memory.address, source, nbytes, stream.handle)
    note_use(allocation.usage, stream.timeline, advance(stream.timeline, launch_flags()), True)
    device.check(code, "Copying to the device")
    return allocation


cdef Allocation allocate_on(StreamHandle stream, Device device, size_t nbytes):
    free_if_due(device)
    cdef Allocation allocation = reuse(device, stream.timeline, nbytes) if stream.is_lasting else None
    if allocation is not None:
        return allocation
    allocation = new_allocation(device, POOL if device.has_pool else PLAIN, nbytes)
    cdef MemoryRange memory = allocation.memory
    memory.stream = private_stream(device)
    code = allocate_range(memory, stream)
    if code == CUDA_ERROR_OUT_OF_MEMORY:
        if FREE_THREADED:
            gc.collect()  # an array that another thread has dropped may otherwise last until its maker next runs
        give_back_memory(device)
        code = allocate_range(memory, stream)
    remedy = None
    if code == CUDA_ERROR_OUT_OF_MEMORY:
        free, total = device.memory_info()
        remedy = f"{free:,} of {total:,} bytes are free. Drop some arrays, or empty your framework's cache."
    if code != CUDA_SUCCESS:
        raise device.driver.error(code, f"Allocating {nbytes:,} bytes on {device}", remedy)
    note_use(allocation.usage, stream.timeline, advance(stream.timeline, launch_flags()), True)
    if not stream.is_lasting:
        stream.mark()
    return allocation


def allocate_pinned(Device device not None, size_t nbytes, bint write_combined):
    """Zeroed host memory that every GPU can address."""
    cdef unsigned flags = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP
    cdef CUdeviceptr address = 0
    cdef void* host = NULL
    cdef CUresult code
    if write_combined:
        flags |= CU_MEMHOSTALLOC_WRITECOMBINED
    allocation = new_allocation(device, PINNED, nbytes)
    if nbytes == 0:
        return allocation
    free_if_due(device)
    with Active(device):
        with nogil:
            code = device.api.cuMemHostAlloc(&host, nbytes, flags)
            if code == CUDA_SUCCESS:
                memset(host, 0, nbytes)
                code = device.api.cuMemHostGetDevicePointer(&address, host, 0)
                if code != CUDA_SUCCESS:
                    device.api.cuMemFreeHost(host)
        if code == CUDA_SUCCESS:
            allocation.memory.host, allocation.memory.address = host, address
            position = bisect_left(pinned_starts, <size_t>host)
            pinned_starts.insert(position, <size_t>host)
            pinned_allocations.insert(position, weak_reference(allocation))
    if code != CUDA_SUCCESS:
        remedy = remedies.for_host_memory() if code == CUDA_ERROR_OUT_OF_MEMORY else None
        raise device.driver.error(code, f"Pinning {nbytes:,} bytes of host memory", remedy)
    keep_for_capture(device, allocation)
    return allocation
