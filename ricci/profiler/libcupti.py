"""Opens libcupti."""

from __future__ import annotations

import ctypes

from ricci._base import host, settings
from ricci._base.wording import install_command
from ricci.errors import RicciError


def open_library() -> ctypes.CDLL:
    chosen = settings.libcupti()
    if not chosen:
        return _installed()
    try:
        library = ctypes.CDLL(chosen)
    except OSError as error:
        raise RicciError(
            f"{settings.LIBCUPTI} names {chosen}, which cannot be opened: {error}. Correct it or unset it."
        ) from None
    if not hasattr(library, "cuptiActivityGetNextRecord"):
        raise RicciError(
            f"{settings.LIBCUPTI} names {chosen}, which is not CUPTI. Point it at libcupti.so.13 or unset it."
        )
    return library


def _installed() -> ctypes.CDLL:
    """Pathfinder prefers a copy that is already loaded, such as PyTorch's. Two would compete for the driver."""
    try:
        return ctypes.CDLL(host.pathfinder().load_nvidia_dynamic_lib("cupti").abs_path)
    except (OSError, RuntimeError) as error:
        raise RicciError(
            f"Profiling a GPU needs CUPTI, which was not found. Install it with {install_command('cupti')}. "
            "With a CUDA 12 driver, the extra is cupti-cu12."
        ) from error
