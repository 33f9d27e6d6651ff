"""`ricci.capture`: records a block's work, and works out which of it may overlap."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ricci._core.device.device import device
from ricci._core.device.recorder import pop_recorder, push_recorder
from ricci._core.device.stream import Event, Stream, innermost_stream
from ricci._core.launch.builder import GraphBuilder
from ricci._core.launch.graph import Graph
from ricci._core.memory.transfer import Found
from ricci.runtime import moves

Waits = tuple[tuple[int, ...], ...]  # for each launch, the earlier ones that it follows


@contextlib.contextmanager
def capture() -> Iterator[Graph]:
    """Records the launches, copies, fills and language calls of a `with` block as one graph, and runs none of them.

    Work on a `Stream` other than the current one becomes a branch, which waits only for the work that shares an array
    with it, and for what `Stream.wait` names. Other libraries' calls are not recorded. Nor are other threads', unless
    they inherit the block's context variables, as on a free-threaded Python.

    Yields
    ------
    Graph
        Ready to launch once the block has ended. An exception closes it.

    Raises
    ------
    ArgumentError
        A call in the block needs the CPU, such as `numpy()` or a copy from memory that is not pinned.
    """
    recorder = _Recorder()
    try:
        try:
            push_recorder(recorder)
            yield recorder.builder.graph
        finally:
            pop_recorder(recorder)
        recorder.builder.finish(recorder.waits())
    except BaseException:
        recorder.builder.graph.close()
        raise


class _Step(NamedTuple):
    """One launch, batch or graph."""

    launches: range
    inner_waits: Waits | None  # None for a chain
    follows: set[int]  # earlier steps


class _Recorder:
    """A branch is a `Stream`, or None for the stream that was current at the start."""

    def __init__(self) -> None:
        self.builder = GraphBuilder()
        self._device = device()
        self._origin = innermost_stream(self._device)
        self._steps: list[_Step] = []
        self._latest: dict[Stream | None, frozenset[int]] = {None: frozenset()}  # what a branch's next step follows
        self._marks: dict[Event, frozenset[int]] = {}

    def add(self, recording: object, stream: object) -> None:
        launches, inner_waits = self.builder.add(recording)
        branch = self._branch(stream)
        self._steps.append(_Step(launches, inner_waits, set(self._latest[branch])))
        self._latest[branch] = frozenset([len(self._steps) - 1])

    def copy(self, target: Found, source: Found) -> None:
        moves.copy(target, source)

    def fill(self, target: Found, element: bytes) -> None:
        moves.fill(target, element)

    def keep(self, resource: object) -> None:
        self.builder.keep(resource)

    def mark(self, event: Event, stream: object) -> None:
        self._marks[event] = self._latest[self._branch(stream)]

    def wait(self, stream: Stream, other: object) -> None:
        awaited = self._marks.get(other, ()) if isinstance(other, Event) else self._latest[self._branch(other)]
        branch = self._branch(stream)
        self._latest[branch] = self._latest[branch].union(awaited)

    def join(self) -> None:
        self._latest = dict.fromkeys(self._latest, frozenset().union(*self._latest.values()))

    def _branch(self, stream: object) -> Stream | None:
        """Another library's stream is no branch, since Ricci cannot see what its user makes it wait for."""
        if stream is None:
            stream = innermost_stream(self.builder.device or self._device)
        if not isinstance(stream, Stream) or stream is self._origin:
            return None
        self._latest.setdefault(stream, self._latest[None])
        return stream

    def waits(self) -> Waits | None:
        """None for a plain chain."""
        steps = self._steps
        if len(self._latest) > 1:
            _order_by_memory(steps, [self.builder.accesses(at) for at in range(len(steps))])
        elif not any(step.inner_waits for step in steps):
            return None
        waits: list[tuple[int, ...]] = []
        ends: list[list[int]] = []  # of each step, the launches that none of its own follows
        for launches, inner_waits, follows in steps:
            inner = inner_waits or [(), *((at,) for at in range(len(launches) - 1))]
            before = tuple(launch for step in sorted(follows) for launch in ends[step])
            waits += [tuple(launches[at] for at in each) or before for each in inner]
            followed = {at for each in inner for at in each}
            ends.append([launch for at, launch in enumerate(launches) if at not in followed])
        return tuple(waits)


def _order_by_memory(steps: Sequence[_Step], accesses: Sequence[list[tuple[int, int, bool]]]) -> None:
    """Makes each step follow the last write of its arrays, and a write the reads too. Overlapping arrays are one."""
    region_at: dict[int, int] = {}  # by an array's start
    region = reach = 0
    for start, end in sorted({access[:2] for step in accesses for access in step}):
        if not region_at or start >= reach:
            region, reach = region + 1, end
        region_at[start], reach = region, max(reach, end)
    writer: dict[int, int] = {}
    readers: defaultdict[int, list[int]] = defaultdict(list)
    for at, step in enumerate(steps):
        written = {region_at[start] for start, _, writes in accesses[at] if writes}
        for region in {region_at[start] for start, _, _ in accesses[at]}:
            if region in writer:
                step.follows.add(writer[region])
            if region in written:
                step.follows.update(readers.pop(region, ()))
                writer[region] = at
            else:
                readers[region].append(at)
