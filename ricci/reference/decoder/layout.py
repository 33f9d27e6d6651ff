"""Where variables live."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from typing import NamedTuple

from ricci.reference.decoder.types import Space

# Nothing lies below this, so that a null pointer faults in every space. A GPU reserves as much shared memory.
FIRST_ADDRESS = 1024
# Left unused after each variable, so that running off its end is caught.
GAP = 128
# Above all local memory, which holds the parameters of device functions.
FIRST_PARAMETER = 1 << 30


class Extent(NamedTuple):
    """Named memory, for checking accesses and for explaining bad ones."""

    name: str
    space: Space
    start: int
    nbytes: int
    host: int = 0  # where it really is, if that differs

    @property
    def end(self) -> int:
        return self.start + self.nbytes


RESERVED_SHARED = Extent("the shared memory of cooperative groups", Space.SHARED, 256, 512, 256)


def table_of(extents: Iterable[Extent]) -> bytes:
    """The engine's `Table`."""
    return array("Q", [word for each in extents for word in (each.start, each.end, each.host)]).tobytes()


def aligned(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


def next_address(placed: list[Extent], alignment: int, first: int = FIRST_ADDRESS) -> int:
    return aligned(placed[-1].end + GAP if placed else first, alignment)
