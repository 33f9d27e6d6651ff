"""What the commands print, on standard streams that may be closed, full or replaced."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any, TextIO

from ricci.errors import RicciError


class OutputError(RicciError):
    """Standard output took no more text."""

    def __init__(self, cause: OSError | None) -> None:
        reason = "it is closed, or takes no text" if cause is None else cause.strerror or str(cause)
        super().__init__(f"Cannot write to standard output: {reason}. Send it somewhere else.")
        self.was_closed = cause is None
        self.is_broken_pipe = isinstance(cause, BrokenPipeError)  # as after `| head`, which needs no message


def print_result(text: str) -> None:
    """Prints a command's result."""
    write(sys.stdout, f"{text}\n")


def print_error(text: object) -> None:
    """Prints on standard error. A failure is ignored, since there is nowhere left to report it."""
    with contextlib.suppress(OutputError):
        write(getattr(sys, "stderr", None), f"{text}\n")


def flush(stream: Any) -> None:
    """Flushes a stream that the user's script may have closed or replaced."""
    try:
        stream.flush()
    except OSError as error:
        _discard_buffer(stream)
        raise OutputError(error) from None
    except (AttributeError, ValueError):  # It has no buffer, or is closed.
        pass


def write(stream: TextIO | None, text: str) -> None:
    if stream is None:
        raise OutputError(None)
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    except OSError as error:
        _discard_buffer(stream)
        raise OutputError(error) from None
    except (TypeError, ValueError):  # It is binary, closed or detached.
        raise OutputError(None) from None
    flush(stream)


def _discard_buffer(stream: TextIO) -> None:
    """Points a failed stream at the null device. Otherwise Python's flush at exit would fail too, and print that."""
    with contextlib.suppress(AttributeError, OSError):
        descriptor, null = stream.fileno(), os.open(os.devnull, os.O_WRONLY)
        if null != descriptor:  # They are equal if the stream's own had been closed under it.
            os.dup2(null, descriptor)
            os.close(null)
