from libc.stdint cimport uint64_t

from ricci._driver cimport Api, CUresult, CUstream


cdef CUresult repeat_pattern(
    Api* api, uint64_t address, size_t nbytes, const char* pattern, size_t size, CUstream stream) noexcept nogil
