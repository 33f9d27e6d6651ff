"""Splits source into tokens."""

from __future__ import annotations

import re
import unicodedata
from typing import NamedTuple

from ricci.lang.frontend.source import File, Span

KEYWORDS = frozenset({"const", "fn", "for", "import", "in", "let", "struct", "with"})
_DIGITS = "[0-9][0-9_]*"
_TOKEN = re.compile(
    rf"""(?P<blank>[\s\u200b\ufeff]+|//[^\n]*|/\*.*?\*/)
    |(?P<unclosed>/\*.*)
    |(?P<name>[^\W\d][\w\u0300-\u036f]*)
    |(?P<number>(?<=[\w)\]]\.)[0-9]+  # a tuple's part, as in t.0.1
        |(?:{_DIGITS}(?:\.{_DIGITS}|\.(?![.\w]))?|(?<![\w)\].])\.{_DIGITS})(?:[eE][+-]?[0-9]+)?\w*)
    |(?P<string>"[^"\n]*")
    |(?P<mark>\.\.\.?|->|\*\*|&&|\|\||[-+*/<>=!]=|[-+*/%@<>=!&|.,:;()\[\]{{}}])
    |(?P<stray>.)""",
    re.VERBOSE | re.DOTALL,
)
_SYNONYMS = {"&&": "&", "||": "|", "...": ".."}


class Token(NamedTuple):
    kind: str  # a keyword or a mark stands for itself
    text: str
    span: Span


def tokens(file: File) -> list[Token]:
    """Ends with one of the kind "end". The parser reports those that are "stray" or "unclosed"."""
    found = []
    for match in _TOKEN.finditer(file.text):
        kind, text = str(match.lastgroup), match[0]
        if kind == "name":
            text = unicodedata.normalize("NFC", text)
        if kind == "mark" or text in KEYWORDS:
            kind = _SYNONYMS.get(text, text)
        if kind != "blank":
            found.append(Token(kind, text, Span(file, *match.span())))
    end = found[-1].span.end if found else 0
    return [*found, Token("end", "", Span(file, end, end))]
