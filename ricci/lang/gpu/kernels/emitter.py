"""The base of the classes that write each kind of kernel."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ricci.lang.gpu.indices import Index
    from ricci.lang.gpu.kernels.scope import Scope
    from ricci.lang.gpu.storage import Buffer
    from ricci.ptx.builder import Symbol


class TensorMapLayout(NamedTuple):
    """A tensor map, made at each call, in the driver's terms: the innermost axis first, strides in bytes."""

    buffer: Buffer
    offset: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int = 128  # in bytes
    is_tf32: bool = False  # TMA then rounds f32 as it loads; any other map has elements of 16 bits


class Emitter(abc.ABC):
    """Chooses the launch shape for one group, and writes its code."""

    threads: int
    blocks: int
    resident_blocks: int | None = None
    maps: tuple[TensorMapLayout, ...] = ()
    map_parameters: tuple[Symbol, ...] = ()  # set before `write`
    starts_early = False  # `write` then calls `wait_for_earlier_kernels` itself
    notes: tuple[str, ...] = ()  # sentences for `explain`: which fast path it misses, and why

    @abc.abstractmethod
    def write(self, scope: Scope, block: Index, thread: Index) -> None: ...
