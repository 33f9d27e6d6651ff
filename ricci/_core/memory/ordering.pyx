"""Picks the stream for a launch or a copy, and orders it with all earlier work on the same memory.

Every call that is not plainly on one stream comes through here. docs/internals/ordering.md has the model.
"""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject

from ricci._core.device.capture cimport capture_of
from ricci._core.device.device cimport gpu_of_context, started_gpus
from ricci._core.device.flags cimport LaunchFlags, launch_flags
from ricci._core.device.frameworks cimport Framework, all_frameworks
from ricci._core.device.handles cimport borrowed_stream
from ricci._core.device.holds cimport Span, conflicting_holds, hold, release_finished, sorted_spans
from ricci._core.device.recorder cimport refuse_if_recording
from ricci._core.device.stream cimport captured_stream, chosen_stream, fallback_stream, release_holds
from ricci._core.device.timeline cimport PER_THREAD_STREAM, Timeline, advance, same_stream, state_of
from ricci._core.device.usage cimport Usage, is_shared, note_use
from ricci._core.memory.operands cimport Operand, admit_host_memory, refuse_immutable
from ricci._core.memory.views cimport ANNOUNCED, FRAMEWORK, HOST, READY, UNORDERED

from ricci.errors import ArgumentError

cdef LaunchFlags* flags = launch_flags()
cdef list frameworks = all_frameworks()


cdef enum Following:  # when an array's own stream is made to wait for the work
    NEVER
    UNLESS_CHOSEN  # a user who chose another stream wants the two to overlap
    ALWAYS


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Home:
    """A stream on which another library uses one of the arrays."""

    cdef StreamHandle stream
    cdef Following following


cdef Work begin_work(Operands* operands, Device device, Purpose purpose):
    """Refuses the work, or queues the waits that it needs. Call `finish` once the work itself is queued."""
    if flags.recorders and purpose != EXPORT:
        refuse_if_recording("A copy to or from the host" if purpose == HOST_COPY else "This call")
    cdef Work work = plan_work(operands, device, purpose)
    if not device.driver.is_synchronous:
        join_capture(work)
    if work.capture is None and purpose != EXPORT:  # holds are not released during a capture
        release_finished(device)
    wait_for_earlier_work(work)
    return work


cdef Work plan_work(Operands* operands, Device device, Purpose purpose):
    """Refuses the work, or picks its stream. It queues nothing."""
    cdef Work work = Work.__new__(Work)
    work.operands, work.purpose, work.homes = operands, purpose, {}
    refuse_immutable(operands)
    admit_host_memory(operands, device)
    work.stream = chosen_stream(<object>operands.stream, device)
    work.user_chose = work.stream is not None
    preferred = None if device.driver.is_synchronous else find_homes(work, device)
    if work.stream is None:
        work.stream = preferred if preferred is not None else fallback_stream(device)
    return work


cdef StreamHandle find_homes(Work work, Device device):
    """Returns the stream of the first array that has one. JAX's comes last, as its arrays are only inputs."""
    cdef Operand operand
    cdef Framework framework
    cdef StreamHandle home, first = None, immutable = None
    cdef PyObject* latest = NULL
    for operand in work.operands.items[:work.operands.count]:
        home = None
        if operand.framework == latest and operand.origin == FRAMEWORK and operand.usage == NULL:
            continue  # a list of tensors has one home
        if operand.framework != NULL and operand.origin != HOST:
            latest, framework = operand.framework, <Framework>operand.framework
            home = add_framework(work, framework, device)
            work.is_homeless |= home is None
            if framework.is_immutable:
                home, immutable = None, home
        elif operand.origin == ANNOUNCED:
            home = add_handle(work, device, &operand, UNLESS_CHOSEN)
        elif operand.origin == READY:
            add_handle(work, device, &operand, NEVER)
        if first is None and home is not None and home.device is device:
            first = home
        work.must_hold |= operand.usage == NULL and operand.origin & (READY | UNORDERED | HOST) != 0
        if operand.origin == HOST or (operand.usage != NULL and is_shared(<Usage>operand.usage)):
            for framework in frameworks:
                if may_be_used_by(&operand, framework):
                    add_framework(work, framework, device)
    return first if first is not None else immutable


cdef bint may_be_used_by(Operand* operand, Framework framework) except -1:
    """For pinned, exported and captured memory, which a framework can use without telling Ricci."""
    cdef bint may = framework.can_wait  # such a framework can copy to pinned memory, or replay a graph
    if operand.usage != NULL and operand.framework != <PyObject*>framework:
        may = (<Usage>operand.usage).consumers & framework.bit or (may and (<Usage>operand.usage).graphs)
    return may and framework.is_started()


cdef StreamHandle add_framework(Work work, Framework framework, Device device):
    cdef Home home = work.homes.get(framework)
    if home is None:
        home = Home.__new__(Home)
        home.stream, home.following = framework.current_stream(device), UNLESS_CHOSEN if framework.can_wait else ALWAYS
        if home.stream is not None:
            work.homes[framework] = home
    return home.stream


