"""Takes the kernels' bodies out of preprocessed source.

Their parameters' types stay the same, and -G then has next to no code to make. With the bodies, it can take minutes and
gigabytes for a file that uses CUTLASS.
"""

from __future__ import annotations

import re

_KERNEL = b"__attribute__((global))"
_MARK = re.compile(rb"""R"([^(\s]*)\(.*?\)\1"|"(?:[^"\\\n]|\\.)*"|(?<!\w)'(?:[^'\\\n]|\\.)*'|[(){};]""", re.DOTALL)
_DIRECTIVE = re.compile(rb"^#.*", re.MULTILINE)
_POINTER = re.compile(rb"\*(?:\s|\bconst\b|\b__restrict_*)*(?!const\b|__restrict)([A-Za-z_]\w*)\s*(?=[,)=])")
# The compiler describes a struct behind a pointer only if the code depends on its size.
_LOOK_INTO = b"""
template <class T, int = sizeof(T)> __device__ T* ricci_look_into(T* pointer, int) { return pointer + 1; }
template <class T> __device__ void ricci_look_into(const T&, long) {}
"""


def without_bodies(source: bytes) -> bytes:
    pieces, done = [_LOOK_INTO], 0
    while (start := source.find(_KERNEL, done)) >= 0:
        opening = _next_outside_brackets(source, start)
        pieces.append(source[done:opening])
        done = opening
        if source[opening : opening + 1] == b"{":
            pointers = _POINTER.findall(_DIRECTIVE.sub(b"", source[start:opening]))
            pieces.append(b"{%s}" % b"".join(b"::ricci_look_into(%s, 0);" % each for each in pointers))
            done = _end_of_block(source, opening)
    return b"".join([*pieces, source[done:]])


def _next_outside_brackets(source: bytes, start: int) -> int:
    """The position of the `{` or the `;` that ends a declaration."""
    depth = 0
    for mark in _MARK.finditer(source, start):
        depth += (mark[0] == b"(") - (mark[0] == b")")
        if not depth and mark[0] in (b"{", b";"):
            return mark.start()
    return len(source)


def _end_of_block(source: bytes, opening: int) -> int:
    depth = 0
    for mark in _MARK.finditer(source, opening):
        depth += (mark[0] == b"{") - (mark[0] == b"}")
        if not depth:
            return mark.end()
    return len(source)
