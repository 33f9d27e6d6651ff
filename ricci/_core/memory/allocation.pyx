"""Memory that Ricci owns, and the part of `Array` that the compiled core reads."""

import weakref

cimport cython
from cpython.object cimport PyObject
from libc.string cimport memset

from ricci._core.device.capture cimport give_to_capture
from ricci._core.device.device cimport Active
from ricci._core.device.disposal cimport captured_queue, free_if_many, may_be_capturing, retire, retire_or_give
from ricci._driver cimport (
    CU_MEMHOSTALLOC_DEVICEMAP,
    CU_MEMHOSTALLOC_PORTABLE,
    CU_MEMHOSTALLOC_WRITECOMBINED,
    CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_SUCCESS,
    CUdeviceptr,
    CUresult,
    abandoned,
    is_known_uncaptured,
)
from ricci._core.device.lifetime cimport release_finished
from ricci._core.device.queue cimport is_barred, private_queue, same_queue
from ricci._core.device.stream cimport current_queue

from ricci import _remedies
from ricci.errors import ArgumentError, RicciError


cdef extern from "Python.h":
    Py_ssize_t Py_REFCNT(PyObject* value)


cdef enum:
    MOST_SPARES = 2  # of one form: a loop holds one result while it makes the next

cdef object all_spares = weakref.WeakValueDictionary()


@cython.final
@cython.no_gc
cdef class Block:
    """A range of memory that is freed when this object is dropped."""

    def __dealloc__(self):
        if self.address == 0 or self.source == BORROWED or abandoned():
            return
        try:
            with Active(self.device):
                if give_back(self) == CUDA_SUCCESS:
                    self.address = 0
        except RicciError:
            pass
        if self.address and not self.is_last_try:
            # As when its stream was destroyed. If the context is lost instead, no wait succeeds and this never runs.
            self.device.retired.append(last_try(self))


cdef CUresult give_back(Block block) noexcept:
    with nogil:
        if block.source == POOL:
            return block.device.api.cuMemFreeAsync(block.address, block.queue.handle)
        if block.source == PLAIN:
            return block.device.api.cuMemFree(block.address)
        return block.device.api.cuMemFreeHost(block.host)


cdef Block last_try(Block block):
    """A new owner for memory that could not be freed."""
    cdef Block heir = Block.__new__(Block)
    heir.device, heir.source, heir.address, heir.host = block.device, block.source, block.address, block.host
    heir.queue, heir.is_last_try = <Queue>block.device.private_queue, True
    return heir


@cython.final
@cython.no_gc
cdef class Spares:
    """Dropped allocations of one size, kept for reuse."""

    def __cinit__(self):
        self.allocations = []
        all_spares[id(self)] = self


cdef int free_spares() except -1:
    cdef Spares spares
    for reference in all_spares.valuerefs():
        spares = reference()
        if spares is not None and spares.allocations:
            spares.allocations = []
    return 0


@cython.final
@cython.no_gc
cdef class Allocation:
    """A block in use: it knows the last stream that used it, and outlives the work queued there."""

    def __dealloc__(self):
        if self.block is None or self.block.address == 0 or abandoned():
            return
        cdef bint is_shared = self.exported or Py_REFCNT(<PyObject*>self.block) > 1  # as with a captured graph
        try:
            if self.block.source == BORROWED:
                if self.block.queue is not None and (self.exported or not same_queue(self.last, self.block.queue)):
                    retire_or_give(self.block.device, self.block, self.block.nbytes)
            elif self.spares is None or is_shared or not keep_spare(self.spares, self.block, self.last):
                dispose(self.block, self.last, self.exported)
        except RicciError:
            self.block.device.retired.append(self.block)  # the next call that can raise reports a broken device

    cdef int move_to(self, Queue queue) except -1:
        """Orders `queue` after the last use, and remembers it as the next."""
        cdef Queue last = self.last
        if last is not None and not same_queue(last, queue):
            queue.wait_for(last)
        self.last = queue
        return 0


cdef bint keep_spare(Spares spares, Block block, Queue last) except -1:
    if spares.allocations is None or last is None or not last.durable:
        return False
    if not is_known_uncaptured(block.device.api, last.handle):
        return False
    cdef Allocation spare = Allocation.__new__(Allocation)
    cdef list kept = spares.allocations
    spare.block, spare.last = block, last
    kept.append(spare)
    if len(kept) > MOST_SPARES:
        del kept[0]
    return True


cdef int dispose(Block block, Queue last, bint exported) except -1:
    cdef Device device = block.device
    if device.is_reference and block.source == POOL:
        return 0  # nothing is ever left running there
    if last is not None and last.durable and give_to_capture(last, block, block.nbytes):
        return 0
    if block.source == POOL and not exported:
        if last.durable and not last.capturing() and (last.handle != NULL or not may_be_capturing(device)):
            block.queue = last
            return 0
    elif last is not None and last.device is not device:
        return retire(last.device, block, block.nbytes)  # pinned memory, last used by another GPU
    return retire_or_give(device, block, block.nbytes) if exported else retire(device, block, block.nbytes)


