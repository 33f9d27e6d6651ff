"""An array's values as NumPy prints them, without copying all of a large one to the host."""

from __future__ import annotations

from typing import Any

from ricci._base.lazy import np

_WHOLE_BYTES = 1 << 20  # one copy of this size is quicker than one for each edge


def values(array: Any) -> str:
    options = np.get_printoptions()
    if array.size <= options["threshold"] or array.nbytes <= _WHOLE_BYTES:
        return str(array.numpy())
    return str(np.array2string(_edges(array, options["edgeitems"]), threshold=0))


def _edges(array: Any, count: int) -> Any:
    """The first `count` and the last along each axis, with one between them for NumPy to print as `...`."""

    def shown(length: int) -> list[int]:
        return list(range(length)) if length <= 2 * count else [*range(count + 1), *range(length - count, length)]

    if array.nbytes <= _WHOLE_BYTES or not array.shape:
        return array.numpy()[np.ix_(*map(shown, array.shape))]
    return np.stack([_edges(array[row], count) for row in shown(len(array))])
