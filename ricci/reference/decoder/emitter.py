"""Appends operations to the body of a function."""

from __future__ import annotations

from collections.abc import Sequence

from ricci.ptx.syntax import Instruction
from ricci.reference.decoder.ops import JumpTarget, Op, Slot, SlotPool
from ricci.reference.engine.semantics import WEAK, Semantics


class Emitter:
    def __init__(self, pool: SlotPool, instruction: Instruction) -> None:
        self.pool = pool
        self.body: list[Op | JumpTarget] = []
        self.instruction = instruction  # the origin of the operations that are emitted now
        self._temporaries = 0

    def begin(self, instruction: Instruction) -> None:
        """Moves on to another instruction, which may reuse every temporary."""
        self.instruction, self._temporaries = instruction, 0

    def emit(
        self,
        name: str,
        *slots: Slot,
        immediates: Sequence[int | JumpTarget] = (),
        guard: Slot | None = None,
        semantics: Semantics = WEAK,
    ) -> Op:
        op = Op(name, slots, immediates, self.instruction, guard, False, semantics)
        self.body.append(op)
        return op

    def temporary(self) -> Slot:
        self._temporaries += 1
        return self.pool.temporary(self._temporaries - 1)

    def compute(self, name: str, *sources: Slot, immediates: Sequence[int] = ()) -> Slot:
        """Emits an operation whose result is a temporary."""
        result = self.temporary()
        self.emit(name, result, *sources, immediates=immediates)
        return result

    def constant(self, value: int) -> Slot:
        return self.pool.constant(value % 2**64)

    def plus(self, base: Slot, offset: int) -> Slot:
        return self.compute("add", base, self.constant(offset)) if offset else base
