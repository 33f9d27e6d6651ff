"""Makes the process fail once Python has shut down. An exit handler cannot, short of skipping all that follows it."""

from libc.stdlib cimport EXIT_FAILURE, exit

cdef extern from "Python.h":
    int Py_AtExit(void (*function)() noexcept nogil)


cdef void fail() noexcept nogil:
    exit(EXIT_FAILURE)


def fail_at_exit():
    Py_AtExit(fail)
