"""Copies and fills, ordered like launches."""

cimport cython
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy

from ricci._core.device.device cimport Active, Device, started_gpus
from ricci._core.device.frameworks cimport Framework
from ricci._core.device.recorder cimport current_recorder
from ricci._core.device.stream cimport release_holds
from ricci._core.device.timeline cimport StreamHandle
from ricci._core.memory.allocation cimport constant
from ricci._core.memory.array cimport ArrayBase
from ricci._core.memory.operands cimport Operands, add_operand, drop_operands, lend_operands, start_operands
from ricci._core.memory.ordering cimport HOST_COPY, KERNEL, Purpose, Work, begin_work, wait_on_host
from ricci._core.memory.views cimport (
    FORM_ARRAY,
    FORM_OTHER,
    FORM_STRIDED,
    OWN,
    Reader,
    Strided,
    View,
    find_reader,
    read_array,
)
from ricci._driver cimport CUDA_SUCCESS, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, Api, CUpointer_attribute, CUresult, CUstream

from ricci import dtypes


cdef class Found:
    """An array as read at one moment."""

    cdef View view
    cdef object keeper
    cdef str label
    cdef readonly object array
    cdef readonly tuple shape

    @property
    def device(self):
        """None for another library's host memory."""
        return None if self.view.device == NULL else <object>self.view.device

    @property
    def address(self):
        return self.view.address

    @property
    def code(self):
        return self.view.dtype

    @property
    def contiguous(self):
        return self.view.contiguous

    @property
    def readonly(self):
        return self.view.readonly

    @property
    def is_pinned(self):
        """Whether it is one of Ricci's own pinned arrays."""
        return self.view.origin == OWN and (<ArrayBase>self.array).pinned

    @property
    def strides(self):
        """In bytes; None if contiguous."""
        return None if self.view.contiguous else tuple([self.view.strides[axis] for axis in range(self.view.ndim)])

    @property
    def span(self):
        """The offsets from `address` of the first byte, and of the one after the last."""
        return self.view.low, self.view.high


def find_array(value, str label):
    """A `Found`, or None if `value` is not an array."""
    cdef Reader reader
    find_reader(value, &reader)
    if reader.form == FORM_STRIDED:
        return find_array((<Strided>value).array, label)
    if reader.form >= FORM_OTHER:
        return None
    cdef Found found = Found()
    found.keeper = read_array(value, &reader, &found.view, None, label)
    found.array, found.label = value, label
    if reader.form == FORM_ARRAY:
        found.shape = (<ArrayBase>value).shape
    else:
        found.shape = tuple([found.view.shape[axis] for axis in range(found.view.ndim)])
    return found


@cython.final
cdef class Transfer:
    """A `with` block for a copy or a fill. Inside it, `stream` may use the arrays."""

    cdef Operands operands
    cdef Purpose purpose
    cdef Device device
    cdef Work work
    cdef StreamHandle stream
    cdef Active active
    cdef object loans  # the driver's, from before

    def __cinit__(self, Device device, Found source, Found target, Purpose purpose):
        start_operands(&self.operands, None)
        self.device, self.purpose = device, purpose
        if source is not None:
            add_found(&self.operands, source, False)
        if target is not None:
            add_found(&self.operands, target, True)

    def __dealloc__(self):
        drop_operands(&self.operands)

    def __enter__(self):
        self.work = begin_work(&self.operands, self.device, self.purpose)
        self.stream, self.active = self.work.stream, self.work.stream.active()
        self.active.__enter__()
        if self.device.driver.wants_extents:  # an Array may view another library's memory
            self.loans = self.device.driver.loans
            lend_operands(&self.operands, self.device)

    def __exit__(self, kind, error, traceback):
        try:
            if self.device.driver.wants_extents:
                self.device.driver.loans = self.loans
            self.active.__exit__(None, None, None)
        finally:
            self.work.finish()


cdef inline int add_found(Operands* operands, Found found, bint written) except -1:
    return add_operand(operands, &found.view, found.array, found.keeper, NULL, found.label, written)


cdef bint is_known_to_driver(uint64_t host) except -1:
    """Whether host memory is pinned or managed, so that a GPU may be using it."""
    cdef CUpointer_attribute question = CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    cdef int memory_type = 0
    cdef void* answer = &memory_type
    cdef list gpus = started_gpus()
    # It fails in a forked child, where no GPU can be using anything.
    return gpus and not (<Device>gpus[0]).api.cuPointerGetAttributes(1, &question, &answer, host) and memory_type


