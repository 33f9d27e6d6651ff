"""The mbarriers of a ring of buffers in shared memory, which some warps fill and others drain."""

from __future__ import annotations

from ricci.lang.gpu.indices import ZERO, Index
from ricci.lang.gpu.kernels.members import WARP
from ricci.lang.gpu.kernels.scope import Scope
from ricci.ptx.builder import SINK, Address, Register


class Ring:
    """Each thread keeps its own place in the ring. A `bar.sync` must follow its making, before any use."""

    def __init__(self, scope: Scope, thread: Index, slots: int, producers: int, consumers: int) -> None:
        """`producers` and `consumers` are the arrivals that make a slot full, and empty."""
        self.scope, self.slots, code = scope, slots, scope.code
        self._start = scope.reserve(16 * slots)
        with scope.when(scope.is_below(thread, slots)):
            code.emit("mbarrier.init.shared.b64", self.full(thread), producers)
            code.emit("mbarrier.init.shared.b64", self.empty(thread), consumers)
        self.slot, self.phase = code.constant("u32", 0, "slot"), code.constant("u32", 0, "phase")

    def full(self, slot: Index) -> Address:
        return self.scope.in_shared(slot * 8 + self._start)

    def empty(self, slot: Index) -> Address:
        return self.scope.in_shared(slot * 8 + (self._start + 8 * self.slots))

    def wait_until_full(self) -> Index:
        """Gives the current slot."""
        self._wait(self.full(slot := self._current()), self.phase)
        return slot

    def wait_until_empty(self) -> Index:
        """Gives the current slot. A new barrier counts the phase before its first as over, so all start empty."""
        self._wait(self.empty(slot := self._current()), self.scope.code.compute("xor.b32", self.phase, 1))
        return slot

    def arrive(self, barrier: Address, when: Register | None) -> None:
        self.scope.code.emit("mbarrier.arrive.shared.b64", SINK, barrier, when=when)

    def arrive_as_warp(self, barrier: Address, thread: Index) -> None:
        self.scope.code.emit("bar.warp.sync", -1)
        self.arrive(barrier, self.scope.is_below(thread % WARP, 1))

    def advance(self) -> None:
        code, wraps = self.scope.code, None
        if self.slots > 1:
            code.emit("add.u32", self.slot, self.slot, 1)
            code.emit("mov.u32", self.slot, 0, when=(wraps := code.compute("setp.eq.u32", self.slot, self.slots)))
        code.emit("xor.b32", self.phase, self.phase, 1, when=wraps)

    def _current(self) -> Index:
        return self.scope.variable(self.slot, self.slots) if self.slots > 1 else ZERO

    def _wait(self, barrier: Address, parity: Register) -> None:
        code = self.scope.code
        is_over, again = code.register("pred"), code.label("wait")
        code.place(again)
        code.emit("mbarrier.try_wait.parity.shared.b64", is_over, barrier, parity)
        code.emit("bra", again, when=~is_over)
