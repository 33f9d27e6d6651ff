cdef object current_recorder()
cdef int refuse_if_recording(str what) except -1
