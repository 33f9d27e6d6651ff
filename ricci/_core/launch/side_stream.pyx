"""The fast path for PyTorch's tensors on a stream that the user chose, and that is not PyTorch's current one.

It queues the same waits and holds as `ordering`, and only accepts.
"""

from ricci._core.device.flags cimport LaunchFlags, launch_flags
from ricci._core.device.frameworks cimport Framework
from ricci._core.device.handles cimport known_stream
from ricci._core.device.holds cimport Span, hold, release_finished, sorted_spans
from ricci._core.device.stream cimport Choice, find_plain_choice
from ricci._core.device.timeline cimport StreamHandle, advance, state_of
from ricci._core.launch.fast_path cimport FAST_PARAMETERS, ArrayArgument
from ricci._core.launch.sequence cimport call_driver
from ricci._core.memory.adapters.cupy cimport read_cupy_stream
from ricci._core.memory.dlpack cimport item_bytes
from ricci._core.memory.one_stream cimport ask_table
from ricci._core.memory.tensors cimport PlainTensor, read_plain_tensor
from ricci._driver cimport CUDA_SUCCESS, CUcontext, CUstream, is_known_uncaptured

cdef LaunchFlags* flags = launch_flags()


cdef bint launch_on_side_stream(
    PackedCall* call, Device device, object stream, CUfunction function, Shape* shape, str name
) except -1:
    """`stream` is the launcher's. Returns False, with nothing queued, for any other call."""
    cdef CUstream torchs = NULL, cupys = NULL
    cdef CUcontext context = NULL
    cdef Choice choice
    cdef ArrayArgument* argument
    if call.exchange == NULL or call.exchange != flags.torch_exchange or call.has_own_arrays or flags.sanitizers:
        return False
    read_cupy_stream(device.index, &cupys)
    if not (ask_table(call.exchange, device, &torchs) and find_plain_choice(stream, device, &choice)):
        return False
    if not choice.is_made or choice.handle == torchs:
        return False
    cdef StreamHandle side = known_stream(device, choice.handle), home = known_stream(device, torchs)
    device.api.cuCtxGetCurrent(&context)
    if side is None or home is None or side.handle == NULL or context != device.context:
        return False
    if side.is_capturing() or not (home.runs_now() and is_known_uncaptured(device.api, cupys)):
        return False
    spans = spans_of(call)
    release_finished(device)
    cdef list holding = state_of(device).holding
    if spans is None or len(holding) > 1 or (holding and holding[0] is not side.timeline):
        return False

    side.wait_stream(home)
    with nogil:
        code = call_driver(device.api, function, shape, side.handle, call.pointers, 1)
    if code != CUDA_SUCCESS:
        raise device.driver.error(code, f"Launching {name}")
    cdef Framework torch = <Framework>call.framework
    cdef list kept = []
    tick = advance(side.timeline, flags)
    try:
        for argument in call.arrays[:call.count]:
            kept.append(torch.keep(<object>argument.array, side, False))
            if argument.written:
                torch.mark_written(<object>argument.array)
    finally:
        hold(side.timeline, tick, kept, spans)
    return True


cdef bytes spans_of(PackedCall* call):
    """None unless all the tensors are contiguous."""
    cdef Span[FAST_PARAMETERS] spans
    cdef PlainTensor tensor
    cdef Py_ssize_t index, axis
    if call.count > FAST_PARAMETERS:
        return None
    for index in range(call.count):
        if not (read_plain_tensor(call.exchange, call.arrays[index].array, &tensor) and tensor.is_contiguous):
            return None
        nbytes = <size_t>item_bytes(tensor.dlpack.dtype)
        for axis in range(tensor.dlpack.ndim):
            nbytes *= tensor.dlpack.shape[axis]
        spans[index] = Span(tensor.address, tensor.address + nbytes, call.arrays[index].written)
    return sorted_spans(spans, call.count)
