"""Ends the process if its GPU waits for a rank that is gone.

NCCL's kernels would wait for ever, and so would a thread inside the driver. Aborting them instead would let the rest
of the step write half-made sums into the weights, which might then be saved.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

import numpy as np

from ricci._core.device.device import Device
from ricci._core.device.disposal import wait_sparing_captures
from ricci._core.launch.batch import Batch
from ricci.errors import CudaError
from ricci.lang.gpu.nccl import Communicator
from ricci.lang.gpu.recording import unrecorded
from ricci.lang.ir.ranks import Ranks
from ricci.ptx.builder import Address, Builder
from ricci.runtime import memory
from ricci.runtime.module import load

_POLL_SECONDS = 1.0


def _marker() -> str:
    k = Builder("mark_sum")
    k.parameter("buckets", "u64")
    count = Address(k.compute("ld.param.u64", Address(k.parameter("count", "u64"))))
    k.emit("st.volatile.u32", count, k.compute("add.u32", k.compute("ld.volatile.u32", count), 1))
    return k.text()


class Watchdog:
    """It reads counts in pinned memory, which are odd inside NCCL. So it needs no driver call, and sees replays too."""

    def __init__(self, ranks: Ranks, device: Device) -> None:
        self.ranks, self.device = ranks, device
        self.communicator: Communicator | None = None
        with device, unrecorded():
            self.memory = memory.pinned(2, "int32")
            self.counts = np.asarray(self.memory).data  # the GPU's and the host's
            self.launcher = load(_marker()).kernel("mark_sum", "void* buckets, u64 count").configure(1, 1)
        threading.Thread(target=self._watch, name="ricci.lang watchdog", daemon=True).start()
        atexit.register(self._finish)

    def mark(self, batch: Batch, buckets: memory.Array) -> None:
        """`buckets` is passed only so that the batch is ordered with its other uses, and keeps it alive."""
        batch.add(self.launcher, buckets, self.memory.ptr)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """For a call in which the host waits for the other ranks."""
        try:
            self.counts[1] += 1
            yield
        finally:
            self.counts[1] += self.counts[1] % 2

    def _finish(self) -> None:
        """The others still need this rank's part of the last sums."""
        with contextlib.suppress(CudaError):
            wait_sparing_captures(self.device)

    def _watch(self) -> None:
        seen, since = self.counts.tolist(), time.monotonic()
        while True:
            time.sleep(_POLL_SECONDS)
            if (counts := self.counts.tolist()) != seen or not any(count % 2 for count in counts):
                seen, since = counts, time.monotonic()
            elif failure := self.ranks.loss or (self.communicator and self.communicator.failure()):
                _end(f"another rank has been lost ({failure})")
            elif time.monotonic() - since > self.ranks.timeout.total_seconds():
                _end(f"another rank has not answered within the group's timeout of {self.ranks.timeout}")


def _end(reason: str) -> None:
    try:
        os.write(2, f"ricci: this process ends, since {reason}. Restart all from the last checkpoint.\n".encode())
        sys.stdout.flush()
    finally:
        os._exit(1)
