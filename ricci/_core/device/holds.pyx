"""Keeps memory alive until queued work has finished with it.

Each timeline has its own queue, so a long kernel delays only what is behind it. A hold also has the addresses of other
libraries' arrays, which have no `Usage` of their own, so that Ricci's later work on them can be ordered.
"""

cimport cython
from libc.stdlib cimport qsort

from ricci._core.device.timeline cimport EventHandle, state_of


@cython.final
@cython.no_gc
cdef class Hold:
    cdef uint64_t tick
    cdef EventHandle event  # None while a capture keeps one from being recorded
    cdef object resources
    cdef bytes spans


cdef int compare_starts(const void* first, const void* second) noexcept nogil:
    return ((<Span*>first).start > (<Span*>second).start) - ((<Span*>first).start < (<Span*>second).start)


cdef bytes sorted_spans(Span* spans, size_t count):
    qsort(spans, count, sizeof(Span), compare_starts)
    return (<char*>spans)[:count * sizeof(Span)]


cdef int hold(Timeline timeline, uint64_t tick, object resources, bytes spans) except -1:
    """Keeps `resources` until the timeline's work up to `tick` is over. They are kept even if this raises."""
    cdef Hold entry = Hold.__new__(Hold)
    entry.tick, entry.resources, entry.spans = tick, resources, spans
    if not timeline.holds:
        state_of(timeline.device).holding.append(timeline)
    timeline.holds.append(entry)
    return attach_event(timeline, entry)


cdef int attach_event(Timeline timeline, Hold entry) except -1:
    if timeline.cover(entry.tick):
        entry.event, timeline.event_is_held = timeline.event, True
    return 0


cdef bint conflict(bytes first, bytes second) noexcept:
    """Whether two sorted lists of spans share a byte that one of them writes."""
    cdef Span* heads[2]
    cdef Span* ends[2]
    cdef uint64_t[2] used_until = [0, 0], written_until = [0, 0]
    cdef Span* span
    cdef int side
    heads[0], heads[1] = <Span*><char*>first, <Span*><char*>second
    ends[0], ends[1] = heads[0] + len(first) // sizeof(Span), heads[1] + len(second) // sizeof(Span)
    while heads[0] < ends[0] or heads[1] < ends[1]:
        side = heads[0] == ends[0] or (heads[1] < ends[1] and heads[1].start < heads[0].start)
        span = heads[side]
        if span.start < (used_until[1 - side] if span.is_written else written_until[1 - side]):
            return True
        used_until[side] = max(used_until[side], span.end)
        if span.is_written:
            written_until[side] = max(written_until[side], span.end)
        heads[side] += 1
    return False


cdef list conflicting_holds(Device device, bytes spans, Timeline waiter):
    """The timelines and ticks that work on `spans` must wait for. `waiter` is None for the host."""
    cdef Timeline timeline
    cdef Hold entry
    cdef list found = []
    for timeline in state_of(device).holding[:]:
        if timeline is waiter:
            continue
        for entry in reversed(timeline.holds):
            if entry.spans is None:
                continue
            if timeline.is_finished(entry.tick) or (waiter is not None and waiter.is_after(timeline, entry.tick)):
                break
            if conflict(entry.spans, spans):
                found.append((timeline, entry.tick))
                break
    return found


cdef int release_finished(Device device) except -1:
    """Drops the holds whose work is over. It never waits."""
    cdef Timeline timeline
    cdef Hold oldest
    if not state_of(device).holding:
        return 0
    for timeline in state_of(device).holding[:]:
        while timeline.holds:
            oldest = timeline.holds[0]
            if not timeline.is_finished(oldest.tick):
                if oldest.event is None:
                    attach_event(timeline, oldest)
                if oldest.event is None or not oldest.event.passed():
                    break
                timeline.finished = max(timeline.finished, oldest.tick)
            if timeline.holds and timeline.holds[0] is oldest:  # another thread may have got here first
                del timeline.holds[0]
                if not timeline.holds:
                    state_of(device).holding.remove(timeline)
    return 0
