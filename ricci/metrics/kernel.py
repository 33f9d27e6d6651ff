"""The kernel that appends one record to a metric ring.

Pinned memory has the host's tail, the count of dropped records, and the records. All that needs atomics is in device
memory (`State`), because atomics over PCIe are not dependable. Positions count bytes and never wrap; addresses do.

The host zeroes what it has read. A marked word has the record's label (never 0) in its upper half and data in its
lower, and arrives whole or not at all. A record's header is its step, in two marked words.

- Up to 8 bytes of values follow in two more marked words. The record is finished when all four are there, in any
  order, so it needs no fence.
- Longer values are stored unmarked, and a system-scope fence orders them before the header. Until then the first word
  has the record's length, so that the host can skip a record whose launch was stopped on the reference device.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from ricci.metrics._ring import Format, Mark
from ricci.ptx.builder import Address, Builder, Register
from ricci.runtime.kernel import Kernel
from ricci.runtime.module import load

_HEADER = int(Format.HEADER)


class State(NamedTuple):
    """A ring's 64-bit words in device memory."""

    generation: int  # of the ring that owns them; 0 for none
    host: int  # the address of its pinned memory
    size: int
    limit: int  # the tail as last seen, plus the size
    head: int = 0
    dropped: int = 0


@functools.cache
def record_kernel() -> Kernel:
    """The kernel, which is launched as one block of any size."""
    signature = "u64* state, u64 key, i64 step, const void* array, u64 nbytes"
    return load(record_ptx()).kernel("record_metric", signature)


def record_ptx() -> str:
    return _Writer().text


