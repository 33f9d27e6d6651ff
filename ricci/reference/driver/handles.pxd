from ricci._driver cimport CUresult


cdef size_t handle_of(object thing) except 0
cdef object object_of(const void* handle)
cdef object drop_handle(const void* handle)
cdef CUresult failed(object error) noexcept
cdef list read_arguments(object kernel, void** parameters)
