"""Puts lines of Ricci's own into the middle of a source, where its macros and names mean what they mean there."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ricci.runtime.compiler import dependencies

_MARKER = re.compile(rb'# (\d+) "((?:[^"\\\n]|\\.)*)"')


class Insertion(NamedTuple):
    path: str
    line: int
    column: int  # from 0
    text: str


def into_file(path: str, text: str, insertions: Iterable[Insertion]) -> str:
    lines = text.split("\n")
    for each in sorted(insertions, reverse=True):
        if each.path == path:
            lines[each.line - 1] = _into_line(lines[each.line - 1], each)
    return "\n".join(lines)


def into_preprocessed(source: bytes, insertions: Iterable[Insertion]) -> bytes:
    """`source` has line markers, and its macros are not yet expanded."""
    by_line = defaultdict(list)
    for each in sorted(insertions, reverse=True):
        by_line[each.path, each.line].append(each)
    lines, path, number = source.split(b"\n"), "", 0
    for at, line in enumerate(lines):
        if marker := _MARKER.match(line):
            path, number = dependencies.unescaped(marker[2]), int(marker[1])
            continue
        for each in by_line.get((path, number), ()) if line.strip() else ():  # `#if` leaves empty lines
            lines[at] = os.fsencode(_into_line(os.fsdecode(lines[at]), each))
        number += 1
    return b"\n".join(lines)


def _into_line(line: str, insertion: Insertion) -> str:
    return f"{line[: insertion.column]}\n{insertion.text}\n{line[insertion.column :]}"
