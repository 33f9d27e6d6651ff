"""Finds NVRTC and the toolkit's headers, and calls NVRTC through ctypes."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ricci.errors import CompileError
from ricci.ptx.isa import Version, dotted

_INVALID_OPTION, _COMPILATION_FAILED = 5, 6
_QUOTED_LINES = 60


class Output(NamedTuple):
    ptx: bytes
    cubin: bytes  # empty unless the target was a real architecture
    lowered: dict[str, str]  # the symbol for each name expression


def install_command(extra: str) -> str:
    return f'`pip install "/path/to/checkout[{extra}]"`, with the path of your copy of Ricci'


class Nvrtc:
    """One copy of the compiler, with the headers that go with it."""

    def __init__(self, path: str, header_directories: Sequence[str]) -> None:
        self._library = ctypes.CDLL(path)
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self._call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
        architectures = (ctypes.c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", architectures)
        self.version: Version = (major.value, minor.value)
        self.architectures: list[int] = sorted(architectures)
        self.header_directories = tuple(header_directories)
        headers = [os.path.join(each, name) for each in header_directories for name in sorted(os.listdir(each))]
        self.header_names = frozenset(map(os.path.basename, headers))
        # Patch releases share a version number, but installing one replaces these files and folders.
        self.identity = (self.version, [_stamp(each) for each in (path, *headers)])

    def __str__(self) -> str:
        return f"NVRTC {dotted(self.version)}"

    def compile(
        self, source: str, name: str, options: Sequence[str], headers: Mapping[str, str], expressions: Sequence[str]
    ) -> Output:
        """Compiles `source`. `headers` are in memory, and `expressions` name what to instantiate."""
        program = ctypes.c_void_p()
        contents = _strings(map(_encode, headers.values())), _strings(map(os.fsencode, headers))
        self._call(
            "nvrtcCreateProgram", ctypes.byref(program), _encode(source), os.fsencode(name), len(headers), *contents
        )
        try:
            for expression in expressions:
                self._call("nvrtcAddNameExpression", program, _encode(expression))
            status = self._library.nvrtcCompileProgram(program, len(options), _strings(map(os.fsencode, options)))
            if status:
                log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode("utf-8", "replace").strip()
                subject = f"{expressions[-1]} in {name}" if expressions else name
                raise CompileError(f"{self._verdict(status, subject, log)}\n{_excerpt(log)}", log)
            lowered = {expression: self._lowered(program, expression) for expression in expressions}
            return Output(self._fetch(program, "PTX").rstrip(b"\0"), self._fetch(program, "CUBIN"), lowered)
        finally:
            self._library.nvrtcDestroyProgram(ctypes.byref(program))

    def _verdict(self, status: int, subject: str, log: str) -> str:
        if status == _INVALID_OPTION:
            return f"{self} refuses an option for {subject}. Correct or remove it; NVRTC takes only some of nvcc's."
        if status != _COMPILATION_FAILED:
            return f"{self} failed on {subject} ({self._status_name(status)})."
        remedy = ""
        if "cannot open source file" in log or "could not open source file" in log:
            remedy = " Pass the missing header's directory in include=[...], or remove it if only host code needs it."
            if not self.header_directories:
                remedy += f" For CUDA's own headers, run {install_command('nvrtc')}."
        elif "host functions are not allowed" in log:
            remedy = " NVRTC takes device code only: put host code inside #ifndef __CUDACC_RTC__."
        return f"{subject} does not compile with {self}.{remedy}"

    def _fetch(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        if size.value:
            self._call(f"nvrtcGet{what}", program, buffer)
        return buffer.raw

    def _lowered(self, program: ctypes.c_void_p, expression: str) -> str:
        symbol = ctypes.c_char_p()
        self._call("nvrtcGetLoweredName", program, _encode(expression), ctypes.byref(symbol))
        return (symbol.value or b"").decode("ascii", "replace")

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise CompileError(f"{function} failed with {self._status_name(status)}.")

    def _status_name(self, status: int) -> str:
        return str(self._library.nvrtcGetErrorString(status).decode())


@functools.cache
def load() -> Nvrtc:
    """The NVRTC of NVIDIA's wheels, of conda or of a CUDA toolkit."""
    remedy = f"Run {install_command('nvrtc')}. With a CUDA 12 driver, use the extra nvrtc-cu12."
    try:
        pathfinder = importlib.import_module("cuda.pathfinder")
    except ImportError:
        raise CompileError(f"ricci.compile needs cuda-pathfinder to find NVRTC, and it is missing. {remedy}") from None
    try:
        path = os.path.realpath(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
        return Nvrtc(path, _header_directories(pathfinder, path))
    except (OSError, RuntimeError) as error:
        raise CompileError(f"ricci.compile needs NVRTC, which cannot be loaded. {remedy}") from error


def _header_directories(pathfinder: Any, library: str) -> list[str]:
    # Headers beside the library come first: they are of its release, whatever else is installed.
    root = os.path.dirname(os.path.dirname(library))
    runtime = _first_with("cuda_fp16.h", f"{root}/include", f"{root}/../cuda_runtime/include")
    runtime = runtime or _ask(pathfinder, "cudart")
    if runtime is None:
        return []
    cccl = _first_with("cuda/std", f"{runtime}/cccl", runtime, f"{root}/../cuda_cccl/include")
    cccl = cccl or _ask(pathfinder, "cccl")
    # mma.h needs crt/. CUDA 12's wheels keep it with the compiler, and PyTorch's wheels leave it to the toolkit.
    crt = _first_with("crt", runtime, f"{root}/../cuda_nvcc/include", *([cccl, f"{cccl}/.."] if cccl else []))
    return list(dict.fromkeys(filter(None, (runtime, cccl, crt))))


def _first_with(name: str, *directories: str) -> str | None:
    return next((os.path.realpath(each) for each in directories if os.path.exists(f"{each}/{name}")), None)


def _ask(pathfinder: Any, package: str) -> str | None:
    # Before 1.2.3, pathfinder finds no headers.
    with contextlib.suppress(AttributeError, RuntimeError):
        if found := pathfinder.find_nvidia_header_directory(package):
            return os.path.realpath(str(found))
    return None


def _excerpt(log: str) -> str:
    lines = log.splitlines()
    if len(lines) <= _QUOTED_LINES:
        return log
    # Warnings must not crowd out the first error.
    first = next((index for index, line in enumerate(lines) if re.search(r"\berror\b[^:]*:", line)), 0)
    return "\n".join([*lines[first : first + _QUOTED_LINES], f"The error's `log` has all {len(lines):,} lines."])


def _stamp(path: str) -> tuple[str, int, int]:
    status = os.stat(path) if os.path.exists(path) else os.lstat(path)
    return path, status.st_size, status.st_mtime_ns


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "replace")


def _strings(items: Iterable[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    listed = list(items)
    return (ctypes.c_char_p * len(listed))(*listed)
