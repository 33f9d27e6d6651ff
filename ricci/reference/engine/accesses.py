"""The engine's `AccessEvent`, as a hook written in Python gets it. See access.h."""

from __future__ import annotations

from typing import NamedTuple

from ricci.reference.engine.enums import AccessKind, Fence, MemoryOrder, Proxy, Space, ThreadScope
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


def from_numbers(
    op_index: int,
    block: tuple[int, int, int],
    kind: int,
    fields: dict[str, int],
    nbytes: int,
    locations: list[tuple[int, ...]],
) -> MemoryAccess:
    """Gives names to what Cython makes of the C structs."""
    semantics = Semantics(
        MemoryOrder(fields["order"]),
        ThreadScope(fields["scope"]),
        Proxy(fields["proxy"]),
        Fence(fields["fence"]),
        Space(fields["fenced_space"]),
    )
    named = [Location(thread, Space(space), rank, address) for thread, space, rank, address in locations]
    return MemoryAccess(op_index, block, AccessKind(kind), semantics, nbytes, named)
