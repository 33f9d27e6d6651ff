"""How large and how deep code may be. Each limit is far above real files, and is checked before any slow work."""

from __future__ import annotations

from ricci.errors import ArgumentError

MAX_SOURCE_BYTES = 1 << 30
MAX_NESTING = 64
MAX_NUMBERED_NAMES = 1 << 16

_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"(){}"))
_AS_PARENTHESES = bytes.maketrans(b"{}", b"()")


def check_size(nbytes: int, what: str) -> None:
    if nbytes > MAX_SOURCE_BYTES:
        raise ArgumentError(f"{what} is over the limit of {MAX_SOURCE_BYTES:,} bytes for code. Split it into modules.")


def check_text_size(text: str, what: str) -> None:
    """Counts its bytes in UTF-8, as for a file."""
    check_size(len(text), what)
    if not text.isascii():
        check_size(len(text.encode("utf-8", "replace")), what)


def is_nested_too_deep(code: bytes) -> bool:
    """Counts braces and parentheses together. One that is never closed is left for a parser to explain."""
    brackets = code.translate(_AS_PARENTHESES, _ALL_BUT_BRACKETS)
    for _ in range(MAX_NESTING):
        brackets = brackets.replace(b"()", b"")  # takes off the innermost level everywhere
    return b"()" in brackets
