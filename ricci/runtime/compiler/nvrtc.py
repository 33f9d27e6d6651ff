"""`Nvrtc`: one copy of the compiler, and its failures as `CompileError`s."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence

from ricci._base import host
from ricci._base.files import open_file
from ricci._base.wording import install_command
from ricci.errors import CompileError
from ricci.ptx.isa import Version, dotted
from ricci.runtime.compiler import cuda_headers, nvrtc_process
from ricci.runtime.compiler.output import Output, excerpt, readable_by_ptxas

_INVALID_OPTION, _COMPILATION_FAILED = 5, 6
_HOST_CODE = re.compile(
    r'host \w+ (?:are|is) not allowed|considered a? ?host|identifier "cuda[A-Z]|namespace "std" has no'
)


class Nvrtc:
    """One copy of the compiler, with the headers that go with it."""

    def __init__(self, path: str, header_directories: Sequence[str]) -> None:
        self._path, self._library = path, ctypes.CDLL(path)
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
        # CUDA 12's libcu++ includes its own "cmath" and the like, and NVRTC would prefer ours if they were in memory.
        inner = [f"{each}/cuda/std/detail/libcxx/include" for each in header_directories]
        self._libcudacxx_names = {
            name for each in inner if os.path.isfile(f"{each}/cmath") for name in os.listdir(each)
        }
        # Patch releases share a version number, but installing one replaces these files and folders.
        self.identity = (self.version, [_stamp(each) for each in (path, *headers)])

    def __str__(self) -> str:
        return f"NVRTC {dotted(self.version)}"

    def compile(
        self, source: str, name: str, options: Sequence[str], headers: Mapping[str, str], expressions: Sequence[str]
    ) -> Output:
        """Compiles `source`. `headers` are in memory, and `expressions` name what to instantiate."""
        subject = f"{expressions[-1]} in {name}" if expressions else name
        # NVRTC 12.9 would start CUDA in the worker, only to reach the driver's cache.
        options = [*options, "--no-cache"] if self.version >= (12, 9) else options
        in_memory = {name: text for name, text in headers.items() if name not in self._libcudacxx_names}
        try:
            with _searched_last({name: text for name, text in headers.items() if name not in in_memory}) as search:
                status, raw_log, ptx, cubin, symbols = nvrtc_process.run(
                    "compile",
                    self._path,
                    _encode(source),
                    os.fsencode(name),
                    list(map(os.fsencode, (*options, *search))),
                    {os.fsencode(header): _encode(text) for header, text in in_memory.items()},
                    list(map(_encode, expressions)),
                )
        except nvrtc_process.Crashed as crash:
            status, printed = crash.args
            raise CompileError(
                f"{self} crashed or was killed on {subject} (exit status {status}). "
                f"Simplify the code, or try another release of NVRTC.\n{excerpt(printed)}"
            ) from None
        log = raw_log.decode("utf-8", "replace").strip()
        if status:
            raise CompileError(f"{self._explain_failure(status, subject, log)}\n{excerpt(log)}", log)
        lowered = dict(zip(expressions, (each.decode("ascii", "replace") for each in symbols), strict=True))
        return Output(readable_by_ptxas(ptx), cubin, lowered, log)

    def _explain_failure(self, status: int, subject: str, log: str) -> str:
        if status == _INVALID_OPTION:
            return f"{self} refuses an option for {subject}. Correct or remove it; NVRTC takes only some of nvcc's."
        if status != _COMPILATION_FAILED:
            return f"{self} failed on {subject} ({self._status_name(status)})."
        remedy = ""
        if "cannot open source file" in log or "could not open source file" in log:
            remedy = " Pass the missing header's directory in include=[...]."
            remedy += " For host code and its headers, such as <vector>, pass compiler='nvcc'."
            if re.search(r'open source file "curand', log):
                wheel = "nvidia-curand-cu12" if self.version[0] == 12 else "nvidia-curand"
                remedy = f" cuRAND's headers are not installed. Run `pip install {wheel}`."
            elif not self.header_directories:
                remedy += f" For CUDA's own headers, run {install_command('nvrtc')}."
        elif _HOST_CODE.search(log):
            remedy = " NVRTC takes device code only. Pass compiler='nvcc', or put host code in #ifndef __CUDACC_RTC__."
        return f"{subject} does not compile with {self}.{remedy}"

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise CompileError(f"{function} failed with {self._status_name(status)}.")

    def _status_name(self, status: int) -> str:
        return str(self._library.nvrtcGetErrorString(status).decode())


@contextlib.contextmanager
def _searched_last(headers: Mapping[str, str]) -> Iterator[list[str]]:
    """Yields the options under which NVRTC finds these headers only where no other file has their name."""
    if not headers:
        yield []
        return
    folder = tempfile.mkdtemp(prefix="ricci-")
    try:
        for name, text in headers.items():
            with open_file(os.path.join(folder, name), "wb") as file:
                file.write(_encode(f'#line 1 "{name}"\n{text}'))
        yield [f"--include-path={folder}"]
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@functools.cache
def load() -> Nvrtc:
    """The NVRTC of NVIDIA's wheels, of conda or of a CUDA toolkit."""
    remedy = f"Run {install_command('nvrtc')}. With a CUDA 12 driver, use the extra nvrtc-cu12."
    with nvrtc_process.no_fork:
        if sys.is_finalizing():
            raise CompileError(
                "NVRTC cannot be loaded while Python shuts down. Call ricci.compile once earlier, or use atexit."
            )
        try:
            pathfinder = host.pathfinder()
            path = os.path.realpath(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
            return Nvrtc(path, cuda_headers.directories(pathfinder, path))
        except (OSError, RuntimeError) as error:
            raise CompileError(f"ricci.compile needs NVRTC, which cannot be loaded. {remedy}") from error


def _stamp(path: str) -> tuple[str, int, int]:
    status = os.stat(path) if os.path.exists(path) else os.lstat(path)
    return path, status.st_size, status.st_mtime_ns


def _encode(text: str) -> bytes:
    return text.encode("utf-8", "replace")
