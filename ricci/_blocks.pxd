cdef class Blocks:
    cdef Py_ssize_t open
    cdef object local

    cdef list entered(self)
    cdef int push(self, object item) except -1
    cdef int pop(self, object item) except -1
