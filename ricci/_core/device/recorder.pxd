cdef object current_recorder()
cdef object current_tracer()
cdef int join_recorded() except -1
cdef int refuse_if_recording(str what) except -1
