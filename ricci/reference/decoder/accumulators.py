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


def _promotions(uses: list[Use]) -> set[Step | Mark]:
    """Triton adds up fp8 products in f32 before it commits them, and leaves the wait to NVIDIA's assembler."""
    found: set[Step | Mark] = set()
    since_product: list[Step | Mark] | None = None
    for use in uses:
        name = _name(use)
        if name.startswith("wgmma.mma_async") and (".e4m3" in name or ".e5m2" in name):
            since_product = since_product or []
        elif name.startswith("wgmma"):
            if since_product and name.startswith("wgmma.commit_group"):
                found.update(since_product)
            since_product = None
        elif since_product is not None and name in ("add.f32", "add.rn.f32"):
            since_product.append(use.first_step)
    return found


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
    promotions = _promotions(routine.uses)
    checks: dict[Step | Mark, Step] = {
        use.first_step: dataclasses.replace(
            use.first_step, name="wgmma.require_landed", slots=read, facts=(), returns_to=None
        )
        for use in routine.uses
        if (read := [slot for slot in use.read if slot in results])
        and isinstance(use.first_step, Step)
        and not _name(use).startswith(_COPIES)
        and use.first_step not in promotions
    }
    if checks:
        routine.body[:] = [each for item in routine.body for each in (checks.get(item), item) if each]
