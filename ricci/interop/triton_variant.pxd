from cpython.object cimport PyObject

from ricci._core.launch.launcher cimport Launcher


cdef enum:
    MAX_ARGUMENTS = 256


cdef class VariantBase:
    cdef readonly object kernel
    cdef tuple leaves
    cdef dict options
    cdef short[MAX_ARGUMENTS] positions  # of the argument that each parameter is, or -1 for a null pointer
    cdef Py_ssize_t count  # of parameters
    cdef bint is_flat  # whether `positions` says all
    cdef bint needs_python
    cdef unsigned[3] cluster
    cdef Launcher direct, replaying  # each call writes its grid into one of them, unless another call is using it
    cdef bint is_busy

    cdef int launch(self, PyObject** arguments, object grid, bint replays, bint has_odd_values) except -1
    cdef int submit(self, PyObject** values, long long* blocks, bint replays) except -1


cdef object untraced(object function)
