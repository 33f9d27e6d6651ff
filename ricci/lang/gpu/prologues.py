"""Folds the kernel that makes a matvec's left operand, such as a norm, into that matvec.

Each block then computes the whole operand, which for a few short rows takes less time than a launch.
"""

from __future__ import annotations

from ricci.lang.gpu.fusion import Fusion, Group
from ricci.lang.gpu.inlining import Read
from ricci.lang.gpu.operations import Op, OpGraph

_MAX_ELEMENTS = 8192  # which a block holds in registers, beside the weights that it has begun to load
_MAX_INSTRUCTIONS = 1 << 18  # of a block, which take about as long as a launch


def fold_prologues(fusion: Fusion, graph: OpGraph) -> None:
    results = set(graph.results)
    for group in fusion.groups:
        if not group.anchor and group.size <= _MAX_ELEMENTS and group.size * group.cost <= _MAX_INSTRUCTIONS:
            readers = {reader for op in group.members for reader in fusion.readers[op]} - set(group.members)
            is_needed = any(op in results or op.destination for op in group.members)
            if readers and not is_needed and all(_can_take(fusion, group, reader) for reader in readers):
                _fold(fusion, group, sorted(readers, key=lambda op: op.position))


def _can_take(fusion: Fusion, prologue: Group, reader: Op) -> bool:
    group = fusion.group_of.get(reader)
    if group is None or not group.is_matvec or reader is not group.anchor:
        return False
    (left, right), sizes = reader.inputs, reader.attributes.sizes
    is_whole = not left.views and left.op.size == sizes.m * sizes.k == prologue.size
    return is_whole and prologue.columns in (0, sizes.k) and right.op not in prologue.members


def _fold(fusion: Fusion, prologue: Group, matvecs: list[Op]) -> None:
    for op in prologue.members:
        del fusion.group_of[op]
    for earlier in prologue.before:
        earlier.after.remove(prologue)
    for op in matvecs:
        group, (left, right) = fusion.group_of[op], op.inputs
        group.prologue, group.sources = prologue, group.sources - {left.op} | prologue.sources
        fusion.kept[op] = Read(dict.fromkeys([right.op, *prologue.sources], 0), fusion.kept[op].cost)
        group.before.remove(prologue)
        for earlier in prologue.before:
            group.follow(earlier)
