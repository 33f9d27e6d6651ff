"""The memory of a metric ring, and when it may be given back.

Launches get raw addresses, since an `Array` would order all the streams that record. And a graph captured by another
library may be replayed at any later time. So a ring's few words of device memory are never freed, only reused, and a
launch first checks that they still have its generation. Once they do not, nothing can reach the pinned memory.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable

from ricci._base.lazy import np
from ricci._base.locks import Lock
from ricci._core.device.device import Device
from ricci.metrics._ring import Format
from ricci.metrics.kernel import State
from ricci.reference.run import launch
from ricci.runtime.memory import Array, empty, pinned

_generations = itertools.count(1)
_spare_states: defaultdict[Device, list[Array]] = defaultdict(list)
# A dropped ring must not wait, so it only joins `_abandoned`, and the device's next ring releases its storage.
_unreleased: dict[weakref.ref[object], Storage] = {}
_abandoned: defaultdict[Device, list[weakref.ref[object]]] = defaultdict(list)
_lock, _NO_LOCK = Lock(), contextlib.nullcontext()


class Storage:
    """Made on the current device, and ready for any stream."""

    def __init__(self, ring: object, device: Device, nbytes: int) -> None:
        _release_abandoned(device)
        self._device = device
        self._is_releasing = False
        self.generation = next(_generations)
        self.pinned = pinned(Format.RECORDS + nbytes, "uint8")
        try:
            self.state = _spare_states[device].pop()
        except IndexError:
            self.state = empty(len(State._fields), "uint64")
        self._ring = weakref.ref(ring, _abandoned[device].append)  # A callback in Python could swallow Ctrl-C.
        _unreleased[self._ring] = self
        self.state.copy_from(np.array(State(self.generation, self.pinned.ptr, nbytes, limit=nbytes), "uint64"))
        device.synchronize()

    def release(self, last_read: Callable[[], object] = lambda: None) -> None:
        """Lets queued records finish, makes later ones do nothing, and gives the memory up. It may be repeated."""
        self._device.synchronize()  # outside the lock, which rings on other devices need too
        # On the reference device, `synchronize` does not wait for another thread's launch.
        with launch.kernel_lock if self._device._driver.is_synchronous else _NO_LOCK, _lock:
            if self._is_releasing:  # by the call that this signal handler or finalizer has interrupted
                return
            try:
                self._is_releasing = True
                if self._ring in _unreleased:
                    with self._device:
                        self.state[:1].fill(0)
                    self._device.synchronize()
                last_read()
                if _unreleased.pop(self._ring, None):
                    self.pinned.close()
                    _spare_states[self._device].append(self.state)
            finally:
                self._is_releasing = False

    def when_idle(self, action: Callable[[], object]) -> None:
        """Calls it between the reference device's launches. A signal handler that interrupted one cannot wait."""
        if not launch.kernel_lock.is_held_here:
            with launch.kernel_lock:
                action()


def _release_abandoned(device: Device) -> None:
    while True:
        try:
            ring = _abandoned[device].pop()
        except IndexError:  # Other threads may be emptying the list too.
            return
        if storage := _unreleased.get(ring):
            try:
                storage.release()
            except BaseException:
                _abandoned[device].append(ring)
                raise
