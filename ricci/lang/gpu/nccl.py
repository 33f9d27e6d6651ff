"""The few calls of NCCL that a sum over the ranks needs."""

from __future__ import annotations

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p

from ricci._base.lazy import imported
from ricci.errors import RicciError

ID_BYTES = 128
_TYPES = {"i8": 0, "u8": 1, "i32": 2, "i64": 4, "f32": 7}  # ncclDataType_t
_SUM, _IN_PROGRESS = 0, 7


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * ID_BYTES),)


@functools.cache
def library() -> ctypes.CDLL:
    """Pathfinder prefers a copy that is already loaded, such as PyTorch's."""
    try:
        nccl = ctypes.CDLL(imported("cuda.pathfinder").load_nvidia_dynamic_lib("nccl").abs_path)
    except (OSError, RuntimeError) as error:
        raise RicciError(
            "A sum over several GPUs needs NCCL, which was not found. Install a PyTorch for CUDA, which brings it."
        ) from error
    nccl.ncclGetUniqueId.argtypes = [POINTER(_UniqueId)]
    nccl.ncclCommInitRank.argtypes = [POINTER(c_void_p), c_int, _UniqueId, c_int]
    nccl.ncclAllReduce.argtypes = [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p]
    nccl.ncclCommGetAsyncError.argtypes = [c_void_p, POINTER(c_int)]
    nccl.ncclGetLastError.argtypes = [c_void_p]
    nccl.ncclGetErrorString.restype = nccl.ncclGetLastError.restype = c_char_p
    return nccl


def _reason(code: int) -> str:
    texts = library().ncclGetErrorString(code), library().ncclGetLastError(None)
    return ": ".join(text.decode(errors="replace").strip() for text in texts if text)


def _check(code: int, doing: str, remedy: str = "Set NCCL_DEBUG=WARN to see more.") -> None:
    if code:
        raise RicciError(f"NCCL could not {doing} ({_reason(code)}). {remedy}")


def unique_id() -> bytes:
    made = _UniqueId()
    _check(library().ncclGetUniqueId(made), "open a meeting point")
    return bytes(made)


class Communicator:
    """For the device whose context is current. It is never destroyed, which would wait for all its graphs to go."""

    def __init__(self, unique_id: bytes, size: int, rank: int) -> None:
        self.handle = c_void_p()
        code = library().ncclCommInitRank(self.handle, size, _UniqueId.from_buffer_copy(unique_id), rank)
        _check(code, "join the ranks", "Give each rank a GPU of its own, or set NCCL_DEBUG=WARN to see more.")

    def all_sum(self, address: int, count: int, dtype: str, stream: int) -> None:
        code = library().ncclAllReduce(address, address, count, _TYPES[dtype], _SUM, self.handle, stream)
        _check(code, "queue a sum")

    def failure(self) -> str | None:
        """What has gone wrong in the background, such as a lost connection."""
        state = c_int()
        code = library().ncclCommGetAsyncError(self.handle, state) or state.value
        return None if code in (0, _IN_PROGRESS) else _reason(code)
