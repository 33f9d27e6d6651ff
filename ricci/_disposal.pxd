from ricci._device cimport Device


cdef bint may_be_capturing(Device device) except -1
cdef int retire(Device device, object resource, size_t nbytes) except -1
