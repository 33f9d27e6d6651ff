"""Makes a `StreamHandle` for a new stream, or for a handle that someone else made."""

from ricci._base.threads cimport referent, weak_reference
from ricci._core.device.device cimport Active, gpu_of_context
from ricci._core.device.timeline cimport (
    PER_THREAD_STREAM,
    Timeline,
    give_timeline,
    new_timeline,
    state_of,
    timeline_with_key,
)
from ricci._driver cimport CU_STREAM_NON_BLOCKING, CUcontext, CUgreenCtx

from ricci.errors import ArgumentError

cdef list permanent = []


cdef StreamHandle wrap(Device device, CUstream handle):
    cdef StreamHandle stream = StreamHandle.__new__(StreamHandle)
    stream.device, stream.handle = device, handle
    return stream


cdef StreamHandle make_lasting(StreamHandle stream):
    """Returns the one that another thread made first, if one did."""
    cdef Timeline timeline = new_timeline(stream.device)
    cdef StreamHandle known = known_stream(stream.device, stream.handle)
    if known is not None:
        return known
    give_timeline(stream, timeline)
    state_of(stream.device).lasting_streams[<size_t>stream.handle] = weak_reference(stream)
    return stream


cdef StreamHandle default_stream(Device device):
    """The default stream of the device's primary context."""
    if state_of(device).default_stream is None:
        state_of(device).default_stream = lasting_stream(device, NULL, None)
    return state_of(device).default_stream


cdef StreamHandle private_stream(Device device):
    """A stream that nobody captures, and that never waits for another."""
    if state_of(device).private_stream is None:
        stream = new_stream(device, 0)
        if state_of(device).private_stream is None:  # another thread may have got here first
            state_of(device).private_stream = stream
    return state_of(device).private_stream


cdef StreamHandle new_stream(Device device, int priority, bint is_immortal=False):
    """A stream of the primary context that does not synchronize with the default one."""
    cdef StreamHandle stream = take_spare(device, priority, is_immortal) or wrap(device, NULL)
    stream.is_owned, stream.priority, stream.is_immortal = True, priority, is_immortal
    with Active(device):
        if stream.handle == NULL:
            with nogil:
                code = device.api.cuStreamCreateWithPriority(&stream.handle, CU_STREAM_NON_BLOCKING, priority)
            device.check(code, "Creating a stream")
        stream = make_lasting(stream)
    return stream


cdef StreamHandle take_spare(Device device, int priority, bint is_immortal):
    for spare in state_of(device).spare_streams[:]:
        stream = wrap(device, <CUstream><size_t>spare[0])
        if spare[1:] == (priority, is_immortal) and stream.runs_now() and stream.is_idle():
            if spare in state_of(device).spare_streams:  # another thread may have taken it
                state_of(device).spare_streams.remove(spare)
                return stream
    return None


cdef StreamHandle known_stream(Device device, CUstream handle):
    """The lasting stream with this handle, or None."""
    return <StreamHandle>referent(state_of(device).lasting_streams.get(<size_t>handle))


cdef StreamHandle lasting_stream(Device device, CUstream handle, object keeper):
    """A stream that lives as long as `keeper`, or for ever with None. One of a green context is only borrowed."""
    cdef StreamHandle stream = known_stream(device, handle)
    if stream is None:
        stream = wrap(device, NULL) if handle == NULL else locate(device, handle)
    if stream.is_lasting:
        return stream
    if stream.green_context != NULL:  # a green context may be destroyed, with all its streams
        return borrowed_stream(device, handle)
    stream.keeper = keeper
    stream = make_lasting(stream)
    if keeper is None:
        permanent.append(stream)
    return stream


cdef StreamHandle borrowed_stream(Device device, CUstream handle):
    """The stream that a handle means in this thread now, which may be on another GPU than `device`.

    Call it outside `Active` blocks, since a default stream's handle is read in the thread's own context.
    """
    cdef StreamHandle stream
    cdef CUcontext context = NULL
    cdef unsigned long long number = 0
    if device.driver.is_synchronous:
        return known_stream(device, handle) or default_stream(device)
    if <size_t>handle > PER_THREAD_STREAM:
        stream = known_stream(device, handle) or locate(device, handle)
        if stream.is_lasting:
            return stream
    else:
        device.check(device.api.cuCtxGetCurrent(&context), "Finding this thread's context")
        if context == NULL or context == device.context or gpu_of_context() is not device or not is_green(device, NULL):
            context = NULL
        if handle == NULL and context == NULL:
            return default_stream(device)
        stream = wrap(device, handle)
        stream.green_context = context
    if not stream.runs_now():  # asking for its id would invalidate the capture
        stream.timeline = new_timeline(stream.device)
        return stream
    with stream.active():
        device.check(device.api.cuStreamGetId(handle, &number), "Identifying a stream")
    stream.timeline = timeline_with_key(stream.device, (stream.device.slot, <size_t>stream.green_context, number))
    return stream


cdef bint is_green(Device device, CUstream handle) except -1:
    cdef CUgreenCtx green = NULL
    if "cuStreamGetGreenCtx" not in device.driver.missing:
        device.check(device.api.cuStreamGetGreenCtx(handle, &green), "Finding a stream's context")
    return green != NULL


cdef StreamHandle locate(Device device, CUstream handle):
    """Asks the driver which GPU and context a stream belongs to."""
    cdef CUcontext context = NULL
    cdef Active block = Active(device)
    with block:
        device.check(device.api.cuStreamGetCtx(handle, &context), "Finding a stream's context")
    if context == device.context:
        return wrap(device, handle)
    block.green_context = context
    with block:
        owner, green = gpu_of_context(), is_green(device, handle)
    with Active(owner):  # entering it retains its primary context
        if not green and context != owner.context:
            raise ArgumentError(
                f"The stream {<size_t>handle:#x} belongs to a context that its library made for itself, but Ricci "
                "works in the GPU's primary context. Make that library use the primary one."
            )
    stream = known_stream(owner, handle) or wrap(owner, handle)
    stream.green_context = context if green else NULL
    return stream


cdef StreamHandle immortal_follower(StreamHandle stream):
    """A stream that follows Ricci's work on `stream` so far, and that is never destroyed or captured.

    It is for an allocator that will record an event on it at some unknown later time.
    """
    cdef Timeline timeline = stream.timeline
    if timeline.follower is None:
        follower = new_stream(stream.device, 0, True)
        timeline.follower = timeline.follower or follower
    timeline.follower.wait(timeline, timeline.queued)
    return timeline.follower
