"""Where in its source the program made a call."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import subprocess

from ricci._base.wording import printable

libc = ctypes.CDLL(None)

_MAX_FRAMES = 64
START_DIRECTORY = os.path.join(os.getcwd(), "")
_NOT_THE_PROGRAMS = re.compile(r"^/usr/(include|lib)/|/tmpxft_[^/]*$")


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("path", ctypes.c_char_p), ("base", ctypes.c_size_t), ("symbol", ctypes.c_size_t * 2))


program_path = ""  # of the shared library that the program was built into
cuda_headers = ""  # their folder


class Site:
    """A call stack, which is turned into a file and a line only if a message needs them."""

    def __init__(self) -> None:
        frames = (ctypes.c_size_t * _MAX_FRAMES)()
        self._frames = tuple(frames[: libc.backtrace(frames, _MAX_FRAMES)])

    def __str__(self) -> str:
        return _line_of(self._frames)


@functools.lru_cache(maxsize=4096)
def _line_of(frames: tuple[int, ...]) -> str:
    """The innermost line that is the program's own, and not in CUDA's or the system's headers."""
    offsets, found = [], _SymbolInfo()
    for frame in frames:
        if libc.dladdr(ctypes.c_size_t(frame), ctypes.byref(found)) and os.fsdecode(found.path) == program_path:
            offsets.append(hex(frame - found.base - 1))  # a return address is just past its call
    if offsets:
        command = ["addr2line", "--inlines", "-e", program_path, *offsets]
        printed = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).stdout
        for path, line in re.findall(r"^(.*):([1-9]\d*)", os.fsdecode(printed), re.MULTILINE):
            if not _NOT_THE_PROGRAMS.search(path) and not os.path.realpath(path).startswith(cuda_headers):
                return f"{printable(path.removeprefix(START_DIRECTORY))}:{line}"
    return "an unknown line"
