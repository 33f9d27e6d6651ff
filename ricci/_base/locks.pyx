"""Locks that stay usable when their holder is gone, as other threads are in a forked child and during exit."""

import os
import threading
import weakref
from sys import is_finalizing

cimport cython

# Not a WeakSet, whose callback is Python code, in which a Ctrl-C would be lost.
cdef set locks = set()
cdef object is_exiting = is_finalizing  # the module's own names may be gone by then


@cython.final
cdef class Lock:
    """Re-entrant, so that a signal handler or a finalizer cannot deadlock the call that it interrupts.

    It is compiled, so a `with` block releases it wherever Ctrl-C lands.
    """

    cdef object inner
    cdef object __weakref__

    def __cinit__(self):
        self.inner = threading.RLock()
        locks.add(weakref.ref(self, locks.discard))

    def acquire(self, blocking=True):
        return is_exiting() or self.inner.acquire(blocking)

    def release(self):
        if not is_exiting():
            self.inner.release()

    @property
    def is_held_here(self):
        return self.inner._is_owned()  # as `threading.Condition` asks

    def __enter__(self):
        self.acquire()

    def __exit__(self, *error):
        self.release()


def release_locks_of_dead_threads():
    cdef Lock lock
    for lock in filter(None, [reference() for reference in list(locks)]):
        if lock.inner.acquire(blocking=False):
            lock.inner.release()
        else:
            lock.inner._at_fork_reinit()  # as `logging` does for its own


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=release_locks_of_dead_threads)
