"""The engine's `AccessEvent`, as a hook written in Python gets it. See access.h."""

from __future__ import annotations

from typing import NamedTuple

from ricci.reference.engine.enums import AccessKind, Space
from ricci.reference.engine.semantics import Semantics


class Location(NamedTuple):
    thread: int  # its linear index in the block
    space: Space
    rank: int  # in the cluster, of the block that owns the memory
    address: int


class MemoryAccess(NamedTuple):
    op_index: int
    block: tuple[int, int, int]
    kind: AccessKind
    semantics: Semantics
    nbytes: int  # at each location
    locations: list[Location]
