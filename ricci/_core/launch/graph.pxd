from ricci._core.launch.recording cimport Recording


cdef object new_graph(Recording recording)
cdef object unfinished_graph()
cdef int finish_graph(object unfinished, Recording recording) except -1
