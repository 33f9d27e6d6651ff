"""Finds the instructions that could read a `wgmma`'s result before it has been waited for."""

from __future__ import annotations

import collections
import dataclasses
from typing import TYPE_CHECKING

from ricci.reference.decoder.steps import Mark, Slot, Step, Use

if TYPE_CHECKING:
    from ricci.reference.decoder.routine import Routine

# A compiler may put these anywhere, and NVIDIA's assembler makes them vanish.
_COPIES = ("mov", "selp", "st.local", "st.param")


def _name(use: Use) -> str:
    return use.first_step.origin.name if isinstance(use.first_step, Step) else ""


def guard(routine: Routine) -> None:
    """Puts a check before each of them."""
    copied_to: dict[Slot, list[Slot]] = collections.defaultdict(list)
    unvisited: list[Slot] = []
    for use in routine.uses:
        if _name(use).startswith("wgmma"):
            unvisited += use.written
        elif _name(use).startswith(_COPIES):
            for slot in use.read:
                copied_to[slot] += use.written
    results: set[Slot] = set()
    while unvisited:
        if (slot := unvisited.pop()) not in results:
            results.add(slot)
            unvisited += copied_to[slot]
    checks: dict[Step | Mark, Step] = {
        use.first_step: dataclasses.replace(
            use.first_step, name="wgmma.require_landed", slots=read, facts=(), returns_to=None
        )
        for use in routine.uses
        if (read := [slot for slot in use.read if slot in results])
        and isinstance(use.first_step, Step)
        and not _name(use).startswith(_COPIES)
    }
    if checks:
        routine.body[:] = [each for item in routine.body for each in (checks.get(item), item) if each]
