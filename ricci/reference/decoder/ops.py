"""What the decoder produces: the engine's operations, and the pool of constants and registers they name."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ricci.ptx.syntax import Instruction
from ricci.reference.engine.semantics import WEAK, Semantics

Slot = int  # a register, or the complement of a constant's index


@dataclass(eq=False)
class JumpTarget:
    """A position in the code. `index` is set once the operations are in their final order."""

    index: int = -1


@dataclass(eq=False)
class Op:
    name: str
    slots: Sequence[Slot]
    immediates: Sequence[int | JumpTarget]
    origin: Instruction
    guard: Slot | None = None
    guard_negated: bool = False
    semantics: Semantics = WEAK
    request: str = ""  # what a `stop` asks of the host
    returns_to: JumpTarget | None = None  # for the jump into a function: the position just after it


class Use(NamedTuple):
    """The registers that one instruction reads and writes."""

    first_op: Op | JumpTarget
    read: list[Slot]
    written: list[Slot]


class SlotPool:
    """Allocates the registers and constants of one kernel."""

    def __init__(self) -> None:
        self.register_count = 0
        self.register_bits: list[int] = []
        self.constants: list[int | JumpTarget] = []
        self.named: dict[object, Slot] = {}
        self._by_value: dict[int | JumpTarget, Slot] = {}
        self._temporaries: list[Slot] = []
        self.sink, self.carry, self.frame = self.registers(3)

    def registers(self, count: int, bits: int = 64) -> range:
        self.register_bits += [bits] * count
        self.register_count += count
        return range(self.register_count - count, self.register_count)

    def temporary(self, number: int) -> Slot:
        """A scratch register. All instructions share these, because no value in one outlives its instruction."""
        while number >= len(self._temporaries):
            self._temporaries += self.registers(1)
        return self._temporaries[number]

    def constant(self, value: int | JumpTarget) -> Slot:
        if value not in self._by_value:
            self._by_value[value] = ~len(self.constants)
            self.constants.append(value)
        return self._by_value[value]

    def deferred(self, name: object) -> Slot:
        """A constant whose value is known only after decoding, or at each launch."""
        if name not in self.named:
            self.named[name] = ~len(self.constants)
            self.constants.append(0)
        return self.named[name]

    def resolve(self, name: object, value: int) -> None:
        if name in self.named:
            self.constants[~self.named.pop(name)] = value
