cdef class ContextStack:
    cdef object variable
    cdef dict open_blocks
    cdef Py_ssize_t* count

    cdef list entered(self)
    cdef int push(self, object item) except -1
    cdef int pop(self, object item) except -1


cdef ContextStack new_context_stack(str name, Py_ssize_t* count)
