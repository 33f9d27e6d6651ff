"""Finds and opens libcupti."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import os

from ricci._base import settings
from ricci._base.wording import install_command
from ricci.errors import RicciError

_NAMES = ("libcupti.so.13", "libcupti.so.12")


def open_library() -> ctypes.CDLL:
    chosen = settings.libcupti()
    if not chosen:
        return _already_loaded() or _installed()
    try:
        library = ctypes.CDLL(chosen)
    except OSError as error:
        raise RicciError(
            f"{settings.LIBCUPTI} names {chosen}, which cannot be opened: {error}. Correct it or unset it."
        ) from None
    if not hasattr(library, "cuptiActivityGetNextRecord"):
        raise RicciError(
            f"{settings.LIBCUPTI} names {chosen}, which is not CUPTI. Point it at {_NAMES[0]} or unset it."
        )
    return library


def _already_loaded() -> ctypes.CDLL | None:
    """Such as PyTorch's. Two copies would compete for the driver."""
    for name in _NAMES if hasattr(os, "RTLD_NOLOAD") else ():
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name, mode=os.RTLD_NOLOAD)
    return None


def _installed() -> ctypes.CDLL:
    # Old releases of pathfinder refuse the name, with either of the last two.
    with contextlib.suppress(ImportError, OSError, RuntimeError, ValueError):
        return ctypes.CDLL(importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cupti").abs_path)
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    for folder in ("", f"{toolkit}/extras/CUPTI/lib64/", f"{toolkit}/lib64/"):
        for name in _NAMES:
            with contextlib.suppress(OSError):
                return ctypes.CDLL(folder + name)
    raise RicciError(
        f"Profiling a GPU needs CUPTI, which was not found. Install it with {install_command('cupti')}. "
        "With a CUDA 12 driver, the extra is cupti-cu12."
    )
