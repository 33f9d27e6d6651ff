"""Folds sums over many rows into the kernel that goes through those rows anyway.

So the gradients of a norm's gain and bias, and of the bias before it, need no pass over memory of their own.
"""

from __future__ import annotations

from ricci.lang.checker.dtypes import DTYPES
from ricci.lang.gpu.fusion import Fusion, Group
from ricci.lang.gpu.inlining import Read, sources_of

_COLUMNS = range(256, 8193)  # shorter rows would leave threads idle, and longer ones overfill shared memory
_MAX_SUMS = 3  # of one kernel, with up to 32 KiB of shared memory each
_FEWEST_BLOCKS = 2  # for each SM


def fold_column_sums(fusion: Fusion) -> None:
    for group in fusion.groups:
        if all(op.kind == "serial" and DTYPES[op.dtype].is_float for op in group.members):
            sources = sorted(group.sources, key=lambda op: op.position)
            near = [op for source in sources if source.size > group.size for op in (source, *fusion.readers[source])]
            for host in dict.fromkeys(fusion.group_of[op] for op in near if op in fusion.group_of):
                if _suits(fusion, group, host) and _fold(fusion, group, host):
                    break


def _suits(fusion: Fusion, group: Group, host: Group) -> bool:
    """A block of `host` will own one row of the sums, and go through all the rows that add to it."""
    if host.kind != "rows" or host.columns not in _COLUMNS or host.ancestors & group.bits:
        return False
    sums, (blocks, rest) = group.members + host.column_sums, divmod(group.size, host.columns)
    covers = not rest and all((op.size, op.size * op.attributes.length) == (group.size, host.size) for op in sums)
    return covers and len(sums) <= _MAX_SUMS and blocks >= _FEWEST_BLOCKS * fusion.machine.sm_count


def _fold(fusion: Fusion, group: Group, host: Group) -> bool:
    """Only as `column` operations can fusion judge them. They change back if it refuses."""

    def become(kind: str) -> None:
        for op in group.members:
            op.kind = kind
            fusion.kept[op] = Read(sources_of(op, fusion.kept), fusion.kept[op].cost)
            group.size = op.domain

    become("column")
    fusion.merge(host, group)
    if not (is_folded := fusion.group_of[group.members[0]] is host):
        become("serial")
    return is_folded
