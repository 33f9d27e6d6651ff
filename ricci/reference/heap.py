"""The memory behind a kernel's `malloc`. Like a GPU's, it outlives launches and modules."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from ricci.reference import _memory

_CAPACITY = 8 << 20  # a GPU's default
_OVERHEAD = 64

live: dict[int, int] = {}  # the size at each address
recently_freed: collections.deque[tuple[int, int]] = collections.deque(maxlen=1024)
_used = 0


def allocate(nbytes: int) -> int:
    """The address; 0 if there is no room."""
    global _used
    address = _memory.allocate(nbytes) if 0 < nbytes <= _CAPACITY - _OVERHEAD - _used else 0
    if address:
        live[address] = nbytes
        _used += nbytes + _OVERHEAD
    return address


def release_all(addresses: Iterable[int]) -> None:
    global _used
    for address in addresses:
        if nbytes := live.pop(address, 0):
            _used -= nbytes + _OVERHEAD
            recently_freed.append((address, nbytes))
            _memory.release(address)
