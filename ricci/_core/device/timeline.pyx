"""Streams and events, and how one stream waits for the work on another. docs/internals/ordering.md has the model.

A `StreamHandle` is the right to use a `CUstream` now. A `Timeline` is what Ricci remembers of its own work on that
stream, and stays meaningful after the stream is destroyed.
"""

cimport cython
from libc.stdint cimport UINT64_MAX

from ricci._base.threads cimport forget_weak_entry, make_immortal, referents
from ricci._core.device.device cimport Activation, activate, deactivate
from ricci._core.device.flags cimport launch_flags
from ricci._driver cimport (
    CUDA_ERROR_NOT_READY,
    CUDA_ERROR_OUT_OF_MEMORY,
    CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
    CUDA_SUCCESS,
    CU_EVENT_DISABLE_TIMING,
    CU_STREAM_CAPTURE_STATUS_NONE,
    Api,
    CUdeviceptr,
    CUresult,
    CUstreamCaptureStatus,
    abandoned,
)

from ricci.errors import RicciError

cdef enum:
    MAX_AWAITED = 256  # entries of `Timeline.awaited`; forgetting one costs only a repeated wait

cdef LaunchFlags* flags = launch_flags()
cdef uint64_t serials = 0
cdef dict timelines = {}  # a weak reference to each borrowed stream's timeline, by the stream's context and id


@cython.final
@cython.no_gc
cdef class DeviceState:
    """What Ricci remembers of the work on one device."""


cdef DeviceState new_state(Device device):
    cdef DeviceState state = DeviceState.__new__(DeviceState)
    state.finished = UINT64_MAX if device.driver.is_synchronous else 0
    state.lasting_streams, state.captures = {}, {}
    state.spare_streams, state.holding, state.deferred = [], [], []
    if device.state is None:  # another thread may have got here first
        make_immortal(state)
        device.state = state
    return <DeviceState>device.state


cdef int wait_for_device(Device device, bint spares_captures) except -1:
    """Blocks until all work on the device is over.

    `cuCtxSynchronize` invalidates any capture under way, in any thread. `cuMemFree` waits for the same work, since a
    kernel may be using the memory, and leaves captures alone. So does `cuMemFreeHost`, for when the device is full.
    """
    cdef CUresult code = CUDA_ERROR_OUT_OF_MEMORY
    cdef uint64_t tick = flags.clock
    cdef DeviceState state = state_of(device)
    with Active(device):
        with nogil:
            if spares_captures and not device.driver.is_synchronous:
                code = free_a_byte(device.api)
            if code == CUDA_ERROR_OUT_OF_MEMORY:
                code = device.api.cuCtxSynchronize()
        device.check(code, f"Waiting for {device}")
    state.finished = max(state.finished, tick)
    return 0


cdef CUresult free_a_byte(Api* api) noexcept nogil:
    cdef CUdeviceptr byte = 0
    cdef void* pinned = NULL
    cdef CUresult code = api.cuMemAlloc(&byte, 1)
    if code != CUDA_ERROR_OUT_OF_MEMORY:
        return api.cuMemFree(byte) if code == CUDA_SUCCESS else code
    code = api.cuMemHostAlloc(&pinned, 1, 0)
    return api.cuMemFreeHost(pinned) if code == CUDA_SUCCESS else code


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class EventHandle:
    """A `CUevent` of the primary context, which the streams of green contexts can record too."""

    def __dealloc__(self):
        if self.handle == NULL or abandoned():
            return
        cdef DeviceState state = state_of(self.device)
        if not self.timing and state.spare_event_count < MAX_SPARE_EVENTS:
            state.spare_events[state.spare_event_count] = self.handle
            state.spare_event_count += 1
        else:
            with nogil:
                self.device.api.cuEventDestroy(self.handle)

    cdef int record(self, StreamHandle stream) except -1:
        cdef Activation before
        activate(stream.device, stream.green_context, &before)
        with nogil:
            code = self.device.api.cuEventRecord(self.handle, stream.handle)
        deactivate(stream.device, &before)
        return self.device.check(code, "Recording an event")

    cdef bint passed(self) except -1:
        cdef Activation before
        activate(self.device, NULL, &before)
        code = self.device.api.cuEventQuery(self.handle)
        deactivate(self.device, &before)
        if code != CUDA_ERROR_NOT_READY:
            self.device.check(code, "Querying an event")
        return code == CUDA_SUCCESS

    cdef int synchronize(self) except -1:
        cdef CUresult code
        with Active(self.device):
            with nogil:
                code = self.device.api.cuEventSynchronize(self.handle)
        return self.device.check(code, "Waiting for an event")


