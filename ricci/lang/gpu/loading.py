"""Has the driver compile kernels on other threads, while the next ones are being written."""

from __future__ import annotations

import collections
import contextlib
import os
import threading

from ricci._core.device.device import Device
from ricci._core.launch.launcher import Launcher
from ricci.lang.gpu.plan import Kernel
from ricci.runtime.kernel import Kernel as LoadedKernel
from ricci.runtime.module import load

_MAX_THREADS = 16
# A signal handler may have interrupted code that holds a lock which the threads need. They are not awaited for ever.
_PATIENCE_SECONDS = 10


class Loader:
    """Its threads only save time: `finish` loads whatever they have not, and so raises any error itself.

    A thread pool would refuse work once the main thread has ended, and has locks that a signal handler cannot take.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.kernels: list[Kernel] = []
        self.launchers: dict[int, Launcher] = {}
        self.waiting: collections.deque[int] = collections.deque()
        self.threads: list[threading.Thread] = []

    def add(self, kernel: Kernel) -> None:
        self.kernels.append(kernel)
        if not self.device._driver.runs_machine_code:  # the reference device loads with the GIL held
            return
        self.waiting.append(len(self.kernels) - 1)
        self.threads = [thread for thread in self.threads if thread.is_alive()]
        if len(self.threads) < min(os.cpu_count() or 1, _MAX_THREADS):
            with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
                (thread := threading.Thread(target=self._work, name="ricci.lang loader")).start()
                self.threads.append(thread)

    def cancel(self) -> None:
        self.waiting.clear()

    def finish(self) -> list[Launcher]:
        while (position := self._next()) is not None:
            self._load(position)
        for thread in self.threads:
            thread.join(_PATIENCE_SECONDS)
        return [self._load(position) for position in range(len(self.kernels))]

    def _next(self) -> int | None:
        try:
            return self.waiting.popleft()
        except IndexError:
            return None

    def _work(self) -> None:
        with contextlib.suppress(Exception):
            while (position := self._next()) is not None:
                self._load(position)

    def _load(self, position: int) -> Launcher:
        if position not in self.launchers:
            kernel = self.kernels[position]
            with self.device:
                loaded = LoadedKernel._create(*load(kernel.ptx)._find(kernel.name), kernel.signature, kernel.alignments)
                shape = kernel.blocks, kernel.threads
                self.launchers[position] = loaded.configure(*shape, shared=kernel.shared_bytes, pdl=kernel.pdl)
        return self.launchers[position]
