"""What a compiler gives, and how its log is shown."""

from __future__ import annotations

import re
from typing import NamedTuple

_QUOTED_LINES = 60
_FILE_DIRECTIVE = re.compile(rb'^(\s*\.file\s+\d+\s+")((?:[^"\\\n]|\\.)*)', re.MULTILINE)
_REMARK = re.compile(r"^Remark: The warnings can be suppressed.*\n*", re.MULTILINE)
# A static kernel is launched from Python, where the compiler does not look.
_UNUSED_KERNEL = re.compile(r'function ".*" was declared but never referenced\n.*\b(?:__global__|global)\b')


class Output(NamedTuple):
    ptx: bytes
    cubin: bytes  # empty unless it was asked for
    lowered: dict[str, str]  # the symbol for each name expression
    log: str


def readable_by_ptxas(ptx: bytes) -> bytes:
    """The compilers write a quote in a path as \\", which ptxas and the driver cannot read."""
    return _FILE_DIRECTIVE.sub(lambda match: match[1] + match[2].replace(b'\\"', b"\\042"), ptx)


def diagnostics(log: str) -> list[str]:
    """The log's warnings, each with the source that it quotes."""
    found = (each.strip("\n") for each in _REMARK.sub("", log).split("\n\n"))
    return [each for each in found if each.strip() and not _UNUSED_KERNEL.search(each)]


def excerpt(log: str, whole: str = "The error's `log`") -> str:
    lines = log.splitlines()
    if len(lines) <= _QUOTED_LINES:
        return log
    # Warnings must not crowd out the first error.
    first = next((index for index, line in enumerate(lines) if re.search(r"\berror\b[^:]*:", line)), 0)
    return "\n".join([*lines[first : first + _QUOTED_LINES], f"{whole} has all {len(lines):,} lines."])