cdef StreamHandle add_handle(Work work, Device device, Operand* operand, Following following):
    cdef Home home = work.homes.get(<size_t>operand.stream)
    if home is None:
        home = work.homes[<size_t>operand.stream] = Home.__new__(Home)
        home.stream = borrowed_stream(device, operand.stream)
    home.following = max(home.following, following)
    return home.stream


cdef int join_capture(Work work) except -1:
    """If this thread or one of the arrays is in a capture, moves the work into it."""
    cdef StreamHandle stream = work.stream, captured = find_capture(work)
    cdef CaptureResources capture = capture_of(captured) if captured is not None else None, other
    cdef Home home
    if capture is None:
        if stream.is_blocked_by_capture():
            raise ArgumentError(
                "A blocking stream is being captured in a graph, and CUDA forbids the default stream meanwhile. "
                "Pass the captured stream as stream=, or make it current."
            )
        return 0
    if work.purpose == HOST_COPY:
        raise ArgumentError("A copy to or from the host cannot be captured in a graph. Do it outside the capture.")
    if captured.device is not stream.device:
        raise ArgumentError(
            f"A graph is being captured on {captured.device}, but this work is on {stream.device} and would be missing "
            "from it. Do it outside the capture."
        )
    for home in work.homes.values():
        other = capture_of(home.stream)
        if other is capture:
            home.stream = capture.stream_of(home.stream)
        elif other is not None:
            raise ArgumentError("This work would belong to two graphs that are being captured. End one capture first.")
    work.capture, work.stream = capture, capture.stream_of(captured)
    if captured is stream:
        work.origin = capture.origins.get(<size_t>stream.handle)
    elif work.user_chose and <size_t>stream.handle > PER_THREAD_STREAM:
        # As a branch, the stream keeps its priority and its SMs, and the captured one may wait for it.
        work.origin = capture.origins[<size_t>stream.handle] = work.stream
        work.stream = capture.stream_of(stream)
    return 0


cdef StreamHandle find_capture(Work work):
    cdef Home home
    if work.stream.is_capturing():
        return work.stream
    if work.purpose == EXPORT:
        return None
    for home in work.homes.values():
        if home.stream.is_capturing():
            return home.stream
    captured = captured_stream(work.stream.device)
    if captured is None and len(started_gpus()) > 1 and gpu_of_context() is not work.stream.device:
        return captured_stream(gpu_of_context())
    return captured


cdef int wait_for_earlier_work(Work work) except -1:
    cdef StreamHandle stream = work.stream
    cdef Operand operand
    cdef Home home
    cdef Timeline timeline
    cdef list waited = [stream]
    # Inside a capture, a wait for work outside it blocks the host. That comes first, while `stream` is still outside.
    for operand in work.operands.items[:work.operands.count]:
        if operand.usage != NULL:
            (<Usage>operand.usage).order(stream, operand.written)
    for timeline, tick in held_conflicts(work.operands, stream.device, stream.timeline):
        stream.wait(timeline, tick)
    if work.origin is not None and is_new(work.origin, waited):
        stream.wait_stream(work.origin)
    for home in work.homes.values():
        work.must_hold |= home.following != ALWAYS and not same_stream(home.stream, stream)
        if is_new(home.stream, waited):
            stream.wait_stream(home.stream)
    if work.capture is not None:
        for operand in work.operands.items[:work.operands.count]:
            for usage in inner_usages(work.capture, &operand):
                (<Usage>usage).order(stream, operand.written)
    return 0


cdef bint is_new(StreamHandle stream, list seen) except -1:
    """Notes a stream in `seen`, unless it is there already."""
    for other in seen:
        if same_stream(stream, <StreamHandle>other):
            return False
    seen.append(stream)
    return True


cdef list inner_usages(CaptureResources capture, Operand* operand):
    """The operand's usages inside a capture. There, all memory that other libraries can reach shares one `Usage`."""
    cdef list usages = [capture.usage_of(<Usage>operand.usage)] if operand.usage != NULL else []
    if has_other_names(operand):
        usages.append(capture.usage_of(None))
    return usages


cdef inline bint has_other_names(Operand* operand) noexcept:
    """Whether the memory can reach Ricci as another library's array, and so is known only by its address."""
    return operand.usage == NULL or operand.framework != NULL or (<Usage>operand.usage).consumers


cdef bytes spans_of(Operands* operands):
    """None if there are none."""
    cdef Span* spans = <Span*>PyMem_Malloc((operands.count + 1) * sizeof(Span))
    cdef Operand operand
    cdef size_t count = 0
    if spans == NULL:
        raise MemoryError
    try:
        for operand in operands.items[:operands.count]:
            if has_other_names(&operand) and operand.high > operand.low:
                spans[count] = Span(operand.address + operand.low, operand.address + operand.high, operand.written)
                count += 1
        return sorted_spans(spans, count) if count else None
    finally:
        PyMem_Free(spans)


