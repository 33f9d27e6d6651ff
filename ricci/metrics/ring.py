"""`MetricRing` and its records."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ricci._base.wording import describe
from ricci._core.device.device import Device, device
from ricci._core.device.disposal import may_be_capturing
from ricci.errors import ArgumentError
from ricci.metrics import poller
from ricci.metrics._ring import Format, RingBase
from ricci.metrics.kernel import record_kernel
from ricci.metrics.storage import Storage

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MAX_BYTES = 1 << 40


class Record(NamedTuple):
    """One recorded array.

    Attributes
    ----------
    name : str
    step : int or None
    values : numpy.ndarray
        A copy with the recorded dtype and shape.
    """

    name: str
    step: int | None
    values: NDArray[Any]


class MetricRing(RingBase):
    """Brings arrays from the current device to the host, without making either wait for the other.

    Parameters
    ----------
    nbytes : int
        The pinned memory for records, rounded up to a multiple of 16. A scalar takes 32 bytes.
    overflow : {"raise", "drop"}
        By default, finished records move to ordinary memory until they are drained, and if the device fills the ring
        faster than that, the next drain raises. With "drop", they stay in the ring, and a full one drops new records.

    Attributes
    ----------
    device : Device
    nbytes : int
    dropped : int
    """

    def __init__(self, nbytes: int = 1 << 20, overflow: Literal["raise", "drop"] = "raise") -> None:
        if not isinstance(nbytes, numbers.Integral) or not Format.SHORT_RECORD <= int(nbytes) <= _MAX_BYTES:
            raise ArgumentError(
                f"MetricRing: nbytes is {describe(nbytes)}. Pass an integer from {Format.SHORT_RECORD:d} to 2**40."
            )
        if not isinstance(overflow, str) or overflow not in ("raise", "drop"):
            raise ArgumentError(f'MetricRing: overflow is {describe(overflow)}. Pass "raise" or "drop".')
        with device() as current:
            _require_no_capture(current, "MetricRing()")
            kernel = record_kernel()
            kernel._function()  # loading can wait for the device, which a record must not
            storage = Storage(self, current, -(-int(nbytes) // Format.HEADER) * Format.HEADER)
        self._storage: Storage = storage
        self._attach(kernel, storage.pinned, storage.state.ptr, storage.generation, overflow == "drop", Record)
        if overflow == "raise":
            poller.watch(self)

    def close(self) -> None:
        """Waits for queued records, keeps them for `drain`, and gives up the pinned memory."""
        if self._is_closed:
            return
        self._require_own_process()
        _require_no_capture(self.device, "MetricRing.close()")
        self._refuse_records()
        self._storage.release(self._detach)

    def _wait(self) -> None:
        _require_no_capture(self.device, "MetricRing.drain(wait=True)")
        # Twice, because another thread's record may start during the first wait, and hold back the finished ones.
        self.device.synchronize()
        self.device.synchronize()

    def _recover(self) -> None:
        """On the reference device, Ctrl-C can stop a record halfway, and it would hold back all later ones."""
        self._storage.when_idle(self._skip_stopped)

    def __enter__(self) -> MetricRing:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise ArgumentError(
            "A MetricRing belongs to its process and cannot be copied or pickled. Send what drain() returns."
        )

    def __repr__(self) -> str:
        if self._is_inherited:
            return f"<ricci.MetricRing of the parent process, on {self.device}>"
        state = ", closed" if self._is_closed else ""
        return f"<ricci.MetricRing of {self.nbytes:,} bytes on {self.device}, {self.dropped:,} dropped{state}>"


def _require_no_capture(on: Device, what: str) -> None:
    if may_be_capturing(on):
        raise ArgumentError(f"{what} waits for {on}, which would ruin the graph being captured. Call it outside.")
