"""Finds the CUDA headers that go with a copy of NVRTC."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any


def directories(pathfinder: Any, library: str) -> list[str]:
    # Headers beside the library come first: they are of its release, whatever else is installed.
    root = os.path.dirname(os.path.dirname(library))
    runtime = _first_with("cuda_fp16.h", f"{root}/include", f"{root}/../cuda_runtime/include")
    runtime = runtime or _ask_pathfinder(pathfinder, "cudart")
    if runtime is None:
        return []
    cccl = _first_with("cuda/std", f"{runtime}/cccl", runtime, f"{root}/../cuda_cccl/include")
    cccl = cccl or _ask_pathfinder(pathfinder, "cccl")
    # mma.h needs crt/. CUDA 12's wheels keep it with the compiler, and PyTorch's wheels leave it to the toolkit.
    crt = _first_with("crt", runtime, f"{root}/../cuda_nvcc/include", *([cccl, f"{cccl}/.."] if cccl else []))
    curand = _first_with("curand_kernel.h", runtime, f"{root}/../curand/include") or _ask_pathfinder(
        pathfinder, "curand"
    )
    return list(dict.fromkeys(filter(None, (runtime, cccl, crt, curand))))


def _first_with(name: str, *candidates: str) -> str | None:
    return next((os.path.realpath(each) for each in candidates if os.path.exists(f"{each}/{name}")), None)


def _ask_pathfinder(pathfinder: Any, package: str) -> str | None:
    if getattr(sys, "frozen", False):  # as its last resort it starts `sys.executable`, which is then the application
        return None
    with contextlib.suppress(OSError, RuntimeError):
        if found := pathfinder.find_nvidia_header_directory(package):
            return os.path.realpath(str(found))
    return None
