"""Subscribes to CUPTI's kernel activity records, and unsubscribes again."""

from __future__ import annotations

import contextlib
import ctypes

from ricci._core.device.device import Device, devices
from ricci._core.memory.adapters import torch as torch_adapter
from ricci.errors import RicciError
from ricci.profiler import _activity, internal_kernels, libcupti

KERNEL, CONCURRENT_KERNEL = 3, 10
FLUSH_FORCED = 1
HELD_BY_ANOTHER = 39
# CUPTI's API version in CUDA 12.6. Before it, detaching crashes programs that use graphs.
_DETACHES_SAFELY = 24

_INSTEAD = "ricci.benchmark needs no CUPTI."
_MISMATCH = "Install the CUPTI that suits the driver: the extra cupti for CUDA 13, or cupti-cu12 for CUDA 12."
_NOT_ALLOWED = f"Ask the administrator to allow profiling (NVreg_RestrictProfilingToAdminUsers=0). {_INSTEAD}"
_REMEDIES = {2: _MISMATCH, 14: _MISMATCH, 15: _MISMATCH, 35: _NOT_ALLOWED, 40: _NOT_ALLOWED, 999: _MISMATCH}


class Tracing:
    """Sends the records of all kernels to `accumulator`, from `open` until `close`.

    Wherever Ctrl-C stops either of those, `close` can be called again to let go of CUPTI.
    """

    def __init__(self, accumulator: _activity.Accumulator, serialize: bool) -> None:
        self._library = libcupti.open_library()
        self._accumulator = accumulator
        self._kind = KERNEL if serialize else CONCURRENT_KERNEL
        self._subscriber = ctypes.c_void_p()
        self.dropped = 0
        self.was_displaced = False
        version = ctypes.c_uint32()
        self._call("cuptiGetVersion", ctypes.byref(version))
        self._can_detach = version.value >= _DETACHES_SAFELY
        self._is_enabled = False

    def open(self) -> None:
        _wait_for_gpus()
        self._subscribe()
        self._enable()
        self._is_enabled = True

    def collect(self) -> None:
        """Brings the accumulator up to date with all that was launched."""
        if not self._is_enabled:
            return
        _wait_for_gpus()
        self._call("cuptiActivityFlushAll", 0)
        self.dropped += self._newly_dropped()

    def close(self) -> None:
        try:
            if self._is_enabled:
                self._is_enabled = False
                self._take_last_records()
        finally:
            if self._subscriber:
                self._release()

    def _take_last_records(self) -> None:
        """Another client can take the records without any error, so a last kernel checks that they still come."""
        with contextlib.ExitStack() as cleanup:
            checks, missed = self._checks(), self.dropped + self._accumulator.lost
            try:
                gpus = _wait_for_gpus()
                for gpu in gpus[:1]:
                    with gpu:
                        cleanup.callback((module := internal_kernels.module()).close)
                        module[internal_kernels.CHECK].configure(1, 1, stream=0)()
                        gpu.synchronize()
            finally:
                # What ran before a kernel faulted is still worth having.
                self._library.cuptiActivityFlushAll(FLUSH_FORCED)
                self.dropped += self._newly_dropped()
        accounted_for = self._checks() > checks or self.dropped + self._accumulator.lost > missed
        self.was_displaced = bool(gpus) and not accounted_for

    def _subscribe(self) -> None:
        if torch_adapter.is_profiling():
            raise RicciError("torch.profiler is running, and CUPTI serves one profiler at a time. Stop it first.")
        arguments = ctypes.byref(self._subscriber), ctypes.c_void_p(_activity.IGNORE), None
        status = self._library.cuptiSubscribe(*arguments)
        if status == HELD_BY_ANOTHER and torch_adapter.has_profiled() and self._can_detach:
            # torch.profiler never gives up its subscription, and does not need it to run again.
            self._library.cuptiActivityFlushAll(FLUSH_FORCED)
            self._detach()
            status = self._library.cuptiSubscribe(*arguments)
        if status:
            self._subscriber.value = None
        if status == HELD_BY_ANOTHER:
            remedy = "Run without it: it may be Nsight, cuda-gdb, compute-sanitizer or a framework's profiler."
            if torch_adapter.has_profiled():
                remedy = "torch.profiler keeps it once it has run: use ricci.profile first, or in another process."
            raise RicciError(f"Another profiler holds CUPTI, which serves one at a time. {remedy} {_INSTEAD}")
        self._check("cuptiSubscribe", status)

    def _enable(self) -> None:
        if torch_adapter.has_profiled():
            # PyTorch sets CUPTI's clock to one that counts processor cycles.
            self._call("cuptiActivityRegisterTimestampCallback", ctypes.c_void_p(_activity.WALL_CLOCK))
        next_record = ctypes.cast(self._library.cuptiActivityGetNextRecord, ctypes.c_void_p)
        _activity.listen(self._accumulator, next_record.value or 0)
        callbacks = map(ctypes.c_void_p, (_activity.BUFFER_REQUESTED, _activity.BUFFER_COMPLETED))
        self._call("cuptiActivityRegisterCallbacks", *callbacks)
        self._newly_dropped()  # resets the count, which an earlier client may have left
        self._call("cuptiActivityEnable", self._kind)

    def _release(self) -> None:
        self._library.cuptiActivityDisable(self._kind)
        self._library.cuptiActivityFlushAll(FLUSH_FORCED)
        _activity.stop_listening()
        self._library.cuptiUnsubscribe(self._subscriber)
        # Launches stay slower for as long as CUPTI is attached.
        if self._can_detach and not torch_adapter.is_profiling():
            self._detach()
        self._subscriber.value = None

    def _detach(self) -> None:
        # With the GIL, so that other Python threads start no driver call meanwhile.
        ctypes.PYFUNCTYPE(ctypes.c_int)(("cuptiFinalize", self._library))()

    def _checks(self) -> int:
        return sum(
            count for _, name, count, *_ in self._accumulator.kernels() if name == internal_kernels.CHECK.encode()
        )

    def _newly_dropped(self) -> int:
        count = ctypes.c_size_t()
        self._library.cuptiActivityGetNumDroppedRecords(None, 0, ctypes.byref(count))
        return count.value

    def _call(self, name: str, *arguments: object) -> None:
        self._check(name, self._library[name](*arguments))

    def _check(self, name: str, status: int) -> None:
        if status:
            text = ctypes.c_char_p()
            self._library.cuptiGetResultString(status, ctypes.byref(text))
            known_as = text.value.decode("ascii", "replace") if text.value else f"error {status}"
            remedy = _REMEDIES.get(status, f"CUPTI may not support this GPU or its mode. {_INSTEAD}")
            raise RicciError(f"Profiling failed: {name} returned {known_as}. {remedy}")


def _wait_for_gpus() -> list[Device]:
    """Waits for the GPUs in use, and returns them. Waiting for another would make a context on it."""
    in_use = [gpu for gpu in devices() if gpu._has_context]
    for gpu in in_use:
        gpu.synchronize()
    return in_use
