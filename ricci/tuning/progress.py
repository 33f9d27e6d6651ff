"""Shows how far tuning has come, on standard error."""

from __future__ import annotations

import contextlib
import sys
import time

_LOG_SECONDS = 5  # between lines, where they cannot be overwritten


class Progress:
    def __init__(self, subject: str) -> None:
        self._subject, self._width, self._due = subject, 0, 0.0
        self._is_terminal = bool(sys.stderr and sys.stderr.isatty())

    def show(self, state: str) -> None:
        if self._is_terminal or time.monotonic() >= self._due:
            self._write(state, "\r" if self._is_terminal else "\n")
            self._due = time.monotonic() + _LOG_SECONDS

    def end(self, state: str) -> None:
        self._write(state, "\n")

    def _write(self, state: str, end: str) -> None:
        line = f"Tuning {self._subject}: {state}"
        with contextlib.suppress(AttributeError, OSError, ValueError):  # there may be no standard error
            sys.stderr.write(line.ljust(self._width) + end)
            sys.stderr.flush()
        self._width = len(line) if self._is_terminal else 0
