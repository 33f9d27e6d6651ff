"""The program's memory that kernels can reach.

Device memory has addresses at which the host has nothing, so host code that dereferences one crashes, as with a GPU.
"""

from __future__ import annotations

import bisect
import collections
import ctypes
import mmap
from enum import IntEnum

import numpy as np

from ricci._core.device.device import device
from ricci.reference.checks.places import relative
from ricci.reference.decoder.layout import NamedRegion, aligned
from ricci.reference.engine.allocations import map_memory, unmap_memory
from ricci.reference.engine.enums import Space
from ricci.tools.cudart.entries import Origin
from ricci.tools.cudart.sites import libc
from ricci.tools.cudart.status import Refusal, Status

_ALIGNMENT = 512
# Unused bytes on both sides of an allocation, so that an overrun is caught before it reaches the next.
_HOST_MARGIN, _DEVICE_MARGIN = 4 << 10, 1 << 20
_RESERVED_AT_ONCE = 1 << 30


class Kind(IntEnum):
    """`cudaMemoryType`."""

    HOST = 1
    DEVICE = 2
    MANAGED = 3


class Allocation:
    """A range of addresses, which has memory behind it while it is mapped."""

    def __init__(self, kind: Kind, start: int, nbytes: int, name: str = "") -> None:
        self.kind, self.start, self.nbytes, self.end = kind, start, nbytes, start + nbytes
        self.origin, self.name = Origin(), name  # Only a variable has a name.
        self.freed_by: Origin | None = None
        self.host = start  # where its bytes really are
        self.is_mapped = bool(name)
        self.is_in_graph = False  # so that each launch of the graph maps it anew
        self.flags = 0
        self.storage: object = None
        bisect.insort(_starts, start)
        _by_start[start] = self

    def __str__(self) -> str:
        if self.name:
            return f"the variable {self.name}"
        return f"the memory of {self.origin}" + (f" (freed by {self.freed_by})" if self.freed_by else "")

    @property
    def region(self) -> NamedRegion:
        return NamedRegion(str(self), Space.GLOBAL, self.start, self.nbytes)

    def map(self) -> None:
        if self.kind == Kind.DEVICE:
            self.host, self.storage = _zeroed(self.nbytes)
        # The host writes to the other kinds unseen.
        map_memory(self.start, self.nbytes, self.host, self.storage, is_unwritten=self.kind == Kind.DEVICE)
        self.is_mapped, self.freed_by = True, None

    def unmap(self, origin: Origin) -> None:
        unmap_memory(self.start)
        self.is_mapped, self.freed_by, self.storage = False, origin, None

    def forget(self) -> None:
        """Takes it from the program, which may happen before the device has stopped using it."""
        del _starts[bisect.bisect_left(_starts, self.start)], _by_start[self.start]
        _recently_freed.append(self)

    def place_of(self, address: int) -> str:
        return relative(address, 1, [self.region]) or ""


_starts: list[int] = []
_by_start: dict[int, Allocation] = {}
_recently_freed: collections.deque[Allocation] = collections.deque(maxlen=4096)
_reserved: list[range] = []  # the addresses for device memory, which are never reused
_unused = range(0)  # of the last of those


def new(kind: Kind, nbytes: int) -> Allocation:
    """Memory that is not mapped yet."""
    if nbytes > (unused := device("cpu").memory_info()[0]):
        raise Refusal(f"{nbytes:,} bytes are wanted, but {unused:,} are free.", Status.MEMORY_ALLOCATION)
    if kind == Kind.DEVICE:
        return Allocation(kind, _reserve(nbytes), nbytes)
    start, storage = _zeroed(nbytes)
    allocation = Allocation(kind, start, nbytes)
    allocation.storage = storage
    return allocation


def _zeroed(nbytes: int) -> tuple[int, object]:
    """An address, and what keeps its bytes alive."""
    try:
        storage = np.zeros(nbytes + 2 * _HOST_MARGIN, np.uint8)
    except MemoryError:
        raise Refusal(f"the host has no room for {nbytes:,} bytes.", Status.MEMORY_ALLOCATION) from None
    return aligned(storage.ctypes.data + _HOST_MARGIN - _ALIGNMENT, _ALIGNMENT), storage


def _reserve(nbytes: int) -> int:
    global _unused
    room = aligned(nbytes, _ALIGNMENT) + 2 * _DEVICE_MARGIN
    if len(_unused) < room:
        length = max(room, _RESERVED_AT_ONCE)
        call = ctypes.CFUNCTYPE(ctypes.c_ssize_t, *[ctypes.c_ssize_t] * 6)(("mmap", libc))
        start = call(0, length, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        if start == -1:
            raise Refusal("the host has no addresses left.", Status.MEMORY_ALLOCATION)
        _unused = range(start, start + length)
        _reserved.append(_unused)
    start, _unused = _unused.start + _DEVICE_MARGIN, _unused[room:]
    return start


def is_reserved(address: int) -> bool:
    return any(address in each for each in _reserved)


def live() -> list[Allocation]:
    return list(_by_start.values())


def holding(address: int) -> Allocation | None:
    at = bisect.bisect_right(_starts, address)
    found = _by_start[_starts[at - 1]] if at else None
    return found if found and address < found.end else None


def _near(address: int) -> list[Allocation]:
    """For messages: the allocations, live or freed, that an address is in or close to, nearest first."""

    def distance(each: Allocation) -> int:
        return max(each.start - address, address - each.end + 1, 0)

    candidates = [*live(), *reversed(list(_recently_freed))]
    close = (
        each for each in candidates if distance(each) < (_DEVICE_MARGIN if is_reserved(each.start) else _HOST_MARGIN)
    )
    return sorted(close, key=distance)


def nearest_region(address: int) -> NamedRegion | None:
    return next((each.region for each in _near(address)), None)


def stray(address: int) -> Allocation | None:
    """The device memory that a bad address was surely meant for. The host may have reused any other kind's."""
    return next((each for each in _near(address) if is_reserved(each.start)), None)