cdef Allocation new_allocation(Device device, Source source, size_t nbytes):
    cdef Allocation allocation = Allocation.__new__(Allocation)
    allocation.block = Block.__new__(Block)
    allocation.block.device = device
    allocation.block.source = source
    allocation.block.nbytes = nbytes
    return allocation


cdef Allocation borrow(Device device, uint64_t address, size_t nbytes, object keeper):
    """Device memory that lives as long as `keeper`."""
    allocation = new_allocation(device, BORROWED, nbytes)
    allocation.block.address = address
    allocation.block.keeper = keeper
    return allocation


cdef CUresult take(Block block, Queue queue) noexcept:
    cdef CUdeviceptr address = 0
    cdef CUresult code
    with nogil:
        if block.source == POOL:
            code = block.device.api.cuMemAllocAsync(&address, block.nbytes, queue.handle)
        else:
            code = block.device.api.cuMemAlloc(&address, block.nbytes)
    if code == CUDA_SUCCESS:
        block.address = address
    return code


def allocate(Device device not None, size_t nbytes):
    """Device memory, ready on the current stream."""
    allocation = new_allocation(device, POOL if device.has_pool else PLAIN, nbytes)
    if nbytes == 0:
        return allocation
    queue = current_queue(None, device)
    with Active(device):
        release_finished(device)
        if device.kept_by_graphs:
            free_if_many(device)
        allocation.block.queue = private_queue(device)
        # On a captured stream the memory would belong to the graph, and exist only while that runs.
        allocation.last = allocation.block.queue if queue.capturing() or is_barred(queue) else queue
        code = take(allocation.block, allocation.last)
        if code == CUDA_ERROR_OUT_OF_MEMORY and not may_be_capturing(device):
            free_spares()
            device.wait()
            allocation.block.queue.drain()
            code = take(allocation.block, allocation.last)
        remedy = None
        if code == CUDA_ERROR_OUT_OF_MEMORY:
            free, total = device.memory_info()
            remedy = f"{free:,} of {total:,} bytes are free. Drop some arrays, or empty your framework's cache."
        if code != CUDA_SUCCESS:
            raise device.driver.error(code, f"Allocating {nbytes:,} bytes on {device}", remedy)
        if allocation.last is not queue:
            give_to_capture(queue, allocation.block, nbytes)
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
    with Active(device):
        with nogil:
            code = device.api.cuMemHostAlloc(&host, nbytes, flags)
            if code == CUDA_SUCCESS:
                memset(host, 0, nbytes)
                code = device.api.cuMemHostGetDevicePointer(&address, host, 0)
                if code != CUDA_SUCCESS:
                    device.api.cuMemFreeHost(host)
        if code == CUDA_SUCCESS:
            allocation.block.host, allocation.block.address = host, address
    if code != CUDA_SUCCESS:
        remedy = _remedies.for_host_memory() if code == CUDA_ERROR_OUT_OF_MEMORY else None
        raise device.driver.error(code, f"Pinning {nbytes:,} bytes of host memory", remedy)
    queue = captured_queue(device)
    if queue is not None:
        give_to_capture(queue, allocation.block, nbytes)
    return allocation


cdef class ArrayBase:
    """A C-contiguous window on an allocation."""

    def __cinit__(self, allocation=None, size_t offset=0, tuple shape=(), dtype=None, uint32_t code=0, *rest):
        if not isinstance(allocation, Allocation):
            raise ArgumentError("An Array cannot be made directly. Use ricci.array, ricci.empty or ricci.zeros.")
        self.allocation = allocation
        self.device = self.allocation.block.device
        self.address = self.allocation.block.address + offset
        self.shape = shape
        self.dtype = dtype
        self.code = code
        self.pinned = self.allocation.block.source == PINNED
        self.itemsize = dtype.itemsize
        nbytes = dtype.itemsize
        for extent in shape:
            nbytes *= extent
        self.nbytes = nbytes

    cdef Allocation open_allocation(self):
        if self.allocation is None:
            raise ArgumentError("This Array is closed. Make a new one.")
        return self.allocation

    cdef int64_t host_address(self) except -1:
        cdef Block block = self.open_allocation().block
        return <int64_t>block.host + (self.address - block.address) if block.host != NULL else self.address

    @property
    def ptr(self):
        """The address that kernels use."""
        self.open_allocation()
        return self.address

    @property
    def _closed(self):
        return self.allocation is None

    @property
    def _is_pinned(self):
        return self.open_allocation().block.source == PINNED

    @property
    def _on_host(self):
        return self._is_pinned or self.device.is_reference

    def _verify(self):
        check = self.open_allocation().check
        if check is not None:
            check()

    def _window(self, size_t offset, tuple shape):
        allocation = self.open_allocation()
        return type(self)(allocation, self.address - allocation.block.address + offset, shape, self.dtype, self.code)

    def close(self):
        """Gives the memory up. It is freed once queued work, views and exports are done with it."""
        self.allocation = None
