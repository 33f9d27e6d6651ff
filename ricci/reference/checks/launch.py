"""Sets the checker up for one launch, and raises or warns of what it found."""

from __future__ import annotations

import random
import warnings
from collections.abc import Iterable

from ricci._base.wording import callers_level
from ricci.errors import HazardError
from ricci.reference.checks import faults, flows, hazards
from ricci.reference.checks.options import Options
from ricci.reference.engine._engine import Checker
from ricci.reference.engine.enums import HazardKind, Reason
from ricci.reference.state.launch import LaunchState

# Faults that stop any launch. In a checked one they are hazards too, so that one `except` catches each kind whole.
_KINDS_OF_FAULTS = {
    Reason.OUT_OF_BOUNDS: "bounds",
    Reason.DEADLOCK: "sync",
    Reason.LIVELOCK: "sync",
    Reason.STUCK_ON_MBARRIER: "sync",
    Reason.BAD_BARRIER: "sync",
    Reason.NOT_A_MEMBER: "sync",
    Reason.PARTIAL_WARP: "sync",
    Reason.BAD_SYNC: "sync",
    Reason.TOO_EARLY: "race",
}


class CheckedLaunch:
    def __init__(self, state: LaunchState, options: Options) -> None:
        self.state = state
        self.checker = Checker(
            flows.flows_of(state.linked), enabled=_bits(options.enabled), fatal=_bits(options.enabled - options.warned)
        )
        shuffle = 0 if options.seed is None else random.Random(str(options.seed)).getrandbits(64) | 1
        state.worker.check_with(self.checker, shuffle)

    def finish(self, reason: Reason) -> None:
        errors = [hazards.explain(self.state, hazards.from_numbers(each)) for each in self.checker.hazards]
        fatal = errors.pop() if reason == Reason.HAZARD else None
        for error in errors:
            warnings.warn(str(error), RuntimeWarning, stacklevel=callers_level())
        if fatal:
            raise fatal
        if reason in _KINDS_OF_FAULTS:
            fault = faults.explain(self.state, reason)
            raise HazardError(str(fault), fault.code, fault.name, _KINDS_OF_FAULTS[reason])


def _bits(kinds: Iterable[HazardKind]) -> int:
    return sum(1 << kind for kind in kinds)
