"""The table of rules. A rule emits the operations for one PTX instruction."""

from __future__ import annotations

import re
from collections.abc import Callable

from ricci._base.wording import suggestion
from ricci.ptx.syntax import Malformed
from ricci.reference.decoder.forms import Form, Unsupported
from ricci.reference.decoder.routine import Routine

Rule = Callable[[Routine, Form], None]

# Opcodes that are valid PTX but have no rule. Any other unknown opcode is a mistake in the PTX.
UNIMPLEMENTED = frozenset(
    "istypep multimem "  # noqa: SIM905
    "tcgen05 clusterlaunchcontrol fabric spcompress spdecompress "
    "vadd vsub vabsdiff vmin vmax vshl vshr vmad vset".split()
)
_LIKE_A_TYPE = re.compile(r"(?!b1024$)[bsuf]\d+")
_RULES: dict[str, list[tuple[frozenset[str], Rule]]] = {}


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
