"""Converts numbers, tuples and nested lists to NumPy arrays, refusing any value that the dtype cannot hold."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Any

from ricci import dtypes
from ricci._base.lazy import np
from ricci._base.wording import describe
from ricci._core.memory import interfaces, transfer
from ricci.errors import ArgumentError
from ricci.runtime import params, structs
from ricci.runtime.host import dtype_of, fetch

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAX_DIMS = 64
_NUMBERS = {bool, int, float, complex}


def from_python(data: Any, dtype: np.dtype[Any] | None, label: str) -> NDArray[Any]:
    """Numbers, or nested lists of them, as an array. A given `dtype` must hold them without loss."""
    if dtype is not None and dtype.names:
        return _records(data, dtype, label)
    try:
        data = _with_arrays_fetched(data, label, {}, MAX_DIMS)
        natural = np.asarray(data)
        if natural.dtype.kind in "OSU" and dtype is None:
            raise TypeError("it does not hold numbers alone")
    except ArgumentError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(
            f"{label}: {describe(data)} is not an array: {str(error).rstrip('.')}. "
            "Pass an array, or nested lists of numbers with rows of one length."
        ) from None
    if dtype is None or natural.dtype == dtype:
        return natural
    items = np.asarray(data, dtype=object)
    return np.frombuffer(b"".join(element_bytes(item, dtype, label) for item in items.flat), dtype).reshape(items.shape)


def _with_arrays_fetched(data: Any, label: str, seen: dict[int, tuple[Any, Any]], depth: int) -> Any:
    """The nested lists with each array copied to the host and checked. Left to NumPy, a mask would be dropped."""
    if not isinstance(data, list | tuple | deque):
        if (found := transfer.find_array(data, label)) is not None:
            return fetch(found, dtype_of(found, label))
        if hasattr(type(data), "__array__") and not hasattr(
            type(data), "itemsize"
        ):  # `itemsize` excludes NumPy's scalars
            interfaces.refuse_masked(converted := data.__array__(), label)
            return converted
        return data
    if set(map(type, data)) <= _NUMBERS:
        return data
    if not depth:
        raise ValueError(f"it is nested more than {MAX_DIMS} deep")
    if id(data) not in seen:  # a row that is repeated is read once
        seen[id(data)] = data, [_with_arrays_fetched(item, label, seen, depth - 1) for item in data]
    return seen[id(data)][1]


def _records(data: Any, dtype: np.dtype[Any], label: str, depth: int = 0) -> NDArray[Any]:
    """As in NumPy, lists are axes and a tuple is one record."""
    if isinstance(data, np.void) and data.dtype == dtype:
        return np.array(data)
    if isinstance(data, list):
        if depth == MAX_DIMS:
            raise ArgumentError(f"{label}: these lists are nested more than {MAX_DIMS} deep. Pass the array's shape.")
        rows = [_records(row, dtype, label, depth + 1) for row in data]
        if len({row.shape for row in rows}) > 1:
            raise ArgumentError(f"{label}: these lists have different lengths. Make the rows alike.")
        return np.array(rows, dtype)
    names = dtype.names or ()
    values = data if isinstance(data, tuple) else (data,) * len(names)
    if len(values) != len(names):
        raise ArgumentError(f"{label}: a record of {dtype} has {len(names)} fields; got {len(values)}. Give each one.")
    record = np.zeros((), dtype)
    for name, value in zip(names, values, strict=True):
        field = from_python(value, dtype[name].base, f"{label}, field {name}")
        if field.shape not in ((), dtype[name].shape):
            raise ArgumentError(f"{label}: the field {name} has the shape {dtype[name].shape}, not {field.shape}.")
        record[name] = field
    return record


def element_bytes(value: Any, dtype: np.dtype[Any], label: str) -> bytes:
    element = dtypes.element_of(dtype)
    if element and (param := params.scalar(element)):
        return structs.scalar_bytes(param, value, f"{label} ({element.name})")
    if dtype.names and not isinstance(value, list):
        return _records(value, dtype, label).tobytes()
    try:
        if not isinstance(value, int | float | complex | np.generic):
            raise TypeError
        number: Any = float(value) if element and isinstance(value, int) else value
        with np.errstate(all="ignore"):
            converted = np.array(number, dtype)
        if element and (np.isfinite(number) != np.isfinite(converted) or np.isnan(number) != np.isnan(converted)):
            raise ValueError
    except (TypeError, ValueError, OverflowError):
        raise ArgumentError(f"{label}: {dtype} cannot hold {describe(value)}. Pass one value in its range.") from None
    return converted.tobytes()
