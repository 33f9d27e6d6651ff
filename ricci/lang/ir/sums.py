"""Sums and matrix products for the NumPy back end, whose errors do not grow with their length.

NumPy adds in pairs only along the axis that is contiguous, and BLAS adds one block after another.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

_LONGEST_PLAIN_SUM = 32  # as in a thread of a GPU
_SHORTEST_BLOCK = 256


def total(x: Any, axes: tuple[int, ...]) -> Any:
    is_pairwise = x.flags.c_contiguous and axes[0] == x.ndim - len(axes)
    if x.dtype != np.float32 or is_pairwise or math.prod(x.shape[axis] for axis in axes) <= _LONGEST_PLAIN_SUM:
        return np.add.reduce(x, axes, x.dtype, keepdims=True)
    return np.add.reduce(x, axes, np.float64, keepdims=True).astype(np.float32)


def matmul(a: Any, b: Any) -> Any:
    """A long inner axis is cut into blocks, whose products take far less memory than the operands."""
    block = max(_SHORTEST_BLOCK, 32 * min(a.shape[-2], b.shape[-1]))
    count = a.shape[-1] // block
    if count < 2 or a.dtype != np.float32:
        return np.matmul(a, b)
    end = count * block
    lefts = a[..., :end].reshape(*a.shape[:-1], count, block).swapaxes(-2, -3)
    rights = b[..., :end, :].reshape(*b.shape[:-2], count, block, -1)
    sums = np.add.reduce(np.matmul(lefts, rights), -3, np.float64)
    return (sums + np.matmul(a[..., end:], b[..., end:, :])).astype(np.float32)


def masked_matmul(a: Any, b: Any, uses_a: Any, uses_b: Any) -> Any:
    """Without the terms whose factor is not used, and is therefore 0. Only a NaN in the plain product needs work."""
    plain = matmul(a, b)
    if not np.isnan(plain).any():
        return plain
    used = [np.broadcast_to(mask, x.shape) for mask, x in ((uses_a, a), (uses_b, b))]
    finite = [mask & np.isfinite(x) for mask, x in zip(used, (a, b), strict=True)]
    signs = [np.nan_to_num(np.sign(x)) for x in (a, b)]

    def over_other_terms(left: Any, right: Any) -> Any:
        """The sum over the terms that are used, and have a factor that is not finite."""
        every, plain = (np.matmul(1.0 * x * left, 1.0 * y * right) for x, y in (used, finite))
        return every - plain

    count, balance = over_other_terms(1, 1), over_other_terms(*signs)
    others = np.where(count == 0, 0, np.where(abs(balance) == count, balance * np.inf, np.nan))
    return matmul(np.where(finite[0], a, 0), np.where(finite[1], b, 0)) + others.astype(plain.dtype)
