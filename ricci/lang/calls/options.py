"""How a loaded program is to be run."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ricci._base.lazy import imported
from ricci._base.values import flag
from ricci._base.wording import describe
from ricci.errors import ArgumentError

if TYPE_CHECKING:
    from ricci.lang.ir.ranks import Ranks


class Options(NamedTuple):
    float64: bool = False
    tf32: bool = True
    backend: str | None = None
    group: Ranks | None = None


def read_options(float64: object, tf32: object, backend: str | None, group: object) -> Options:
    if backend is not None and (not isinstance(backend, str) or backend not in ("ptx", "numpy")):
        raise ArgumentError(f'backend is "ptx", "numpy" or None, but got {describe(backend)}.')
    if float64 and backend == "ptx":
        raise ArgumentError('float64 runs only with NumPy. Leave backend="ptx" out.')
    ranks = None if group is None else imported("ricci.lang.ir.ranks").of_group(group)
    return Options(bool(float64), flag(tf32, "tf32"), backend, ranks)
