"""The `.global` and `.const` variables that a piece of code declares."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from ricci.ptx.parser import NAME, NUMBER, integer, scalar_bytes

# String literals, the math library's tables, initializers and virtual tables: none of them ever changes.
COMPILERS_OWN = re.compile(r"\$str|__unnamed_\d|__cudart_|__const_\$|__constant_\d|_ZT[VTC]")
WORD = re.compile(rf"(?<![\w$.%]){NAME}")

_DECLARATION = re.compile(
    rf"\.(?<![^\s;{{}}]\.)(global|const)((?:\s+\.align\s+{NUMBER}|\s+\.\w+(?:\s*\([^)]*\))?)+)\s+(?={NAME})"
)
_DECLARATOR = re.compile(rf"\s*({NAME})\s*(<\s*\d+\s*>)?\s*((?:\[[^\]]*\]\s*)*)(?:=([^;]*))?([,;])")


class Variable(NamedTuple):
    name: str
    is_constant: bool
    nbytes: int
    starts_as_address: bool = False


def declared(code: str) -> Iterator[Variable]:
    """`code` is PTX without its comments."""
    for declaration in _DECLARATION.finditer(code):
        words = re.findall(r"\.(\w+)", declaration[2])
        size = max(map(scalar_bytes, words), default=0)  # a kernel's `.ptr .global` parameter has no type after that
        width = next((int(word[1]) for word in words if word in ("v2", "v4")), 1)
        position = declaration.end()
        while size and (declarator := _DECLARATOR.match(code, position)):
            name, _, extents, initializer, end = declarator.groups("")
            count = math.prod(map(integer, re.findall(NUMBER, extents))) if extents else 1
            if not COMPILERS_OWN.match(name):
                nbytes = size * max(width * count, initializer.count(",") + 1)
                yield Variable(name, declaration[1] == "const", nbytes, bool(WORD.search(initializer)))
            if end == ";":
                break
            position = declarator.end()
