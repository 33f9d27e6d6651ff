"""Keeps other libraries' arrays alive until the work that uses them has finished."""

from ricci._core.device.queue cimport Marker, new_marker


cdef int hold(Queue queue, object things) except -1:
    """Keeps `things` until the queue's work so far is over."""
    try:
        if queue.capturing():
            return 0  # nothing runs now, and whoever replays the graph keeps its arrays
        marker = new_marker(queue.device, False)
        marker.record(queue)
    except BaseException:
        queue.device.retired.append(things)  # released by the next wait for the whole device
        raise
    queue.device.holds.append((marker, things))
    return 0


cdef int release_finished(Device device) except -1:
    """Drops the oldest holds that are over."""
    while device.holds:
        oldest = device.holds[0]
        if not (<Marker>oldest[0]).passed():
            break
        if device.holds and device.holds[0] is oldest:
            del device.holds[0]
    return 0
