"""Turns PTX as people save it into the plain ASCII that the driver takes, keeping line numbers."""

from __future__ import annotations

import codecs
import re

from ricci._wording import printable
from ricci.errors import PtxError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?(?:\*/|\Z)|"[^"\n]*"', re.DOTALL)
_LINE_COMMENT = re.compile(r"//[^\n]*")
_FOREIGN = re.compile(r"[^\x01-\x7f]")
_FOREIGN_SPACE = re.compile("[\u00a0\u2000-\u200b\u202f\u3000\ufeff]")


def decode(data: bytes) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or a one-byte code page."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return _decode_wide(data, encoding)
    if len(data) >= 4 and (data[0] == 0) != (data[1] == 0):
        return _decode_wide(data, "utf-16-le" if data[0] else "utf-16-be")
    return data.decode("utf-8", "replace")


def _decode_wide(data: bytes, encoding: str) -> str:
    # A one-byte NUL after wide text is not a character; the incremental decoder leaves it unread.
    return codecs.getincrementaldecoder(encoding)("replace").decode(data)


def normalize(text: str) -> str:
    """ASCII with LF line ends. Raises `PtxError` for a foreign character outside comments and strings."""
    text = text.rstrip("\0 \t\r\n").lstrip("\ufeff") + "\n"
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.isascii() and "\0" not in text:
        return text
    text = _COMMENT_OR_STRING.sub(lambda match: _FOREIGN.sub("?", match[0]), text)
    text = _FOREIGN_SPACE.sub(" ", text)
    if stray := _FOREIGN.search(text):
        raise error_at(text, stray.start(), f"the character {stray[0]!a} is not allowed in PTX. Remove it.")
    return text


def without_comments(text: str) -> str:
    """The text with comments and the contents of strings removed."""
    # Line comments are many, and go without a Python call each. Strings and block comments are few.
    pieces: list[str] = []
    done = 0
    quote = block = -1
    while True:
        quote = quote if quote >= done else _find(text, '"', done)
        block = block if block >= done else _find(text, "/*", done)
        mark = min(quote, block)
        if mark == len(text):
            return "".join([*pieces, _LINE_COMMENT.sub(" ", text[done:])])
        comment = text.find("//", max(text.rfind("\n", done, mark), done), mark + 1)
        start = mark if comment < 0 else comment
        match = _COMMENT_OR_STRING.match(text, start)
        pieces += _LINE_COMMENT.sub(" ", text[done:start]), _blank(match[0]) if match else '"'
        done = match.end() if match else start + 1


def _find(text: str, mark: str, start: int) -> int:
    return found if (found := text.find(mark, start)) >= 0 else len(text)


def _blank(found: str) -> str:
    return '""' if found[0] == '"' else "\n" * found.count("\n") or " "


def quote_line(text: str, number: int) -> str:
    """Line `number` (from 1), set out for an error message; empty if there is no such line."""
    lines = text.split("\n", number)
    if not 1 <= number <= len(lines):
        return ""
    line = lines[number - 1].strip().expandtabs(1)[:200]
    return f"{number:>6} | {printable(line)}"


def error_at(text: str, offset: int, message: str) -> PtxError:
    return error_on_line(text, text.count("\n", 0, offset) + 1, message)


def error_on_line(text: str, number: int, message: str) -> PtxError:
    return PtxError(f"PTX line {number}: {message}\n{quote_line(text, number)}")
