cimport cython
from cpython.object cimport PyObject

from ricci._core.launch.shape cimport Shape


@cython.final
cdef class Convention:
    cdef str name
    cdef tuple params, expanders, constants, scratch
    cdef Py_ssize_t width  # how many parameters the binary has
    cdef bint needs_scratch
    cdef Shape preset  # its grid and block are unused

    cdef int fit(self, Shape* shape) except -1
    cdef list expand(self, PyObject** args, Py_ssize_t count, Shape* shape, object stream)
