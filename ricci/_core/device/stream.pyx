"""`Stream` and `Event`, and the rule that picks a stream."""

import sys

cimport cython

from ricci._core.device.blocks cimport ambient, new_blocks
from ricci._core.device.device cimport Active, current, device_blocks, gpu
from ricci._driver cimport CUDA_ERROR_NOT_READY, CUDA_SUCCESS, CUresult
from ricci._core.device.lifetime cimport release_finished
from ricci._core.device.queue cimport ambient_queue, borrowed_queue, canonical, new_marker, new_queue, same_queue

from ricci._values import as_integer, flag
from ricci._wording import describe
from ricci.errors import ArgumentError

cdef Blocks blocks = new_blocks(&ambient().stream_blocks)


@cython.final
cdef class Stream:
    """Stream(priority=0)

    A stream on the current device. It does not synchronize with the default stream. A lower `priority`
    runs sooner. `with stream:` makes it current for this thread, and does not close it.
    """

    def __cinit__(self, priority=0):
        number = as_integer(priority)
        if number is None or not -2**31 <= number < 2**31:
            raise ArgumentError(f"A stream's priority is a small integer, such as -1; got {describe(priority)}.")
        self.priority = number
        self.device = current()
        self.queue = new_queue(self.device, self.priority)

    cdef Queue open_queue(self):
        if self.queue is None:
            raise ArgumentError("This Stream is closed. Make a new one.")
        return self.queue

    @property
    def handle(self):
        """The `CUstream`."""
        return <size_t>self.open_queue().handle

    @property
    def done(self):
        """Whether all queued work has finished."""
        queue = self.open_queue()
        with Active(self.device):
            code = self.device.api.cuStreamQuery(queue.handle)
        if code != CUDA_ERROR_NOT_READY:
            self.device.check(code, "Querying a stream")
        return code == CUDA_SUCCESS

    def synchronize(self):
        """Waits until all queued work has finished."""
        self.open_queue().drain()
        release_finished(self.device)

    def wait(self, event_or_stream):
        """Makes later work on this stream wait for an event, or for another stream's work so far."""
        cdef Marker marker
        cdef Queue other
        queue = self.open_queue()
        if isinstance(event_or_stream, Event):
            marker = (<Event>event_or_stream).recorded()
        elif event_or_stream is None:
            raise ArgumentError("Stream.wait takes an Event or a stream; got None. The default stream is 0.")
        else:
            stream = read_stream(event_or_stream)
            other = chosen_queue(stream, stream_device(stream) or self.device)
            if same_queue(other, queue):
                return
            other.mark()
            marker = other.marker
        if marker is not None:
            queue.wait_marker(marker)

    def record(self):
        """A new `Event`, recorded on this stream."""
        return Event().record(self)

    def close(self):
        """Gives the stream up. Work that is already queued still runs."""
        self.queue = None

    def __cuda_stream__(self):
        return 0, self.handle

    def __enter__(self):
        self.open_queue()
        blocks.push(self)
        return self

    def __exit__(self, *error):
        blocks.pop(self)

    def __reduce__(self):
        raise ArgumentError("A Stream belongs to its process and cannot be pickled. Make a new one there.")

    def __repr__(self):
        state = "closed" if self.queue is None else hex(self.handle)
        return f"<ricci.Stream {state} on {self.device}>"


