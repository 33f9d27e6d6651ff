from cpython.object cimport PyObject

from ricci.interop.triton_variant cimport MAX_ARGUMENTS


cdef extern from *:
    """
    #define ricci_is_interned(name) (PyUnicode_CheckExact(name) && PyUnicode_CHECK_INTERNED(name))
    """
    bint is_interned "ricci_is_interned"(PyObject* name)


cdef struct Call:
    PyObject* grid
    bint replays
    Py_ssize_t positional, count  # the keywords follow the positional arguments
    PyObject* values[MAX_ARGUMENTS]
    PyObject* names[MAX_ARGUMENTS]


cdef class Stage:
    cdef object owner
    cdef object checked_run  # the `run` of the owner's class, if that is known to be Triton's own or Ricci's patch
    cdef str obstacle

    cdef object run(self, Call* call)
    cdef object hand_over(self, Call* call, str reason)


cdef tuple positional_of(Call* call)
cdef dict keywords_of(Call* call)
cdef dict named_of(Call* call, list names)


cdef inline bint is_same_name(PyObject* first, PyObject* second) except -1:
    return first == second or (not (is_interned(first) and is_interned(second)) and <object>first == <object>second)


cdef inline Py_ssize_t find_name(PyObject* name, PyObject** names, Py_ssize_t start, Py_ssize_t end) except -2:
    cdef Py_ssize_t index
    for index in range(start, end):
        if is_same_name(names[index], name):
            return index
    return -1


cdef inline Py_ssize_t find_keyword(Call* call, PyObject* name) except -2:
    return find_name(name, call.names, call.positional, call.count)


cdef inline void append_keyword(Call* call, PyObject* name, PyObject* value) noexcept:
    call.names[call.count], call.values[call.count] = name, value
    call.count += 1
