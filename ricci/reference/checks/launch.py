"""Sets the checker up for one launch, and raises or warns of what it found."""

from __future__ import annotations

import random
from collections.abc import Iterable
from typing import Any

from ricci.errors import CudaError, HazardError
from ricci.reference.checks import exceptions, extents, flows, hazards, places, streams
from ricci.reference.checks.options import Options
from ricci.reference.engine import allocations
from ricci.reference.engine._engine import Checker
from ricci.reference.engine.enums import HazardKind, Reason, Space
from ricci.reference.state.launch import LaunchState, merged_table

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


class UnknownMemory(CudaError):
    """A GPU's launch used memory that it was not given as an array, and of which there is thus no copy."""


class CheckedLaunch:
    def __init__(self, state: LaunchState, options: Options, submission: streams.Submission) -> None:
        self.state, self.options, self.stream = state, options, submission.stream
        self.copies = submission.copies
        self.ordered = [(each.start, each.end, each.written) for each in state.arrays]
        if submission.orders_variables:
            self.ordered += [(each.start, each.end, True) for each in state.linked.module_variables]
        previous = streams.previous_launch(self.stream) if submission.is_dependent else None
        if previous and exceptions.needs_no_grid_wait(state.linked, previous):
            previous = None
        enabled = options.enabled - exceptions.unchecked_kinds(state.linked)
        if HazardKind.UNINITIALIZED not in enabled:
            allocations.stop_tracking_arguments(state.arguments, state.arrays)
        self.earlier = streams.unordered(self.stream, self.ordered) if self.copies is None else []
        self.earlier += [previous] if previous else []
        facts = flows.flows_of(state.module.unit, state.linked)
        self.extents = facts.extents + extents.of_arguments(state) if HazardKind.BOUNDS in enabled else []
        self.checker = Checker(
            facts,
            enabled=_bits(enabled),
            fatal=_bits(enabled - options.warned),
            extents=extents.encoded(self.extents),
            host_arrays=merged_table(state.arrays, margin=1),
            earlier=[(work.footprint, work is previous) for work in self.earlier],
            keeps_history=options.writes is not None,
        )
        shuffle = 0 if options.seed is None else random.Random(str(options.seed)).getrandbits(64) | 1
        state.worker.check_with(self.checker, shuffle)

    def finish(self, reason: Reason, fault: CudaError | None) -> CudaError | None:
        """The error to raise, given the one that the launch would raise unchecked."""
        fatal, code = self.checker.fatal, (self.state.module.unit, self.state.linked)
        if not (fatal or fault) and self.copies is None:
            streams.add(self.stream, self.ordered, self.checker.footprint(), places.kernel_name(code[1]), code)
        if self.options.writes:
            self.options.writes.add(self.state, self.checker, self.copies)
        for each in self.checker.warnings:
            hazards.warn(self._explain(each))
        if fatal:
            return self._explain(fatal)
        if reason == Reason.OUT_OF_BOUNDS and self.copies is not None and not self._left_its_array():
            raise UnknownMemory("It follows a raw address, and only its arrays can be copied. Pass arrays to check it.")
        if fault and reason in _KINDS_OF_FAULTS:
            return HazardError(str(fault), fault.code, fault.name, _KINDS_OF_FAULTS[reason])
        return fault

    def _left_its_array(self) -> bool:
        return self.state.worker.access[0] != Space.GLOBAL or self.checker.knows_pointer

    def _explain(self, fields: dict[str, Any]) -> HazardError:
        return hazards.explain(self.state, hazards.from_numbers(fields), self.extents, self.earlier)


def _bits(kinds: Iterable[HazardKind]) -> int:
    return sum(1 << kind for kind in kinds)
