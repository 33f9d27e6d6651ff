"""Turns PTX as people save it into the plain ASCII that the driver takes, keeping line numbers."""

from __future__ import annotations

import os
import re

from ricci._base.wording import printable
from ricci.errors import PtxError

# Debug data may embed the text of another language, which counts as a comment here.
_EMBEDDED_SOURCE = r"\.source_begin[ \t]*(?=\n).*?(?:\n[ \t]*\.source_end\b|\Z)"
_COMMENT_OR_STRING = re.compile(rf'//[^\n]*|/\*.*?(?:\*/|\Z)|"[^"\n]*"|{_EMBEDDED_SOURCE}', re.DOTALL)
_FILE = re.compile(r'\.file\s+(\d{1,9})\s*"((?:[^"\\\n]|\\.)*\\?)"')
_FILE_OR_OTHER = re.compile(f"{_FILE.pattern}|(?s:{_COMMENT_OR_STRING.pattern})")
_ESCAPE = re.compile(rb'\\([0-3][0-7]{2}|[\\"abfnrtv])')
_LINE_COMMENT = re.compile(r"//[^\n]*")
_FOREIGN = re.compile(r"[^\x01-\x7f]")
_FOREIGN_SPACE = re.compile("[\u00a0\u2000-\u200b\u202f\u3000\ufeff]")


def normalize(text: str) -> str:
    """ASCII with LF line ends. Raises `PtxError` for a foreign character outside comments and strings."""
    text = text.rstrip("\0 \t\r\n").lstrip("\ufeff") + "\n"
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.isascii() and "\0" not in text and '\\"' not in text:
        return text
    text = _FILE_OR_OTHER.sub(_in_ascii, text)
    text = _FOREIGN_SPACE.sub(" ", text)
    if stray := _FOREIGN.search(text):
        raise error_at(text, stray.start(), f"the character {stray[0]!a} is not allowed in PTX. Remove it.")
    return text


def _in_ascii(match: re.Match[str]) -> str:
    """Makes a comment or a string ASCII. A path gets octal escapes instead, also for a quote: ptxas refuses `\\"`."""
    if match[2] is None:
        return _FOREIGN.sub("?", match[0])
    path = "".join(
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}" for byte in _path(match[2])
    )
    return _FOREIGN_SPACE.sub(" ", match.string[match.start() : match.start(2)]) + path + '"'


def _path(escaped: str) -> bytes:
    return _ESCAPE.sub(
        lambda each: each[0].decode("unicode_escape").encode("latin-1"), escaped.encode("utf-8", "replace")
    )


def source_files(text: str) -> dict[int, str]:
    """The paths that the `.file` directives of normalized text give, by number."""
    return {int(each[1]): os.fsdecode(_path(each[2])) for each in _FILE_OR_OTHER.finditer(text) if each[1]}


def without_comments(text: str) -> str:
    """The text with comments and the contents of strings removed."""
    # Line comments are many, and go without a Python call each. Strings and block comments are few.
    pieces: list[str] = []
    done = 0
    quote = block = embedded = -1
    while True:
        quote = quote if quote >= done else _find(text, '"', done)
        block = block if block >= done else _find(text, "/*", done)
        embedded = embedded if embedded >= done else _find(text, ".source_begin", done)
        mark = min(quote, block, embedded)
        if mark == len(text):
            return "".join([*pieces, _LINE_COMMENT.sub(" ", text[done:])])
        comment = text.find("//", max(text.rfind("\n", done, mark), done), mark + 1)
        start = mark if comment < 0 else comment
        match = _COMMENT_OR_STRING.match(text, start)
        pieces += _LINE_COMMENT.sub(" ", text[done:start]), _blank(match[0]) if match else text[start]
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
