"""Streams, and their capture into graphs."""

from __future__ import annotations

import ctypes
import os
from ctypes import c_int, c_size_t, c_uint, c_uint64

from ricci.tools.cudart import outcome, tasks
from ricci.tools.cudart.entries import Address, Handle, Origin, Pointer, Size, Unsigned, caller, entry
from ricci.tools.cudart.nodes import Graph, Node
from ricci.tools.cudart.status import Refusal, Status
from ricci.tools.cudart.structs import LaunchAttributeValue
from ricci.tools.cudart.tasks import Task, Work

_LEGACY, _PER_THREAD = 1, 2  # the handles cudaStreamLegacy and cudaStreamPerThread
_NON_BLOCKING = 1
_GLOBAL_MODE, _RELAXED_MODE = 0, 2
_GREATEST_PRIORITY = -5


class Capture:
    def __init__(self, first: Stream, graph: Graph, mode: int) -> None:
        self.streams, self.graph, self.mode = [first], graph, mode
        self.thread, self.is_valid = caller(), True

    def spoil(self, message: str, code: Status = Status.STREAM_CAPTURE_UNSUPPORTED) -> Refusal:
        self.is_valid = False
        return Refusal(message, code)


class Stream(Handle):
    noun = "stream"

    def __init__(self, flags: int = 0, priority: int = 0) -> None:
        super().__init__()
        self.flags, self.priority = flags, priority
        self.attributes: dict[int, LaunchAttributeValue] = {}
        self.last: list[Task] = []  # what its next work comes after
        self.capture: Capture | None = None
        self.captured_last: list[Node] = []
        self.listed_nodes: object = None  # keeps the array of cudaStreamGetCaptureInfo alive

    @classmethod
    def of(cls, handle: int) -> Stream:
        thread = caller()
        if handle == _PER_THREAD or (handle == 0 and thread.uses_own_stream):
            own: Stream = thread.own_stream or Stream()
            thread.own_stream = own
            return own
        return _legacy if handle in (0, _LEGACY) else super().of(handle)

    @property
    def is_blocking(self) -> bool:
        """Whether its work and the legacy default stream's wait for each other."""
        return self is not _legacy and not self.flags & _NON_BLOCKING

    def submit(self, work: Work) -> None:
        if self.capture:
            if not self.capture.is_valid:
                raise Refusal("", Status.STREAM_CAPTURE_INVALIDATED)
            self.captured_last = [Node(self.capture.graph, work, self.captured_last)]
            return
        self.last = [work.issue(self._earlier())]
        _busy.add(self)
        if self.is_blocking:
            _ahead_of_legacy.add(self)
        elif self is _legacy:
            _ahead_of_legacy.clear()
        tasks.make_room()
        if work.is_launch and os.environ.get("CUDA_LAUNCH_BLOCKING") == "1":
            self.wait()

    def join(self, capture: Capture) -> None:
        if self is _legacy:
            raise capture.spoil("the default stream cannot join a capture.", Status.STREAM_CAPTURE_IMPLICIT)
        self.capture, self.captured_last = capture, []
        capture.streams.append(self)

    def wait(self, is_query: bool = False) -> None:
        if self.capture:
            raise self.capture.spoil("the stream is being captured, so its work does not run. Wait after the capture.")
        tasks.wait(self._earlier() if self is _legacy else self.last, is_query)

    def _earlier(self) -> list[Task]:
        if self is not _legacy:
            return self.last + (_legacy.last if self.is_blocking else [])
        for capture in _captures:
            if any(each.is_blocking for each in capture.streams):
                raise capture.spoil(
                    "the default stream would wait for a stream that is being captured. Name that stream here, "
                    "or create it with cudaStreamNonBlocking.",
                    Status.STREAM_CAPTURE_IMPLICIT,
                )
        return self.last + [task for each in _ahead_of_legacy for task in each.last]


_legacy = Stream()
_ahead_of_legacy: set[Stream] = set()  # blocking streams with work that the legacy stream has not yet waited for
_busy: set[Stream] = set()  # with work since the last wait for the whole device, even if they have been destroyed
_captures: list[Capture] = []


def default() -> Stream:
    return Stream.of(0)


def refuse_during_capture() -> None:
    """For the calls that CUDA takes to be unsafe in a capture, since the graph would not repeat them."""
    thread = caller()
    for capture in _captures if thread.capture_mode != _RELAXED_MODE else ():
        is_global = capture.mode == thread.capture_mode == _GLOBAL_MODE
        if is_global or (capture.thread is thread and capture.mode != _RELAXED_MODE):
            raise capture.spoil("a stream is being captured, and the graph would not repeat this. Call it earlier.")


