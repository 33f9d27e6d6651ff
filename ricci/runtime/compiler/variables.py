"""Finds a program's `__device__` and `__constant__` variables in NVRTC's PTX."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from ricci.ptx import variables
from ricci.ptx.text import without_comments


class Variable(NamedTuple):
    used: bool  # NVRTC also declares every constexpr, though no code refers to it
    starts_as_address: bool


def declared_in(ptx: str) -> dict[str, Variable]:
    code = without_comments(ptx)
    declared = list(variables.declared(code))
    mentions = Counter(variables.WORD.findall(code) if declared else ())
    return {each.name: Variable(mentions[each.name] > 1, each.starts_as_address) for each in declared}
