"""Combines one value from each thread of a grid, in a fixed order and within one launch.

Blocks leave their results in scratch memory, and the last to finish combines them. The scratch is the module's own,
with a slot for each grid that a GPU can run at a time. A launch claims a slot on the device and gives it back clean,
so streams, threads and graph replays never share one, and the host has nothing to allocate, zero or keep alive.

On the reference device, a launch that a fault or Ctrl-C stops never gives its slot back. Running launches
alone cannot fill all the slots, so a launch that finds none free takes over the oldest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ricci.ptx.builder import Address, Builder, Register

MAX_BLOCKS = 1024
_SLOTS = 128
# Scans for a free slot before one is taken over. One is enough, unless a GPU runs more grids than there are slots.
_MAX_SCANS = 8
_WARP = 32
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15  # odd, so that different grid numbers stay different


class GridReduction:
    """Make it at the start of the kernel. `out` is the result's address, which tells this launch from others."""

    def __init__(
        self,
        k: Builder,
        threads: int,
        out: Register,
        type: str,
        identity: float,
        combine: Callable[[Register, Register], Register],
    ) -> None:
        self._k, self._threads, self._type, self._identity, self._combine = k, threads, type, identity, combine
        self._size = int(type[1:]) // 8
        self.thread, self.block = k.special("tid.x", "thread"), k.special("ctaid.x", "block")
        self.blocks = k.compute("min.u32", k.special("nctaid.x"), MAX_BLOCKS, name="blocks")
        k.comment("Blocks that the scratch has no room for take no part.")
        k.emit("ret", when=k.compute("setp.ge.u32", self.block, self.blocks))
        k.emit("ret", when=k.compute("setp.ne.b32", k.compute("or.b32", k.special("ctaid.y"), k.special("ctaid.z")), 0))
        self._is_leader = k.compute("setp.eq.u32", self.thread, 0, name="is_leader")
        self._has_other_blocks = k.compute("setp.gt.u32", self.blocks, 1, name="has_company")
        # The key identifies this launch: concurrent launches differ in `out`, and successive ones in %gridid.
        self._grid_id = k.special("gridid", "serial")
        self._key = k.compute("xor.b64", out, k.compute("mul.lo.u64", self._grid_id, _HASH_MULTIPLIER), name="key")
        self._owners, self._grid_ids, self._arrivals, self._partials = (
            k.compute("mov.u64", k.global_variable(name, _SLOTS * nbytes), name=name)
            for name, nbytes in (("owners", 8), ("serials", 8), ("arrivals", 4), ("partials", MAX_BLOCKS * self._size))
        )
        self._claim_slot()

    @contextmanager
    def total(self, value: Register) -> Iterator[Register]:
        """Yields the combination of every thread's `value`. One thread of the grid runs the body."""
        k = self._k
        total = self._across_block(value)
        with k.if_(self._has_other_blocks):
            slot = self._find_slot()
            k.emit("ret", when=~self._publish(slot, total))
            k.comment("This block is the last.")
            mine = k.constant(self._type, self._identity)
            with k.for_("u32", self.thread, self.blocks, self._threads) as block:
                partial = k.compute(f"ld.volatile.global.{self._type}", self._partial(slot, block))
                k.emit(f"mov.{self._type}", mine, self._combine(mine, partial))
            k.emit(f"mov.{self._type}", total, self._across_block(mine))
            with k.if_(self._is_leader):
                k.emit("membar.gl")
                k.emit("st.volatile.global.u64", self._owner(slot), 0)
        with k.if_(self._is_leader):
            yield total

    def _claim_slot(self) -> None:
        k = self._k
        k.comment("Block 0 claims a slot. It starts first, so the others can wait for that.")
        is_first = k.compute("setp.eq.and.b32", k.compute("or.b32", self.block, self.thread), 0, self._has_other_blocks)
        with k.if_(is_first):
            slot, tries = k.constant("u32", 0, "slot"), k.constant("u32", 0, "tries")
            with k.loop("claim") as claimed:
                owner = k.compute("atom.global.cas.b64", self._owner(slot), 0, self._key)
                k.emit("bra", claimed, when=k.compute("setp.eq.b64", owner, 0))
                k.emit("add.u32", tries, tries, 1)
                k.emit("and.b32", slot, tries, _SLOTS - 1)
                with k.if_(k.compute("setp.eq.u32", tries, _MAX_SCANS * _SLOTS)):
                    self._take_over_oldest(slot)
                    k.emit("bra", claimed)
            k.emit("st.volatile.global.u64", self._grid_id_of(slot), self._grid_id)

    def _take_over_oldest(self, slot: Register) -> None:
        """A newer slot may still be in use, by a launch that a signal handler has interrupted."""
        k = self._k
        oldest = k.constant("u64", 2**64 - 1, "oldest")
        with k.for_("u32", 0, _SLOTS) as index:
            grid_id = k.compute("ld.volatile.global.u64", self._grid_id_of(index))
            k.emit("mov.u32", slot, index, when=k.compute("setp.lt.u64", grid_id, oldest))
            k.emit("min.u64", oldest, oldest, grid_id)
        k.emit("st.volatile.global.u32", self._count(slot), 0)
        k.emit("membar.gl")
        k.emit("st.volatile.global.u64", self._owner(slot), self._key)

    def _find_slot(self) -> Register:
        k = self._k
        k.comment("Each thread watches one slot, until one holds this launch's key.")
        found, watched = Address(k.shared("found_slot", 4)), k.compute("and.b32", self.thread, _SLOTS - 1)
        is_watcher = k.compute("setp.lt.u32", self.thread, _SLOTS)
        with k.loop("search") as end:
            owner = k.compute("ld.volatile.global.u64", self._owner(watched))
            matches = k.compute("setp.eq.and.u64", owner, self._key, is_watcher)
            k.emit("st.shared.u32", found, watched, when=matches)
            k.emit("bra", end, when=k.compute("bar.red.or.pred", 0, matches))
        return k.compute("ld.shared.u32", found, name="slot")

    def _publish(self, slot: Register, partial: Register) -> Register:
        """Stores this block's partial result. Returns whether it was the last block to do so."""
        k = self._k
        is_last = k.constant("pred", 0, "is_last")
        with k.if_(self._is_leader):
            k.emit(f"st.volatile.global.{self._type}", self._partial(slot, self.block), partial)
            k.emit("membar.gl")
            k.comment("The last arrival wraps the count to 0.")
            others = k.compute("sub.u32", self.blocks, 1)
            k.emit("setp.eq.u32", is_last, k.compute("atom.global.inc.u32", self._count(slot), others), others)
            k.emit("membar.gl", when=is_last)
        return k.compute("bar.red.or.pred", 0, is_last)

    def _owner(self, slot: Register) -> Address:
        return Address(self._k.compute("mad.wide.u32", slot, 8, self._owners))

    def _grid_id_of(self, slot: Register) -> Address:
        return Address(self._k.compute("mad.wide.u32", slot, 8, self._grid_ids))

    def _count(self, slot: Register) -> Address:
        return Address(self._k.compute("mad.wide.u32", slot, 4, self._arrivals))

    def _partial(self, slot: Register, block: Register) -> Address:
        index = self._k.compute("mad.lo.u32", slot, MAX_BLOCKS, block)
        return Address(self._k.compute("mad.wide.u32", index, self._size, self._partials))

    def _across_block(self, value: Register) -> Register:
        k, type, warps = self._k, self._type, self._threads // _WARP
        k.comment("Combine within each warp, then across the warps.")
        staged = k.compute("mov.u32", k.shared("warp_totals", warps * self._size))
        lane, warp = k.compute("and.b32", self.thread, _WARP - 1), k.compute("shr.u32", self.thread, 5)
        own, other = (Address(k.compute("mad.lo.u32", index, self._size, staged)) for index in (warp, lane))
        k.emit(f"st.shared.{type}", own, self._across_warp(value), when=k.compute("setp.eq.u32", lane, 0))
        k.emit("bar.sync", 0)
        of_warp = k.constant(type, self._identity)
        k.emit(f"ld.shared.{type}", of_warp, other, when=k.compute("setp.lt.u32", lane, warps))
        return self._across_warp(of_warp)

    def _across_warp(self, value: Register) -> Register:
        k = self._k
        for distance in (16, 8, 4, 2, 1):
            words = [value]
            if self._size == 8:
                words = [k.register("b32"), k.register("b32")]
                k.emit("mov.b64", words, value)
            words = [k.compute("shfl.sync.bfly.b32", word, distance, _WARP - 1, -1) for word in words]
            value = self._combine(value, k.compute("mov.b64", words) if self._size == 8 else words[0])
        return value
