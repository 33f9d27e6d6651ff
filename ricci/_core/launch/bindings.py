"""Where each array is bound in a graph, indexed so that replacing one costs no more in a large graph."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from ricci.errors import ArgumentError


class Binding(NamedTuple):
    """An array as one parameter has it."""

    identity: int
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    code: int
    span: tuple[int, int]  # from the address
    label: str

    @property
    def keys(self) -> tuple[Hashable, Hashable]:
        """The same object is the same array, and so is any other with the same elements."""
        return self.identity, (self.address, self.shape, self.strides, self.code)

    @property
    def start(self) -> int:
        return self.address + self.span[0]

    @property
    def end(self) -> int:
        return self.address + self.span[1]


class Region(NamedTuple):
    """A run of memory, and the positions of the bindings that overlap in it."""

    start: int
    end: int
    positions: list[int]


class Bindings:
    def __init__(self, bindings: list[Binding], raw_addresses: list[tuple[int, str]]) -> None:
        self.bindings, self._raw_addresses = bindings, sorted(raw_addresses)
        self._positions: defaultdict[Hashable, set[int]] = defaultdict(set)
        self._regions: list[Region] = []  # in order, and disjoint
        for position in sorted(range(len(bindings)), key=lambda position: bindings[position].start):
            binding = bindings[position]
            for key in binding.keys:
                self._positions[key].add(position)
            if not self._regions or self._regions[-1].end <= binding.start:
                self._regions.append(Region(binding.start, binding.end, []))
            last = self._regions[-1] = self._regions[-1]._replace(end=max(self._regions[-1].end, binding.end))
            last.positions.append(position)

    def find(self, array: Binding) -> list[int]:
        return sorted({position for key in array.keys for position in self._positions.get(key, ())})

    def find_views(self, array: Binding, whole: list[int]) -> list[int]:
        """Those inside the array, other than `whole`. An array with gaps has none, since they could lie in the gaps."""
        if array.strides is not None or any(self.bindings[position].address != array.address for position in whole):
            return []
        regions = self._regions[self._overlapping(array.start, array.end)]
        others = {position for region in regions for position in region.positions}.difference(whole)
        return sorted(
            at for at in others if array.start <= self.bindings[at].start < self.bindings[at].end <= array.end
        )

    def check_replacement(self, positions: list[int], old: Binding, new: Binding) -> None:
        """Refuses to part arguments that share memory, or to join ones that do not."""
        replaced = set(positions)
        spans = {(self.bindings[position].start, self.bindings[position].end) for position in positions}
        if not self.find(old):  # the graph has only views of it
            spans.add((old.start, old.end))
        for start, end in spans:
            label = self._other_argument(start, end, replaced)
            raw = bisect_left(self._raw_addresses, (start, ""))
            if label is None and raw < len(self._raw_addresses) and self._raw_addresses[raw][0] < end:
                label = f"the raw address in {self._raw_addresses[raw][1]}"
            if label is not None:
                raise ArgumentError(
                    f"replace: {label} overlaps the old array without being it or a view of it, and would be left "
                    "behind. Make a new graph."
                )
        if (label := self._other_argument(new.start, new.end, replaced)) is not None:
            raise ArgumentError(
                f"replace: the new array overlaps {label}, and the two could never be told apart again. "
                "To swap two arrays, go through a third."
            )

    def replace(self, positions: list[int], new: Binding) -> None:
        """`check_replacement` has shown that the old array has its regions to itself."""
        for position in positions:
            old = self.bindings[position]
            del self._regions[self._overlapping(old.start, old.end)]
            for key in old.keys:
                self._positions[key].discard(position)
                if not self._positions[key]:
                    del self._positions[key]
            self.bindings[position] = new._replace(label=old.label)
        for key in new.keys:
            self._positions[key].update(positions)
        self._regions[self._overlapping(new.start, new.end)] = [Region(new.start, new.end, positions)]

    def _overlapping(self, start: int, end: int) -> slice:
        first = bisect_right(self._regions, start, key=lambda region: region.end)
        return slice(first, bisect_left(self._regions, end, first, key=lambda region: region.start))

    def _other_argument(self, start: int, end: int, replaced: set[int]) -> str | None:
        for region in self._regions[self._overlapping(start, end)]:
            for position in region.positions:
                other = self.bindings[position]
                if position not in replaced and other.start < end and start < other.end:
                    return other.label
        return None