def wait_for_all() -> None:
    streams = {each: each.last for each in _busy}
    tasks.wait([task for last in streams.values() for task in last])
    _busy.difference_update(each for each, last in streams.items() if each.last is last)


@entry("cudaDeviceSynchronize cuCtxSynchronize")
def synchronize_device() -> None:
    if _captures:
        raise _captures[0].spoil("a stream is being captured. Wait after cudaStreamEndCapture.")
    wait_for_all()


@entry("cudaStreamSynchronize cuStreamSynchronize")
def synchronize(stream: Stream) -> None:
    stream.wait()


@entry("cudaStreamQuery")
def query(stream: Stream) -> None:
    stream.wait(is_query=True)


@entry("cudaStreamCreateWithPriority")
def create_with_priority(stream: Pointer[c_size_t], flags: Unsigned, priority: int) -> None:
    if flags > _NON_BLOCKING:
        raise Refusal(f"the flags are {flags:#x}. Use cudaStreamDefault or cudaStreamNonBlocking.")
    stream.set(Stream(flags, min(max(priority, _GREATEST_PRIORITY), 0)).handle)


@entry("cudaStreamCreateWithFlags")
def create_with_flags(stream: Pointer[c_size_t], flags: Unsigned) -> None:
    create_with_priority(stream, flags, 0)


@entry("cudaStreamCreate")
def create(stream: Pointer[c_size_t]) -> None:
    create_with_priority(stream, 0, 0)


@entry("cudaStreamDestroy")
def destroy(stream: Stream) -> None:
    if stream is _legacy or stream is caller().own_stream:
        raise Refusal("a default stream cannot be destroyed.", Status.INVALID_RESOURCE_HANDLE)
    stream.destroy()


@entry("cudaDeviceGetStreamPriorityRange")
def priority_range(least: Pointer[c_int], greatest: Pointer[c_int]) -> None:
    least.set_if_given(0)
    greatest.set_if_given(_GREATEST_PRIORITY)


@entry("cudaStreamGetPriority")
def get_priority(stream: Stream, priority: Pointer[c_int]) -> None:
    priority.set(stream.priority)


@entry("cudaStreamGetFlags")
def get_flags(stream: Stream, flags: Pointer[c_uint]) -> None:
    flags.set(stream.flags)


@entry("cudaStreamGetId cuStreamGetId")
def get_id(stream: Stream, identity: Pointer[c_uint64]) -> None:
    identity.set(stream.handle)


@entry("cudaStreamGetDevice")
def get_device(stream: Stream, device: Pointer[c_int]) -> None:
    device.set(0)


@entry("cudaStreamSetAttribute")
def set_attribute(stream: Stream, attribute: int, value: LaunchAttributeValue) -> None:
    """These are hints about caches and scheduling."""
    stream.attributes[attribute] = LaunchAttributeValue.from_buffer_copy(value)


@entry("cudaStreamGetAttribute")
def get_attribute(stream: Stream, attribute: int, value: Pointer[LaunchAttributeValue]) -> None:
    value.set(stream.attributes.get(attribute, LaunchAttributeValue()))


@entry("cudaStreamCopyAttributes")
def copy_attributes(target: Stream, source: Stream) -> None:
    target.attributes = dict(source.attributes)


class HostCall(Work):
    node_type = 3

    def __init__(self, function: int, *arguments: int) -> None:
        if not function:
            raise Refusal("the function is a null pointer.")
        self.function, self.arguments, self.origin = function, arguments, Origin()

    def run(self, task: Task) -> None:
        tasks.tell_host(task)
        ctypes.CFUNCTYPE(None, *[c_size_t] * len(self.arguments))(self.function)(*self.arguments)


class _Callback(HostCall):
    """Unlike other work, it runs after a fault, and is told the error."""

    runs_after_faults = True

    def run(self, task: Task) -> None:
        stream, data = self.arguments
        tasks.tell_host(task)
        ctypes.CFUNCTYPE(None, c_size_t, c_int, c_size_t)(self.function)(stream, outcome.fault, data)


@entry("cudaLaunchHostFunc")
def launch_host_function(stream: Stream, function: Address, data: Address) -> None:
    stream.submit(HostCall(function, data))