@cython.final
cdef class Event:
    """Event(timing=True)

    A point in a stream. It belongs to the device of the stream that it was last recorded on.
    """

    def __cinit__(self, timing=True):
        self.timing = flag(timing, "An Event's timing")

    cdef Marker recorded(self):
        """The driver's event; None before the first `record`."""
        if self.closed:
            raise ArgumentError("This Event is closed. Make a new one.")
        return self.marker

    def record(self, stream=None):
        """Marks the work queued so far on `stream`, by default the current one. Returns the event."""
        marker = self.recorded()
        chosen = read_stream(stream)
        queue = current_queue(chosen, device_for(chosen))
        if marker is None or marker.device is not queue.device:
            marker = new_marker(queue.device, self.timing)
        marker.record(queue)
        self.marker = marker
        return self

    @property
    def done(self):
        """Whether the marked work has finished. True if nothing was recorded."""
        marker = self.recorded()
        return marker is None or marker.passed()

    def synchronize(self):
        """Waits until the marked work has finished."""
        cdef CUresult code
        marker = self.recorded()
        if marker is not None:
            with Active(marker.device):
                with nogil:
                    code = marker.device.api.cuEventSynchronize(marker.handle)
            marker.device.check(code, "Waiting for an event")
            release_finished(marker.device)

    def elapsed_ms(self, end):
        """Milliseconds from this event to `end`. Waits for both."""
        cdef float milliseconds = 0
        if not isinstance(end, Event):
            raise ArgumentError(f"elapsed_ms takes the later Event; got {describe(end)}.")
        first, last = self.recorded(), (<Event>end).recorded()
        if not (self.timing and end.timing):
            raise ArgumentError("elapsed_ms needs two events that keep time. Make both with timing=True.")
        if first is None or last is None:
            raise ArgumentError("elapsed_ms needs two recorded events. Call record() on both first.")
        if first.device is not last.device:
            raise ArgumentError(f"The events are on {first.device} and {last.device}. Record both on one.")
        self.synchronize()
        end.synchronize()
        with Active(first.device):
            code = first.device.api.cuEventElapsedTime(&milliseconds, first.handle, last.handle)
        first.device.check(code, "Timing two events")
        return milliseconds

    def close(self):
        self.closed = True
        self.marker = None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def __reduce__(self):
        raise ArgumentError("An Event belongs to its process and cannot be pickled. Make a new one there.")

    def __repr__(self):
        if self.marker is None:
            return f"<ricci.Event {'closed' if self.closed else 'not recorded'}>"
        return f"<ricci.Event recorded on {self.marker.device}>"


@cython.final
cdef class ForeignStream:
    """A framework's stream or a raw handle, read once."""


cdef object read_stream(object stream):
    """A user's `stream` argument as None, a `Stream` or a `ForeignStream`."""
    if stream is None or isinstance(stream, Stream):
        return stream
    cdef ForeignStream foreign = ForeignStream.__new__(ForeignStream)
    foreign.device_index = -1
    package = str(type(stream).__module__).partition(".")[0]
    handle = None
    # A wrapper does not keep someone else's stream alive.
    durable = type(stream).__name__ != "ExternalStream"
    if isinstance(stream, type):
        raise ArgumentError(f"Expected a stream, but got the class {stream.__name__}. Call it: {stream.__name__}().")
    if package == "torch" and hasattr(stream, "cuda_stream"):
        handle, foreign.device_index, foreign.durable = stream.cuda_stream, stream.device_index, durable
    elif package == "torch" and hasattr(stream, "stream_id"):
        if stream.device.type != "cuda":
            raise ArgumentError(f"This torch.Stream is on {stream.device}. Pass a stream of a CUDA device.")
        ids = dict(stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type)
        return read_stream(sys.modules["torch"].cuda.Stream(**ids))
    elif package == "cupy" and hasattr(stream, "ptr") and hasattr(stream, "device_id"):
        handle, foreign.device_index, foreign.durable = stream.ptr, stream.device_id, durable
    elif callable(getattr(stream, "__cuda_stream__", None)):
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
    foreign.owner = stream
    return foreign


cdef Device stream_device(object stream):
    """The device of a stream from `read_stream`; None if it does not say."""
    if isinstance(stream, Stream):
        return (<Stream>stream).device
    if stream is not None and (<ForeignStream>stream).device_index >= 0:
        return gpu((<ForeignStream>stream).device_index)
    return None


cdef Device device_for(object stream):
    """The device for work that has no array to say: that of `stream`, or of the innermost `with stream:`."""
    home = stream_device(stream)
    if home is None and stream is None and blocks.open[0] and blocks.entered() and not device_blocks().entered():
        home = (<Stream>blocks.entered()[-1]).device
    return home if home is not None else current()


cdef Queue chosen_queue(object stream, Device device):
    """The user's choice: `stream`, or else the device's innermost `with stream:`, or else None."""
    cdef ForeignStream foreign
    cdef Stream entered
    if stream is None:
        if blocks.open[0]:
            for entered in reversed(blocks.entered()):
                if entered.device is device:
                    return entered.open_queue()
        return None
    home = stream_device(stream)
    if home is not None and home is not device:
        raise ArgumentError(f"The stream is on {home}, but the arrays are on {device}. Use a stream of theirs.")
    if isinstance(stream, Stream):
        return (<Stream>stream).open_queue()
    foreign = <ForeignStream>stream
    if foreign.queue is None or foreign.queue.device is not device:
        foreign.queue = borrowed_queue(device, foreign.handle, foreign.durable)
        foreign.queue.keeper = foreign.owner
    return foreign.queue


cdef Queue current_queue(object stream, Device device):
    """The stream for work that involves no framework's arrays."""
    cdef Queue queue = chosen_queue(stream, device)
    return queue if queue is not None else ambient_queue(device)
