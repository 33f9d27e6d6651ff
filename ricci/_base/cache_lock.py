"""Lets one of the processes that need a cache entry make it, while the others wait."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Iterator

import filelock

from ricci._base import cache

TIMEOUT_SECONDS = 120.0

_this_thread = threading.local()


@contextlib.contextmanager
def held(key: str) -> Iterator[None]:
    """Runs the block with the entry's lock, or without it if it cannot be had. The lock only saves work."""
    folder = cache.directory()
    # A signal handler would wait for the call that it interrupted.
    if folder is None or getattr(_this_thread, "is_locking", False):
        yield
        return
    lock = None
    try:
        _this_thread.is_locking = True
        # A timeout is an OSError too. A RuntimeError comes from a file system without locks.
        with contextlib.suppress(OSError, RuntimeError):
            # Keys share 4,096 files, because removing a lock file would race with its next user.
            lock = _lock(os.path.abspath(folder / "locks" / key[:3]), os.getpid())
            lock.acquire(TIMEOUT_SECONDS, 0.02)
        yield
    finally:
        try:
            _release(lock)
        finally:
            _release(lock)  # in case Ctrl-C stopped the first


def _release(lock: filelock.BaseFileLock | None) -> None:
    if lock is not None:
        with contextlib.suppress(OSError):
            lock.release(force=True)
    _this_thread.is_locking = False


@functools.cache
def _lock(path: str, process: int) -> filelock.BaseFileLock:
    """Locks are kept, since their `__del__` would swallow Ctrl-C. A forked child gets its own."""
    return filelock.FileLock(path)
