"""Gives each value that leaves its kernel a buffer, and lets results take over donated arguments."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.gpu.collectives import part_position
from ricci.lang.gpu.fusion import Fusion, Group
from ricci.lang.gpu.indices import View
from ricci.lang.gpu.inlining import Read
from ricci.lang.gpu.operations import LAUNCHES, Map, Op, OpGraph, Ref

_LARGE = 1 << 24  # elements
_PLAIN = ("map", "matmul")  # kinds whose memory is theirs alone


@dataclass(eq=False, slots=True)
class Buffer:
    kind: str  # argument, number, result, scratch or bucket; or faults and serial, for reports
    position: int  # among those of its kind; a number counts as an argument
    nbytes: int


class Place(NamedTuple):
    buffer: Buffer
    views: tuple[View, ...] = ()


class Storage:
    """`donated_outputs` gives the position of the argument that a result must end up in, by the result's own."""

    has_dependent_launches = False  # each kernel may then start before those that it follows have ended

    def __init__(self, graph: OpGraph, fusion: Fusion, donated_outputs: Mapping[int, int]) -> None:
        self.fusion = fusion
        self._overwritten: set[Buffer] = set()
        self._results = set(graph.results)
        self.faults, self.serial = Buffer("faults", 0, 0), Buffer("serial", 0, 0)
        self.scratch: list[Buffer] = []
        self.places = {
            op: Place(Buffer(op.kind, op.attributes.position, _nbytes(op)))
            for op in graph.ops
            if op.kind in ("argument", "number")
        }
        inputs = list(self.places)
        self.users: dict[Op, list[Group]] = collections.defaultdict(list)
        for group in fusion.groups:
            for source in group.sources:
                self.users[source].append(group)
        for op in graph.ops:
            if op.overwrites:
                self.overwrite(op.overwrites, op)
        for position, op in enumerate(graph.results):
            if op.overwrites:
                continue
            if position in donated_outputs:
                self.donate(inputs[donated_outputs[position]], op, len(graph.ops) + position)
            else:
                self.places[op] = Place(Buffer("result", position, _nbytes(op)))
                self.accumulate_in_place(op)
        for op in fusion.kept:
            if op.size >= _LARGE and op.kind == "map" and self.users[op]:
                self.take_dying_source(op)
            if op.destination or self.users[op] or (op in fusion.group_of and fusion.group_of[op].kind in LAUNCHES):
                self.place(op)
        for group in fusion.groups:
            stored = [op for op in group.members if op in self.places and op.size >= group.size]
            group.stores_wide = any(DTYPES[op.dtype].itemsize >= 4 for op in stored)

    def place(self, op: Op) -> Place:
        if op not in self.places:
            if op.destination:
                buffer, views = self.place(op.destination.op)
                self.places[op] = Place(buffer, op.destination.views + views)
            elif op.kind == "further_result" and (source := op.inputs[0].op).kind == "all_sum":
                position = part_position(source.attributes.node, op.attributes.number)
                self.places[op] = Place(Buffer("bucket", position, _nbytes(op)))
            else:
                self.scratch.append(Buffer("scratch", len(self.scratch), _nbytes(op)))
                self.places[op] = Place(self.scratch[-1])
        return self.places[op]

    def accumulate_in_place(self, total: Op) -> None:
        """Keeps the running sums that lead to a result in that result's own memory."""
        while total.function == "add":
            writer = self.fusion.group_of[total]
            terms = [
                op
                for op in self.fusion.kept[total].sources
                if op.function in ("add", "matmul", "sum") and (op.dtype, op.size) == (total.dtype, total.size)
                if self.users[op] == [writer] and op not in self._results and not op.destination
            ]
            if not terms or terms[0] in self.places or not self.can_overwrite(terms[0], total):
                return
            self.places[terms[0]], total = self.places[total], terms[0]

    def take_dying_source(self, op: Op) -> None:
        """Writes a large value over one that nothing reads afterwards, as a loss's gradient over the logits."""
        writer = self.fusion.group_of[op]
        if writer.anchor or op.destination or op in self.places:
            return
        for source in sorted(writer.sources, key=lambda each: each.position):
            is_alike = source.kind in _PLAIN and (source.size, _nbytes(source)) == (op.size, _nbytes(op))
            is_free = (
                is_alike
                and source in self.places
                and not source.destination
                and self.places[source].buffer not in self.written(writer)
            )
            is_last = all(user is writer or writer.ancestors & user.bits for user in self.users[source])
            if is_free and is_last and self.places[source].buffer.kind == "scratch" and self.can_overwrite(source, op):
                self.overwrite(source, op)
                return

    def donate(self, donor: Op, result: Op, position: int) -> None:
        if not self.can_overwrite(donor, result):
            self.place(result)
            copy = Op("map", (Ref(result),), Map("copy"), result.dtype, result.size, result.span, position)
            self.fusion.kept[copy] = Read({result: 1}, 1)
            self.users[result].append(self.fusion.start(copy))
            result = copy
        self.overwrite(donor, result)

    def overwrite(self, donor: Op, result: Op) -> None:
        self.places[result], writer = self.places[donor], self.fusion.group_of[result]
        self._overwritten.add(self.places[donor].buffer)
        for reader in self.users[donor]:
            if reader is not writer:
                writer.follow(reader)

    def can_overwrite(self, donor: Op, result: Op) -> bool:
        """Whether the writer reads the donor only where it writes, and every other reader can run before it."""
        if result.kind in ("concat", "scatter", "update"):
            return False
        writer = self.fusion.group_of[result]
        stretches = {self.fusion.kept[op].sources.get(donor) for op in writer.members} - {None}
        if stretches and (stretches != {1} or result.size != writer.size):
            return False
        return not any(reader.ancestors & writer.bits for reader in self.users[donor])

    def is_constant(self, buffer: Buffer) -> bool:
        """Whether no kernel of the plan writes it."""
        return buffer.kind == "argument" and buffer not in self._overwritten

    def written(self, group: Group) -> list[Buffer]:
        return [self.places[op].buffer for op in group.members if op in self.places]

    def read(self, group: Group) -> list[Buffer]:
        return [self.places[op].buffer for op in sorted(group.sources, key=lambda op: op.position)]


def _nbytes(op: Op) -> int:
    return op.size * DTYPES[op.dtype].itemsize
