from ricci._recording cimport Recording


cdef object new_graph(Recording recording)
