"""An instruction's modifiers, and the table of rules that decode instructions.

A rule takes each modifier that it understands. Any that is left over refuses the instruction, so none is ignored.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from ricci._base.wording import counted, suggestion
from ricci.ptx.syntax import Instruction, Malformed, Operand
from ricci.reference.decoder.types import TYPES, Type

if TYPE_CHECKING:
    from ricci.reference.decoder.routine import Routine

    Rule = Callable[[Routine, "Form"], None]

# Opcodes that are valid PTX but have no rule. Any other unknown opcode is a mistake in the PTX.
UNIMPLEMENTED = frozenset(
    "tex tld4 txq suld sust sured suq istypep alloca stacksave stackrestore multimem "  # noqa: SIM905
    "tcgen05 clusterlaunchcontrol fabric spcompress spdecompress "
    "vadd vsub vabsdiff vmin vmax vshl vshr vmad vset".split()
)
_LIKE_A_TYPE = re.compile(r"(?!b1024$)[bsuf]\d+")
_RULES: dict[str, list[tuple[frozenset[str], Rule]]] = {}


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


def rule(opcodes: str, types: str = "") -> Callable[[Rule], Rule]:
    """Registers a rule for these opcodes; given `types`, only where the last type is among them."""

    def register(decode: Rule) -> Rule:
        for opcode in opcodes.split():
            _RULES.setdefault(opcode, []).append((frozenset(types.split()), decode))
        return decode

    return register


def rule_for(form: Form) -> Rule:
    if form.opcode in UNIMPLEMENTED:
        raise Unsupported(form.name)
    if form.opcode not in _RULES:
        raise Malformed(f"{form.opcode[:60]} is not a PTX instruction.{suggestion(form.opcode[:60], _RULES)}")
    for word in form.modifiers:
        if _LIKE_A_TYPE.fullmatch(word):
            raise Malformed(f"{form.name[:200]} has the type .{word[:20]}, which PTX does not. Correct it.")
    for types, decode in _RULES[form.opcode]:
        if not types or (form.types and form.types[-1] in types):
            return decode
    raise Unsupported(form.name)
