"""Finds and opens the NVIDIA driver library."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

from ricci._base import host, settings
from ricci.errors import DriverNotFound

# Never plain libcuda.so: that name usually finds the toolkit's stub.
NAMES = {
    "Linux": ("libcuda.so.1",),
    "WSL": ("libcuda.so.1", "/usr/lib/wsl/lib/libcuda.so.1"),
    "Windows": ("nvcuda.dll",),
    "macOS": (),
}[host.system()]


class Opened(NamedTuple):
    path: str
    get_proc_address: int


def open_library() -> Opened | None:
    """Opens the driver. Returns None where none is installed, and raises if one is but is unusable."""
    chosen = settings.libcuda()
    for name in (chosen,) if chosen else NAMES:
        try:
            library = ctypes.CDLL(name)
        except OSError as error:
            if chosen:
                raise DriverNotFound(
                    f"{settings.LIBCUDA} names {chosen}, which cannot be opened: {error}. Correct it or unset it."
                ) from None
            if isinstance(error, FileNotFoundError) or str(error).startswith(f"{name}: cannot open shared"):
                continue
            raise DriverNotFound(
                f"The NVIDIA driver library {name} cannot be opened: {error}. Reinstall the driver."
            ) from None
        return _entry_point(library, name)
    return None


def missing_driver() -> DriverNotFound:
    """The error for a machine with no driver."""
    system = host.system()
    if system == "macOS":
        return DriverNotFound("No NVIDIA driver exists for macOS. To use a GPU, use Linux or Windows.")
    remedy = "Install NVIDIA's driver, release 525 or newer."
    if host.is_container():
        remedy = "This is a container: if its host has a GPU, start it with --gpus all."
    elif system == "WSL":
        remedy = "This is WSL: use WSL 2, and install NVIDIA's driver in Windows, release 525 or newer, but none here."
    return DriverNotFound(f"No NVIDIA driver is installed ({NAMES[0]} was not found). {remedy}")


def _entry_point(library: ctypes.CDLL, name: str) -> Opened:
    if not hasattr(library, "cuInit"):
        raise DriverNotFound(f"{name} is not an NVIDIA driver library. Correct {settings.LIBCUDA}, or unset it.")
    if not hasattr(library, "cuGetProcAddress_v2"):
        version = ctypes.c_int(0)
        known = hasattr(library, "cuDriverGetVersion") and not library.cuDriverGetVersion(ctypes.byref(version))
        release = f"CUDA {version.value // 1000}.{version.value % 1000 // 10}" if known else "an older CUDA"
        raise DriverNotFound(
            f"The driver {name} supports only {release}, and Ricci needs CUDA 12.0. "
            "Update the driver to release 525 or newer.",
            35,
            "CUDA_ERROR_INSUFFICIENT_DRIVER",
        )
    address = ctypes.cast(library.cuGetProcAddress_v2, ctypes.c_void_p).value or 0
    return Opened(_mapped_file(address) or name, address)


def _mapped_file(address: int) -> str | None:
    """The file that the loader really picked, which the search path decides."""
    try:
        with open("/proc/self/maps", errors="replace") as maps:
            for line in maps:
                span, *rest = line.rstrip("\n").split(maxsplit=5)
                start, end = (int(bound, 16) for bound in span.split("-"))
                if start <= address < end and len(rest) == 5:
                    return rest[4]
    except OSError:
        pass
    return None
