"""Frees what can be freed only after a wait for the whole device.

That is exported memory, which streams unknown to Ricci may be using, and pinned memory and code, for which the driver
itself waits. Finalizers only gather them. They are freed when a wait happens anyway, would be short, or is overdue.
"""

from ricci._core.device.capture cimport release_destroyed_graphs
from ricci._core.device.device cimport set_cleaners
from ricci._core.device.handles cimport private_stream
from ricci._core.device.holds cimport release_finished
from ricci._core.device.pool cimport drop_spares, trim_spares
from ricci._core.device.recorder cimport current_recorder, join_recorded
from ricci._core.device.stream cimport is_in_capture, visible_streams
from ricci._core.device.timeline cimport (
    DeviceState,
    StreamHandle,
    Timeline,
    borrowed_timelines,
    destroy_spare_events,
    state_of,
    wait_for_device,
)

cdef enum:
    # Past these limits, deferred resources are freed if the GPU looks idle.
    MANY_RESOURCES = 256
    MANY_BYTES = 64 << 20
    # Past these, they are freed even if that means a wait.
    MAX_RESOURCES = 16384
    MAX_BYTES = 1 << 30

cdef list listeners = []
cdef int (*empty_free_lists)() except -1  # of the layer above


cdef int defer(Device device, object resource, size_t nbytes) except -1:
    """Keeps `resource`, which frees itself when dropped, until the device is next waited for."""
    cdef DeviceState state = state_of(device)
    if not device.driver.is_synchronous:
        state.deferred.append(resource)
        state.deferred_bytes += nbytes
    return 0


cdef int wait_and_free(Device device, bint spares_captures) except -1:
    cdef DeviceState state = state_of(device)
    # Twice, because what the first wait releases may itself be deferred, like an exported array behind a held tensor.
    for _ in range(2):
        release_destroyed_graphs(device)
        # Take the list first: the wait does not cover what other threads defer during it.
        resources, nbytes = state.deferred, state.deferred_bytes
        state.deferred, state.deferred_bytes = [], 0
        try:
            wait_for_device(device, spares_captures)
        except BaseException:
            state.deferred += resources
            state.deferred_bytes += nbytes
            raise
        del resources
        release_finished(device)
        if not state.deferred:
            break
    destroy_spare_events(device)
    return 0


cdef int synchronize(Device device) except -1:
    join_recorded()
    trim_spares(device)
    wait_and_free(device, False)
    for listener in listeners:
        listener(device)
    return 0


cdef int give_back_memory(Device device) except -1:
    """Frees all that is kept only for reuse. The driver's pool passes it on to the system at the last wait."""
    for _ in range(2):  # what the first wait releases goes to Ricci's pool
        if empty_free_lists != NULL:
            empty_free_lists()
        drop_spares(device)
        wait_and_free(device, True)
    private_stream(device).synchronize()
    return 0


cdef void set_emptier(int (*function)() except -1) noexcept:
    global empty_free_lists
    empty_free_lists = function


set_cleaners(synchronize, give_back_memory)


def call_after_synchronize(listener):
    """Has `Device.synchronize` call `listener(device)`, which can raise what the kernels have reported."""
    listeners.append(listener)


cdef bint looks_idle(Device device) except -1:
    cdef StreamHandle stream
    cdef Timeline timeline
    for stream in visible_streams(device):
        if not (stream.runs_now() and stream.is_idle()):
            return False
    for timeline in borrowed_timelines(device):
        if not timeline.poll(timeline.marked):
            return False
    return True


cdef int free_if_due(Device device) except -1:
    """For calls that take memory or load code. Never call it from a finalizer."""
    cdef DeviceState state = state_of(device)
    if not (state.captures or state.holding or state.deferred) or is_in_capture(device):
        return 0
    release_destroyed_graphs(device)
    release_finished(device)
    if len(state.deferred) >= MAX_RESOURCES or state.deferred_bytes >= MAX_BYTES or (
        (len(state.deferred) >= MANY_RESOURCES or state.deferred_bytes >= MANY_BYTES) and looks_idle(device)
    ):
        wait_and_free(device, True)
    return 0


def wait_sparing_captures(Device device not None):
    """Waits for all work on the device, and disturbs no capture."""
    wait_and_free(device, True)


def may_be_capturing(Device device not None):
    return current_recorder() is not None or is_in_capture(device)
