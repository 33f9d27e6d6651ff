"""Events."""

from __future__ import annotations

from ctypes import c_float, c_size_t

from ricci.tools.cudart import tasks
from ricci.tools.cudart.entries import Handle, Pointer, Unsigned, entry
from ricci.tools.cudart.nodes import Node
from ricci.tools.cudart.status import Refusal, Status
from ricci.tools.cudart.streams import Capture, Stream
from ricci.tools.cudart.tasks import Task, Work

_DISABLE_TIMING = 2
_EXTERNAL = 1  # In a capture, this flag makes a node, and not an edge.


class Event(Handle):
    noun = "event"

    def __init__(self, flags: int) -> None:
        super().__init__()
        self.flags = flags
        self.recorded: list[Task] = []
        self.captured: tuple[Capture, list[Node]] | None = None

    def refuse_if_captured(self) -> None:
        if self.captured:
            raise Refusal("the event was last recorded in a capture, so it marks no real work.", Status.CAPTURED_EVENT)


class Record(Work):
    node_type = 7

    def __init__(self, event: Event) -> None:
        self.event = event

    def issue(self, after: list[Task]) -> Task:
        self.event.recorded, self.event.captured = [super().issue(after)], None
        return self.event.recorded[0]


class Wait(Work):
    node_type = 6

    def __init__(self, event: Event) -> None:
        self.event = event

    def issue(self, after: list[Task]) -> Task:
        return super().issue(after + self.event.recorded)


@entry("cudaEventCreateWithFlags")
def create_with_flags(event: Pointer[c_size_t], flags: Unsigned) -> None:
    event.set(Event(flags).handle)


@entry("cudaEventCreate")
def create(event: Pointer[c_size_t]) -> None:
    create_with_flags(event, 0)


@entry("cudaEventDestroy")
def destroy(event: Event) -> None:
    event.destroy()


@entry("cudaEventRecordWithFlags")
def record_with_flags(event: Event, stream: Stream, flags: Unsigned) -> None:
    if stream.capture and not flags & _EXTERNAL:
        event.captured = stream.capture, stream.captured_last
    else:
        stream.submit(Record(event))


@entry("cudaEventRecord")
def record(event: Event, stream: Stream) -> None:
    record_with_flags(event, stream, 0)


@entry("cudaStreamWaitEvent")
def wait_in_stream(stream: Stream, event: Event, flags: Unsigned) -> None:
    if flags & _EXTERNAL or not event.captured:
        if stream.capture and event.recorded and not flags & _EXTERNAL:
            raise stream.capture.spoil(
                "the event was recorded outside the capture. Wait for it earlier, or pass cudaEventWaitExternal.",
                Status.STREAM_CAPTURE_ISOLATION,
            )
        if flags & _EXTERNAL or event.recorded:
            stream.submit(Wait(event))
        return
    capture, nodes = event.captured
    if capture.streams[0].capture is not capture:
        raise Refusal("the event was last recorded in a capture that has ended. Record it again.")
    if stream.capture is None:
        stream.join(capture)
    elif stream.capture is not capture:
        raise stream.capture.spoil("the event belongs to another capture.", Status.STREAM_CAPTURE_MERGE)
    stream.captured_last = stream.captured_last + nodes


@entry("cudaEventSynchronize")
def synchronize(event: Event) -> None:
    event.refuse_if_captured()
    tasks.wait(event.recorded)


@entry("cudaEventQuery")
def query(event: Event) -> None:
    event.refuse_if_captured()
    tasks.wait(event.recorded, is_query=True)


@entry("cudaEventElapsedTime")
def elapsed_time(milliseconds: Pointer[c_float], start: Event, end: Event) -> None:
    for event in (start, end):
        event.refuse_if_captured()
        if not event.recorded or event.flags & _DISABLE_TIMING:
            reason = "has cudaEventDisableTiming" if event.recorded else "has not been recorded"
            raise Refusal(f"an event {reason}.", Status.INVALID_RESOURCE_HANDLE)
    (first,), (last,) = start.recorded, end.recorded
    if last.work:
        raise Refusal("the second event has not happened yet. Call cudaEventSynchronize first.", Status.NOT_READY)
    tasks.finish([first])
    milliseconds.set((last.time - first.time) * 1e3)
