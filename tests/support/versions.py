"""Lowers a module's version or target by one step, to show that ptxas then refuses it."""

import re

LAST_MINORS = {3: 2, 4: 3, 5: 0, 6: 5, 7: 8, 8: 8}
TARGETS = [f"sm_{number}" for number in (50, 52, 53, 60, 61, 70, 72, 75, 80, 86, 89, 90, "90a")]


def with_older_version(ptx):
    major, minor = map(int, re.search(r"\.version (\d)\.(\d)", ptx).groups())
    older = f"{major}.{minor - 1}" if minor else f"{major - 1}.{LAST_MINORS[major - 1]}"
    return ptx.replace(f".version {major}.{minor}", f".version {older}")


def with_older_target(ptx):
    """None if it is the oldest already."""
    target = re.search(r"\.target (\w+)", ptx)[1]
    position = TARGETS.index(target)
    return ptx.replace(f".target {target}", f".target {TARGETS[position - 1]}") if position else None
