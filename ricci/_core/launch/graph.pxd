from ricci._core.launch.recording cimport Recording


cdef object new_graph(Recording recording)
