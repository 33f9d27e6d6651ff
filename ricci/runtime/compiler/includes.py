"""Finds the user's headers that a source may include, without running the preprocessor.

The scan errs on the side of too many: it ignores `#if`, and reads every file that a name could mean.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from ricci._base.encoding import decode
from ricci._base.files import open_file
from ricci.errors import CompileError

_GAP = r"(?:[^\S\n]|/\*(?:[^*]|\*(?!/))*\*/)*"
_INCLUDE = re.compile(
    rf"(?:(?:^|\*/)[^\S\n]*(?:#|%:){_GAP}(?:include|include_next|import|embed)\b|__has_include(?:_next)?{_GAP}\()"
    rf'{_GAP}(?:"([^"\n\0]*)"|<([^>\n\0]*)>)?',
    re.MULTILINE,
)
_CONTINUATION = re.compile(r"\\[ \t]*\n")
_LONE_RETURN = re.compile(rb"\r(?!\n)")  # which NVRTC does not take for the end of a line
CLOCK = re.compile(r"__(?:DATE|TIME|TIMESTAMP)__")
_UNSPELLABLE = re.compile('["\r\n\udc80-\udcff]')  # in an #include


def plain(text: str) -> str:
    """Text with LF line ends, and without a byte order mark or a terminator."""
    return text.lstrip("\ufeff").rstrip("\0").replace("\r\n", "\n").replace("\r", "\n")


class Scan:
    """The headers reached from one source.

    `system_names` are the files and folders that CUDA's own headers may include. One of the same name in the user's
    `directories` would take its place, so those are scanned too.
    """

    def __init__(
        self,
        source: str,
        source_directory: str,
        directories: Sequence[str],
        pre_includes: Sequence[str],
        system_names: Collection[str],
    ) -> None:
        self.is_cacheable = True  # whether the result depends on nothing but these files
        self.texts: dict[str, str] = {}
        self.candidates: dict[str, set[str]] = {}  # the files that each included name may be
        self._source_directory = source_directory
        self._directories = directories
        self._digests: dict[str, str] = {}
        self._need_transcoding: set[str] = set()
        self._pending = [(source, source_directory)]
        for name in pre_includes:
            self._find(name, [os.getcwd(), source_directory, *directories])
        for directory in directories:
            for name in _files_under(directory, system_names):
                self._find(name, [directory])
        while self._pending:
            self._follow(*self._pending.pop())

    @property
    def fingerprint(self) -> str:
        found = sorted((name, sorted(paths)) for name, paths in self.candidates.items())
        return hashlib.sha256(ascii((found, sorted(self._digests.items()))).encode()).hexdigest()

    def containing(self, word: str) -> dict[str, str]:
        return {path: text for path, text in self.texts.items() if word in text}

    def stand_ins(self, edited: Mapping[str, str]) -> dict[str, str]:
        """In-memory headers for those `edited`, and for those that NVRTC cannot read, such as UTF-16."""
        texts, replaced = self.texts | dict(edited), self._need_transcoding.union(edited)
        # A path that #include cannot spell needs an alias. Its neighbours do too, as an alias has no directory.
        renames = any(map(_UNSPELLABLE.search, replaced))
        headers = {}
        for name, paths in self.candidates.items():
            path, *others = paths
            is_renamed = renames and any(map(_UNSPELLABLE.search, paths))
            if is_renamed and others:
                raise CompileError(
                    f"{min(replaced)!r} is not plain UTF-8, and with such a path NVRTC cannot be told "
                    f"which of several files {name!r} means. Save the headers as UTF-8 without a byte order mark."
                )
            if is_renamed:
                alias = f"ricci-{hashlib.sha256(os.fsencode(path)).hexdigest()}.h"
                literal = "".join(f"\\{byte:03o}" for byte in os.fsencode(path))
                headers[name] = f'#include "{alias}"\n'
                headers[alias] = f'#line 1 "{literal}"\n{texts[path]}'
            elif path in replaced and not others:
                headers[name] = f'#include "{path}"\n'
                headers[path] = texts[path]
        return headers

    def _follow(self, text: str, directory: str) -> None:
        text = _CONTINUATION.sub("", text)
        if CLOCK.search(text):
            self.is_cacheable = False
        for quoted, bracketed in _INCLUDE.findall(text):
            if quoted:
                self._find(quoted, [directory, self._source_directory, *self._directories])
            elif bracketed:
                self._find(bracketed, [os.sep] if os.path.isabs(bracketed) else self._directories)
            else:
                self.is_cacheable = False

    def _find(self, name: str, directories: Sequence[str]) -> None:
        for directory in directories:
            # NVRTC also takes Windows' separators.
            for spelling in dict.fromkeys((name, name.replace("\\", "/"))):
                path = os.path.join(directory, spelling)
                if os.path.isfile(path):
                    self.candidates.setdefault(name, set()).add(self._read(path))

    def _read(self, spelled_path: str) -> str:
        # A linked header looks for its own includes beside the link, so only the directory is resolved.
        directory, name = os.path.split(spelled_path)
        directory = os.path.realpath(directory)
        path = os.path.join(directory, name)
        if path not in self.texts:
            try:
                with open_file(path, "rb") as file:
                    data = file.read()
            except OSError:
                data, self.is_cacheable = b"", False
            self.texts[path] = plain(decode(data))
            self._digests[path] = hashlib.sha256(data).hexdigest()
            if json.detect_encoding(data) != "utf-8" or _LONE_RETURN.search(data):
                self._need_transcoding.add(path)
            self._pending.append((self.texts[path], directory))
        return path


def _files_under(directory: str, names: Collection[str]) -> Iterator[str]:
    """The files among `names` in `directory`, and the headers inside any of `names` that are folders."""
    for name in names:
        path = os.path.join(directory, name)
        if os.path.isfile(path):
            yield name
            continue
        for folder, _, files in os.walk(path):
            for file in files:
                if os.path.splitext(file)[1] in ("", ".h", ".hpp", ".cuh", ".inl"):
                    yield os.path.relpath(os.path.join(folder, file), directory)
