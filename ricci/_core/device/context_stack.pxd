from ricci._base.threads cimport shared_count


cdef class ContextStack:
    cdef object variable
    cdef dict open_blocks
    cdef shared_count* count

    cdef list entered(self)
    cdef int push(self, object item) except -1
    cdef int pop(self, object item) except -1


cdef ContextStack new_context_stack(str name, shared_count* count)
