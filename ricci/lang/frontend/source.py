"""Source files, and places in them."""

from __future__ import annotations

import bisect
import functools
import re
from pathlib import Path
from typing import NamedTuple

from ricci._base.encoding import decode
from ricci.lang.frontend import limits


class File:
    def __init__(self, name: str, text: str, directory: Path) -> None:
        self.name, self.directory = name, directory
        self.text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")

    @functools.cached_property
    def line_starts(self) -> list[int]:
        return [0, *(found.end() for found in re.finditer("\n", self.text))]


class Span(NamedTuple):
    file: File
    start: int
    end: int

    @property
    def line(self) -> int:
        return bisect.bisect_right(self.file.line_starts, self.start)

    @property
    def column(self) -> int:
        return self.start - self.file.line_starts[self.line - 1] + 1

    @property
    def line_text(self) -> str:
        end = self.file.text.find("\n", self.start)
        return self.file.text[self.start - self.column + 1 : end if end >= 0 else None]

    def to(self, last: Span) -> Span:
        return Span(self.file, self.start, last.end)

    def __str__(self) -> str:
        return f"{self.file.name}:{self.line}:{self.column}"


class Unreadable(Exception):
    """Says why."""


def read(path: Path) -> File:
    try:
        if not path.is_file():  # reading a pipe could wait for ever
            raise Unreadable("it is not a file" if path.exists() else "there is no such file")
        with path.open("rb") as stream:
            data = stream.read(4 * limits.SOURCE_BYTES + 8)  # over the limit in any encoding
    except (OSError, ValueError) as error:
        raise Unreadable(str(getattr(error, "strerror", None) or error).lower()) from None
    return File(str(path), decode(data), path.parent)
