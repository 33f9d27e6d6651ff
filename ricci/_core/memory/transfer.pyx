"""Copies and fills, ordered like launches."""

from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy

from ricci._core.memory.allocation cimport ArrayBase
from ricci._core.device.device cimport Active, Device
from ricci._driver cimport (
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
    CUDA_SUCCESS,
    Api,
    CUpointer_attribute,
    CUresult,
    CUstream,
)
from ricci._core.device.lifetime cimport release_finished
from ricci._core.memory.operands cimport Operands, add_operand, drop_operands, order_after, order_before, start_operands
from ricci._core.device.queue cimport Queue
from ricci._core.memory.views cimport (
    FORM_ARRAY,
    FORM_EXCHANGE,
    FORM_OLD_TORCH,
    FORM_OTHER,
    FORM_STRIDED,
    Reader,
    Strided,
    View,
    find_reader,
    read_array,
)

from ricci.errors import ArgumentError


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
    # A launch looks for these only where there are signs of them, but a copy has the time.
    if reader.form in (FORM_EXCHANGE, FORM_OLD_TORCH) and hasattr(value, "is_neg") and value.is_neg():
        raise ArgumentError(f"{label}: this view is lazily negated. Pass .resolve_neg().")
    if type(value).__name__ == "MaskedArray":
        raise ArgumentError(f"{label}: the mask of a masked array would be lost. Pass .filled(value).")
    found.array, found.label = value, label
    if reader.form == FORM_ARRAY:
        found.shape = (<ArrayBase>value).shape
    else:
        found.shape = tuple([found.view.shape[axis] for axis in range(found.view.ndim)])
    return found


cdef class Ordered:
    """A `with` block for work on device arrays. It yields once `queue` may use them."""

    cdef Operands operands
    cdef Active active
    cdef Device device
    cdef Queue queue
    cdef tuple arrays

    def __cinit__(self, Device device, *arrays):
        cdef Found found
        start_operands(&self.operands, None)
        self.device, self.arrays = device, arrays
        for found in arrays:
            add_operand(&self.operands, &found.view, found.keeper, NULL, found.label)

    def __dealloc__(self):
        drop_operands(&self.operands)

    def __enter__(self):
        self.active = Active(self.device)
        self.active.__enter__()
        try:
            self.queue = order_before(&self.operands, self.device)
        except BaseException:
            self.active.__exit__(None, None, None)
            raise

    def __exit__(self, kind, error, traceback):
        try:
            order_after(&self.operands, self.queue)
        finally:
            self.active.__exit__(None, None, None)

    cdef int refuse_capture(self, str what) except -1:
        if self.queue.capturing():
            raise ArgumentError(f"{what} cannot be captured in a graph. Do it before or after the capture.")
        return 0


def copy_on_device(Found target not None, Found source not None):
    """Both are contiguous, of one size, and addressable by one device."""
    cdef CUresult code
    cdef Ordered work = Ordered(source.device if target.array._is_pinned else target.device, source, target)
    if target.view.empty:
        return
    with work:
        with nogil:
            code = work.device.api.cuMemcpyAsync(
                target.view.address, source.view.address, target.view.high, work.queue.handle)
        work.device.check(code, "Copying on the device")


def upload(Found target not None, size_t host):
    """The host memory may be reused as soon as this returns."""
    cdef CUpointer_attribute question = CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    cdef int memory_type = 0
    cdef void* answer = &memory_type
    cdef CUresult code
    cdef Ordered work = Ordered(target.device, target)
    cdef Api* api = work.device.api
    if target.view.empty:
        return
    with work:
        work.refuse_capture("A copy from the host")
        with nogil:
            code = api.cuMemcpyHtoDAsync(target.view.address, <void*>host, target.view.high, work.queue.handle)
            # Pageable memory has been staged by now, but pinned or managed memory is read later.
            if not code and (api.cuPointerGetAttributes(1, &question, &answer, host) or memory_type):
                code = api.cuStreamSynchronize(work.queue.handle)
        work.device.check(code, "Copying to the device")


def download(size_t host, Found source not None):
    """Copies the source's whole span, and waits."""
    cdef CUresult code
    cdef Ordered work = Ordered(source.device, source)
    cdef Api* api = work.device.api
    if source.view.empty:
        return
    with work:
        work.refuse_capture("A copy to the host")
        with nogil:
            code = api.cuMemcpyDtoHAsync(
                <void*>host, source.view.address + source.view.low, source.view.high - source.view.low,
                work.queue.handle)
            if code == CUDA_SUCCESS:
                code = api.cuStreamSynchronize(work.queue.handle)
        work.device.check(code, "Copying to the host")
    release_finished(work.device)


def fill(Found target not None, bytes element not None):
    cdef const char* pattern = element
    cdef size_t size = len(element)
    cdef CUresult code
    cdef Ordered work = Ordered(target.device, target)
    if target.view.empty:
        return
    for period in (1, 2, 4):
        if element == element[:period] * (size // period) and target.view.address % period == 0:
            size = period
            break
    with work:
        with nogil:
            code = repeat_pattern(
                work.device.api, target.view.address, target.view.high, pattern, size, work.queue.handle)
        work.device.check(code, "Filling an array")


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
