"""An array's shape and dtype, and the ways in which `outputs` may give them."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

from ricci import dtypes
from ricci._base.wording import describe
from ricci.errors import ArgumentError


@dataclass(frozen=True)
class Form:
    """What `outputs` gets in place of an array. Under `torch.compile`, the extents may be symbols."""

    shape: tuple[Any, ...]
    dtype: Any

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> Any:
        return self.size * self.dtype.itemsize

    def __len__(self) -> Any:
        return self.shape[0]

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


_numpy_dtype = functools.lru_cache(dtypes.to_numpy)


def form_of(array: Any) -> Form:
    return Form(tuple(array.shape), _numpy_dtype(array.dtype))


def is_one_output(value: Any) -> bool:
    """Whether it is an array to resemble, or a `(shape, dtype)`."""
    if isinstance(value, tuple | list):
        return len(value) == 2 and not isinstance(value[1], tuple | list) and not is_one_output(value[1])
    return hasattr(value, "shape") and hasattr(value, "dtype") and not isinstance(value, type)


def read_output(value: Any, operator: str) -> Form:
    if not is_one_output(value):
        raise ArgumentError(
            f"{operator}: `outputs` gave {describe(value)}. Give an argument to resemble, a (shape, dtype), "
            "or a list of those."
        )
    shape, dtype = value if isinstance(value, tuple | list) else (value.shape, value.dtype)
    extents = tuple(_extent(each, operator) for each in (shape if isinstance(shape, tuple | list) else (shape,)))
    try:
        return Form(extents, dtypes.to_numpy(dtype))
    except ArgumentError as error:
        raise ArgumentError(f"{operator}: in what `outputs` gave, {error}") from None


def _extent(value: Any, operator: str) -> Any:
    if type(value).__name__ == "SymInt":
        return value
    if not hasattr(type(value), "__index__") or (extent := value.__index__()) < 0:
        raise ArgumentError(f"{operator}: `outputs` gave a shape with {describe(value)}. Use integers, 0 or more.")
    return extent
