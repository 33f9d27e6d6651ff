"""`NvJitLink`: NVIDIA's linker, which makes one cubin of PTX and of relocatable machine code."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import re
from collections.abc import Sequence

from ricci._base import cache, host
from ricci._base.wording import install_command
from ricci.errors import CompileError, PtxError
from ricci.ptx import binary, demangling
from ricci.ptx.image import Image
from ricci.ptx.isa import Version, dotted
from ricci.runtime.compiler import nvrtc_process, output

_INPUT_TYPES = {"cubin": 1, "PTX": 2, "fatbin": 4}


class NvJitLink:
    def __init__(self, path: str) -> None:
        self._path = path
        major, minor = ctypes.c_uint(), ctypes.c_uint()
        ctypes.CDLL(path).nvJitLinkVersion(ctypes.byref(major), ctypes.byref(minor))
        self.version: Version = (major.value, minor.value)

    def __str__(self) -> str:
        return f"nvJitLink {dotted(self.version)}"

    def link(self, modules: Sequence[tuple[Image, str]], target: str) -> Image:
        """One cubin from these, each with its name."""
        digests = [hashlib.sha256(image.data).hexdigest() for image, _ in modules]
        key = cache.key_of("link", self._path, os.stat(self._path).st_mtime_ns, target, digests)
        if not (cubin := cache.read(key)):
            cache.write(key, cubin := self._run(modules, target))
        return binary.read_cubin(cubin)

    def _run(self, modules: Sequence[tuple[Image, str]], target: str) -> bytes:
        inputs = [(_INPUT_TYPES[image.format], image.data, os.fsencode(name)) for image, name in modules]
        try:
            options = [f"-arch={target}".encode(), b"-lineinfo"]
            status, raw_log, _, cubin, _ = nvrtc_process.run("link", self._path, options, inputs)
        except nvrtc_process.Crashed as crash:
            status, raw_log = -1, f"It crashed or was killed (exit status {crash.args[0]}).".encode()
        log = re.sub(
            r"\b_Z\w+", lambda each: demangling.spelled_out(each[0]) or each[0], raw_log.decode("utf-8", "replace")
        )
        if status:
            raise PtxError(
                f"{self} cannot link this for {target}. Each symbol needs one definition, and a cubin must be built "
                f"for that target with -rdc=true.\n{output.excerpt(log.strip())}",
                200,
                "CUDA_ERROR_INVALID_IMAGE",
                log,
            )
        return cubin


@functools.cache
def find() -> NvJitLink | None:
    """The nvJitLink of NVIDIA's wheels, of conda or of a CUDA toolkit, from release 12.3 on."""
    with nvrtc_process.no_fork:
        try:
            path = host.pathfinder().load_nvidia_dynamic_lib("nvJitLink").abs_path
            return NvJitLink(os.path.realpath(path))
        except (OSError, RuntimeError, AttributeError):
            return None


def load(purpose: str) -> NvJitLink:
    if (linker := find()) is None:
        raise CompileError(f"{purpose} needs nvJitLink, which cannot be loaded. Run {install_command('nvjitlink')}.")
    return linker
