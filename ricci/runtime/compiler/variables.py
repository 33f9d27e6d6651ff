"""Finds a program's `__device__` and `__constant__` variables in its code."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from ricci.ptx import binary, variables
from ricci.ptx.image import Image
from ricci.ptx.text import without_comments


class Variable(NamedTuple):
    used: bool  # NVRTC also declares every constexpr, though no code refers to it
    starts_as_address: bool


def declared_in(ptx: str) -> dict[str, Variable]:
    code = without_comments(ptx)
    declared = list(variables.declared(code))
    mentions = Counter(variables.WORD.findall(code) if declared else ())
    return {each.name: Variable(mentions[each.name] > 1, each.starts_as_address) for each in declared}


def in_image(image: Image) -> dict[str, Variable]:
    if image.format == "PTX":
        return declared_in(image.data.decode("ascii"))
    return {each.name: Variable(True, True) for each in binary.variables_in(image) or ()}  # machine code hides both
