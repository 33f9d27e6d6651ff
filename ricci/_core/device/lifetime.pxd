from ricci._core.device.device cimport Device
from ricci._core.device.queue cimport Queue


cdef int hold(Queue queue, object things) except -1
cdef int release_finished(Device device) except -1
