"""Uses the core's recorder: to add an extern's launches to a batch, and to keep setting up out of a capture."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from ricci._core.device.recorder import pop_recorder, push_recorder
from ricci._core.launch.batch import Batch
from ricci._core.memory.output_pool import keep_if_captured
from ricci._core.memory.transfer import Found
from ricci.lang.ir.primitives.effects import Extern
from ricci.runtime import moves
from ricci.runtime.memory import Array


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """For work that is no part of a call, and so runs now even inside `ricci.capture()`."""
    try:
        push_recorder(False)
        yield
    finally:
        pop_recorder(False)


class _Recorder:
    """A batch runs in the order of the calls, which is right whatever streams they name."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.resources = batch, list[object]()

    def add(self, recording: object, stream: object) -> None:
        self.batch._extend(recording)

    def copy(self, target: Found, source: Found) -> None:
        moves.copy(target, source)

    def fill(self, target: Found, element: bytes) -> None:
        moves.fill(target, element)

    def keep(self, resource: object) -> None:
        self.resources.append(resource)

    def mark(self, event: object, stream: object) -> None:
        pass

    def wait(self, stream: object, event_or_stream: object) -> None:
        pass


def queue_extern(batch: Batch, extern: Extern, arrays: Sequence[Array], arena: Array) -> None:
    """Runs the user's `launch` at every call, so that whatever it depends on is up to date."""
    recorder = _Recorder(batch)
    try:
        push_recorder(recorder)
        with arena.device:
            extern.run(arrays)
    finally:
        pop_recorder(recorder)
    keep_if_captured(arena, recorder.resources)
