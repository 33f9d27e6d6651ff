"""Single arrays and numbers, on their way into a call and out of it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ricci import dtypes
from ricci._base.wording import describe
from ricci._core.device.device import Device
from ricci._core.device.device import device as find_device
from ricci._core.memory.transfer import find_array, has_started_gpus, ready_on_host
from ricci.errors import ArgumentError
from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.ir.evaluate import no_memory
from ricci.lang.ir.primitives.sources import label_of
from ricci.lang.ir.ssa import Node
from ricci.runtime import host, memory
from ricci.runtime.memory import Array

ANY_ARRAY = "an argument"


class Leaf(NamedTuple):
    """An array or a scalar among the arguments."""

    value: Any
    label: str = ""
    parameter: str = ""
    shape: tuple[int, ...] = ()
    dtype: Any = None
    device: Device | None = None  # None for host memory
    address: int = 0
    is_dense: bool = True
    is_readonly: bool = False
    is_number: bool = False

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.itemsize)


def leaf_of(array: Any) -> Leaf:
    found = find_array(array, ANY_ARRAY)
    if found is None:
        raise ArgumentError(f"{describe(array)} has only part of an array's interface. Pass a plain, dense array.")
    device = None if isinstance(array, Array) and array._is_pinned else found.device
    dtype = host.dtype_of(found, ANY_ARRAY)
    return Leaf(array, "", "", found.shape, dtype, device, found.address, found.contiguous, found.readonly)


def scalar(function: str, node: Node, value: Any) -> float:
    """A number, as the input `node` holds it."""
    if type(value) is float and node.dtype == "f32" and -3e38 < value < 3e38:  # the usual case, at once
        return value
    if isinstance(value, np.generic):
        value = value.item()
    if node.dtype == "bool":
        return int(value)
    if not DTYPES[node.dtype].holds(value) and value == value and abs(value) != float("inf"):
        message = f"is {node.dtype}, which cannot hold {describe(value)}. Pass a smaller number."
        raise ArgumentError(f"{function}: `{label_of(node)}` {message}")
    dtype = DTYPES[node.dtype]
    return dtype.python(dtypes.to_numpy(dtype.numpy_name).type(float(value)) if dtype.is_half else value)


def on_host(array: Any) -> Any:
    if isinstance(array, Array):
        return np.asarray(array) if array._on_host else array.numpy()
    if isinstance(array, np.ndarray):
        if has_started_gpus() and (found := find_array(array, ANY_ARRAY)):
            ready_on_host(found, False)  # it may be a view of memory that a kernel is writing
        return np.asarray(array)
    with find_device("cpu"):
        return memory.array(array).numpy()


def as_host_values(result: Any) -> Any:
    """The same nest, with each Ricci array replaced by a NumPy array or scalar."""
    if isinstance(result, dict):
        return {name: as_host_values(part) for name, part in result.items()}
    if isinstance(result, list | tuple):
        return type(result)(map(as_host_values, result))
    return result.numpy()[()] if isinstance(result, Array) else result


def to_array(value: Any, node: Node) -> Array:
    half = dtypes.to_numpy(DTYPES[node.dtype].numpy_name) if DTYPES[node.dtype].is_half else None
    try:
        return memory.array(np.asarray(value, half))
    except MemoryError:
        raise no_memory(node) from None
