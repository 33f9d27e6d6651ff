"""Puts groups in order, packs small independent ones into one launch, and lays out the arena."""

from __future__ import annotations

import bisect
import collections
import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ricci.lang.gpu.fusion import Group
from ricci.lang.gpu.storage import Buffer, Storage

_MAX_PARAMETERS = 120  # a launch with more takes the slower general path
_ALIGNMENT = 256
# For this many launches after its last use, a small buffer is not reused if that would make one wait for another.
_REUSE_DELAY = 16
_SMALL_BYTES = 16 << 20
_FAMILIES = {"map": "map", "scatter": "map", "update": "map", "query_gradient": "gradient", "key_gradient": "gradient"}

Pack = list[Group]  # independent groups that share one launch (horizontal fusion)


class Schedule(NamedTuple):
    packs: list[Pack]
    waits: list[list[int]]  # for each pack, the earlier ones that it must follow
    offsets: list[int]  # of the scratch buffers
    arena_bytes: int

    @property
    def longest_chain(self) -> int:
        lengths: list[int] = []
        for waits in self.waits:
            lengths.append(1 + max((lengths[each] for each in waits), default=0))
        return max(lengths, default=0)


def schedule(storage: Storage, parameters: Callable[[Group], int]) -> Schedule:
    ranks = {group: group.members[-1].position for group in storage.fusion.groups}
    groups = [pack[0] for pack in _in_order([[group] for group in ranks], ranks)]
    if any(group.barrier for group in groups):
        # A weight's gradient is fused with its update, at the program's end. Waiting for that would keep all that a
        # checkpoint has recomputed. So a group goes by its start, and whatever it needs is brought forward.
        for group in reversed(groups):
            ranks[group] = min([group.members[0].position, *map(ranks.__getitem__, group.after)])
    packs = _in_order(_packed(groups, parameters), ranks)
    return _Arena(storage, packs).schedule


def _predecessors(packs: Sequence[Pack]) -> list[set[int]]:
    place = {group: index for index, pack in enumerate(packs) for group in pack}
    return [{place[earlier] for group in pack for earlier in group.before} for pack in packs]


def _in_order(packs: Sequence[Pack], positions: dict[Group, int]) -> list[Pack]:
    """A topological order that stays near the program's own, which tends to keep few values alive."""
    missing, followers = _predecessors(packs), collections.defaultdict(list)
    for index, earlier in enumerate(missing):
        for each in earlier:
            followers[each].append(index)
    ranks = [(max(map(positions.__getitem__, pack)), index) for index, pack in enumerate(packs)]
    ready, order = sorted(rank for rank in ranks if not missing[rank[1]]), []
    while ready:
        _, index = heapq.heappop(ready)
        order.append(packs[index])
        for follower in followers[index]:
            missing[follower].remove(index)
            if not missing[follower]:
                heapq.heappush(ready, ranks[follower])
    assert len(order) == len(packs)
    return order


def _packed(groups: Sequence[Group], parameters: Callable[[Group], int]) -> list[Pack]:
    """Packs groups that are equally far from the program's end, since those cannot depend on each other."""
    depths, heights = dict[Group, int](), dict[Group, int]()
    for group in groups:
        depths[group] = 1 + max(map(depths.__getitem__, group.before), default=0)
    for group in reversed(groups):
        heights[group] = 1 + max(map(heights.__getitem__, group.after), default=0)
    packs: list[Pack] = []
    unfilled: dict[object, Pack] = {}
    # To save launches, a scatter's pack also takes the maps just before it, and the zero fill of the next scatter.
    scatters = {heights[group]: depths[group] for group in groups if group.kind == "scatter"}
    for group in groups:
        depth = scatters.get(heights[group])
        is_zeros = not group.sources and any(later.kind == "scatter" for later in group.after)
        if depth and group.kind == "map" and (depths[group] == depth - 1 or is_zeros):
            depths[group] = depth
    for group in sorted(groups, key=depths.__getitem__):
        # A group may be delayed by deeper ones only if nothing waits for it.
        key = _FAMILIES.get(group.kind, group), heights[group], depths[group] if group.after else None, group.barrier
        if group.is_matvec:  # such as those of queries, keys and values, whatever follows them
            key = "matvec", 0, depths[group], group.barrier
        if key not in unfilled or sum(map(parameters, [*unfilled[key], group])) > _MAX_PARAMETERS:
            packs.append([])
            unfilled[key] = packs[-1]
        unfilled[key].append(group)
    return packs


class _Arena:
    """Gives each buffer the lowest gap that is free when it is first written."""

    def __init__(self, storage: Storage, packs: list[Pack]) -> None:
        self.writers: dict[Buffer, list[int]] = collections.defaultdict(list)
        self.users: dict[Buffer, list[int]] = collections.defaultdict(list)
        for index, pack in enumerate(packs):
            for group in pack:
                for buffer in storage.written(group):
                    self.writers[buffer].append(index)
                for buffer in storage.written(group) + storage.read(group):
                    self.users[buffer].append(index)
        self.waits = _predecessors(packs)
        self.spans: dict[Buffer, range] = {}
        self.present: list[Buffer] = []  # the buffers that no later one has overwritten, by offset
        self.ancestors: list[int] = []
        for index, pack in enumerate(packs):
            for buffer in (each for group in pack for each in storage.written(group)):
                if buffer.kind == "scratch" and buffer not in self.spans:
                    self.place(buffer, index)
            self.ancestors.append(self.finished_before(index))
        offsets = [self.spans[buffer].start for buffer in storage.scratch]
        size = max((span.stop for span in self.spans.values()), default=0)
        self.schedule = Schedule(packs, list(map(self.fewest, self.waits)), offsets, size)

    def finished_before(self, index: int) -> int:
        finished = 0
        for earlier in self.waits[index]:
            finished |= self.ancestors[earlier] | 1 << earlier
        return finished

    def fewest(self, waits: set[int]) -> list[int]:
        implied = 0
        for earlier in waits:
            implied |= self.ancestors[earlier]
        return sorted(earlier for earlier in waits if not implied >> earlier & 1)

    def place(self, buffer: Buffer, index: int) -> None:
        finished, start = self.finished_before(index), 0
        size = -(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT
        passed = []
        for other in self.present:
            if self.spans[other].start >= start + size:
                break
            if self.is_busy(other, index, finished):
                start = max(start, self.spans[other].stop)
            else:
                passed.append(other)
        self.spans[buffer] = taken = range(start, start + size)
        for other in passed:
            span = self.spans[other]
            if taken.start < span.stop:
                for writer in self.writers[buffer]:
                    self.waits[writer].update(self.users[other])
                if taken.start <= span.start and span.stop <= taken.stop:
                    self.present.remove(other)
        bisect.insort(self.present, buffer, key=lambda each: self.spans[each].start)

    def is_busy(self, buffer: Buffer, index: int, finished: int) -> bool:
        users = self.users[buffer]
        if users[-1] >= index:
            return True
        recent = (user for user in users if user >= index - _REUSE_DELAY)
        return buffer.nbytes < _SMALL_BYTES and not all(finished >> user & 1 for user in recent)
