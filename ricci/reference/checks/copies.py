"""Checks the host's copies and fills against the work that they are not ordered with."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from ricci.reference.checks import hazards, options, streams
from ricci.reference.engine import allocations
from ricci.reference.engine._engine import Footprint
from ricci.reference.engine.enums import HazardKind


def check_copy(
    stream: Hashable,
    name: object,
    target: int,
    source: int,
    nbytes: int,
    is_ordered: bool = False,
    rows: tuple[Sequence[int], Sequence[int]] = ((0,), (0,)),
) -> None:
    """Call it before the bytes move. `target` and `source` are device addresses, or 0 for the host's side.

    With `is_ordered`, the copy follows all earlier work that was given the same arrays. `rows` has the offsets,
    in the target and in the source, at which a pitched copy moves `nbytes`.
    """
    chosen = options.current()
    if chosen is None or not nbytes:
        return
    ranges: list[tuple[int, int, int, bool]] = []
    for address, offsets, writes in ((target, rows[0], True), (source, rows[1], False)):
        host, owner, *_ = allocations.locate(address)
        if address:
            ranges += [(host + each, host + each + nbytes, owner, writes) for each in offsets]
    ordered = [(address, address + nbytes, address == target) for address in (target, source) if address and is_ordered]
    for work in streams.unordered(stream, ordered) if HazardKind.STREAM in chosen.enabled else ():
        for each in ranges:
            if conflict := work.footprint.conflict(*each):
                error = hazards.explain_copy(name, each[-1], work, *conflict)
                if HazardKind.STREAM not in chosen.warned:
                    raise error
                hazards.warn(error)
    if target and chosen.writes:
        for start, *_ in ranges[: len(rows[0])]:
            chosen.writes.history.forget(start, nbytes)
    streams.add(stream, ordered, Footprint(ranges), name, None)
