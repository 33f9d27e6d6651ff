"""Sets a failing exit status after Python has shut down. An `atexit` handler would have to skip the shutdown."""

from libc.stdlib cimport EXIT_FAILURE, exit

cdef extern from "Python.h":
    int Py_AtExit(void (*function)() noexcept nogil)


cdef void fail() noexcept nogil:
    exit(EXIT_FAILURE)


def fail_at_exit():
    Py_AtExit(fail)
