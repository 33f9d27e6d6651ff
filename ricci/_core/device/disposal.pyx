"""Frees what work on unknown streams may still use, once the whole device has been waited for.

Waiting is dear and would ruin a capture, so resources are gathered and freed together.
"""

import sys

from ricci._core.device.capture cimport give_to_capture
from ricci._core.device.device cimport Active
from ricci._core.device.queue cimport ambient_queue, borrowed_queue, canonical, default_queue, is_barred
from ricci._core.device.stream cimport current_queue

cdef enum:
    MOST_RESOURCES = 256
    MOST_BYTES = 64 << 20


cdef bint may_be_capturing(Device device) except -1:
    """Whether a capture that this thread can see is under way. The driver has no way to ask about all."""
    with Active(device):
        return is_barred(default_queue(device)) or captured_queue(device) is not None or is_torch_capturing(device)


cdef bint is_torch_capturing(Device device) except -1:
    """In any thread, on the stream that `torch.cuda.graph` takes unless it is given one."""
    graph = None if device.is_reference else getattr(sys.modules.get("torch.cuda"), "graph", None)
    stream = getattr(graph, "default_capture_stream", None)
    if stream is None or stream.device_index != device.index:
        return False
    return borrowed_queue(device, canonical(stream.cuda_stream), True).capturing()


cdef Queue captured_queue(Device device):
    """The current stream, Ricci's or a framework's, that is being captured; None if none is."""
    cdef Queue queue
    queues = [current_queue(None, device), ambient_queue(device)]
    cupy = None if device.is_reference else sys.modules.get("cupy.cuda")
    if cupy is not None:
        queues.append(borrowed_queue(device, canonical(cupy.get_current_stream(device.index).ptr), True))
    for queue in queues:
        if queue.capturing():
            return queue
    return None


cdef int retire(Device device, object resource, size_t nbytes) except -1:
    """Keeps `resource`, which frees itself when dropped, until the device is next waited for."""
    device.retired.append(resource)
    device.retired_bytes += nbytes
    return free_if_many(device)


cdef int retire_or_give(Device device, object resource, size_t nbytes) except -1:
    """For what launches may have used unseen: any capture under way may have it."""
    queue = captured_queue(device)
    if queue is None or not give_to_capture(queue, resource, nbytes):
        retire(device, resource, nbytes)
    return 0


cdef int free_if_many(Device device) except -1:
    if device.kept_by_graphs:
        device.retire_keepsakes()
    if len(device.retired) >= MOST_RESOURCES or device.retired_bytes >= MOST_BYTES:
        if not may_be_capturing(device):
            device.wait()
    return 0
