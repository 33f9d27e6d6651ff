"""What every kind of kernel has."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ricci.lang.gpu.indices import Index
    from ricci.lang.gpu.kernels.scope import Scope
    from ricci.lang.gpu.storage import Buffer
    from ricci.ptx.builder import Symbol


class Tiles(NamedTuple):
    """A bf16 tensor map to be made at each call, in the driver's terms: the innermost axis first, strides in bytes."""

    buffer: Buffer
    offset: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]


class Body(abc.ABC):
    """The code for one group."""

    threads: int
    blocks: int
    resident_blocks: int | None = None
    maps: tuple[Tiles, ...] = ()
    map_parameters: tuple[Symbol, ...] = ()  # set before `write`

    @abc.abstractmethod
    def write(self, scope: Scope, block: Index, thread: Index) -> None: ...
