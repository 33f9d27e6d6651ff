"""Validates `__array_interface__` and `__cuda_array_interface__` dictionaries."""

from __future__ import annotations

import operator
import re
import struct
import sys
from typing import Any, NamedTuple

from ricci import dtypes
from ricci._base.lazy import np
from ricci.errors import ArgumentError

_TYPESTR = re.compile(r"([<>|=])([A-Za-z])(\d{0,9})(?:\[\w+\])?")
_CTYPES_KINDS = {**dict.fromkeys("bhilq", "i"), **dict.fromkeys("BHILQP", "u"), "f": "f", "d": "f", "?": "b"}


class Described(NamedTuple):
    address: int
    readonly: bool
    code: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    stream: int | None


def is_ctypes_value(kind: type) -> bool:
    return any(base.__name__ == "_CData" and base.__module__ == "_ctypes" for base in kind.__mro__)


def numpy_scalar_code(kind: type) -> int:
    """The dtype of NumPy's own scalars of bool, integers, float32 and float64; 0 for any other type."""
    element = dtypes.element_of(np.dtype(kind)) if kind.__module__ == "numpy" else None
    return element.code if element and element.short not in ("f16", "c64", "c128") else 0


def ctypes_scalar_code(kind: Any) -> int:
    """The same for ctypes, where `c_void_p` is a uint64."""
    letter = getattr(kind, "_type_", None)
    is_native = getattr(kind, f"__ctype_{sys.byteorder[0]}e__", kind) in kind.__mro__
    if not isinstance(letter, str) or letter not in _CTYPES_KINDS or not is_native:
        return 0
    return dtypes.BY_TYPESTR[f"{_CTYPES_KINDS[letter]}{struct.calcsize(letter)}"].code


def refuse_masked(array: object, label: str) -> None:
    """Knows NumPy's masked arrays, their subclasses and other libraries' by their members."""
    if hasattr(type(array), "mask") and hasattr(type(array), "filled"):
        raise ArgumentError(f"{label}: the mask of a masked array would be lost. Pass .filled(value).")


def read(array: object, interface: Any) -> Described:
    """Raises a built-in error for a malformed dictionary; the caller says which argument it was."""
    if not isinstance(interface, dict) or not interface.keys() >= {"data", "shape", "typestr"}:
        raise ValueError("its array interface is not a dict with data, shape and typestr")
    if interface.get("mask") is not None:
        raise ValueError("it is masked")
    if not isinstance(interface["data"], tuple) or len(interface["data"]) != 2:
        raise ValueError("its array interface does not give data as (address, read-only)")
    address, readonly = interface["data"]
    shape = _integers(interface["shape"], "shape")
    strides = interface.get("strides")
    if strides is not None:
        strides = _integers(strides, "strides")
        if len(strides) != len(shape):
            raise ValueError(f"it has {len(shape)} dimensions but {len(strides)} strides")
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape is {shape}")
    stream = interface.get("stream")
    if stream is not None and not 0 < operator.index(stream) < 2**64:
        raise ValueError(f"its array interface names the stream {stream}, which the protocol forbids")
    code, itemsize = _element(array, interface["typestr"])
    return Described(operator.index(address or 0), bool(readonly), code, itemsize, shape, strides, stream)


def _integers(values: object, key: str) -> tuple[int, ...]:
    if not isinstance(values, tuple | list):
        raise ValueError(f"its array interface does not give {key} as a tuple")
    return tuple(map(operator.index, values))


def _element(array: object, typestr: Any) -> tuple[int, int]:
    match = _TYPESTR.fullmatch(typestr) if isinstance(typestr, str) else None
    if not match:
        raise ValueError(f"its typestr is {typestr!r}")
    order, kind, size = match.groups()
    if kind == "O" or not size:
        raise ValueError("it holds Python objects")
    if order == ">" and size != "1":
        raise ValueError("it is big-endian, which .astype(x.dtype.newbyteorder()) mends")
    element = dtypes.BY_TYPESTR.get(kind + size)
    if element is None:
        # Typestrs cannot spell bfloat16 or the fp8 types.
        dtype = getattr(array, "dtype", None)
        if getattr(dtype, "hasobject", False):
            raise ValueError("it holds Python objects")
        element = dtypes.BY_NAME.get(getattr(dtype, "name", ""))
    if element is None or element.size != int(size):
        return dtypes.OPAQUE, int(size) * (4 if kind == "U" else 1)
    return element.code, element.size
