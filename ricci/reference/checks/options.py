"""What to check: the innermost `ricci.sanitize` block, or else RICCI_SANITIZE."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass

from ricci._base import settings
from ricci.reference.checks.writes import Writes
from ricci.reference.engine.enums import HazardKind


@dataclass(eq=False)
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


def current() -> Options | None:
    """None if launches are not checked."""
    for options in reversed(blocks.get()):
        if options.is_open:
            return options
    return _DEFAULTS if settings.sanitizes() else None
