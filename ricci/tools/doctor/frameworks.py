"""Finds the CUDA release of each installed framework, without importing any."""

from __future__ import annotations

import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from ricci.ptx.isa import Version, dotted
from ricci.tools.doctor.report import Check

_FIRST_DRIVER_BRANCH = {12: 525, 13: 580}
_NAMED_BY_MAJOR = {"CuPy": "cupy-cuda{}x", "JAX": "jax-cuda{}-plugin"}


def installed() -> Iterator[tuple[str, tuple[int, ...]]]:
    """(framework and version, its CUDA release), where the release may be only a major number."""
    if torch := _distribution("torch"):
        path = Path(str(torch.locate_file("torch/version.py")))
        text = path.read_text(errors="replace") if path.is_file() else ""
        if cuda := re.search(r"^cuda\b.*= *['\"](\d+)\.(\d+)", text, re.MULTILINE):
            yield f"PyTorch {torch.version}", (int(cuda[1]), int(cuda[2]))
    for framework, pattern in _NAMED_BY_MAJOR.items():
        for major in range(11, 16):
            if found := _distribution(pattern.format(major)):
                yield f"{framework} {found.version}", (major,)


def check(driver: Version) -> Iterator[Check]:
    for framework, cuda in installed():
        built = f"built for CUDA {'.'.join(map(str, cuda))}"
        if cuda[0] > driver[0]:
            branch = _FIRST_DRIVER_BRANCH.get(cuda[0])
            yield Check(
                framework,
                "warning",
                f"{built}, and this driver (CUDA {dotted(driver)}) is too old for it. Update the driver"
                f"{f' to release {branch} or newer' if branch else ''}, or install its CUDA {driver[0]} build.",
            )
        elif cuda > driver:
            yield Check(
                framework,
                "warning",
                f"{built}, newer than this driver (CUDA {dotted(driver)}). Its prebuilt kernels run, but the "
                "driver is too old for its PTX. Update the driver if you see error 222.",
            )
        else:
            yield Check(framework, "ok", built)


def _distribution(name: str) -> metadata.Distribution | None:
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return None
