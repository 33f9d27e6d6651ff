"""Decides when a launch is worth sharing among threads, and among how many; see engine/team.h."""

from __future__ import annotations

import os
from typing import cast

from ricci.reference.engine.enums import Reason, Space
from ricci.reference.linker.kernel import LinkedKernel
from ricci.reference.state.launch import LaunchState

# About half a millisecond: what a launch must have run, and have left for each helper, to pay for starting threads.
STEPS_FOR_A_THREAD = 1 << 15
_STEPS_PER_PAUSE = 1 << 18
_MAX_DELAY_BITS = 6
_WIDEST_GRANULE = 16
_ELEMENTS, _ATOMIC_BITS = 3, 5  # among the immediates


def resume(state: LaunchState, workers: int | None) -> Reason:
    """Runs a launch until it stops. With no number of `workers`, it may use every core."""
    worker, linked = state.worker, state.linked
    # A kernel whose blocks have depended on each other probably will again, so it must run longer to be given a team.
    reason = worker.resume(STEPS_FOR_A_THREAD << min(linked.failed_teams, _MAX_DELAY_BITS))
    while reason == Reason.PAUSED:
        if worker.helped is None and (count := min((workers or _cores()) - 1, worker.steps_left // STEPS_FOR_A_THREAD)):
            linked.granule = linked.granule or _narrowest_write(linked)
            worker.recruit(count, linked.granule.bit_length() - 1)
        had_ended = worker.helped is not None
        reason = worker.resume(_STEPS_PER_PAUSE)
        if worker.helped is not None and not had_ended:
            linked.failed_teams = 0 if worker.helped else linked.failed_teams + 1
    return reason


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _narrowest_write(linked: LinkedKernel) -> int:
    """In bytes, of those that may reach global memory. Bulk copies write multiples of 16."""
    widths = [_WIDEST_GRANULE]
    for op in linked.ops:
        name, _, bits = op.name.partition(".")
        immediates = cast(list[int], op.immediates)
        if name in ("store", "atomic") and immediates[0] <= Space.GLOBAL:
            widths.append(int(bits or immediates[_ATOMIC_BITS]) // 8 * immediates[_ELEMENTS])
        elif op.origin.name.startswith("wmma.store"):
            widths.append(2)
    return min(widths)
