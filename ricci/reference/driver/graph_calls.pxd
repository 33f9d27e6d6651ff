from ricci._driver cimport Api


cdef void fill_graph_calls(Api* api) noexcept
