"""`Stream` and `Event`, and the rule that picks a stream."""

cimport cython

from ricci._base.threads cimport hold_core_lock, referents
from ricci._core.device.context_stack cimport ContextStack, new_context_stack
from ricci._core.device.device cimport Active, current, device_blocks, gpu
from ricci._core.device.flags cimport launch_flags
from ricci._core.device.frameworks cimport all_frameworks
from ricci._core.device.handles cimport borrowed_stream, default_stream, known_stream, new_stream
from ricci._core.device.holds cimport release_finished
from ricci._core.device.recorder cimport current_recorder, join_recorded
from ricci._core.device.timeline cimport PER_THREAD_STREAM, canonical, new_event, same_stream, state_of
from ricci._driver cimport is_known_uncaptured

from ricci._base.values import as_integer, flag
from ricci._base.wording import describe
from ricci.errors import ArgumentError


cdef extern from *:
    """
    #define ricci_load_stream(owner) RICCI_LOAD(owner, stream)
    #define ricci_store_stream(owner, value) RICCI_STORE(owner, stream, value)
    """
    StreamHandle load_stream "ricci_load_stream"(Stream owner)
    int store_stream "ricci_store_stream"(Stream owner, StreamHandle stream) except -1


cdef ContextStack blocks = new_context_stack("ricci.stream", &launch_flags().stream_blocks)
cdef list frameworks = all_frameworks()


@cython.final
cdef class Stream:
    """Stream(priority=0)

    A stream on the current device. It does not synchronize with the default stream.

    `with stream:` makes it current for this thread or task, and does not close it.

    Parameters
    ----------
    priority : int
        Work on a stream with a lower number runs sooner.

    Attributes
    ----------
    device : Device
    """

    def __cinit__(self, priority=0):
        number = as_integer(priority)
        if number is None or not -2**31 <= number < 2**31:
            raise ArgumentError(f"A stream's priority is a small integer, such as -1; got {describe(priority)}.")
        self.priority = number
        self.device = current()
        store_stream(self, new_stream(self.device, self.priority))

    cdef StreamHandle opened(self):
        if self.stream is None:
            raise ArgumentError("This Stream is closed. Make a new one.")
        return self.stream

    @property
    def handle(self):
        """The `CUstream`."""
        return <size_t>self.opened().handle

    @property
    def done(self):
        """Whether all queued work has finished."""
        return self.opened().is_idle()

    def synchronize(self):
        """Waits until all queued work has finished."""
        join_recorded()
        self.opened().synchronize()
        release_holds(self.device)

    def wait(self, event_or_stream):
        """Makes later work on this stream wait for an event, or for another stream's work so far.

        Parameters
        ----------
        event_or_stream : Event, Stream, a torch or CuPy stream, or a handle
            The default stream is 0. An event that was never recorded causes no wait.
        """
        cdef EventHandle event
        cdef StreamHandle own = self.opened(), other
        recorder = current_recorder()
        if recorder is not None:
            recorder.wait(self, event_or_stream)
        if isinstance(event_or_stream, Event):
            event = (<Event>event_or_stream).recorded()
        elif event_or_stream is None:
            raise ArgumentError("Stream.wait takes an Event or a stream; got None. The default stream is 0.")
        else:
            stream = read_stream(event_or_stream)
            other = open_stream(stream, stream_device(stream) or self.device)
            if same_stream(other, own):
                return
            event = new_event(other.device, False)  # not the timeline's own, since this one may be captured
            event.record(other)
        if event is not None:
            own.wait_event(event)

    def record(self):
        """A new `Event`, recorded on this stream."""
        return Event().record(self)

    def close(self):
        """Gives the stream up. Work that is already queued still runs."""
        store_stream(self, None)

    def __cuda_stream__(self):
        return 0, self.handle

    def __enter__(self):
        self.opened()
        blocks.push(self)
        return self

    def __exit__(self, *error):
        blocks.pop(self)

    def __reduce__(self):
        raise ArgumentError("A Stream belongs to its process and cannot be pickled. Make a new one there.")

    def __repr__(self):
        state = "closed" if self.stream is None else hex(self.handle)
        return f"<ricci.Stream {state} on {self.device}>"