class _Writer:
    """Emits the kernel. Its `key` has the ring's generation in the upper 32 bits, and the label in the lower."""

    def __init__(self) -> None:
        k = self._k = Builder("record_metric")
        self._state, key, step, array, self._nbytes = (
            k.compute("ld.param.u64", Address(k.parameter(name, "u64")), name=name)
            for name in ("state", "key", "step", "array", "nbytes")
        )
        generation, self._host, self._size, self._limit, self._head = (
            k.compute("ld.volatile.global.u64", self._field(name), name=name) for name in State._fields[:5]
        )
        self._array = k.compute("cvta.to.global.u64", array)
        self._mark = k.compute("shl.b64", key, 32, name="mark")
        self._is_open = k.compute("setp.eq.u64", generation, k.compute("shr.u64", key, 32), name="is_open")
        thread = k.compute("cvt.u64.u32", k.special("tid.x"), name="thread")
        is_leader = k.compute("setp.eq.u64", thread, 0, name="is_leader")
        with k.if_(k.compute("setp.le.u64", self._nbytes, int(Format.SHORT_VALUES))):
            k.emit("ret", when=~is_leader)
            self._short_record(step)
            k.emit("ret")
        self._long_record(step, thread, is_leader)
        self.text = k.text()

    def _short_record(self, step: Register) -> None:
        k = self._k
        values = self._gather(self._array, self._nbytes)
        start = self._reserve(int(Format.SHORT_RECORD))
        k.emit("ret", when=k.compute("setp.lt.s64", start, 0))
        self._store_marked(self._address(start, _HEADER), values)
        self._store_marked(self._address(start, 0), step)

    def _long_record(self, step: Register, thread: Register, is_leader: Register) -> None:
        k = self._k
        announced = Address(k.shared("announced", 8))
        with k.if_(is_leader):
            footprint = k.compute("and.b64", k.compute("add.u64", self._nbytes, 2 * _HEADER - 1), -_HEADER)
            reserved = self._reserve(footprint)
            k.emit("st.shared.u64", announced, reserved)
            with k.if_(k.compute("setp.ge.s64", reserved, 0)):
                begun = k.compute("or.b64", footprint, 1 << Mark.BEGUN_BIT, name="begun")
                k.emit("st.volatile.global.u64", self._address(reserved, 0), begun)
        k.emit("bar.sync", 0)
        start = k.compute("ld.shared.u64", announced, name="start")
        k.emit("ret", when=k.compute("setp.lt.s64", start, 0))
        stride = k.compute("mul.wide.u32", k.special("ntid.x"), 8)
        with k.for_("u64", k.compute("shl.b64", thread, 3), self._nbytes, stride) as offset:
            word = self._gather(k.compute("add.u64", self._array, offset), k.compute("sub.u64", self._nbytes, offset))
            k.emit("st.global.u64", self._address(start, k.compute("add.u64", offset, _HEADER)), word)
        k.comment("The barrier brings every thread's stores under the leader's fence.")
        k.emit("bar.sync", 0)
        with k.if_(is_leader):
            k.emit("membar.sys")
            self._store_marked(self._address(start, 0), step)

    def _reserve(self, footprint: Register | int) -> Register:
        """The record's offset in the ring, or -1 if it is not to be written."""
        k, head, limit = self._k, self._head, self._limit
        start = k.constant("s64", -1, "start")
        with k.if_(self._is_open), k.loop("reserve") as done:
            end = k.compute("add.u64", head, footprint, name="end")
            k.comment("The host's tail is far away, so it is read only when the room last seen is used up.")
            with k.if_(k.compute("setp.gt.u64", end, limit)):
                tail = k.compute("ld.volatile.global.u64", Address(self._host, int(Format.TAIL)), name="tail")
                k.emit("membar.sys")
                k.emit("add.u64", limit, tail, self._size)
                k.emit("red.global.max.u64", self._field("limit"), limit)
                with k.if_(k.compute("setp.gt.u64", end, limit)):
                    self._count_drop()
                    k.emit("bra", done)
            seen = k.compute("atom.global.cas.b64", self._field("head"), head, end, name="seen")
            with k.if_(k.compute("setp.eq.u64", seen, head)):
                k.emit("rem.u64", start, head, self._size)
                k.emit("bra", done)
            k.emit("mov.u64", head, seen)
        return start

    def _count_drop(self) -> None:
        k = self._k
        count = k.compute("add.u64", k.compute("atom.global.add.u64", self._field("dropped"), 1), 1, name="count")
        k.comment("This store may land on top of another stream's higher one, so repeat until it is current.")
        with k.loop("report") as reported:
            k.emit("membar.sys")
            k.emit("st.volatile.global.u64", Address(self._host, int(Format.DROPPED)), count)
            k.emit("membar.sys")
            latest = k.compute("ld.volatile.global.u64", self._field("dropped"))
            k.emit("bra", reported, when=k.compute("setp.eq.u64", latest, count))
            k.emit("mov.u64", count, latest)

    def _gather(self, source: Register, remaining: Register) -> Register:
        """Up to 8 bytes, in the widest loads that are aligned and stay inside the array."""
        k = self._k
        word, gathered = k.constant("u64", 0, "word"), k.label("gathered")
        length = k.compute("min.u64", remaining, 8)
        bits = k.compute("or.b64", source, length)
        for width in (8, 4, 2, 1):
            with k.if_(k.compute("setp.eq.b64", k.compute("and.b64", bits, width - 1), 0)):
                pieces = {offset: k.constant("u64", 0) for offset in range(0, 8, width)}
                for offset, piece in pieces.items():
                    is_inside = k.compute("setp.gt.u64", length, offset)
                    k.emit(f"ld.global.u{8 * width}", piece, Address(source, offset), when=is_inside)
                for offset, piece in pieces.items():
                    k.emit("or.b64", word, word, k.compute("shl.b64", piece, 8 * offset))
                k.emit("bra", gathered)
        k.place(gathered)
        return word

    def _store_marked(self, address: Address, content: Register) -> None:
        k = self._k
        halves = k.compute("and.b64", content, 0xFFFFFFFF), k.compute("shr.u64", content, 32)
        k.emit("st.volatile.global.v2.u64", address, [k.compute("or.b64", half, self._mark) for half in halves])

    def _address(self, start: Register, offset: Register | int) -> Address:
        k = self._k
        position = k.compute("add.u64", start, offset)
        k.emit("sub.u64", position, position, self._size, when=k.compute("setp.ge.u64", position, self._size))
        return Address(k.compute("add.u64", self._host, position), int(Format.RECORDS))

    def _field(self, name: str) -> Address:
        return Address(self._state, 8 * State._fields.index(name))
