from libc.stdint cimport uint64_t


cdef uint64_t new_buffer(uint64_t nbytes, uint64_t alignment, bint poisoned) except? 0
cdef bint drop_buffer(uint64_t address) except -1
cdef bint is_allocated(uint64_t address, uint64_t nbytes) except -1
cdef uint64_t capacity() except? 0
cdef uint64_t bytes_in_use() noexcept
cpdef void note_write(uint64_t address, uint64_t nbytes) noexcept
cpdef void note_copy(uint64_t target, uint64_t source, uint64_t nbytes) noexcept
cpdef void stop_tracking(uint64_t address) noexcept
