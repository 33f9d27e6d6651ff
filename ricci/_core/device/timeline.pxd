cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from ricci._base.threads cimport FREE_THREADED, increment_word, raise_word, referent, shared_word, weak_reference
from ricci._core.device.device cimport Active, Device
from ricci._core.device.flags cimport LaunchFlags
from ricci._driver cimport CUcontext, CUevent, CUstream


cdef enum:
    MAX_SPARE_EVENTS = 256


@cython.final
@cython.no_gc
cdef class DeviceState:
    cdef list holding  # the timelines that have holds
    cdef uint64_t finished  # all of Ricci's work on the device up to this tick is known to be over
    cdef StreamHandle default_stream, private_stream
    cdef dict lasting_streams  # a weak reference to each lasting `StreamHandle`, by its `CUstream`
    cdef list spare_streams  # each dropped stream that could not be destroyed: (handle, priority, is_immortal)
    cdef list deferred  # what is freed after the next wait for the whole device
    cdef size_t deferred_bytes
    cdef dict captures  # `CaptureResources`, by the id of their capture
    cdef object pool  # of freed memory
    cdef CUevent[MAX_SPARE_EVENTS] spare_events  # without timing; each hold takes one
    cdef int spare_event_count


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class EventHandle:
    cdef Device device
    cdef CUevent handle
    cdef bint timing

    cdef int record(self, StreamHandle stream) except -1
    cdef bint passed(self) except -1
    cdef int synchronize(self) except -1


@cython.final
@cython.no_gc
cdef class Timeline:
    cdef shared_word queued  # the tick of Ricci's latest work here
    cdef uint64_t finished  # work up to this tick is known to be over
    cdef Device device
    cdef PyObject* stream  # its lasting `StreamHandle`; NULL if there is none, or no longer
    cdef EventHandle event  # follows the work up to the tick `marked`
    cdef uint64_t marked
    cdef bint event_is_held  # a hold waits for it, so it must not be recorded again
    cdef bint is_captured
    cdef object serial
    cdef dict awaited  # the tick up to which this has waited for each other timeline, by that one's serial
    cdef list holds
    cdef StreamHandle follower  # see `immortal_follower`
    cdef object key  # in the table of borrowed streams
    cdef object weak_stream  # see `stream_of`
    cdef object __weakref__

    cdef bint is_finished(self, uint64_t tick) noexcept
    cdef bint is_after(self, Timeline other, uint64_t tick) except -1
    cdef bint cover(self, uint64_t tick) except -1
    cdef bint poll(self, uint64_t tick) except -1
    cdef int finish(self, uint64_t tick) except -1


@cython.final
@cython.no_gc
cdef class StreamHandle:
    cdef Timeline timeline
    cdef CUstream handle
    cdef Device device
    cdef CUcontext green_context  # NULL in the primary context
    cdef bint is_lasting  # the handle stays valid, in any thread, for as long as this object lives
    cdef bint is_immortal  # another library may use it at any time, so it is never destroyed
    cdef bint is_owned
    cdef int priority
    cdef object keeper
    cdef object __weakref__

    cdef Active active(self)
    cdef bint is_capturing(self) except -1
    cdef bint is_blocked_by_capture(self) except -1
    cdef bint runs_now(self) except -1
    cdef bint is_idle(self) except -1
    cdef int mark(self) except -1
    cdef int wait_event(self, EventHandle event) except -1
    cdef int wait(self, Timeline other, uint64_t tick) except -1
    cdef int wait_stream(self, StreamHandle other) except -1
    cdef int synchronize(self) except -1
    cdef int drain(self) except -1


cdef enum:
    LEGACY_STREAM = 1
    PER_THREAD_STREAM = 2


cdef inline CUstream canonical(size_t handle) noexcept:
    """The default stream has two handles; comparisons need one."""
    return NULL if handle == LEGACY_STREAM else <CUstream>handle


cdef inline bint same_stream(StreamHandle first, StreamHandle second) noexcept:
    """For two that were looked up in one call, since handles are reused and some mean "this thread's"."""
    return (
        first.handle == second.handle and first.device is second.device and first.green_context == second.green_context
    )


cdef inline uint64_t advance(Timeline timeline, LaunchFlags* flags) noexcept:
    """Gives a tick to the work that has just been queued."""
    cdef uint64_t tick = increment_word(&flags.clock)
    if FREE_THREADED:
        raise_word(&timeline.queued, tick)
    else:
        timeline.queued = tick
    return tick


cdef inline int give_timeline(StreamHandle stream, Timeline timeline) except -1:
    """Makes `stream` the lasting stream of `timeline`."""
    if FREE_THREADED:
        timeline.weak_stream = weak_reference(stream)
    stream.timeline, stream.is_lasting, timeline.stream = timeline, True, <PyObject*>stream
    return 0


cdef inline StreamHandle stream_of(Timeline timeline):
    """Its lasting stream, or None. Without the GIL, `timeline.stream` may be waiting for the lock in its finalizer."""
    if FREE_THREADED:
        return <StreamHandle>referent(timeline.weak_stream)
    return <StreamHandle>timeline.stream if timeline.stream != NULL else None


cdef inline DeviceState state_of(Device device):
    return <DeviceState>device.state if device.state is not None else new_state(device)


cdef DeviceState new_state(Device device)
cdef int wait_for_device(Device device, bint spares_captures) except -1
cdef EventHandle new_event(Device device, bint timing)
cdef void destroy_spare_events(Device device) noexcept
cdef Timeline new_timeline(Device device)
cdef Timeline timeline_with_key(Device device, object key)
cdef list borrowed_timelines(Device device)
