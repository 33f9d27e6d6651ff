"""Locks that a forked child can take, even if another thread held them at the fork."""

import os
import threading
import weakref

# Not a WeakSet, whose callback is Python code, in which a Ctrl-C would be lost.
_locks: "set[weakref.ref[threading.RLock]]" = set()


def new_lock() -> "threading.RLock":
    """A re-entrant lock, so that a signal handler or a finalizer cannot deadlock the call that it interrupts.

    It is Python's own C lock, which a `with` block releases wherever Ctrl-C lands.
    """
    lock = threading.RLock()
    _locks.add(weakref.ref(lock, _locks.discard))
    return lock


def _release_locks_of_lost_threads() -> None:
    for lock in filter(None, [reference() for reference in list(_locks)]):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # type: ignore[attr-defined]  # as `logging` does for its own


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_locks_of_lost_threads)
