from ricci._core.device.queue cimport Queue


cdef bint give_to_capture(Queue queue, object resource, size_t nbytes) except -1
