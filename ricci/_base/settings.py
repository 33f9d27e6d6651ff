"""Every RICCI_* environment variable. Each is read at each use, but for RICCI_SYNC. An empty one counts as unset."""

from __future__ import annotations

from os import environ

from ricci.errors import ArgumentError

DEVICE = "RICCI_DEVICE"
CACHE_DIR = "RICCI_CACHE_DIR"
LIBCUDA = "RICCI_LIBCUDA"
LIBCUPTI = "RICCI_LIBCUPTI"
SYNC = "RICCI_SYNC"
SANITIZE = "RICCI_SANITIZE"
TRITON_CONFIGS = "RICCI_TRITON_CONFIGS"
WORKERS = "RICCI_WORKERS"

# Read once, so that a launch only tests a flag.
waits_after_each_launch = environ.get(SYNC, "0") not in ("", "0")


def device() -> str:
    """The kind of device to use by default: "cpu" or one such as "cpu:sm_86", "cuda", or "" to let Ricci choose."""
    kind = environ.get(DEVICE, "").strip().lower()
    if kind not in ("", "cpu", "cuda") and not kind.startswith("cpu:"):
        raise ArgumentError(f"{DEVICE} is {kind!r}. Set it to cpu or cuda, or unset it.")
    return kind


def sanitizes() -> bool:
    return environ.get(SANITIZE, "0") not in ("", "0")


def cache_dir() -> str | None:
    return environ.get(CACHE_DIR) or None


def libcuda() -> str | None:
    return environ.get(LIBCUDA) or None


def libcupti() -> str | None:
    return environ.get(LIBCUPTI) or None


def workers() -> int | None:
    """How many threads the reference device may use; None for as many as there are cores."""
    count = environ.get(WORKERS, "").strip()
    if count and not (count.isascii() and count.isdigit() and len(count) < 10 and int(count)):
        raise ArgumentError(f"{WORKERS} is {count!r}. Set it to a positive whole number, or unset it.")
    return int(count) if count else None


def checks_all_triton_configs() -> bool:
    """Whether Triton's tuner runs every configuration on the reference device, or only the first valid one."""
    which = environ.get(TRITON_CONFIGS, "").strip().lower()
    if which not in ("", "first", "all"):
        raise ArgumentError(f"{TRITON_CONFIGS} is {which!r}. Set it to first or all, or unset it.")
    return which == "all"
