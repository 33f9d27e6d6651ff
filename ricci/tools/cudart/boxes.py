"""Copies and fills, of rows of bytes in up to three dimensions."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ricci._base.wording import counted
from ricci.errors import CudaError
from ricci.reference.checks.copies import check_copy
from ricci.reference.engine.allocations import note_copy
from ricci.runtime.host import view_bytes
from ricci.tools.cudart import allocations
from ricci.tools.cudart.allocations import Allocation
from ricci.tools.cudart.entries import Origin
from ricci.tools.cudart.status import Refusal, Status
from ricci.tools.cudart.tasks import Task, Work


class Box(NamedTuple):
    """The bytes on one side of a copy. Without an allocation, they are the host's pageable memory."""

    address: int
    width: int
    height: int
    depth: int
    pitch: int
    slice_pitch: int
    allocation: Allocation | None

    @property
    def span(self) -> int:
        if not self.width * self.height * self.depth:
            return 0
        return (self.depth - 1) * self.slice_pitch + (self.height - 1) * self.pitch + self.width

    @property
    def is_dense(self) -> bool:
        return self.span == self.width * self.height * self.depth

    @property
    def row_offsets(self) -> list[int]:
        return [z * self.slice_pitch + y * self.pitch for z in range(self.depth) for y in range(self.height)]

    def view(self) -> NDArray[np.uint8]:
        host = self.address
        if self.allocation:
            if not self.allocation.is_mapped:
                raise CudaError(f"{self.allocation} is not allocated when this runs.", Status.ILLEGAL_ADDRESS)
            host += self.allocation.host - self.allocation.start
        data = view_bytes(host, self.span, self.allocation and self.allocation.storage)
        return np.ndarray((self.depth, self.height, self.width), np.uint8, data, 0, (self.slice_pitch, self.pitch, 1))


def box_at(role: str, address: int, width: int, height: int = 1, depth: int = 1, pitch: int = 0, rows: int = 0) -> Box:
    """Checks that the bytes lie in one allocation, or in none. Each slice starts `rows` rows after the last."""
    pitch = width if height == depth == 1 else pitch
    box = Box(address, width, height, depth, pitch, pitch * rows, allocations.holding(address))
    if not box.span:
        return box
    if width > pitch:
        raise Refusal(
            f"the {role}'s pitch is {counted(pitch, 'byte')}, less than the width of {width:,}. Give both in bytes.",
            Status.INVALID_PITCH_VALUE,
        )
    if not address:
        raise Refusal(f"the {role} is a null pointer.")
    if depth > 1 and height > rows:
        raise Refusal(f"the {role}'s slices have {counted(rows, 'row')}, less than the height of {height:,}.")
    if box.allocation is None and allocations.is_reserved(address):
        found = allocations.stray(address)
        raise Refusal(f"the {role} is {found.place_of(address) if found else 'device memory that has been freed'}.")
    if box.allocation and address + box.span > box.allocation.end:
        raise Refusal(f"the {role}'s {counted(box.span, 'byte')} end {box.allocation.place_of(address + box.span)}.")
    return box


def _note(task: Task, origin: Origin | None, target: Box, source: Box | None) -> None:
    """Checks a copy or a fill against the work that may run beside it, and marks its target as written."""
    other = source or target
    is_dense = target.is_dense and other.is_dense
    nbytes, rows = (target.span, ([0], [0])) if is_dense else (target.width, (target.row_offsets, other.row_offsets))
    to, start = (each.address if each and each.allocation else 0 for each in (target, source))
    check_copy(task.chain, origin, to, start, nbytes, rows=rows)
    for to_offset, offset in zip(*rows, strict=True) if to else ():
        note_copy(to + to_offset, start and start + offset, nbytes)


class Copy(Work):
    node_type = 1

    def __init__(self, target: Box, source: Box) -> None:
        self.target, self.source, self.origin = target, source, Origin()
        self.staged: NDArray[np.uint8] | None = None  # the source's bytes, if they were taken at the call

    def run(self, task: Task) -> None:
        if self.target.span:
            target, source = self.target.view(), self.source.view() if self.staged is None else self.staged
            _note(task, self.origin, self.target, self.source)
            target[...] = source


class Fill(Work):
    node_type = 2

    def __init__(self, target: Box, value: int, element_bytes: int = 1) -> None:
        if target.span and target.allocation is None:
            raise Refusal(f"{target.address:#x} is not memory that CUDA gave. Use memset for the host's own.")
        if element_bytes not in (1, 2, 4):
            raise Refusal(f"the element size is {element_bytes}. Use 1, 2 or 4.")
        self.target, self.origin = target, Origin()
        self.value = np.dtype(f"u{element_bytes}").type(value % (1 << 8 * element_bytes))

    def run(self, task: Task) -> None:
        if self.target.span:
            target = self.target.view()
            _note(task, self.origin, self.target, None)
            target.view(self.value.dtype)[...] = self.value
