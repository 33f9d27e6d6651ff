from ricci._driver cimport Api


cdef void fill_texture_calls(Api* api) noexcept
