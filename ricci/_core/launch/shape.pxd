from ricci._core.launch.library cimport Function
from ricci._driver cimport CUlaunchAttribute, CUlaunchConfig, CUstream


cdef struct Shape:
    unsigned[3] grid
    unsigned[3] block
    unsigned[3] cluster  # zeros if none was asked for
    unsigned shared
    bint cooperative, pdl


cdef struct BlockRule:
    unsigned[3] required  # zeros if any will do
    unsigned max_threads


cdef enum:
    MAX_ATTRIBUTES = 3


cdef inline unsigned volume(unsigned* dims) noexcept nogil:
    return dims[0] * dims[1] * dims[2]


cdef inline bint has_attributes(Shape* shape) noexcept nogil:
    return shape.cluster[0] or shape.cooperative or shape.pdl


cdef long long read_count(object value, long long highest, str what, str name) except -1
cdef bint read_flag(object value, str what, str name) except -1
cdef int read_grid(object value, Shape* shape, str name) except -1
cdef int read_block(object value, BlockRule* rule, Shape* shape, str name) except -1
cdef int read_cluster(object value, Shape* shape, str name) except -1
cdef object default_block(object size, BlockRule* rule)
cdef int cover(object size, Shape* shape, str name) except -1
cdef int check_grid_divides(Shape* shape, unsigned* cluster, str name) except -1
cdef int check_on_device(Shape* shape, Function function, str name) except -1
cdef void fill_config(
    Shape* shape, CUstream stream, CUlaunchConfig* config, CUlaunchAttribute* attributes) noexcept nogil
