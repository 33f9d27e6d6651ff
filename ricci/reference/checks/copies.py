"""Checks the host's copies and fills against the work that they are not ordered with."""

from __future__ import annotations

from collections.abc import Hashable

from ricci.reference.checks import hazards, options, streams
from ricci.reference.engine import allocations
from ricci.reference.engine._engine import Footprint
from ricci.reference.engine.enums import HazardKind


def check_copy(stream: Hashable, name: str, target: int, source: int, nbytes: int, is_ordered: bool = False) -> None:
    """Call it before the bytes move. `target` and `source` are device addresses, or 0 for the host's side.

    With `is_ordered`, the copy follows all earlier work that was given the same arrays.
    """
    chosen = options.current()
    if chosen is None or not nbytes:
        return
    ranges: list[tuple[int, int, int, bool]] = []
    for address, writes in ((target, True), (source, False)):
        host, owner, *_ = allocations.locate(address)
        if address:
            ranges.append((host, host + nbytes, owner, writes))
    ordered = [(address, address + nbytes, address == target) for address in (target, source) if address and is_ordered]
    for work in streams.unordered(stream, ordered) if HazardKind.STREAM in chosen.enabled else ():
        for each in ranges:
            if conflict := work.footprint.conflict(*each):
                error = hazards.explain_copy(name, each[-1], work, *conflict)
                if HazardKind.STREAM not in chosen.warned:
                    raise error
                hazards.warn(error)
    if target and chosen.writes:
        chosen.writes.history.forget(ranges[0][0], nbytes)
    streams.add(stream, ordered, Footprint(ranges), name, None)
