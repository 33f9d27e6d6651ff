"""Finds a program's `__device__` and `__constant__` variables in NVRTC's PTX."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from ricci.ptx.parser import NAME
from ricci.ptx.text import without_comments

_DECLARATION = re.compile(
    rf"^\s*(?:\.(?:visible|weak|common)\s+)?\.(?:global|const)(?:\s+\.align\s+\d+|\s+\.\w+(?:\([^)]*\))?)+\s+({NAME})"
    r"([^;]*);",
    re.MULTILINE,
)
_WORD = re.compile(rf"(?<![\w$.]){NAME}")
# String literals, the math library's tables, initializers and virtual tables: none of them ever changes.
_COMPILERS_OWN = re.compile(r"\$|__unnamed_\d|__cudart_|__const_\$|__constant_\d|_ZT[VTC]")


class Variable(NamedTuple):
    used: bool  # NVRTC also declares every constexpr, though no code refers to it
    starts_as_address: bool


def declared_in(ptx: str) -> dict[str, Variable]:
    code = without_comments(ptx)
    declared = {name: rest for name, rest in _DECLARATION.findall(code) if not _COMPILERS_OWN.match(name)}
    mentions = Counter(_WORD.findall(code) if declared else ())
    return {name: Variable(mentions[name] > 1, bool(_WORD.search(rest))) for name, rest in declared.items()}
