"""The table through which one launch takes many arrays, and how a block finds its share of them.

The table is a parameter, so a call copies nothing to the device. With room for `capacity` items, it holds:

- `capacity` addresses for each list;
- `capacity` counts of elements, as u64;
- `capacity + 1` running totals of blocks, as u32. Item `i` has the blocks from total `i` up to total `i + 1`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ricci._core.launch.packing import Layout
from ricci.dtypes import Element
from ricci.ptx.builder import Address, Builder, Register
from ricci.runtime import params
from ricci.templates.grid_stride import Pointer

_ROOM = 4096 - 128  # the parameter bytes of CUDA 12.0, less those for a template's scalars


class Column(NamedTuple):
    name: str
    element: Element
    writes: bool


class Share(NamedTuple):
    """A block's item, and the block's place among that item's."""

    pointers: dict[str, Pointer]
    n: Register
    block: Register
    blocks: Register


class Table:
    """Make it first, since it declares the kernel's first two parameters."""

    def __init__(self, k: Builder, columns: Sequence[Column]) -> None:
        self._k, self._columns = k, columns
        self.capacity = (_ROOM - 8) // (8 * len(columns) + 12)
        self._totals_offset = 8 * self.capacity * (len(columns) + 1)
        self.nbytes = self._totals_offset + 8 * (self.capacity // 2 + 1)
        self.signature = [f"bytes[{self.nbytes}] table", "u32 items"]
        self._start = k.compute("mov.u64", k.struct_parameter("table", self.nbytes, 8), name="table")
        self._items = k.compute("ld.param.u32", Address(k.parameter("items", "u32")), name="items")

    def layout(self, template: str) -> Layout:
        """One slot for each list, against which a launch checks its arrays."""
        pointers = [params.pointer(each.element, not each.writes) for each in self._columns]
        labels = [f"{template}, argument {each.name}" for each in self._columns]
        return Layout(pointers, labels, [0] * len(labels), self.nbytes)

    def share_of(self, block: Register) -> Share:
        k = self._k
        k.comment("Find the block's item by bisection.")
        item, after = k.constant("u32", 0, "item"), k.compute("mov.u32", self._items, name="after")
        with k.loop("bisect") as end:
            middle = k.compute("shr.u32", k.compute("add.u32", item, after), 1)
            k.emit("bra", end, when=k.compute("setp.eq.u32", middle, item))
            is_later = k.compute("setp.ge.u32", block, self._total(middle, 0))
            k.emit("mov.u32", item, middle, when=is_later)
            k.emit("mov.u32", after, middle, when=~is_later)
        entry = k.compute("mad.wide.u32", item, 8, self._start)
        *addresses, n = (
            k.compute("ld.param.u64", Address(entry, 8 * self.capacity * at)) for at in range(len(self._columns) + 1)
        )
        pointers = {
            each.name: Pointer(k.compute("cvta.to.global.u64", address, name=each.name), each.element)
            for each, address in zip(self._columns, addresses, strict=True)
        }
        first = self._total(item, 0)
        place, count = (k.compute("sub.u32", each, first) for each in (block, self._total(item, 1)))
        return Share(pointers, n, k.compute("cvt.u64.u32", place), k.compute("cvt.u64.u32", count))

    def _total(self, item: Register, ahead: int) -> Register:
        entry = self._k.compute("mad.wide.u32", item, 4, self._start)
        return self._k.compute("ld.param.u32", Address(entry, self._totals_offset + 4 * ahead))
