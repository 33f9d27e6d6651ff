from ricci._driver cimport CUstream


cdef bint read_cupy_stream(int device_index, CUstream* stream) except -1