cdef EventHandle new_event(Device device, bint timing):
    """Record it before any other use, since it may have had an earlier one."""
    cdef CUevent handle = NULL
    cdef EventHandle event = EventHandle.__new__(EventHandle)
    cdef DeviceState state = state_of(device)
    event.timing = timing
    if state.spare_event_count and not timing:
        state.spare_event_count -= 1
        event.device, event.handle = device, state.spare_events[state.spare_event_count]
        return event
    with Active(device):
        with nogil:
            code = device.api.cuEventCreate(&handle, 0 if timing else CU_EVENT_DISABLE_TIMING)
        device.check(code, "Creating an event")
        event.device, event.handle = device, handle
    return event


cdef void destroy_spare_events(Device device) noexcept:
    cdef DeviceState state = state_of(device)
    while state.spare_event_count:
        state.spare_event_count -= 1
        handle = state.spare_events[state.spare_event_count]
        with nogil:
            device.api.cuEventDestroy(handle)


@cython.final
@cython.no_gc
cdef class Timeline:
    """Ricci's work on one stream. Each piece is known by the tick of the clock at which it was queued."""

    def __dealloc__(self):
        if self.key is not None and timelines is not None:
            forget_weak_entry(timelines, self.key)

    cdef bint is_finished(self, uint64_t tick) noexcept:
        """As far as is known without asking the driver. Captured work is never finished, since it has not run."""
        return not tick or (not self.is_captured and tick <= max(self.finished, state_of(self.device).finished))

    cdef bint is_after(self, Timeline other, uint64_t tick) except -1:
        """Whether work that is queued here now will follow the other's up to `tick`."""
        return other is self or other.is_finished(tick) or tick <= <uint64_t>self.awaited.get(other.serial, 0)

    cdef bint cover(self, uint64_t tick) except -1:
        """Makes `event` follow the work up to `tick`. Returns False if a capture keeps it from being recorded."""
        if self.marked >= tick:
            return True
        cdef StreamHandle stream = stream_of(self)
        if stream is None or not (self.is_captured or stream.runs_now()):
            return False
        stream.mark()
        return True

    cdef bint poll(self, uint64_t tick) except -1:
        """Whether the work up to `tick` is over, as far as the latest event shows."""
        cdef uint64_t marked = self.marked
        cdef EventHandle event = self.event
        if not self.is_finished(tick) and not self.is_captured and marked >= tick and event.passed():
            self.finished = max(self.finished, marked)
        return self.is_finished(tick)

    cdef int finish(self, uint64_t tick) except -1:
        """Blocks until the work up to `tick` is over."""
        if self.is_finished(tick):
            return 0
        if not self.cover(tick):
            return wait_for_device(self.device, True)
        cdef uint64_t marked = self.marked
        cdef EventHandle event = self.event
        event.synchronize()
        self.finished = max(self.finished, marked)
        return 0


cdef CUresult query_capture(StreamHandle stream, CUstreamCaptureStatus* status) except *:
    cdef Activation before
    activate(stream.device, stream.green_context, &before)
    code = stream.device.api.cuStreamIsCapturing(stream.handle, status)
    deactivate(stream.device, &before)
    return code


cdef Timeline new_timeline(Device device):
    global serials
    cdef Timeline timeline = Timeline.__new__(Timeline)
    serials += 1
    timeline.device, timeline.serial, timeline.awaited, timeline.holds = device, serials, {}, []
    return timeline


cdef Timeline timeline_with_key(Device device, object key):
    """The same one for each key, for as long as anything remembers it."""
    cdef Timeline timeline = new_timeline(device), known = <Timeline>referent(timelines.get(key))
    if known is not None:
        return known
    timelines[key], timeline.key = weak_reference(timeline), key
    return timeline


cdef list borrowed_timelines(Device device):
    cdef Timeline timeline
    return [timeline for timeline in referents(timelines) if timeline.device is device]


