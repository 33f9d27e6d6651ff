"""An instruction's opcode, modifiers, types and operands, as a rule consumes them.

A rule takes each modifier that it understands. Any that is left over refuses the instruction, so none is ignored.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable
from typing import TypeVar

from ricci._base.wording import counted
from ricci.ptx.syntax import Instruction, Malformed, Operand
from ricci.reference.decoder.types import TYPES, Type

Member = TypeVar("Member", bound=enum.IntEnum)


class Unsupported(Exception):
    """The engine cannot run something that may well be valid PTX."""


class Form:
    def __init__(self, instruction: Instruction) -> None:
        self.name = instruction.name
        self.opcode, *words = instruction.name.split(".")
        self.types = [word for word in words if word in TYPES]
        self.modifiers = [word for word in words if word not in TYPES]
        self.given = instruction.operands

    def take(self, *choices: str) -> str | None:
        """Removes and returns the first modifier that is one of `choices`, if any."""
        for word in self.modifiers:
            if word in choices:
                self.modifiers.remove(word)
                return word
        return None

    def need(self, *choices: str) -> str:
        word = self.take(*choices)
        if word is None and self.modifiers:
            raise Unsupported(self.name)
        if word is None:
            raise Malformed(f"{self.name} lacks a modifier. Add {' or '.join(f'.{each}' for each in choices)}.")
        return word

    def mode(self, *choices: str) -> int:
        """Takes a required modifier, and returns its index in `choices`."""
        return choices.index(self.need(*choices))

    def member(self, members: Iterable[Member]) -> Member:
        """Takes a required modifier that names one of an enum's members, such as `.up` for `ShuffleMode.UP`."""
        by_modifier = {each.name.lower(): each for each in members}
        return by_modifier[self.need(*by_modifier)]

    def flags(self, **values: int) -> int:
        return sum(value for word, value in values.items() if self.take(word))

    def drop(self, pattern: str) -> None:
        """Takes the hints that match, which change nothing on this device."""
        self.modifiers = [word for word in self.modifiers if not re.fullmatch(pattern, word)]

    def type(self, allowed: str) -> Type:
        """The next type, which must be among the names in `allowed`."""
        if not self.types or self.types[0] not in allowed.split():
            raise Unsupported(self.name)
        return TYPES[self.types.pop(0)]

    def operands(self, *counts: int) -> tuple[Operand, ...]:
        """The operands, of which there must be one of `counts`. Refuses the instruction if a modifier is left."""
        if self.types or self.modifiers:
            raise Unsupported(self.name)
        if len(self.given) not in counts:
            expected = " or ".join([*map(str, counts[:-1]), counted(counts[-1], "operand")])
            raise Malformed(f"{self.name} takes {expected}, not {len(self.given)}.")
        return self.given
