"""Folds sums over many rows into the kernel that goes through those rows anyway.

So the gradients of a norm's gain and bias, and of the bias before it, need no pass over memory of their own.
"""

from __future__ import annotations

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.gpu import tiling
from ricci.lang.gpu.fusion import Fusion, Group
from ricci.lang.gpu.inlining import Read, sources_of

_BYTES_OF_SUM, _SPARE_BYTES = 32 << 10, 8 << 10  # of shared memory, at most: for each sum, and for reducing the rows
_MAX_SUMS = 3  # of one kernel


def fold_column_sums(fusion: Fusion) -> None:
    for group in fusion.groups:
        if all(op.kind == "serial" and DTYPES[op.dtype].is_float for op in group.members):
            if any(source in group.members for op in group.members for source in fusion.kept[op].sources):
                continue  # one of them needs another, which would be known only at the kernel's end
            sources = sorted(group.sources, key=lambda op: op.position)
            near = [op for source in sources if source.size > group.size for op in (source, *fusion.readers[source])]
            for host in dict.fromkeys(fusion.group_of[op] for op in near if op in fusion.group_of):
                if _suits(fusion, group, host) and _fold(fusion, group, host):
                    break


def _suits(fusion: Fusion, group: Group, host: Group) -> bool:
    """A block of `host` will own one row of the sums, and go through all the rows that add to it."""
    if host.kind != "rows" or host.ancestors & group.bits or group.size % host.columns:
        return False
    sums, machine = group.members + host.column_sums, fusion.machine
    covers = all((op.size, op.size * op.attributes.length) == (group.size, host.size) for op in sums)
    has_room = len(sums) <= min(_MAX_SUMS, (machine.shared_bytes - _SPARE_BYTES) // _BYTES_OF_SUM)
    return covers and has_room and tiling.suits_column_sums(group.size // host.columns, host.columns, machine)


def _fold(fusion: Fusion, group: Group, host: Group) -> bool:
    """Only as `column` operations can fusion judge them. They change back if it refuses."""

    def become(kind: str) -> None:
        for op in group.members:
            op.kind = kind
            fusion.kept[op] = Read(sources_of(op, fusion.kept), fusion.kept[op].cost)
        group.size = group.members[0].domain

    become("column")
    fusion.merge(host, group)
    if not (is_folded := fusion.group_of[group.members[0]] is host):
        become("serial")
    return is_folded
