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
_FAR = 1 << 60
# For this many launches after its last use, a small buffer is not reused if that would make one wait for another.
_REUSE_DELAY = 16
_SMALL_BYTES = 16 << 20
# More launches are worth it if they halve the arena and save the first of these, or if they save the second.
_LEAST_SAVING, _SURE_SAVING = 1 << 20, 64 << 20
_MAX_ADVANCE = 4
_TINY_BYTES = 1 << 10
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
    """The order with the fewest launches, unless one that frees memory early saves much."""
    ranks = {group: group.members[-1].position for group in storage.fusion.groups}
    groups = [pack[0] for pack in _in_order([[group] for group in ranks], ranks)]
    # A weight's gradient is fused with its update, at the program's end. Waiting for that would keep all that it
    # reads. So by these ranks a group goes by its start, and tiny ones, such as the optimizer's rate, go first.
    starts = {group: 0 if _is_tiny(group, storage) else group.members[0].position for group in groups}
    has_checkpoints = any(group.barrier for group in groups)
    packs = _in_order(_packed(groups, parameters, storage.has_dependent_launches), starts if has_checkpoints else ranks)
    fewest = _Arena(storage, packs).schedule
    if fewest.arena_bytes <= _LEAST_SAVING:
        return fewest
    groups = [pack[0] for pack in _in_order([[group] for group in groups], starts)]
    apart = min(max(buffer.nbytes for buffer in storage.scratch) // 4, _SMALL_BYTES // 4)
    frugal = _Arena(storage, _packed_in_order(groups, parameters), apart, apart // 64).schedule
    saving = fewest.arena_bytes - frugal.arena_bytes
    return frugal if saving >= min(max(frugal.arena_bytes, _LEAST_SAVING), _SURE_SAVING) else fewest


def _is_tiny(group: Group, storage: Storage) -> bool:
    return sum(buffer.nbytes for buffer in storage.written(group) if buffer.kind == "scratch") <= _TINY_BYTES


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


def _packed(groups: Sequence[Group], parameters: Callable[[Group], int], is_chain: bool) -> list[Pack]:
    """Packs groups that are equally far from the program's start, since those cannot depend on each other.

    They must be equally far from its end too, or one would delay another. In a chain they would anyway.
    """
    depths, heights = dict[Group, int](), dict[Group, int]()
    for group in groups:
        depths[group] = 1 + max(map(depths.__getitem__, group.before), default=0)
    for group in reversed(groups):
        heights[group] = 1 + max(map(heights.__getitem__, group.after), default=0)
    packs: list[Pack] = []
    unfilled: dict[object, Pack] = {}
    # To save launches, a scatter's pack also takes the maps just before it, and the zero fill of the next scatter.
    # Only their equal heights then keep its groups independent.
    scatters = {heights[group]: depths[group] for group in groups if group.kind == "scatter" and not is_chain}
    for group in groups:
        depth = scatters.get(heights[group])
        is_zeros = not group.sources and any(later.kind == "scatter" for later in group.after)
        if depth and group.kind == "map" and (depths[group] == depth - 1 or is_zeros):
            depths[group] = depth
    for group in sorted(groups, key=depths.__getitem__):
        # A group may be delayed by deeper ones only if nothing waits for it.
        height, depth = None if is_chain else heights[group], depths[group] if group.after else None
        key = _family(group), height, depth, group.barrier
        if key not in unfilled or sum(map(parameters, [*unfilled[key], group])) > _MAX_PARAMETERS:
            packs.append([])
            unfilled[key] = packs[-1]
        unfilled[key].append(group)
    return packs


def _packed_in_order(groups: Sequence[Group], parameters: Callable[[Group], int]) -> list[Pack]:
    """Moves a group only a few launches forward, so that its results do not take memory for much longer."""
    packs: list[Pack] = []
    places: dict[Group, int] = {}
    latest: dict[object, int] = {}
    for group in groups:
        earliest = max([len(packs) - _MAX_ADVANCE, 0, *(places[earlier] + 1 for earlier in group.before)])
        place = latest.get(key := (_family(group), group.barrier), -1)
        if place < earliest or sum(map(parameters, [*packs[place], group])) > _MAX_PARAMETERS:
            latest[key] = place = len(packs)
            packs.append([])
        packs[place].append(group)
        places[group] = place
    return packs


def _family(group: Group) -> object:
    """Equal for groups that can share a launch."""
    return "matvec" if group.is_matvec else _FAMILIES.get(group.kind, group)


class _Arena:
    """Gives each buffer the lowest gap that is free when it is first written.

    Buffers below `apart` bytes lie after all others, so that they cannot split the gaps that large ones need.
    """

    def __init__(self, storage: Storage, packs: list[Pack], apart: int = 0, small: int = _SMALL_BYTES) -> None:
        self.small = small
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
                    self.place(buffer, index, _FAR if buffer.nbytes < apart else 0)
            self.ancestors.append(self.finished_before(index))
        gap = _FAR - max((span.stop for span in self.spans.values() if span.start < _FAR), default=0)
        spans = [self.spans[buffer] for buffer in storage.scratch]
        offsets = [span.start - gap if span.start >= _FAR else span.start for span in spans]
        size = max((offset + len(span) for offset, span in zip(offsets, spans, strict=True)), default=0)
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

    def place(self, buffer: Buffer, index: int, start: int) -> None:
        finished = self.finished_before(index)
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
        return buffer.nbytes < self.small and not all(finished >> user & 1 for user in recent)
