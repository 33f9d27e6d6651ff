cdef bint torch_has_started() except -1
