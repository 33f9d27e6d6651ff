"""Finds the instructions that could read a `wgmma`'s result before it has been waited for."""

from __future__ import annotations

import collections
import dataclasses

from ricci.reference.decoder.ops import JumpTarget, Op, Slot, Use
from ricci.reference.decoder.routine import Routine

# Copying an accumulator is not a use of it: compilers do so at any point, and ptxas removes the copy.
_COPIES = ("mov", "selp", "st.local", "st.param")


def _name(use: Use) -> str:
    return use.first_op.origin.name if isinstance(use.first_op, Op) else ""


def _promotions(uses: list[Use]) -> set[Op | JumpTarget]:
    """The f32 additions between an fp8 `wgmma` and its commit. Triton emits them, and relies on ptxas to add a wait."""
    found: set[Op | JumpTarget] = set()
    since_product: list[Op | JumpTarget] | None = None
    for use in uses:
        name = _name(use)
        if name.startswith("wgmma.mma_async") and (".e4m3" in name or ".e5m2" in name):
            since_product = since_product or []
        elif name.startswith("wgmma"):
            if since_product and name.startswith("wgmma.commit_group"):
                found.update(since_product)
            since_product = None
        elif since_product is not None and name in ("add.f32", "add.rn.f32"):
            since_product.append(use.first_op)
    return found


def insert_wait_checks(routine: Routine) -> None:
    """Puts a run-time check before each instruction that may read an accumulator."""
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
    checks: dict[Op | JumpTarget, Op] = {
        use.first_op: dataclasses.replace(
            use.first_op, name="wgmma.require_complete", slots=read, immediates=(), returns_to=None
        )
        for use in routine.uses
        if (read := [slot for slot in use.read if slot in results])
        and isinstance(use.first_op, Op)
        and not _name(use).startswith(_COPIES)
        and use.first_op not in promotions
    }
    if checks:
        routine.body[:] = [each for item in routine.body for each in (checks.get(item), item) if each]
