"""Looks for NVIDIA's optional libraries and compilers, and names the extra that installs each."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ricci._base import host
from ricci._base.wording import install_command
from ricci.errors import RicciError
from ricci.profiler import libcupti
from ricci.ptx.isa import Version
from ricci.runtime.compiler import nvcc, nvjitlink, nvrtc
from ricci.tools.doctor.report import Check


class _Part(NamedTuple):
    name: str
    purpose: str
    extra: str
    load: Callable[[], object]
    has_cuda_12_extra: bool = False


_PARTS = (
    _Part("NVRTC", "ricci.compile", "nvrtc", nvrtc.load, has_cuda_12_extra=True),
    _Part("nvcc", "whole CUDA programs and host headers", "nvcc", nvcc.load),
    _Part("nvJitLink", "ricci.link", "nvjitlink", lambda: nvjitlink.load("ricci.link")),
    _Part("CUPTI", "profiling a GPU", "cupti", libcupti.open_library, has_cuda_12_extra=True),
)


def check(driver: Version | None) -> Iterator[Check]:
    if host.system() == "macOS":
        yield Check("compilers", "note", "NVIDIA has none for macOS. Build PTX on Linux or Windows, and load it here.")
        return
    for part in _PARTS:
        try:
            part.load()
        except RicciError:
            extra = f"{part.extra}-cu12" if part.has_cuda_12_extra and driver and driver[0] == 12 else part.extra
            yield Check(part.name, "note", f"not found. For {part.purpose}, run {install_command(extra)}.")
        else:
            yield Check(part.name, "ok", f"found, for {part.purpose}")
