"""What the names in a function stand for, scope by scope."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ricci.ptx.syntax import Label, Malformed, Variable
from ricci.reference.decoder.ops import JumpTarget, Slot, SlotPool
from ricci.reference.decoder.types import TYPES, Type
from ricci.reference.engine.enums import Space

_NUMBERED = re.compile(r"(.*?)(\d{1,9})")


class Register(NamedTuple):
    type: Type
    slots: Sequence[Slot]  # one, two for 128 bits, or those of each element
    width: int = 1


class MemoryVariable(NamedTuple):
    """A variable whose address is `base` plus `offset`."""

    variable: Variable
    space: Space
    base: Slot
    offset: int


Symbol = Register | MemoryVariable | Variable | JumpTarget | Label


@dataclass
class _Scope:
    names: dict[str, Symbol] = field(default_factory=dict)
    families: dict[str, Variable] = field(default_factory=dict)  # %r<100>, whose members get slots when first used


class SymbolTable:
    def __init__(self, pool: SlotPool) -> None:
        self.owned: list[Slot] = []
        self._pool = pool
        self._scopes: list[_Scope] = []

    def open(self) -> None:
        self._scopes.append(_Scope())

    def close(self) -> None:
        self._scopes.pop()

    def declare(self, name: str, symbol: Symbol) -> None:
        if name in self._scopes[-1].names:
            raise Malformed(f"{name} is declared twice. Rename one.")
        self._scopes[-1].names[name] = symbol

    def declare_register(self, variable: Variable) -> None:
        if variable.type not in TYPES or variable.extents:
            raise Malformed(f"{variable.name} cannot be a register. Give it a plain type, such as .b32.")
        if variable.count is None:
            self.declare(variable.name, self._new_register(variable))
        else:
            self._scopes[-1].families[variable.name] = variable

    def find(self, name: str) -> Symbol | None:
        for scope in reversed(self._scopes):
            if name in scope.names:
                return scope.names[name]
            if scope.families and (family := _family(scope, name)):
                scope.names[name] = self._new_register(family)
                return scope.names[name]
        whole, _, part = name.partition(".")
        vector = self.find(whole) if part in ("x", "y", "z", "w", "r", "g", "b", "a") else None
        if isinstance(vector, Register) and "xyzwrgba".index(part) % 4 < vector.width > 1:
            return Register(vector.type, [vector.slots["xyzwrgba".index(part) % 4]])
        return None

    def _new_register(self, variable: Variable) -> Register:
        type = TYPES[variable.type]
        slots = self._pool.registers(2 if type.bits == 128 else variable.width, min(type.bits, 64))
        self.owned += slots
        return Register(type, slots, 1 if type.bits == 128 else variable.width)


def _family(scope: _Scope, name: str) -> Variable | None:
    numbered = _NUMBERED.fullmatch(name)
    if not numbered:
        return None
    stem, digits = numbered.groups()
    # The family's own name may end in digits.
    for split in range(len(digits)):
        family = scope.families.get(stem + digits[:split])
        if family and int(digits[split:]) < (family.count or 0):
            return family
    return None
