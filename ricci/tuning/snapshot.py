"""The memory that candidates may change: kept on the host, read after each, and put back."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from ricci._base.locks import Lock
from ricci._core.device.device import device
from ricci._core.memory import transfer
from ricci.runtime import host
from ricci.runtime.memory import Array
from ricci.tracing import _reading

_BYTE = np.dtype("uint8")


def bytes_of(found: transfer.Found) -> Array:
    """All that an array spans, ordered like the array."""
    if isinstance(found.array, Array):
        return _reading.private_view(found.array).reshape(-1).view(_BYTE)
    low, high = found.span
    on = found.device or device("cpu")
    return _reading.array_at(Array, on, found.address + low, (high - low,), _BYTE, found.array)


class Saved(NamedTuple):
    label: str
    found: transfer.Found
    memory: Array
    contents: Any
    is_result: bool  # whether candidates must agree on it

    def values(self, contents: Any) -> Any:
        found = self.found
        return np.ndarray(found.shape, host.dtype_of(found, self.label), contents, -found.span[0], found.strides)


class Snapshot:
    def __init__(self) -> None:
        self.saved: dict[tuple[int, int], Saved] = {}  # by start and end
        self._written: set[tuple[int, int]] = set()
        self._originals: dict[tuple[int, int], Saved] = {}  # of what `disturb` has changed
        self._lock = Lock()

    def add(self, array: Any, label: str, is_result: bool, is_written: bool = True) -> None:
        found = transfer.find_array(array, label)
        if found is None or found.span[0] == found.span[1]:
            return
        start, end = (found.address + each for each in found.span)
        with self._lock:
            span = next(((low, high) for low, high in self.saved if low <= start and end <= high), (start, end))
            self._written.update([span] if is_written else [])
            if span not in self.saved:
                memory = bytes_of(found)
                if any(each.label == label for each in self.saved.values()):
                    label = f"{label} #{len(self.saved)}"
                self.saved[start, end] = Saved(label, found, memory, memory.numpy(), is_result)

    def disturb(self, changed: Collection[str]) -> bool:
        """Gives other values to the float arrays that were written but not `changed`. Returns whether it found any.

        Such an array held its result already, so a candidate that left a part of it out would seem right.
        """
        spans = self._written - self._originals.keys()
        for span in spans:
            each = self.saved[span]
            is_apart = sum(low < span[1] and span[0] < high for low, high in self.saved) == 1
            if each.is_result and each.label not in changed and is_apart and each.found.contiguous:
                contents = each.contents.copy()
                if "float" in (values := each.values(contents)).dtype.name:
                    values[...] = values / 2 + 0.25  # which keeps their order, and keeps them fractions or positive
                    self._originals[span], self.saved[span] = each, each._replace(contents=contents)
                    each.memory.copy_from(contents)
        return not spans.isdisjoint(self._originals)

    def close(self) -> None:
        """Leaves the memory as it first was."""
        self.saved |= self._originals
        self.restore()

    def restore(self) -> dict[str, tuple[Any, Any]]:
        """Returns the values now and before, of each result that has changed."""
        now = [(each, each.memory.numpy()) for each in self.saved.values()]
        changed = [(each, contents) for each, contents in now if not np.array_equal(contents, each.contents)]
        for each, _ in reversed(changed):  # where two overlap, the first was saved earlier
            each.memory.copy_from(each.contents)
        return {each.label: (each.values(new), each.values(each.contents)) for each, new in changed if each.is_result}
