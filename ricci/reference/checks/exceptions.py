"""Kernels of NVIDIA's own libraries that break a rule to no ill effect. Their users could not mend them."""

from __future__ import annotations

from ricci.reference.checks.streams import Work
from ricci.reference.engine.enums import HazardKind
from ricci.reference.linker.kernel import LinkedKernel


def unchecked_kinds(linked: LinkedKernel) -> set[HazardKind]:
    # Thrust's set operations compare keys past the end of a tile, and step on by the outcome, but keep none of them.
    name = linked.function.name
    return {HazardKind.UNINITIALIZED} if name.startswith("_ZN6thrust") and "__set_operations" in name else set()


def needs_no_grid_wait(linked: LinkedKernel, previous: Work) -> bool:
    # CUB's merge sort reads before its wait, behind a kernel that lets it start only by ending.
    triggers = previous.code is not None and any(op.name == "grid.launch_dependents" for op in previous.code[1].ops)
    return linked.function.name.startswith("_ZN3cub") and not triggers
