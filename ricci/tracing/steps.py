"""What a trace consists of, and how its addresses become offsets into buffers."""

from __future__ import annotations

import enum
import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ricci.tracing.scalars import Formula

MAP_BYTES = 128


class Kind(enum.IntEnum):
    LAUNCH = 0
    FILL = 1  # its data is the address, the size in bytes, and the pattern
    COPY = 2  # its data is the target, the source, and the size in bytes


class Use(NamedTuple):
    """An array that a step was given."""

    start: int
    end: int
    is_written: bool
    label: str


class Parameter(NamedTuple):
    offset: int
    size: int
    alignment: int = 1  # that its value needs, as an address
    may_point: bool = True


class Number(NamedTuple):
    """A parameter whose value follows from the call's numbers."""

    layout: Any
    position: int
    formula: Formula


class Step(NamedTuple):
    kind: Kind
    name: str
    data: bytes
    parameters: Sequence[Parameter]
    uses: Sequence[Use]
    function: Any = None
    shape: bytes = b""
    numbers: Sequence[Number] = ()
    maps: Sequence[tuple[int, int]] = ()  # the offset of each tensor map in `data`, with its array's address
    has_raw_addresses: bool = True  # or else a struct holds no address but those of `uses`


def fill(target: Use, pattern: bytes) -> Step:
    data = struct.pack("=QQ", target.start, target.end - target.start) + pattern
    parameters = [Parameter(0, 8), Parameter(8, 8, may_point=False), Parameter(16, len(pattern), may_point=False)]
    return Step(Kind.FILL, "a fill", data, parameters, [target])


def copy(target: Use, source: Use) -> Step:
    data = struct.pack("=QQQ", target.start, source.start, target.end - target.start)
    parameters = [Parameter(0, 8), Parameter(8, 8), Parameter(16, 8, may_point=False)]
    return Step(Kind.COPY, "a copy", data, parameters, [target, source])


class Region(NamedTuple):
    """Memory of the trace, and where it lies when the steps are repeated."""

    start: int
    end: int
    buffer: int
    offset: int = 0


class Patch(NamedTuple):
    """An address in a step's data."""

    at: int
    buffer: int
    offset: int
    alignment: int
    is_map: bool


class Regions:
    """Finds addresses in regions that do not overlap."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self._regions = sorted(regions)
        self._starts = [each.start for each in self._regions]

    def find(self, address: int) -> Region | None:
        """A pointer to the end of a region belongs to it."""
        at = bisect_right(self._starts, address) - 1
        return self._regions[at] if at >= 0 and address <= self._regions[at].end else None

    def patches(self, step: Step) -> Iterator[Patch]:
        for at, address, alignment, is_map in _addresses(step):
            if region := self.find(address):
                yield Patch(at, region.buffer, region.offset + address - region.start, alignment, is_map)

    def spans(self, step: Step) -> Iterator[tuple[Region | None, Use]]:
        """The step's arrays, and then the whole regions that it reaches only by raw addresses."""
        found = [(self.find(use.start), use) for use in step.uses]
        reached = {self.find(address) for _, address, _, _ in _addresses(step)} - {region for region, _ in found}
        yield from found
        for region in sorted(filter(None, reached)):
            yield region, Use(region.start, region.end, False, "")


def _addresses(step: Step) -> Iterator[tuple[int, int, int, bool]]:
    """Each value that may be an address: where it is, the value, its alignment, and whether it is a tensor map's."""
    yield from ((at, address, 16, True) for at, address in step.maps)
    starts = {use.start for use in step.uses}
    computed = {number.position for number in step.numbers}
    for position, (offset, size, alignment, may_point) in enumerate(step.parameters):
        for at in range(offset, offset + size - 7, 8) if may_point and position not in computed else ():
            (word,) = struct.unpack_from("=Q", step.data, at)
            is_in_map = any(0 <= at - start < MAP_BYTES for start, _ in step.maps)
            if not is_in_map and (size == 8 or step.has_raw_addresses or word in starts):
                yield at, word, alignment, False