def has_started_gpus():
    """A quick test of whether `ready_on_host` could have anything to wait for."""
    return len(started_gpus()) != 0


def ready_on_host(Found found not None, bint writes):
    """Blocks until the CPU may read, or write, an array in host memory. Autograd is told of a write."""
    cdef Operands operands
    if found.view.empty:
        return
    if found.view.origin == OWN or is_known_to_driver(found.view.address):
        start_operands(&operands, None)
        try:
            add_found(&operands, found, writes)
            wait_on_host(&operands)
        finally:
            drop_operands(&operands)
    if writes and found.view.framework != NULL:
        (<Framework>found.view.framework).mark_written(found.array)


def copy_on_device(Found target not None, Found source not None):
    """Both are contiguous, of one size, and addressable by one device."""
    cdef CUresult code
    cdef Transfer copy = Transfer(source.device if target.is_pinned else target.device, source, target, KERNEL)
    if target.view.empty:
        return
    with copy:
        with nogil:
            code = copy.device.api.cuMemcpyAsync(
                target.view.address, source.view.address, target.view.high, copy.stream.handle)
        copy.device.check(code, "Copying on the device")


def upload(Found target not None, size_t host):
    """The host memory may be reused as soon as this returns."""
    cdef CUresult code
    cdef Transfer copy = Transfer(target.device, None, target, HOST_COPY)
    if target.view.empty:
        return
    with copy:
        with nogil:
            code = copy.device.api.cuMemcpyHtoDAsync(
                target.view.address, <void*>host, target.view.high, copy.stream.handle)
        copy.device.check(code, "Copying to the device")
    if is_known_to_driver(host):  # pageable memory has been staged by now, but this is read later
        copy.stream.synchronize()


def download(size_t host, Found source not None):
    """Copies the source's whole span, and waits."""
    cdef CUresult code
    cdef Transfer copy = Transfer(source.device, source, None, HOST_COPY)
    if source.view.empty:
        return
    with copy:
        with nogil:
            code = copy.device.api.cuMemcpyDtoHAsync(
                <void*>host, source.view.address + source.view.low, source.view.high - source.view.low,
                copy.stream.handle)
        copy.device.check(code, "Copying to the host")
    copy.stream.synchronize()
    release_holds(copy.device)


def constant_array(Device device not None, bytes data not None):
    """Bytes on the device, for a kernel to read. It works during a capture too."""
    return ArrayBase(constant(device, data), 0, (len(data),), dtypes.to_numpy("uint8"), dtypes.BY_NAME["uint8"].code)


def fill(Found target not None, bytes element not None):
    cdef const char* pattern = element
    cdef size_t size = len(element)
    cdef CUresult code
    cdef Transfer filling = Transfer(target.device, None, target, KERNEL)
    if target.view.empty:
        return
    if current_recorder() is not None:
        return current_recorder().fill(target, element)
    for period in (1, 2, 4):
        if element == element[:period] * (size // period) and target.view.address % period == 0:
            size = period
            break
    with filling:
        with nogil:
            code = repeat_pattern(
                filling.device.api, target.view.address, target.view.high, pattern, size, filling.stream.handle)
        filling.device.check(code, "Filling an array")


cdef CUresult repeat_pattern(
    Api* api, uint64_t address, size_t nbytes, const char* pattern, size_t size, CUstream stream
) noexcept nogil:
    cdef uint32_t word = 0
    cdef size_t done = 0, step
    cdef CUresult code = CUDA_SUCCESS
    if size in (1, 2, 4) and address % size == 0:
        memcpy(&word, pattern, size)
        if size == 4:
            return api.cuMemsetD32Async(address, word, nbytes // 4, stream)
        if size == 2:
            return api.cuMemsetD16Async(address, word, nbytes // 2, stream)
        return api.cuMemsetD8Async(address, word, nbytes, stream)
    # The driver has no wider fill: write one element, then keep doubling what is there.
    while done < size and code == CUDA_SUCCESS:
        step = 4 if size - done >= 4 and address % 4 == 0 else 1
        code = repeat_pattern(api, address + done, step, pattern + done, step, stream)
        done += step
    while done < nbytes and code == CUDA_SUCCESS:
        step = min(done, nbytes - done)
        code = api.cuMemcpyAsync(address + done, address, step, stream)
        done += step
    return code
