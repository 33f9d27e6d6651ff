from cpython.object cimport PyObject

from ricci._core.launch.packing cimport Layout


cdef tuple bind(Layout layout, str kernel, PyObject** args, Py_ssize_t count, tuple keywords)
