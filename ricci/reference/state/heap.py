"""The memory behind a kernel's `malloc`. Like a GPU's, it outlives launches and modules."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from ricci.reference.engine import allocations

capacity = 8 << 20  # a GPU's default
_OVERHEAD = 64

live: dict[int, allocations.MemoryRange] = {}  # by address
recently_freed: collections.deque[tuple[int, int]] = collections.deque(maxlen=1024)
_used = 0  # Keep its updates next to those of `live`: Ctrl-C could interrupt a call between them.


def allocate(nbytes: int, taken: set[int]) -> int:
    """The address, which is also added to `taken`; 0 if there is no room."""
    global _used
    if not 0 < nbytes <= capacity - _OVERHEAD - _used:
        return 0
    allocation = allocations.MemoryRange(nbytes)
    if allocation.address:
        taken.add(allocation.address)
        live[allocation.address] = allocation
        _used += nbytes + _OVERHEAD
    return allocation.address


def release_all(addresses: Iterable[int]) -> None:
    global _used
    for address in addresses:
        if address in live:
            nbytes = live[address].nbytes
            del live[address]
            _used -= nbytes + _OVERHEAD
            recently_freed.append((address, nbytes))
