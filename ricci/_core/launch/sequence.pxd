cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport uint64_t

from ricci._core.device.device cimport Device
from ricci._core.launch.library cimport Function
from ricci._core.launch.packing cimport Layout
from ricci._core.launch.shape cimport MAX_ATTRIBUTES, Shape, fill_config, has_attributes
from ricci._driver cimport CUDA_SUCCESS, Api, CUfunction, CUlaunchAttribute, CUlaunchConfig, CUresult, CUstream


cdef struct Node:
    CUfunction handle  # NULL for a subgraph
    uint64_t key  # the function's
    Shape shape
    size_t offset, nbytes  # of its parameters in the arena
    PyObject* function  # valid only while `Sequence.functions` has it
    PyObject* layout
    PyObject* name


@cython.final
@cython.no_gc
cdef class Sequence:
    cdef Device device
    cdef Node* nodes
    cdef char* arena
    cdef Py_ssize_t count, capacity, most_parameters
    cdef size_t used, room
    cdef uint64_t digest  # of all that a graph cannot change later
    cdef list owners  # layouts and names
    cdef list functions  # None in a cached graph, which must not keep a module loaded
    cdef list with_variables  # those functions that use their module's, each once
    cdef tuple waits  # for each launch, the earlier ones that it must follow; None if that is all of them

    cdef int append(self, Function function, Layout layout, str name, Shape* shape, void** pointers) except -1
    cdef int extend(self, Sequence other) except -1
    cdef Sequence copy(self)
    cdef Sequence reloaded(self)
    cdef bint same_kernels(self, Sequence other) noexcept
    cdef bint same_parameters(self, Sequence other) noexcept
    cdef int launch_each(self, CUstream stream, bint wait) except -1


cdef void point_at_parameters(Node* node, char* arena, void** pointers) noexcept nogil
cdef int reserve(Sequence sequence, Py_ssize_t count, size_t nbytes) except -1
cdef void gather_parameters(Layout layout, void** pointers, char* target) noexcept


cdef inline CUresult call_driver(
    Api* api, CUfunction function, Shape* shape, CUstream stream, void** pointers, long long times
) noexcept nogil:
    cdef CUlaunchConfig config
    cdef CUlaunchAttribute[MAX_ATTRIBUTES] attributes
    cdef CUresult code = CUDA_SUCCESS
    if has_attributes(shape):
        fill_config(shape, stream, &config, attributes)
    while times and code == CUDA_SUCCESS:
        if has_attributes(shape):
            code = api.cuLaunchKernelEx(&config, function, pointers, NULL)
        else:
            code = api.cuLaunchKernel(
                function, shape.grid[0], shape.grid[1], shape.grid[2],
                shape.block[0], shape.block[1], shape.block[2], shape.shared, stream, pointers, NULL)
        times -= 1
    return code
