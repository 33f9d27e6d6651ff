"""What has gone wrong in the run, which decides its exit status."""

from __future__ import annotations

import ctypes
import os
from typing import NoReturn

from ricci._base import console
from ricci.tools.cudart.sites import libc

has_failed = ctypes.c_int(0)  # which C reads too
# The code of the first fault on the device. As on a GPU, every later call returns it.
fault = 0

_STDOUT = ctypes.c_void_p.in_dll(libc, "stdout")
_said: set[str] = set()


def flush() -> None:
    """Keeps what the program has printed before what a kernel or the stand-in prints next."""
    libc.fflush(_STDOUT)


def say(message: str) -> None:
    """Prints a message once, however often a loop causes it."""
    if message not in _said:
        _said.add(message)
        flush()
        console.print_error(f"ricci: {message}")


def fail(message: str) -> None:
    has_failed.value = 1
    say(message)


def stop(message: str) -> NoReturn:
    """Ends the process without the program's destructors, which would only make more calls."""
    say(message)
    os._exit(1)
