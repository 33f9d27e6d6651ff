"""One form of an instruction, and the notation that the tables are written in."""

import re
from dataclasses import dataclass

from recorders.instructions import values


@dataclass(frozen=True, eq=False)
class Form:
    name: str  # The instruction, then a note if several forms share it.
    results: tuple  # The types of $d0, $d1 and so on.
    operands: tuple  # The types of $a0, $a1 and so on.
    inputs: tuple  # A column of bits for each operand.
    body: str

    @property
    def threads(self):
        return len(self.inputs[0])


def expand(patterns):
    """Expands braces as a shell does, except that a lone choice is optional, as in the ISA's syntax."""
    # Inner braces go first, which repeats their outer group's other choices.
    return list(dict.fromkeys(each for pattern in patterns.split() for each in _expand(pattern)))


def _expand(pattern):
    group = re.search(r"\{([^{}]*)\}", pattern)
    if not group:
        return [pattern]
    choices = group[1].split(",") if "," in group[1] else ("", group[1])
    return [each for choice in choices for each in _expand(pattern[: group.start()] + choice + pattern[group.end() :])]


def table(patterns, signature, syntax=None, *, note="", before="", after="", inputs=None):
    """A form for each instruction that `patterns` expands to.

    `signature` reads "results = operands", where T is the instruction's last type, S the one before, and W twice T.
    `syntax` is the operand list, if that is not simply the results and then the operands.
    """
    for instruction in expand(patterns):
        *_, second_last, last = instruction.split(".")
        known = {"T": last, "S": second_last, "W": re.sub(r"\d+", lambda bits: str(2 * int(bits[0])), last)}
        results, kinds = (tuple(known.get(kind, kind) for kind in side.split()) for side in signature.split("="))
        listed = syntax or ", ".join(["$d0", *(f"$a{index}" for index in range(len(kinds)))])
        yield Form(
            f"{instruction} {note}".strip(),
            results,
            tuple(map(values.register_type, kinds)),
            inputs or values.columns(*kinds),
            f"{before} {instruction} {listed}; {after}".strip(),
        )
