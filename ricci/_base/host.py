"""What kind of machine this is, for advice that depends on it."""

from __future__ import annotations

import os
import platform
import sys
from typing import Any

from ricci._base.lazy import imported


def system() -> str:
    """One of "Linux", "WSL", "Windows" and "macOS"."""
    if sys.platform == "linux":
        return "WSL" if "microsoft" in platform.release().lower() else "Linux"
    return "Windows" if sys.platform == "win32" else "macOS"


def is_container() -> bool:
    marks = ("/.dockerenv", "/run/.containerenv", "/.singularity.d")  # Docker, Podman and Apptainer
    return sys.platform == "linux" and ("KUBERNETES_SERVICE_HOST" in os.environ or any(map(os.path.exists, marks)))


def pathfinder() -> Any:
    """NVIDIA's finder of its own libraries. Like its searches, this raises a RuntimeError if there can be none."""
    if system() == "macOS":
        raise RuntimeError("NVIDIA has no CUDA for macOS.")
    return imported("cuda.pathfinder")