@cython.final
cdef class Event:
    """Event(timing=True)

    A point in a stream. It belongs to the device of the stream that it was last recorded on.

    Parameters
    ----------
    timing : bool
        Whether `elapsed_ms` may be used. An event without it is a little cheaper.
    """

    def __cinit__(self, timing=True):
        self.timing = flag(timing, "An Event's timing")

    cdef EventHandle recorded(self):
        """The driver's event; None before the first `record`."""
        if self.closed:
            raise ArgumentError("This Event is closed. Make a new one.")
        return self.event

    def record(self, stream=None):
        """Marks the work queued so far on a stream, in place of any earlier mark. Returns the event.

        Parameters
        ----------
        stream : Stream, a torch or CuPy stream, or a handle
            By default the current stream.
        """
        event = self.recorded()
        chosen = read_stream(stream)
        target = current_stream(chosen, device_for(chosen))
        if event is None or event.device is not target.device:
            event = new_event(target.device, self.timing)
        event.record(target)
        self.event = event
        recorder = current_recorder()
        self.is_captured = recorder is not None
        if recorder is not None:
            recorder.mark(self, chosen)
        return self

    @property
    def done(self):
        """Whether the marked work has finished. True if nothing was recorded."""
        event = self.recorded()
        return event is None or event.passed()

    def synchronize(self):
        """Waits until the marked work has finished."""
        event = self.recorded()
        join_recorded()
        if event is not None:
            event.synchronize()
            release_holds(event.device)

    def elapsed_ms(self, end):
        """Milliseconds from this event to `end`. Waits for both.

        Parameters
        ----------
        end : Event
            The later event. Both must have `timing=True`, and have been recorded on one device.
        """
        cdef float milliseconds = 0
        if not isinstance(end, Event):
            raise ArgumentError(f"elapsed_ms takes the later Event; got {describe(end)}.")
        first, last = self.recorded(), (<Event>end).recorded()
        if not (self.timing and end.timing):
            raise ArgumentError("elapsed_ms needs two events that keep time. Make both with timing=True.")
        if first is None or last is None:
            raise ArgumentError("elapsed_ms needs two recorded events. Call record() on both first.")
        if self.is_captured or (<Event>end).is_captured:
            raise ArgumentError("An event inside ricci.capture() keeps no time. Record both around graph.launch().")
        if first.device is not last.device:
            raise ArgumentError(f"The events are on {first.device} and {last.device}. Record both on one.")
        self.synchronize()
        end.synchronize()
        with Active(first.device):
            code = first.device.api.cuEventElapsedTime(&milliseconds, first.handle, last.handle)
        first.device.check(code, "Timing two events")
        return milliseconds

    def close(self):
        """Gives the event up."""
        self.closed = True
        self.event = None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def __reduce__(self):
        raise ArgumentError("An Event belongs to its process and cannot be pickled. Make a new one there.")

    def __repr__(self):
        if self.event is None:
            return f"<ricci.Event {'closed' if self.closed else 'not recorded'}>"
        return f"<ricci.Event recorded on {self.event.device}>"


@cython.final
cdef class ForeignStream:
    """A framework's stream or a raw handle, read once."""


cdef object read_stream(object stream):
    """A user's `stream` argument as None, a `Stream` or a `ForeignStream`."""
    cdef Framework framework
    if stream is None or isinstance(stream, Stream):
        return stream
    if isinstance(stream, type):
        raise ArgumentError(f"Expected a stream, but got the class {stream.__name__}. Call it: {stream.__name__}().")
    cdef ForeignStream foreign = ForeignStream.__new__(ForeignStream)
    foreign.device_index, foreign.owner = -1, stream
    handle = None
    for framework in frameworks:
        known = framework.read_stream(stream)
        if known is not None:
            (handle, foreign.device_index), foreign.framework = known, framework
            break
    else:
        if callable(getattr(stream, "__cuda_stream__", None)):
            answer = stream.__cuda_stream__()
            if isinstance(answer, tuple) and len(answer) == 2 and answer[0] == 0:
                handle = answer[1]
        else:
            handle = as_integer(stream)
    if not isinstance(handle, int) or not 0 <= handle < 2**64:
        raise ArgumentError(
            f"Expected a ricci.Stream, a torch or CuPy stream, or a stream handle; got {describe(stream)}."
        )
    foreign.handle = canonical(handle)
    return foreign


cdef Device stream_device(object stream):
    """The device of a stream from `read_stream`; None if it does not say."""
    if isinstance(stream, Stream):
        return (<Stream>stream).device
    if stream is not None and (<ForeignStream>stream).device_index >= 0:
        return gpu((<ForeignStream>stream).device_index)
    return None


cdef StreamHandle open_stream(object stream, Device device):
    """`device` says whose default stream is meant. Any other stream may turn out to be on another GPU."""
    if isinstance(stream, Stream):
        return (<Stream>stream).opened()
    cdef ForeignStream foreign = stream
    if foreign.framework is None or device.driver.is_synchronous:
        return borrowed_stream(device, foreign.handle)
    return foreign.framework.open_stream(foreign.owner, device, <size_t>foreign.handle)


cdef Device device_for(object stream):
    """The device for work that has no array to say: that of `stream`, or of the innermost `with stream:`."""
    hold_core_lock()
    device = stream_device(stream)
    if device is not None:
        return device
    if stream is None:
        entered = blocks.entered() if blocks.count[0] else None
        return (<Stream>entered[-1]).device if entered and not device_blocks().entered() else current()
    if <size_t>(<ForeignStream>stream).handle > PER_THREAD_STREAM:
        return open_stream(stream, current()).device
    return current()


