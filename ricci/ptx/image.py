"""What Ricci knows about a piece of GPU code, whichever form it came in."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ricci.ptx.isa import Version

Dims = tuple[int, int, int]


class Parameter(NamedTuple):
    """A kernel parameter as the code records it."""

    size: int
    type: str | None = None  # such as "u32" or "b8"; machine code has none
    name: str = ""
    is_array: bool = False
    is_pointer: bool = False
    pointee_alignment: int = 1


@dataclass(frozen=True)
class Entry:
    """A kernel's interface."""

    name: str
    parameters: tuple[Parameter, ...]
    required_block: Dims | None = None
    max_threads: int | None = None
    grid_counts_clusters: bool = False  # .blocksareclusters, from __block_size__


@dataclass(frozen=True)
class Image:
    """Code that is safe to hand to the driver, with its interface."""

    format: Literal["PTX", "cubin", "fatbin"]
    data: bytes = field(repr=False)
    entries: dict[str, Entry] | None  # None when compressed in a way that only the driver can read
    ptx_targets: tuple[str, ...] = ()
    cubin_targets: tuple[str, ...] = ()
    version: Version | None = None  # of the PTX ISA
