"""The memory of a metric ring, and when it may be given back.

Launches get raw addresses, since an `Array` would order all the streams that record. And a graph captured by another
library may be replayed at any later time. So a ring's few words of device memory are never freed, only reused, and a
launch first checks that they still have its generation. Once they do not, nothing can reach the pinned memory.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

from ricci._core.device.device import Device
from ricci._ring import Format
from ricci.metrics.kernel import State
from ricci.profiler import own_kernels
from ricci.runtime.memory import Array, empty, pinned

_generations = itertools.count(1)
_spare_states: defaultdict[Device, list[Array]] = defaultdict(list)
_abandoned: defaultdict[Device, list[Storage]] = defaultdict(list)


class Storage:
    """Made on the current device, and ready for any stream."""

    def __init__(self, device: Device, nbytes: int) -> None:
        import numpy as np

        for storage in _claim(_abandoned[device]):
            storage.release()
        self._device = device
        self.generation = next(_generations)
        self.pinned = pinned(Format.RECORDS + nbytes, "uint8")
        try:
            self.state = _spare_states[device].pop()
        except IndexError:
            self.state = empty(len(State._fields), "uint64")
        self.state.copy_from(np.array(State(self.generation, self.pinned.ptr, nbytes, limit=nbytes), "uint64"))
        device.synchronize()

    def seal(self) -> None:
        """Lets queued records finish, and makes later ones do nothing."""
        self._device.synchronize()
        with self._device:
            self.state[:1].fill(0)
            if self._device.is_reference:  # where only a launch waits for another thread's
                with own_kernels.module() as module:
                    module[own_kernels.CHECK][1, 1]()
        self._device.synchronize()

    def recycle(self) -> None:
        """Call it once, after `seal`."""
        self.pinned.close()
        _spare_states[self._device].append(self.state)

    def release(self) -> None:
        self.seal()
        self.recycle()

    def abandon(self) -> None:
        """For a finalizer, which must not wait. The device's next ring releases it."""
        _abandoned[self._device].append(self)


def _claim(shared: list[Storage]) -> Iterator[Storage]:
    """Empties a list that other threads may be emptying too."""
    while True:
        try:
            yield shared.pop()
        except IndexError:
            return
