from ricci._driver cimport Api


cdef void fill_tensor_map_calls(Api* api) noexcept
