"""Where variables live."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from typing import NamedTuple

from ricci.reference.engine.enums import RESERVED_SHARED_BYTES, Space

# No variable lies below this, so that a null pointer faults in every space.
FIRST_ADDRESS = RESERVED_SHARED_BYTES
# Left unused after each variable, so that running off its end is caught.
GAP = 128
# Kernel parameters start above all local addresses, because device functions keep their parameters in local memory.
FIRST_PARAMETER = 1 << 30


class NamedRegion(NamedTuple):
    """Named memory, for checking accesses and for explaining bad ones."""

    name: str
    space: Space
    start: int
    nbytes: int
    host: int = 0  # the host address; for shared and local memory, the offset in the block's or the thread's buffer

    @property
    def end(self) -> int:
        return self.start + self.nbytes


RESERVED_SHARED = NamedRegion("the shared memory of cooperative groups", Space.SHARED, 256, 512, 256)


def table_of(regions: Iterable[NamedRegion]) -> bytes:
    """The engine's `Table`."""
    return array("Q", [word for each in regions for word in (each.start, each.end, each.host)]).tobytes()


def aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


def next_address(placed: list[NamedRegion], alignment: int, first: int = FIRST_ADDRESS) -> int:
    return aligned(placed[-1].end + GAP if placed else first, alignment)
