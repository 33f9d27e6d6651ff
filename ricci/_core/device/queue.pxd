cimport cython

from ricci._core.device.device cimport Device
from ricci._core.memory.dlpack cimport Exchange
from ricci._driver cimport CUevent, CUstream


@cython.final
@cython.no_gc
cdef class Marker:
    cdef Device device
    cdef CUevent handle

    cdef int record(self, Queue queue) except -1
    cdef bint passed(self) except -1


@cython.final
@cython.no_gc
cdef class Queue:
    cdef Device device
    cdef CUstream handle
    cdef bint owned
    cdef bint durable
    cdef object keeper
    cdef Marker marker

    cdef int mark(self) except -1
    cdef int wait_marker(self, Marker marker) except -1
    cdef int wait_for(self, Queue other) except -1
    cdef int drain(self) except -1
    cdef bint capturing(self) except -1


cdef enum:
    LEGACY_STREAM = 1
    PER_THREAD_STREAM = 2


cdef inline CUstream canonical(size_t handle) noexcept:
    """The default stream has two handles; comparisons need one."""
    return NULL if handle == LEGACY_STREAM else <CUstream>handle


cdef inline bint same_queue(Queue first, Queue second) noexcept:
    return (
        first.handle == second.handle
        and first.device is second.device
        and <size_t>first.handle != PER_THREAD_STREAM
    )


cdef bint is_barred(Queue queue) except -1
cdef Marker new_marker(Device device, bint timing)
cdef Queue new_queue(Device device, int priority)
cdef Queue borrowed_queue(Device device, CUstream handle, bint durable)
cdef Queue default_queue(Device device)
cdef Queue private_queue(Device device)
cdef Queue framework_queue(Device device, CUstream handle)
cdef Queue ambient_queue(Device device)
cdef int ambient_exchange(Exchange** exchange) except -1
cdef Exchange* exchange_table(object kind) except? NULL
cdef int work_stream(Exchange* exchange, Device device, CUstream* stream) except -1
