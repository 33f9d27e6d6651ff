"""Frees what can be freed only after a wait for the whole device.

That is exported memory, which streams unknown to Ricci may be using, and pinned memory and code, for which the driver
itself waits. Finalizers only gather them. They are freed when a wait happens anyway, would be short, or is overdue.
"""

from ricci._core.device.capture cimport release_destroyed_graphs
from ricci._core.device.device cimport set_synchronizer
from ricci._core.device.holds cimport release_finished
from ricci._core.device.stream cimport is_in_capture, visible_streams
from ricci._core.device.timeline cimport StreamHandle, Timeline, borrowed_timelines

cdef enum:
    # Past these limits, deferred resources are freed if the GPU looks idle.
    MANY_RESOURCES = 256
    MANY_BYTES = 64 << 20
    # Past these, they are freed even if that means a wait.
    MAX_RESOURCES = 16384
    MAX_BYTES = 1 << 30


cdef int defer(Device device, object resource, size_t nbytes) except -1:
    """Keeps `resource`, which frees itself when dropped, until the device is next waited for."""
    if not device.driver.is_synchronous:
        device.deferred.append(resource)
        device.deferred_bytes += nbytes
    return 0


cdef int wait_and_free(Device device, bint spares_captures) except -1:
    # Twice, because what the first wait releases may itself be deferred, like an exported array behind a held tensor.
    for _ in range(2):
        release_destroyed_graphs(device)
        # Take the list first: the wait does not cover what other threads defer during it.
        resources, nbytes = device.deferred, device.deferred_bytes
        device.deferred, device.deferred_bytes = [], 0
        try:
            device.wait(spares_captures)
        except BaseException:
            device.deferred += resources
            device.deferred_bytes += nbytes
            raise
        del resources
        release_finished(device)
        if not device.deferred:
            break
    return 0


set_synchronizer(wait_and_free)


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
    if not (device.captures or device.holding or device.deferred) or is_in_capture(device):
        return 0
    release_destroyed_graphs(device)
    release_finished(device)
    if len(device.deferred) >= MAX_RESOURCES or device.deferred_bytes >= MAX_BYTES or (
        (len(device.deferred) >= MANY_RESOURCES or device.deferred_bytes >= MANY_BYTES) and looks_idle(device)
    ):
        wait_and_free(device, True)
    return 0


def wait_sparing_captures(Device device not None):
    """Waits for all work on the device, and disturbs no capture."""
    wait_and_free(device, True)


def may_be_capturing(Device device not None):
    return is_in_capture(device)
