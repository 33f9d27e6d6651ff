# The fast half of ordering: recognizes that everything is on one stream that is not being captured, so that there is
# nothing to wait for or to hold. Like `fast_path.pxd` it only accepts, and `ordering` handles all the rest.

from cpython.exc cimport PyErr_Clear
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from ricci._core.device.device cimport Device
from ricci._core.device.flags cimport LaunchFlags
from ricci._core.device.frameworks cimport Framework
from ricci._core.device.handles cimport known_stream
from ricci._core.device.stream cimport is_in_stream_block
from ricci._core.device.timeline cimport StreamHandle, Timeline, canonical, state_of
from ricci._core.device.usage cimport Usage, is_ready, is_shared, note_use
from ricci._core.memory.adapters.cupy cimport read_cupy_stream
from ricci._core.memory.adapters.torch cimport torch_has_started
from ricci._core.memory.allocation cimport Allocation
from ricci._core.memory.dlpack cimport DL_CUDA, Exchange
from ricci._core.memory.donors cimport is_plainly_in_place
from ricci._driver cimport CUcontext, CUstream, is_known_uncaptured


cdef struct OneStream:
    CUstream handle
    PyObject* timeline  # borrowed; NULL until `find_timeline`
    bint is_current_for_all  # it is the current stream of PyTorch and of CuPy, where they are in use


cdef inline bint find_one_stream(OneStream* found, LaunchFlags* flags, Device device, Exchange* exchange) except -1:
    """`exchange` is the table of the call's tensors, or NULL."""
    cdef CUcontext context = NULL
    cdef CUstream cupys = NULL
    cdef void* handle = NULL
    # Asking CuPy and PyTorch may let other threads run, so it comes before the checks that they could spoil.
    cdef bint has_cupy = read_cupy_stream(device.index, &cupys)
    if flags.torch_exchange != NULL or torch_has_started():
        if flags.torch_exchange == NULL or (exchange != NULL and exchange != flags.torch_exchange):
            return False
        exchange = <Exchange*>flags.torch_exchange
    device.api.cuCtxGetCurrent(&context)
    if context != device.context or state_of(device).holding or (flags.stream_blocks and is_in_stream_block()):
        return False
    if exchange != NULL and exchange.current_stream(DL_CUDA, device.index, &handle) != 0:
        PyErr_Clear()
        return False
    found.handle = canonical(<size_t>handle)
    found.timeline = NULL
    found.is_current_for_all = not has_cupy or cupys == found.handle
    return is_known_uncaptured(device.api, found.handle) and (
        found.is_current_for_all or is_known_uncaptured(device.api, cupys)
    )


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
