from ricci._core.device.device cimport Device
from ricci._core.device.queue cimport Queue


cdef bint may_be_capturing(Device device) except -1
cdef Queue captured_queue(Device device)
cdef int retire(Device device, object resource, size_t nbytes) except -1
cdef int retire_or_give(Device device, object resource, size_t nbytes) except -1
cdef int free_if_many(Device device) except -1
