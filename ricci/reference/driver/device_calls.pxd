from ricci._driver cimport Api


cdef void fill_device_calls(Api* api) noexcept
