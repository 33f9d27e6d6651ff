"""Remembers which thread last wrote each byte, over the launches of one `ricci.sanitize` block."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ricci.ptx.bodies import Unit
from ricci.ptx.image import Dims
from ricci.reference.checks import places
from ricci.reference.engine import allocations
from ricci.reference.engine._engine import Checker, History
from ricci.reference.linker.kernel import LinkedKernel
from ricci.reference.shape import Shape
from ricci.reference.state.launch import LaunchState


class Write(NamedTuple):
    """Who wrote an element. If the PTX names no source, `file` is None and `line` is `ptx_line`."""

    kernel: str
    block: Dims
    thread: Dims
    line: int
    file: str | None
    ptx_line: int


class Writes:
    def __init__(self) -> None:
        self.history = History()
        self._launches: list[tuple[Unit, LinkedKernel, Shape]] = []
        self._numbers: dict[tuple[int, Shape], int] = {}

    def add(self, state: LaunchState, checker: Checker, copies: Sequence[tuple[int, int, int]] | None) -> None:
        key = id(state.linked), state.shape
        if key not in self._numbers:
            self._launches.append((state.module.unit, state.linked, state.shape))
            self._numbers[key] = len(self._launches) - 1
        if copies is None:
            self.history.add(checker, self._numbers[key])
        for start, _, host in copies or ():
            self.history.add(checker, self._numbers[key], allocations.locate(start)[1], (start - host) % 2**64)

    def find(self, address: int) -> Write | None:
        found = self.history.find(*allocations.locate(address)[:2])
        if found is None:
            return None
        launch, op, block, thread = found
        unit, linked, shape = self._launches[launch]
        origin = linked.ops[op].origin
        where = places.kernel_name(linked), places.block_index(shape, block), places.coordinates(thread, shape.block)
        location = places.users_location(linked.ops[op])
        if location is None or not location.line:
            return Write(*where, origin.line, None, origin.line)
        return Write(*where, location.line, places.source_name(unit, location), origin.line)