cdef list held_conflicts(Operands* operands, Device device, Timeline waiter):
    """Ricci's unfinished work on the same bytes of other libraries' arrays, on other streams."""
    cdef Device holder
    cdef bytes spans = None
    cdef list found = []
    for holder in started_gpus():  # any GPU may be using pinned memory
        if state_of(holder).holding and (holder is device or has_host_memory(operands)):
            spans = spans or spans_of(operands)
            if spans is not None:
                found += conflicting_holds(holder, spans, waiter)
    return found


cdef bint has_host_memory(Operands* operands) noexcept:
    cdef Operand operand
    for operand in operands.items[:operands.count]:
        if operand.on_host:
            return True
    return False


@cython.final
cdef class Work:
    """One launch or copy, from the waits before it to the holds after it."""

    cdef int finish(self) except -1:
        cdef StreamHandle stream = self.stream
        cdef Operand operand
        cdef Home home
        cdef list followers = [stream]
        tick = advance(stream.timeline, flags)
        try:
            if self.capture is not None:
                give_to_graph(self, tick)
            else:
                remember(self, tick)
        finally:
            for operand in self.operands.items[:self.operands.count]:
                if operand.written and operand.framework != NULL and self.purpose != EXPORT:
                    (<Framework>operand.framework).mark_written(<object>operand.array)
        if self.origin is not None and is_new(self.origin, followers):
            self.origin.wait_stream(stream)  # a capture cannot end with a loose branch
        for home in self.homes.values():
            if follows(self, home) and is_new(home.stream, followers):
                home.stream.wait(stream.timeline, tick)
        if self.is_homeless and self.capture is None:
            stream.synchronize()
        return 0


cdef bint follows(Work work, Home home) except -1:
    """Whether an array's own stream is made to wait for the work."""
    if work.capture is not None:  # in a capture, only this keeps an allocator from reusing the memory
        return home.stream.timeline.is_captured
    if work.purpose == EXPORT or home.following == NEVER or home.stream.is_blocked_by_capture():
        return False
    return home.following == ALWAYS or not work.user_chose


cdef int remember(Work work, object tick) except -1:
    """Notes the work in each `Usage`, and holds what another library might free before it is over."""
    cdef StreamHandle stream = work.stream
    cdef Operand operand
    cdef bint needs_event = work.must_hold
    for operand in work.operands.items[:work.operands.count]:
        needs_event |= operand.usage != NULL
    for home in work.homes.values():
        needs_event |= not same_stream((<Home>home).stream, stream)
    try:
        if needs_event and not stream.is_lasting:
            stream.mark()
    finally:
        for operand in work.operands.items[:work.operands.count]:
            if operand.usage != NULL:
                note_use(<Usage>operand.usage, stream.timeline, tick, operand.written)
        if work.must_hold and work.purpose != EXPORT:
            hold_arrays(work, tick)
    return 0


cdef int hold_arrays(Work work, object tick) except -1:
    cdef Operand operand
    cdef Home home
    cdef list kept = []
    spans = spans_of(work.operands)
    if spans is None:
        return 0
    try:
        for operand in work.operands.items[:work.operands.count]:
            if operand.framework != NULL:
                home = work.homes.get(<object>operand.framework)
                is_ordered = home is None or same_stream(home.stream, work.stream) or follows(work, home)
                kept.append((<Framework>operand.framework).keep(<object>operand.array, work.stream, is_ordered))
            elif operand.usage == NULL:
                kept.append(<object>operand.keeper)
    finally:
        hold(work.stream.timeline, tick, kept, spans)
    return 0


cdef int give_to_graph(Work work, object tick) except -1:
    cdef CaptureResources capture = work.capture
    cdef Operand operand
    for operand in work.operands.items[:work.operands.count]:
        keeper = <object>operand.keeper
        if operand.framework != NULL and operand.usage == NULL:
            keeper = (<Framework>operand.framework).keep_for_graph(
                <object>operand.array, keeper, operand.address, capture.notes)
        capture.keep(keeper)
        for usage in inner_usages(capture, &operand):
            note_use(<Usage>usage, work.stream.timeline, tick, operand.written)
    return 0


cdef int wait_on_host(Operands* operands) except -1:
    """Blocks until the CPU may use pinned memory."""
    cdef Operand operand
    cdef Framework framework
    cdef Timeline timeline
    cdef Device device
    refuse_if_recording("The CPU's use of an array")
    for operand in operands.items[:operands.count]:
        if operand.usage != NULL:
            (<Usage>operand.usage).finish(operand.written)
        for framework in frameworks:
            if started_gpus() and framework.can_wait and may_be_used_by(&operand, framework):
                framework.current_stream(gpu_of_context()).drain()
    for timeline, tick in held_conflicts(operands, None, None):
        timeline.finish(tick)
    for device in started_gpus():
        release_holds(device)
    return 0
