from ricci._core.memory.allocation cimport Allocation


cdef bint is_plainly_in_place(Allocation allocation) noexcept
cdef int require_in_place(Allocation allocation, str label) except -1
cdef int forbid_resizing(Allocation allocation) except -1
