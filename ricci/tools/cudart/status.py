"""The runtime's error codes."""

from __future__ import annotations

import ctypes
import functools
from enum import IntEnum

from ricci._base.lazy import imported


class Status(IntEnum):
    """The values of `cudaError_t` that the stand-in returns of its own accord."""

    INVALID_VALUE = 1
    MEMORY_ALLOCATION = 2
    INITIALIZATION_ERROR = 3
    INVALID_CONFIGURATION = 9
    INVALID_PITCH_VALUE = 12
    INVALID_SYMBOL = 13
    INVALID_CHANNEL_DESCRIPTOR = 20
    INVALID_MEMCPY_DIRECTION = 21
    INVALID_FILTER_SETTING = 26
    INVALID_NORM_SETTING = 27
    INVALID_DEVICE_FUNCTION = 98
    INVALID_DEVICE = 101
    UNSUPPORTED_LIMIT = 215
    INVALID_RESOURCE_HANDLE = 400
    ILLEGAL_STATE = 401
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    HOST_MEMORY_ALREADY_REGISTERED = 712
    HOST_MEMORY_NOT_REGISTERED = 713
    LAUNCH_FAILURE = 719
    COOPERATIVE_LAUNCH_TOO_LARGE = 720
    NOT_PERMITTED = 800
    STREAM_CAPTURE_UNSUPPORTED = 900
    STREAM_CAPTURE_INVALIDATED = 901
    STREAM_CAPTURE_MERGE = 902
    STREAM_CAPTURE_UNMATCHED = 903
    STREAM_CAPTURE_UNJOINED = 904
    STREAM_CAPTURE_ISOLATION = 905
    STREAM_CAPTURE_IMPLICIT = 906
    CAPTURED_EVENT = 907
    STREAM_CAPTURE_WRONG_THREAD = 908
    GRAPH_EXEC_UPDATE_FAILURE = 910
    INVALID_CLUSTER_SIZE = 912


class Refusal(Exception):
    """Ends a call with an error code, as on a GPU. The message, unless it is empty, is printed."""

    def __init__(self, message: str, code: int = Status.INVALID_VALUE) -> None:
        super().__init__(message)
        self.code = code

    @property
    def name(self) -> str:
        return name_of(self.code).decode()


class Lacking(Exception):
    """Ends the run, because the program needs something that a GPU has and the stand-in does not."""


@functools.cache
def _libcudart() -> ctypes.CDLL:
    """NVIDIA's own runtime, which needs no driver to put an error into words."""
    library = ctypes.CDLL(imported("cuda.pathfinder").load_nvidia_dynamic_lib("cudart").abs_path)
    library.cudaGetErrorName.restype = library.cudaGetErrorString.restype = ctypes.c_char_p
    return library


@functools.cache  # which keeps the bytes alive for the program
def name_of(code: int) -> bytes:
    return bytes(_libcudart().cudaGetErrorName(code))


@functools.cache
def description_of(code: int) -> bytes:
    return bytes(_libcudart().cudaGetErrorString(code))