@entry("cudaStreamAddCallback")
def add_callback(handle: Address, function: Address, data: Address, flags: Unsigned) -> None:
    stream = Stream.of(handle)
    if stream.capture:
        raise stream.capture.spoil("it cannot be captured. Use cudaLaunchHostFunc.")
    stream.submit(_Callback(function, handle, data))


def listed_nodes(nodes: Pointer[c_size_t], count: int) -> list[Node]:
    return [Node.of(each) for each in nodes.array(count)]


@entry("cudaStreamBeginCaptureToGraph")
def begin_capture_to(
    stream: Stream, graph: Graph, after: Pointer[c_size_t], edges: Address, count: Size, mode: int
) -> None:
    _begin_capture(stream, graph, listed_nodes(after, count), mode)


@entry("cudaStreamBeginCapture")
def begin_capture(stream: Stream, mode: int) -> None:
    _begin_capture(stream, Graph(), [], mode)


def _begin_capture(stream: Stream, graph: Graph, after: list[Node], mode: int) -> None:
    if stream is _legacy:
        raise Refusal("the default stream cannot be captured. Create one.", Status.STREAM_CAPTURE_UNSUPPORTED)
    if stream.capture:
        raise Refusal("the stream is being captured already.", Status.ILLEGAL_STATE)
    stream.capture, stream.captured_last = Capture(stream, graph, mode), after
    _captures.append(stream.capture)


@entry("cudaStreamEndCapture")
def end_capture(stream: Stream, graph: Pointer[c_size_t]) -> None:
    graph.set_if_given(0)
    if (capture := stream.capture) is None:
        raise Refusal("the stream is not being captured.", Status.ILLEGAL_STATE)
    if stream is not capture.streams[0]:
        raise capture.spoil("the capture began in another stream. End it there.", Status.STREAM_CAPTURE_UNMATCHED)
    if capture.mode != _RELAXED_MODE and capture.thread is not caller():
        raise Refusal("the capture began in another thread. End it there.", Status.STREAM_CAPTURE_WRONG_THREAD)
    _captures.remove(capture)
    for each in capture.streams:
        each.capture = None
    if not capture.is_valid:
        raise Refusal("an earlier error spoiled the capture.", Status.STREAM_CAPTURE_INVALIDATED)
    joined, unseen = set(), list(stream.captured_last)
    while unseen:
        if (node := unseen.pop()) not in joined:
            joined.add(node)
            unseen += node.after
    if not all(joined.issuperset(each.captured_last) for each in capture.streams):
        raise Refusal(
            "another stream joined the capture, and this one has not waited for its work. Record an event there, "
            "and call cudaStreamWaitEvent here.",
            Status.STREAM_CAPTURE_UNJOINED,
        )
    graph.set_if_given(capture.graph.handle)


@entry("cudaStreamIsCapturing")
def is_capturing(stream: Stream, status: Pointer[c_int]) -> None:
    status.set(0 if stream.capture is None else 1 if stream.capture.is_valid else 2)


@entry("cudaStreamGetCaptureInfo")
def capture_info(
    stream: Stream,
    status: Pointer[c_int],
    identity: Pointer[c_uint64],
    graph: Pointer[c_size_t],
    after: Pointer[c_size_t],
    edges: Pointer[c_size_t],
    count: Pointer[c_size_t],
) -> None:
    is_capturing(stream, status)
    if stream.capture:
        length = len(stream.captured_last)
        # The nodes, and then 8 zero bytes for each: the data of an ordinary edge.
        stream.listed_nodes = listed = (c_size_t * (2 * length))(*(each.handle for each in stream.captured_last))
        identity.set_if_given(stream.capture.graph.handle)
        graph.set_if_given(stream.capture.graph.handle)
        after.set_if_given(ctypes.addressof(listed))
        edges.set_if_given(ctypes.addressof(listed) + 8 * length)
        count.set_if_given(length)


@entry("cudaStreamUpdateCaptureDependencies")
def update_dependencies(
    stream: Stream, after: Pointer[c_size_t], edges: Address, count: Size, replaces: Unsigned
) -> None:
    if not stream.capture:
        raise Refusal("the stream is not being captured.", Status.ILLEGAL_STATE)
    stream.captured_last = ([] if replaces else stream.captured_last) + listed_nodes(after, count)


@entry("cudaThreadExchangeStreamCaptureMode")
def exchange_capture_mode(mode: Pointer[c_int]) -> None:
    thread = caller()
    before, thread.capture_mode = thread.capture_mode, mode.get()
    mode.set(before)