@cython.final
@cython.no_gc
cdef class StreamHandle:
    """A `CUstream` in a known context.

    An event is recorded on a lasting one only when someone must wait for it, or when this object goes. Any other is
    valid only for the call at hand, which must `mark` it after queuing work.
    """

    def __dealloc__(self):
        if self.timeline is None or self.timeline.stream != <PyObject*>self:
            return
        self.timeline.stream = NULL
        if self.timeline.is_captured:
            return
        forget_weak_entry(state_of(self.device).lasting_streams, <size_t>self.handle)
        if abandoned():
            return
        cdef bint is_captured = False
        try:
            is_captured = self.is_capturing()
            if self.timeline.queued > self.timeline.marked and not self.timeline.is_finished(self.timeline.queued):
                if not is_captured:
                    self.mark()
        except RicciError:
            pass  # whoever needs that event waits for the whole device instead
        if self.is_owned and (self.is_immortal or is_captured):
            state_of(self.device).spare_streams.append((<size_t>self.handle, self.priority, self.is_immortal))
        elif self.is_owned:
            with nogil:
                self.device.api.cuStreamDestroy(self.handle)

    cdef Active active(self):
        """A `with` block for driver calls on this stream."""
        cdef Active block = Active(self.device)
        block.green_context = self.green_context
        return block

    cdef bint is_capturing(self) except -1:
        cdef CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE
        if self.handle != NULL:
            self.device.check(query_capture(self, &status), "Querying a stream")
        return status != CU_STREAM_CAPTURE_STATUS_NONE

    cdef bint is_blocked_by_capture(self) except -1:
        """Whether it is the default stream while a blocking one is being captured. Any use would ruin that capture."""
        cdef CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE
        if self.handle != NULL or self.device.driver.is_synchronous:
            return False
        code = query_capture(self, &status)
        if code != CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
            self.device.check(code, "Querying the default stream")
        return code != CUDA_SUCCESS

    cdef bint runs_now(self) except -1:
        """Whether work that is queued on it would run, with no capture in the way."""
        return not (self.is_capturing() or self.is_blocked_by_capture())

    cdef bint is_idle(self) except -1:
        with self.active():
            code = self.device.api.cuStreamQuery(self.handle)
        if code != CUDA_ERROR_NOT_READY:
            self.device.check(code, "Querying a stream")
        return code == CUDA_SUCCESS

    cdef int mark(self) except -1:
        """Makes the timeline's event follow all the work on this stream so far."""
        cdef Timeline timeline = self.timeline
        cdef EventHandle event = timeline.event
        cdef uint64_t tick = timeline.queued
        if event is None or timeline.event_is_held:
            event = new_event(self.device, False)
        event.record(self)
        if tick >= timeline.marked:  # another thread may have marked a later point meanwhile
            timeline.event_is_held &= event is timeline.event
            timeline.marked = tick
            timeline.event = event
        return 0

    cdef int wait_event(self, EventHandle event) except -1:
        cdef Activation before
        if event.device.api != self.device.api:
            return event.synchronize()
        activate(self.device, self.green_context, &before)
        with nogil:
            code = self.device.api.cuStreamWaitEvent(self.handle, event.handle, 0)
        deactivate(self.device, &before)
        return self.device.check(code, "Making a stream wait")

    cdef int wait(self, Timeline other, uint64_t tick) except -1:
        """Orders this stream's later work after Ricci's on `other`, up to `tick`."""
        cdef Timeline timeline = self.timeline
        if timeline.is_after(other, tick):
            return 0
        # A graph cannot depend on work outside it, so that work must be over before it is replayed.
        if timeline.is_captured != other.is_captured or self.device.driver.is_synchronous or not other.cover(tick):
            return other.finish(tick)
        cdef uint64_t marked = other.marked
        self.wait_event(other.event)
        if len(timeline.awaited) >= MAX_AWAITED:
            timeline.awaited.clear()
        timeline.awaited[other.serial] = marked
        return 0

    cdef int wait_stream(self, StreamHandle other) except -1:
        """Orders this stream's later work after all of the other's so far, whoever queued it."""
        if self.timeline.is_captured != other.timeline.is_captured or other.is_blocked_by_capture():
            return other.drain()
        other.mark()
        return self.wait_event(other.timeline.event)

    cdef int synchronize(self) except -1:
        cdef CUresult code
        cdef uint64_t tick = self.timeline.queued
        with self.active():
            with nogil:
                code = self.device.api.cuStreamSynchronize(self.handle)
        self.device.check(code, "Waiting for a stream")
        self.timeline.finished = max(self.timeline.finished, tick)
        return 0

    cdef int drain(self) except -1:
        """Like `synchronize`, but it also works on a stream that a capture has taken over."""
        return self.synchronize() if self.runs_now() else wait_for_device(self.device, True)
