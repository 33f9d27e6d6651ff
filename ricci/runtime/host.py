"""Views or copies any array as a NumPy array on the host."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from ricci import dtypes
from ricci._base.lazy import np
from ricci._base.wording import type_name
from ricci._core.memory import transfer
from ricci.errors import ArgumentError

if TYPE_CHECKING:
    from numpy.typing import NDArray


class _Bytes:
    """Host memory for NumPy to view, with whatever keeps it alive."""

    def __init__(self, address: int, nbytes: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, False),
        }


def address_of(array: NDArray[Any]) -> int:
    # `array.ctypes` imports a module, which a finalizer at exit cannot do.
    return int(array.__array_interface__["data"][0])


def view_bytes(address: int, nbytes: int, owner: object) -> NDArray[Any]:
    return np.asarray(_Bytes(address, nbytes, owner)) if nbytes else np.empty(0, "uint8")


@functools.cache
def _dtype_with_code(code: int) -> np.dtype[Any]:
    return dtypes.to_numpy(dtypes.BY_CODE[code].name)


def dtype_of(found: transfer.Found, label: str) -> np.dtype[Any]:
    if found.code in dtypes.BY_CODE:
        return _dtype_with_code(found.code)
    dtype = getattr(found.array, "dtype", "an unknown type")
    if not isinstance(dtype, np.dtype):
        raise ArgumentError(f"{label}: this {type_name(found.array)} holds {dtype}, which an Array cannot. Convert it.")
    return dtypes.to_numpy(dtype)


def view(found: transfer.Found, dtype: np.dtype[Any]) -> NDArray[Any]:
    """An array in host memory, in place."""
    low, high = found.span
    return _laid_out(found, dtype, view_bytes(found.address + low, high - low, found))


def fetch(found: transfer.Found, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The array's elements in C order: a copy of device memory, or perhaps a view of host memory."""
    if found.device is None:
        transfer.ready_on_host(found, False)
        return np.asarray(view(found, dtype), order="C")
    low, high = found.span
    memory = np.empty(high - low, "uint8")
    transfer.download(address_of(memory), found)
    return np.asarray(_laid_out(found, dtype, memory), order="C")


def _laid_out(found: transfer.Found, dtype: np.dtype[Any], memory: NDArray[Any]) -> NDArray[Any]:
    return np.ndarray(found.shape, dtype, memory, -found.span[0], found.strides)
