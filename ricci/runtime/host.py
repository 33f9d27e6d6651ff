"""Brings any array, or plain Python data, into NumPy on the host."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ricci import _transfer, dtypes
from ricci._wording import describe, type_name
from ricci.errors import ArgumentError
from ricci.runtime import params, structs

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class _Bytes:
    """Host memory for NumPy to view, with whatever keeps it alive."""

    def __init__(self, address: int, nbytes: int, keeper: object) -> None:
        self.keeper = keeper
        self.__array_interface__ = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, False),
        }


def view_bytes(address: int, nbytes: int, keeper: object) -> NDArray[Any]:
    import numpy as np

    return np.asarray(_Bytes(address, nbytes, keeper)) if nbytes else np.empty(0, "uint8")


def dtype_of(found: _transfer.Found, label: str) -> np.dtype[Any]:
    if found.code in dtypes.BY_CODE:
        return dtypes.to_numpy(dtypes.BY_CODE[found.code].name)
    if not hasattr(found.array, "dtype"):
        raise ArgumentError(f"{label}: this {type_name(found.array)} has an unknown element type. Convert it.")
    return dtypes.to_numpy(found.array.dtype)


def fetch(found: _transfer.Found, dtype: np.dtype[Any]) -> NDArray[Any]:
    """The array's elements in C order: a copy of device memory, or perhaps a view of host memory."""
    import numpy as np

    low, high = found.span
    if found.device is None:
        memory = view_bytes(found.address + low, high - low, found)
    else:
        memory = np.empty(high - low, "uint8")
        _transfer.download(memory.ctypes.data, found)
    return np.asarray(np.ndarray(found.shape, dtype, memory, -low, found.strides), order="C")


def from_python(data: Any, dtype: np.dtype[Any] | None, label: str) -> NDArray[Any]:
    """Numbers, or nested lists of them, as an array. A given `dtype` must hold them without loss."""
    import numpy as np

    try:
        natural = np.asarray(data)
        if natural.dtype.kind in "OSU" and dtype is None:
            raise TypeError("it does not hold numbers alone")
    except (TypeError, ValueError) as error:
        raise ArgumentError(
            f"{label}: {describe(data)} is not an array: {error}. Pass an array, or even lists of numbers."
        ) from None
    if dtype is None or natural.dtype == dtype:
        return natural
    items = np.asarray(data, dtype=object)
    return np.frombuffer(b"".join(element_bytes(item, dtype, label) for item in items.flat), dtype).reshape(items.shape)


def element_bytes(value: Any, dtype: np.dtype[Any], label: str) -> bytes:
    import numpy as np

    element = dtypes.BY_NAME.get(dtype.name)
    if element and (param := params.scalar(element)):
        return structs.scalar_bytes(param, value, f"{label} ({dtype})")
    try:
        if not isinstance(value, int | float | complex | tuple | np.generic):
            raise TypeError
        with np.errstate(all="ignore"):
            converted = np.array(value, dtype)
        if converted.shape or (element and np.isfinite(value) and not np.isfinite(converted)):
            raise ValueError
    except (TypeError, ValueError, OverflowError):
        raise ArgumentError(f"{label}: {dtype} cannot hold {describe(value)}. Pass one value in its range.") from None
    return converted.tobytes()