cdef bint find_plain_choice(object stream, Device device, Choice* choice) except -1:
    """`chosen_stream` for the fast path. Accepts a lasting stream of the device, and no choice at all.

    Returns False for any other choice, and if this thread may be recording or capturing.
    """
    cdef StreamHandle found = None
    cdef ForeignStream foreign
    cdef Stream entered
    if current_recorder() is not None:
        return False
    for entered in blocks.entered() if blocks.count[0] else ():
        found = load_stream(entered)
        if found is None or found.device is not device or not is_known_uncaptured(device.api, found.handle):
            return False
    if type(stream) is Stream:
        found = load_stream(<Stream>stream)
    elif stream is not None:
        foreign = <ForeignStream>stream
        found = known_stream(device, foreign.handle) if foreign.device_index in (-1, device.index) else None
    if stream is not None and (found is None or found.device is not device):
        return False
    choice.is_made, choice.handle = found is not None, found.handle if found is not None else NULL
    return True


def innermost_stream(Device device not None):
    """The `Stream` of the device's innermost `with stream:`, or None."""
    return next((each for each in reversed(blocks.entered()) if each.device is device), None)


cdef StreamHandle chosen_stream(object stream, Device device):
    """The user's choice: `stream`, or else the device's innermost `with stream:`, or else None."""
    cdef StreamHandle chosen = None
    cdef Stream entered
    if stream is None:
        if blocks.count[0]:
            for entered in reversed(blocks.entered()):
                if entered.device is device:
                    return entered.opened()
        return None
    home = stream_device(stream)
    if home is None or home is device:
        chosen = open_stream(stream, device)
        home = chosen.device
    if home is not device:
        raise ArgumentError(f"The stream is on {home}, but the arrays are on {device}. Use a stream of theirs.")
    return chosen


cdef StreamHandle fallback_stream(Device device):
    """PyTorch's current stream if PyTorch has started CUDA, or else the default stream."""
    cdef Framework framework
    if device.driver.is_synchronous:
        return default_stream(device)
    for framework in frameworks:
        if framework.gives_default and framework.is_started():
            return framework.current_stream(device)
    return borrowed_stream(device, NULL)


cdef StreamHandle current_stream(object stream, Device device):
    """The stream for work that involves no framework's arrays."""
    cdef StreamHandle chosen = chosen_stream(stream, device)
    return chosen if chosen is not None else fallback_stream(device)


cdef StreamHandle captured_stream(Device device):
    """A current stream of this thread, Ricci's or a framework's, that is being captured; None if none is."""
    cdef Framework framework
    cdef StreamHandle stream
    cdef Stream entered
    if device.driver.is_synchronous:
        return None
    if blocks.count[0]:
        for entered in reversed(blocks.entered()):
            stream = entered.stream
            if entered.device is device and stream is not None and stream.is_capturing():
                return stream
    for framework in frameworks:
        if framework.can_wait and framework.is_started():
            stream = framework.current_stream(device)
            if stream.is_capturing():
                return stream
    return None


cdef bint is_in_capture(Device device) except -1:
    """Whether a capture is known to be under way, in any thread. The driver has no way to ask about all streams."""
    cdef Framework framework
    if device.driver.is_synchronous:
        return False
    if default_stream(device).is_blocked_by_capture() or captured_stream(device) is not None:
        return True
    for framework in frameworks:
        if framework.captures_elsewhere(device):
            return True
    return False


cdef int release_holds(Device device) except -1:
    """Not during a capture, because PyTorch ends the process if freeing a pinned tensor meets another library's."""
    return release_finished(device) if state_of(device).holding and not is_in_capture(device) else 0


cdef list visible_streams(Device device):
    """Every stream of the device that Ricci can name now."""
    cdef Framework framework
    cdef list streams = [borrowed_stream(device, NULL)]
    for framework in frameworks:
        if framework.can_wait and framework.is_started():
            streams.append(framework.current_stream(device))
    return streams + referents(state_of(device).lasting_streams)


def hold_back_device(Event event not None):
    """Makes later work on every stream wait for a recorded event. Before CUDA 12.5, only the visible streams do."""
    cdef StreamHandle stream
    cdef EventHandle start = event.recorded()
    cdef Device device = start.device
    if "cuCtxWaitEvent" in device.driver.missing:
        for stream in visible_streams(device):
            stream.wait_event(start)
        return
    with Active(device):
        with nogil:
            code = device.api.cuCtxWaitEvent(device.context, start.handle)
    device.check(code, "Making a context wait")


def follow_device():
    """Makes the current stream wait for the work on every stream. Before CUDA 12.5, only for the visible streams."""
    cdef StreamHandle stream, waiter = current_stream(None, device_for(None))
    cdef Device device = waiter.device
    if "cuCtxRecordEvent" in device.driver.missing:
        for stream in visible_streams(device):
            if not same_stream(stream, waiter):
                waiter.wait_stream(stream)
        return
    event = new_event(device, False)
    with Active(device):
        with nogil:
            code = device.api.cuCtxRecordEvent(device.context, event.handle)
    device.check(code, "Recording a context's work")
    waiter.wait_event(event)
