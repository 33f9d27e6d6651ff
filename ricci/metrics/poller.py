"""A thread that empties rings into ordinary memory. A replayed graph fills one without any call into Ricci."""

from __future__ import annotations

import _thread
import contextlib
import os
import sys
import time
import weakref

from ricci._base.locks import Lock
from ricci.metrics._ring import RingBase

# The default ring holds 32,768 scalars, so it keeps up with one record a microsecond.
_PERIOD_S = 0.02

_rings: set[weakref.ref[RingBase]] = set()
_lock = Lock()
_process: int | None = None  # in which the thread runs


def watch(ring: RingBase) -> None:
    """Polls the ring until it is closed or dropped."""
    global _process
    if sys.is_finalizing():  # The thread has stopped.
        return
    with _lock:
        _rings.add(weakref.ref(ring, _rings.discard))
        if _process != os.getpid():
            # At exit, starting a thread raises, and `threading.Thread.start` may hang instead.
            with contextlib.suppress(RuntimeError):
                _thread.start_new_thread(_run, ())
                _process = os.getpid()


def _run() -> None:
    global _process
    while True:
        time.sleep(_PERIOD_S)
        for reference in _rings.copy():
            _visit(reference)
        with _lock:
            if not _rings:
                _process = None
                return


def _visit(reference: weakref.ref[RingBase]) -> None:
    with contextlib.suppress(MemoryError):  # The records stay in the ring, and an overflow is reported.
        if (ring := reference()) is None or not ring._move_finished():
            _rings.discard(reference)
