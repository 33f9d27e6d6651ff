"""The headers that nvcc's preprocessor has read, and whether it would read the same again."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ricci._base.encoding import decode
from ricci.ptx.text import without_comments
from ricci.runtime.compiler import includes

_ENTERED = re.compile(rb'^# 1 "((?:[^"\\\n]|\\.)*)" 1\b', re.MULTILINE)
_ESCAPE = re.compile(rb"\\(.)")
_PROBED = re.compile(r'__has_include\w*\s*\(\s*[<"]([^>"\n]+)')


class Dependencies(NamedTuple):
    paths: list[str]
    probed: list[str]  # the names that `__has_include` asks for, which need not exist
    reads_clock: bool

    def have_changed_since(self, nanoseconds: int) -> bool:
        try:
            return any(os.stat(each).st_ctime_ns >= nanoseconds for each in self.paths)
        except OSError:
            return True


def entered(preprocessed: bytes) -> Iterator[str]:
    """The files that the line markers name."""
    return map(unescaped, dict.fromkeys(_ENTERED.findall(preprocessed)))


def unescaped(path: bytes) -> str:
    """The path in a line marker."""
    return os.fsdecode(_ESCAPE.sub(lambda match: b"\n" if match[1] == b"n" else match[1], path))


def of(paths: list[str], source: str) -> Dependencies:
    texts = [source, *(decode(_contents(each) or b"") for each in paths)]
    probed = sorted({name for each in texts for name in _PROBED.findall(each)})
    reads_clock = any(includes.CLOCK.search(each) and includes.CLOCK.search(without_comments(each)) for each in texts)
    return Dependencies(paths, probed, reads_clock)


class Snapshot:
    """The headers' contents now, and the names of all files in the user's `directories` that could take their place.

    `context` is whatever else decides which files are read.
    """

    def __init__(self, found: Dependencies, directories: Sequence[str], toolkit: str, context: object) -> None:
        self.is_cacheable = not found.reads_clock
        self._users: dict[str, bytes] = {}
        cudas_own = tuple(f"{toolkit}/{each}/" for each in ("bin", "include", "targets"))  # `toolkit` may be /usr
        digest = hashlib.sha256(ascii(context).encode())
        for path in found.paths:
            data = _contents(path)
            digest.update(os.fsencode(path) + (b"\0" if data is None else hashlib.sha256(data).digest()))
            if data and not path.startswith(cudas_own):
                self._users[path] = data
        # A name in quotes is also looked for beside the header that has it.
        folders = {*directories, *(os.path.dirname(each) for each in found.paths if each.startswith((*directories,)))}
        names = {part for each in (*found.paths, *found.probed) for part in each.split("/")}
        seen: set[str] = set()
        digest.update(ascii([path for each in sorted(folders) for path in _files_named(each, names, seen)]).encode())
        self.fingerprint = digest.hexdigest()

    def containing(self, word: str) -> dict[str, str]:
        return {path: includes.plain(decode(data)) for path, data in self._users.items() if word.encode() in data}


def _contents(path: str) -> bytes | None:
    with contextlib.suppress(OSError):
        return Path(path).read_bytes()
    return None


def _files_named(folder: str, names: Collection[str], seen: set[str]) -> Iterator[str]:
    """The files under `folder` whose paths from there are made of `names`."""
    if (real := os.path.realpath(folder)) in seen:
        return
    seen.add(real)
    with contextlib.suppress(OSError):
        for name in sorted(each for each in os.listdir(real) if each in names):
            if os.path.isdir(path := os.path.join(real, name)):
                yield from _files_named(path, names, seen)
            else:
                yield path
