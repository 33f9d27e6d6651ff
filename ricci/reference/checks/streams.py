"""Which launches and copies could run at the same time on a GPU, although here each is over when its call returns.

A stream is any hashable value. A point in time maps each stream to the last of its works that is known to be over.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from ricci._base.locks import Lock
from ricci.ptx.bodies import Unit
from ricci.reference.engine import allocations
from ricci.reference.engine._engine import Footprint
from ricci.reference.linker.kernel import LinkedKernel

Point = dict[Hashable, int]
Span = tuple[int, int, bool]  # a start, an end, and whether it may be written
# Older work is taken to be over, so that a program that never waits does not grow.
_MAX_PENDING = 64


class Submission(NamedTuple):
    """How a launch was queued."""

    stream: Hashable = 0
    is_dependent: bool = False  # it may start before the previous launch in its stream has ended
    orders_variables: bool = False  # the caller orders the launches that use one module's variables
    # For a GPU's launch that runs here only to be checked: the start, the end and the host address of each copy.
    copies: tuple[tuple[int, int, int], ...] | None = None


class Work(NamedTuple):
    stream: Hashable
    serial: int
    follows: Point
    ordered: list[Span]  # memory whose users Ricci orders by itself, on any streams
    footprint: Footprint
    name: object  # only a report turns it into text
    code: tuple[Unit, LinkedKernel] | None  # None for a copy


pending: collections.deque[Work] = collections.deque(maxlen=_MAX_PENDING)  # that the host has not waited for
points: dict[Hashable, Point] = {}  # of the streams that follow any pending work
_serials = itertools.count(1)
_lock = Lock()


def point(stream: Hashable) -> Point:
    """The work so far that the stream's next work follows."""
    return points.get(stream, {})


def wait(stream: Hashable, other: Point) -> None:
    with _lock:
        own, oldest = point(stream), pending[0].serial if pending else None
        merged = {each: max(own.get(each, 0), other.get(each, 0)) for each in own | other}
        if oldest is not None:
            points[stream] = {each: serial for each, serial in merged.items() if serial >= oldest}


def wait_on_host(awaited: Point | None = None) -> None:
    """Notes that the host has waited for a point, or for all work."""
    with _lock:
        left = [] if awaited is None else [work for work in pending if not _is_over(work, awaited)]
        pending.clear()
        pending.extend(left)
        _forget_idle_streams()


def unordered(stream: Hashable, ordered: Sequence[Span]) -> list[Work]:
    """The work that may run beside the stream's next, once that has waited for earlier users of `ordered`."""
    with _lock:
        others = [work for work in pending if not _is_over(work, point(stream))]
        # Ricci orders whole allocations, whichever views of them are used.
        spans = [_allocation_of(span) for span in ordered] if others else []
        for work in others:
            if any(a[0] < b[1] and b[0] < a[1] and (a[2] or b[2]) for a in spans for b in work.ordered):
                wait(stream, work.follows)
        return [work for work in others if not _is_over(work, point(stream))]


def previous_launch(stream: Hashable) -> Work | None:
    with _lock:
        last = next((work for work in reversed(pending) if work.stream == stream), None)
        return last if last and last.code else None


def add(
    stream: Hashable,
    ordered: Iterable[Span],
    footprint: Footprint,
    name: object,
    code: tuple[Unit, LinkedKernel] | None,
) -> None:
    with _lock:
        serial = next(_serials)
        points[stream] = point(stream) | {stream: serial}
        pending.append(Work(stream, serial, points[stream], list(ordered), footprint, name, code))
        if len(points) > 2 * _MAX_PENDING:
            _forget_idle_streams()


def _is_over(work: Work, at: Point) -> bool:
    return at.get(work.stream, 0) >= work.serial


def _forget_idle_streams() -> None:
    for stream in [stream for stream, at in points.items() if not any(_is_over(work, at) for work in pending)]:
        del points[stream]


def _allocation_of(span: Span) -> Span:
    _, owner, start, end = allocations.locate(span[0])
    return (start, end, span[2]) if owner else span
