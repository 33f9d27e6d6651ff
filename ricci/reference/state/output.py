"""Where a kernel's `printf` goes. As on a GPU, a closed or full stdout does not stop the kernel."""

from __future__ import annotations

import codecs
import io
import os
import sys
from typing import TextIO

_Decoder = codecs.getincrementaldecoder("utf-8")


class Output:
    """One launch's output. It decodes incrementally, because two calls may each print part of a character."""

    def __init__(self) -> None:
        self.is_muted = False
        self._decoder: codecs.IncrementalDecoder | None = None

    def write(self, data: bytes, is_last: bool = False) -> None:
        stream, is_real = sys.stdout, sys.stdout is sys.__stdout__
        if stream is None or self.is_muted:
            return
        try:
            if is_real:
                _write_to_file(stream, data)
            elif isinstance(stream, io.BufferedIOBase | io.RawIOBase):
                stream.write(data)
            else:
                self._decoder = self._decoder or _Decoder("backslashreplace")
                _write_text(stream, self._decoder.decode(data, is_last))
        except ValueError:  # closed
            pass
        except OSError as error:
            if error.errno is None:  # not from the operating system: a signal handler's TimeoutError, for example
                raise

    def finish(self) -> None:
        if self._decoder and self._decoder.getstate()[0]:
            self.write(b"", is_last=True)


def _write_text(stream: TextIO, text: str) -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    data = text.encode(encoding, "backslashreplace")
    try:
        stream.write(data.decode(encoding))
    except RuntimeError as error:
        _require_reentry(error)
        _write_to_file(stream, data)


def _write_to_file(stream: TextIO, data: bytes) -> None:
    """Writes the raw bytes, as a GPU does. They bypass Python's buffer, which a forked child would flush again."""
    try:
        stream.flush()
    except RuntimeError as error:
        _require_reentry(error)
    while data:
        data = data[os.write(stream.fileno(), data) :]


def _require_reentry(error: RuntimeError) -> None:
    """Raises `error`, unless it only says that a signal handler interrupted a write to the same buffer."""
    if "reentrant call" not in str(error):
        raise error
