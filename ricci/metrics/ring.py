"""`MetricRing` and its records."""

from __future__ import annotations

import numbers
import os
import threading
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

from ricci._core.device.device import Device, device
from ricci._core.device.disposal import may_be_capturing
from ricci._ring import Format, RingBase
from ricci._values import flag
from ricci._wording import describe
from ricci.errors import ArgumentError

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MOST_BYTES = 1 << 40


class Record(NamedTuple):
    """One recorded array. `values` has its dtype and shape, and is the caller's to keep."""

    name: str
    step: int | None
    values: NDArray[Any]


class MetricRing(RingBase):
    """Brings arrays from the current device to the host, without making either wait for the other.

    Parameters
    ----------
    nbytes : int
        The pinned memory for records, rounded up to a multiple of 16. A scalar takes 32 bytes.

    Attributes
    ----------
    device : Device
    nbytes : int
    dropped : int
    """

    def __init__(self, nbytes: int = 1 << 20) -> None:
        # These bring the PTX builder, which `import ricci` can do without.
        from ricci.metrics.kernel import record_kernel
        from ricci.metrics.storage import Storage

        if not isinstance(nbytes, numbers.Integral) or not Format.SHORT_RECORD <= int(nbytes) <= _MOST_BYTES:
            raise ArgumentError(
                f"MetricRing: nbytes is {describe(nbytes)}. Pass an integer from {Format.SHORT_RECORD:d} to 2**40."
            )
        with device() as current:
            _require_no_capture(current, "MetricRing()")
            kernel = record_kernel()
            kernel._function()  # loading can wait for the device, which a record must not
            self._storage: Storage = Storage(current, -(-int(nbytes) // Format.HEADER) * Format.HEADER)
        self._finalizer: weakref.finalize[[], MetricRing] = weakref.finalize(self, self._storage.abandon)
        self._finalizer.atexit = False  # so that exit handlers can still close and drain
        self._process: int = os.getpid()
        self._lock: threading.RLock = threading.RLock()
        self._unread: bytearray = bytearray()  # what the ring held when it was closed
        self._attach(kernel, self._storage.pinned, self._storage.state.ptr, self._storage.generation)

    def drain(self, wait: bool = False) -> list[Record]:
        """Removes and returns the finished records, in order. `wait=True` first waits for the whole device."""
        self._require_own_process()
        if flag(wait, "MetricRing.drain: wait") and self._finalizer.alive:
            _require_no_capture(self.device, "MetricRing.drain(wait=True)")
            # While the first waits, another thread's record may start, and get ahead of those waited for.
            self.device.synchronize()
            self.device.synchronize()
        with self._lock:
            taken, self._unread = self._unread + self._take(), bytearray()
        return self._decode(taken, Record) if taken else []

    @property
    def dropped(self) -> int:
        """How many records have found no room so far."""
        self._require_own_process()
        return super().dropped

    def close(self) -> None:
        """Waits for queued records, keeps them for `drain`, and gives up the pinned memory."""
        if not self._finalizer.alive:
            return
        self._require_own_process()
        _require_no_capture(self.device, "MetricRing.close()")
        self._refuse_records()
        self.device.synchronize()  # outside the lock, so as not to hold up a drain
        with self._lock:
            if self._finalizer.alive:
                self._storage.seal()
                self._unread += self._take()
                self._detach()
                self._finalizer.detach()
                self._storage.recycle()

    def __enter__(self) -> MetricRing:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise ArgumentError("A MetricRing belongs to its process and cannot be pickled. Send what drain() returns.")

    def __repr__(self) -> str:
        if self._is_inherited():
            return f"<ricci.MetricRing of the parent process, on {self.device}>"
        state = "" if self._finalizer.alive else ", closed"
        return f"<ricci.MetricRing of {self.nbytes:,} bytes on {self.device}, {self.dropped:,} dropped{state}>"

    def _is_inherited(self) -> bool:
        # In a forked child, a GPU's pinned memory is either unmapped or still the parent's.
        return self._process != os.getpid() and self._finalizer.alive and not self.device.is_reference

    def _require_own_process(self) -> None:
        if self._is_inherited():
            raise ArgumentError(
                "This MetricRing was made before the process forked. Use it in the parent, or start the child with "
                "'spawn' and make a ring there."
            )


def _require_no_capture(on: Device, what: str) -> None:
    if may_be_capturing(on):
        raise ArgumentError(f"{what} waits for {on}, which would ruin the graph being captured. Call it outside.")
