"""Gathers the kept values into groups, each of which one kernel can compute without going through memory."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection
from dataclasses import dataclass, field

from ricci.lang.gpu import tiling
from ricci.lang.gpu.inlining import INLINABLE, Read
from ricci.lang.gpu.machine import Machine
from ricci.lang.gpu.operations import Op

# The general kernels compute these kinds. Any other is an anchor, which has a kernel of its own.
_FUSIBLE = (*INLINABLE, "row", "serial")
_MAX_COST = 600  # of one group, so that its kernel is quick to compile
_MAX_ARRAYS = 56
_LONG_WAIT = 32  # operations
_MUCH, _LARGE, _HUGE = 1 << 14, 1 << 21, 1 << 24  # elements
_MAX_SIBLINGS = 4  # other readers of the same source, with which an operation tries to fuse


@dataclass(eq=False, repr=False)
class Group:
    """The operations of one kernel, whose threads cover `size` positions.

    If it reduces rows, `columns` is their length, and a member may have one value for each row.
    """

    members: list[Op]
    size: int
    columns: int = 0
    anchor: Op | None = None  # a member that dictates the kind of kernel
    cost: int = 0
    sources: set[Op] = field(default_factory=set)
    before: set[Group] = field(default_factory=set)
    after: set[Group] = field(default_factory=set)
    # Bit sets over the original one-member groups: those merged into this one, and those that must run before it.
    bits: int = 0
    ancestors: int = 0
    stores_wide: bool = False  # elements of 32 bits or more, at each position. `Storage` finds that out.
    prologue: Group | None = None  # gives a matvec its left operand. Each block computes all of it.

    @property
    def kind(self) -> str:
        return self.anchor.kind if self.anchor else "rows" if self.columns else "map"

    @property
    def is_matvec(self) -> bool:
        return self.anchor is not None and self.kind == "matmul" and self.anchor.attributes.kernel == "matvec"

    @property
    def computed(self) -> list[Op]:
        return self.prologue.members + self.members if self.prologue else self.members

    @property
    def column_sums(self) -> list[Op]:
        return [op for op in self.members if op.kind == "column"]

    @property
    def barrier(self) -> int:
        return max(op.barrier for op in self.members)

    def follow(self, other: Group) -> None:
        self.before.add(other)
        other.after.add(self)
        _inherit(self, other.ancestors | other.bits)


def _inherit(first: Group, ancestors: int) -> None:
    unvisited = [first]
    while unvisited:
        group = unvisited.pop()
        if ancestors & ~group.ancestors:
            group.ancestors |= ancestors
            unvisited += group.after


class Fusion:
    def __init__(self, kept: dict[Op, Read], machine: Machine, index_checks: Collection[Op]) -> None:
        self.kept, self.machine = kept, machine
        self.group_of: dict[Op, Group] = {}
        self._serials = itertools.count()
        self._huge = 0  # the bits of the groups with huge domains
        self._feeds_huge: set[Op] = set()
        for op in reversed(kept):
            if op.domain >= _HUGE or op in self._feeds_huge:
                self._feeds_huge.update(kept[op].sources)
        self.readers: dict[Op, list[Op]] = collections.defaultdict(list)
        for op in kept:
            if op.kind == "further_result":
                self.group_of[op] = self.group_of[op.inputs[0].op]
                self.group_of[op].members.append(op)
            elif op.kind not in ("argument", "concat"):
                self.start(op)
                self.fuse(op)
                if op in index_checks:  # saves a launch by joining a reduction of that length, such as the loss
                    for group in [group for group in self.groups if (group.size, group.columns) == (op.domain,) * 2]:
                        self.merge(group, self.group_of[op])

    @property
    def groups(self) -> list[Group]:
        return list(dict.fromkeys(self.group_of.values()))

    def writers(self, op: Op) -> list[Group]:
        if op.kind == "concat":
            return [group for ref in op.inputs for group in self.writers(ref.op)]
        return [] if op.kind == "argument" else [self.group_of[op]]

    def start(self, op: Op) -> Group:
        """Puts `op` in a new group."""
        read = self.kept[op]
        columns, anchor = op.attributes.length if op.kind == "row" else 0, None if op.kind in _FUSIBLE else op
        group = Group([op], op.domain, columns, anchor, read.cost, set(read.sources), bits=1 << next(self._serials))
        self.group_of[op] = group
        self._huge |= group.bits if op.domain >= _HUGE else 0
        for source in read.sources:
            self.readers[source].append(op)
            for writer in self.writers(source):
                group.follow(writer)
        return group

    def fuse(self, op: Op) -> None:
        if op.kind not in _FUSIBLE:
            return
        sources = self.kept[op].sources
        # Try the largest source first, which saves the most traffic, and then the latest, which delays nothing.
        ranked = sorted(sources, key=lambda source: (source.size, source.position), reverse=True)
        for source in ranked:
            if source in self.group_of and sources[source]:
                self.merge(self.group_of[source], self.group_of[op])
        for source in ranked:
            for sibling in self.readers[source][-_MAX_SIBLINGS:] if source.size >= op.domain else ():
                if sibling.domain == op.domain and self.may_share_reads(sibling, op, source):
                    self.merge(self.group_of[sibling], self.group_of[op])

    def may_share_reads(self, earlier: Op, later: Op, source: Op) -> bool:
        """Not if that would make a large value long before its time, or if only one reads it in another order."""
        is_early = later.size >= _LARGE and later.position > earlier.position + _LONG_WAIT
        is_apart = later.domain >= _LARGE and self.kept[earlier].sources[source] != self.kept[later].sources[source]
        return not (self.group_of[earlier].anchor or is_early or is_apart)

    def would_delay(self, early: Group, late: Group) -> bool:
        """Whether `early` would wait long for `late`, and meanwhile hold much memory or hold up huge work."""
        awaited = late.ancestors & ~early.ancestors & ~early.bits
        if awaited & self._huge and not early.bits & self._huge and not self._feeds_huge.isdisjoint(early.members):
            return True
        held = sum(op.size for op in early.sources if op.kind != "argument")
        return awaited.bit_count() > _LONG_WAIT and held >= max(_MUCH, 2 * early.members[-1].size)

    def merge(self, first: Group, second: Group) -> None:
        if first is second or not (self.fits(first, second) and self.can_precede(first, second)):
            return
        if not self.can_precede(second, first) or self.would_delay(first, second) or self.would_delay(second, first):
            return
        first.members = sorted(first.members + second.members, key=lambda op: op.position)
        first.size, first.columns = max(first.size, second.size), first.columns or second.columns
        first.anchor, first.cost = first.anchor or second.anchor, first.cost + second.cost
        first.sources = (first.sources | second.sources) - set(first.members)
        self.group_of |= dict.fromkeys(second.members, first)
        for group in second.before:
            group.after = group.after - {second} | {first}
        for group in second.after:
            group.before = group.before - {second} | {first}
        first.before = (first.before | second.before) - {first, second}
        first.after = (first.after | second.after) - {first, second}
        first.bits |= second.bits
        first.ancestors = (first.ancestors | second.ancestors) & ~first.bits
        for group in first.after:
            _inherit(group, first.ancestors | first.bits)

    def fits(self, first: Group, second: Group) -> bool:
        """Whether one kernel can cover the domains of both groups, within the limits."""
        arrays = len(first.sources | second.sources) + len(first.members) + len(second.members)
        if (first.anchor and second.anchor) or first.cost + second.cost > _MAX_COST or arrays > _MAX_ARRAYS:
            return False
        if max(first.barrier, second.barrier) > min(first.members[0].position, second.members[0].position):
            return False
        size, columns = max(first.size, second.size), first.columns or second.columns
        for group in (first, second):
            if group.columns not in (0, columns):
                return False
            if group.size != size and (group.columns or group.anchor or group.size * columns != size):
                return False
        anchor = first.anchor or second.anchor
        if anchor and anchor.kind == "segment_sum":
            return not columns and size > 1  # with one position, a scalar operand would pass for the thread's own
        if anchor is None or anchor.kind != "matmul":
            return anchor is None
        chosen: tiling.Tiling = anchor.attributes
        return not columns or (columns == chosen.sizes.pitch and chosen.row_tile is not None)

    def can_precede(self, first: Group, second: Group) -> bool:
        """Whether `second` reads the values of `first` only in the thread, or the row, that computed them."""
        if not second.ancestors & first.bits:
            return True
        if any(group.ancestors & first.bits for group in second.before - {first}):
            return False
        local = {1, first.columns or second.columns} - {0}
        return all(
            stretch in local and source.kind != "concat"
            for op in second.members
            for source, stretch in self.kept[op].sources.items()
            if first in self.writers(source)
        )
