# The fast half of ordering: recognizes that everything is on one stream that is not being captured, so that there is
# nothing to wait for or to hold. Like `fast_path.pxd` it only accepts, and `ordering` handles all the rest.

from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from ricci._core.device.device cimport Device
from ricci._core.device.flags cimport LaunchFlags
from ricci._core.device.frameworks cimport Framework
from ricci._core.device.handles cimport known_stream
from ricci._core.device.stream cimport Choice, find_plain_choice
from ricci._core.device.timeline cimport Timeline, canonical, state_of
from ricci._core.device.usage cimport Usage, is_ready, is_shared, note_use
from ricci._core.memory.adapters.cupy cimport read_cupy_stream
from ricci._core.memory.adapters.torch cimport torch_has_started
from ricci._core.memory.allocation cimport Allocation
from ricci._core.memory.dlpack cimport DL_CUDA, Exchange, forget_error
from ricci._core.memory.donors cimport is_plainly_in_place
from ricci._driver cimport CUcontext, CUstream, is_known_uncaptured


cdef struct OneStream:
    CUstream handle
    PyObject* timeline  # borrowed; NULL until `find_timeline`
    bint is_current_for_all  # it is the current stream of PyTorch and of CuPy, where they are in use


cdef inline bint find_one_stream(
    OneStream* found, LaunchFlags* flags, Device device, Exchange* exchange, object stream
) except -1:
    """`exchange` is the table of the call's tensors, or NULL. `stream` is the user's choice, from `read_stream`."""
    cdef CUcontext context = NULL
    cdef CUstream cupys = NULL, torchs = NULL
    cdef Choice choice
    # Asking CuPy and PyTorch may let other threads run, so it comes before the checks that they could spoil.
    cdef bint has_cupy = read_cupy_stream(device.index, &cupys)
    cdef bint has_torch = flags.torch_exchange != NULL or torch_has_started()
    if has_torch and not ask_table(<Exchange*>flags.torch_exchange, device, &torchs):
        return False
    found.handle, found.timeline = cupys if exchange == flags.cupy_exchange else torchs, NULL
    if exchange != NULL and exchange != flags.torch_exchange and exchange != flags.cupy_exchange:
        if not ask_table(exchange, device, &found.handle):
            return False
    if stream is not None or flags.stream_blocks | flags.recorders | flags.sanitizers:
        if (flags.sanitizers and not device.driver.wants_extents) or not find_plain_choice(stream, device, &choice):
            return False
        if choice.is_made and exchange != NULL and choice.handle != found.handle:
            return False
        if choice.is_made:
            found.handle = choice.handle
    device.api.cuCtxGetCurrent(&context)
    if context != device.context or state_of(device).holding or not is_known_uncaptured(device.api, found.handle):
        return False
    found.is_current_for_all = (not has_cupy or cupys == found.handle) and (not has_torch or torchs == found.handle)
    return found.is_current_for_all or (
        is_known_uncaptured(device.api, cupys) and is_known_uncaptured(device.api, torchs)
    )


cdef inline bint ask_table(Exchange* exchange, Device device, CUstream* stream) noexcept:
    cdef void* handle = NULL
    if exchange == NULL or exchange.current_stream(DL_CUDA, device.index, &handle) != 0:
        forget_error()
        return False
    stream[0] = canonical(<size_t>handle)
    return True


cdef inline bint find_timeline(OneStream* found, Device device) except -1:
    """For work that Ricci must remember, which that on tensors alone is not. Only a lasting stream has one."""
    stream = state_of(device).default_stream if found.handle == NULL else known_stream(device, found.handle)
    if stream is None:
        return False
    found.timeline = <PyObject*>stream.timeline
    return True


cdef inline bint is_on(OneStream* stream, Usage usage, bint writes) noexcept:
    """Whether Ricci's own memory needs no wait there."""
    return is_ready(usage, stream.timeline, writes) and (
        not is_shared(usage) or (stream.is_current_for_all and not usage.has_immutable_consumer)
    )


cdef inline bint is_allocation_on(OneStream* stream, PyObject* allocation, bint writes) noexcept:
    return is_on(stream, (<Allocation>allocation).usage, writes) and (
        (<Allocation>allocation).framework is None
        or (stream.is_current_for_all and is_plainly_in_place(<Allocation>allocation))
    )


cdef inline int note_allocation(PyObject* allocation, Timeline timeline, uint64_t tick, bint writes) except -1:
    if writes and (<Allocation>allocation).framework is not None:
        (<Framework>(<Allocation>allocation).framework).mark_written((<Allocation>allocation).donor)
    return note_use((<Allocation>allocation).usage, timeline, tick, writes)
