"""What to check: the innermost `ricci.sanitize` block, or else RICCI_SANITIZE."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from contextvars import ContextVar

from ricci._base import settings
from ricci.reference.checks.writes import Writes
from ricci.reference.engine.enums import HazardKind


@dataclasses.dataclass(eq=False)
class Options:
    enabled: frozenset[HazardKind] = frozenset(HazardKind) - {HazardKind.NAN}
    warned: frozenset[HazardKind] = frozenset()
    seed: int | None = None
    writes: Writes | None = None
    is_open: bool = True  # a context that was copied inside a block outlives it


blocks: ContextVar[tuple[Options, ...]] = ContextVar("ricci.sanitize", default=())
_DEFAULTS = Options()
# The open blocks of all threads. The driver tests it without running Python, before it tells `streams` of a call.
in_force: set[Options] = {_DEFAULTS} if settings.sanitizes() else set()


@contextlib.contextmanager
def without(kind: HazardKind) -> Iterator[None]:
    """A `with` block that checks as the one around it does, but for one kind."""
    chosen = current()
    token = blocks.set((dataclasses.replace(chosen, enabled=chosen.enabled - {kind}),) if chosen else ())
    try:
        yield
    finally:
        blocks.reset(token)


def current() -> Options | None:
    """None if launches are not checked."""
    for options in reversed(blocks.get()):
        if options.is_open:
            return options
    return _DEFAULTS if settings.sanitizes() else None
