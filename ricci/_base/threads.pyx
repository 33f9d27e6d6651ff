"""The core lock, which does the GIL's job for Ricci's compiled code on a Python that has none."""

import os

from libc.stdlib cimport calloc

cdef extern from *:
    """
    #ifdef Py_GIL_DISABLED
    #define ricci_is_finalizing() Py_IsFinalizing()
    #else
    #define ricci_is_finalizing() 0
    #endif
    """
    bint is_finalizing "ricci_is_finalizing"() noexcept


# A thread that waits for a mutex can be handed it while it is stopped for good, by a fork or by the exit.
cdef Mutex first_lock, lock_at_exit
cdef Mutex* lock = &first_lock


cdef Mutex* core_lock() noexcept:
    return &lock_at_exit if is_finalizing() else lock


def _renew_lock():
    global lock
    cdef Mutex* fresh = <Mutex*>calloc(1, sizeof(Mutex))  # the old one stays, as this thread may have to release it
    if fresh == NULL:
        raise MemoryError
    lock = fresh


if FREE_THREADED and hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
