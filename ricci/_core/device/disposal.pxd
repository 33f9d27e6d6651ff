from ricci._core.device.device cimport Device


cdef int defer(Device device, object resource, size_t nbytes) except -1
cdef int wait_and_free(Device device, bint spares_captures) except -1
cdef int free_if_due(Device device) except -1
cdef int give_back_memory(Device device) except -1
cdef void set_emptier(int (*function)() except -1) noexcept
